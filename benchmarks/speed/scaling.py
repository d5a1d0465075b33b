"""How the cost grows with the modes of a field, and with the number of rows."""

import resource
import sys
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from benchmarks.reproduce import instances
from benchmarks.speed.rates import Measurement, Run, Timer, in_a_new_process
from numpyro_coarea import CoCoS, constraint, problems


def modes(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D on ever finer bases, with two cells to a mode."""
    y, costs = instances.darcy1d(16).y, []
    for size in (16, 256, 4096):
        model, work = problems.darcy1d(size, num_cells=max(48, 2 * size)), f"{size:,} modes"
        timer = Timer(CoCoS(model), (y,))
        runs = [timer.run(seed, 8) for seed in seeds]
        costs.append(_solves(runs))
        yield Measurement(work, "solves per effective draw", costs[-1], size)
        if size == 256:
            timer = Timer(CoCoS(model, adapt_mass_matrix=False), (y,))
            plain = _solves([timer.run(seed, 8) for seed in seeds])
            yield Measurement(work, "the same, with unit mass and no splitting", plain)
            timer = Timer(CoCoS(_in_low_rank_metric(model, runs[0].draws[0])), (y,))
            low_rank = _solves([timer.run(seed, 8) for seed in seeds])
            yield Measurement(work, "the same, with a metric of rank 8", low_rank)
    yield Measurement("16 to 4,096 modes", "growth of the solves", costs[-1] / costs[0])


def rows(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Ten times the rows, for each structured factor."""
    for build, size in ((_regression, 1000), (_plate, 1000), (_grid, 200)):
        small, large = (in_a_new_process(_cost, build, n, seeds) for n in (size, 10 * size))
        work = f"{build.__doc__}, {size:,} to {10 * size:,} rows"
        yield Measurement(work, "milliseconds a step, at the larger", 1000 * large[0])
        yield Measurement(work, "growth of the time", large[0] / small[0])
        yield Measurement(work, "growth of the sampler's memory", [large[1] / small[1]])
        yield Measurement(work, "peak memory of the process, GB", [large[2] / 1e9])


def _solves(runs: list[Run]) -> np.ndarray:
    return np.array([(run.num_solves + run.num_steps) / run.ess for run in runs])


def _in_low_rank_metric(model: problems.InverseProblem, pilot: np.ndarray) -> Callable:
    """A metric is a linear change of coordinates. This one whitens the narrowest directions."""
    variances, directions = np.linalg.eigh(np.cov(pilot.T))
    narrowest, shrinkage = directions[:, :8], np.sqrt(variances[:8]) - 1

    def whitened(y: Array) -> None:
        z = numpyro.sample("z", dist.Normal().expand([model.size]).to_event(1))
        theta = z + narrowest @ (shrinkage * (z @ narrowest))
        numpyro.factor("prior", (z @ z - theta @ theta) / 2)
        constraint("y", model.forward(theta), obs=y)

    return whitened


def _cost(build: Callable, size: int, seeds: Sequence[int]) -> tuple[np.ndarray, int, int]:
    """Seconds a step; the bytes that the compiled loop holds; the process's peak bytes."""
    timer = Timer(CoCoS(build(size)), (), chunk=150)
    runs = [timer.run(seed, 1) for seed in seeds]
    held = timer.loop.memory_analysis()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        np.array([run.seconds / run.num_steps for run in runs]),
        held.temp_size_in_bytes + held.argument_size_in_bytes,
        peak * (1 if sys.platform == "darwin" else 1024),
    )


def _regression(size: int) -> Callable[[], None]:
    """Lifted regression"""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(size, 5))
    y = np.tanh(inputs @ rng.normal(size=5)) + 0.01 * rng.normal(size=size)

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([5]))
        constraint("y", jnp.tanh(inputs @ weights), obs=y, noise=0.01)

    return model


def _plate(size: int) -> Callable[[], None]:
    """Sums in a plate"""

    def model() -> None:
        with numpyro.plate("rows", size):
            total = numpyro.sample("a", dist.Normal()) + numpyro.sample("b", dist.LogNormal())
            constraint("total", total, obs=np.resize([0, 2, 5], size))

    return model


def _grid(size: int) -> Callable[[], None]:
    """A residual at each node"""

    def model() -> None:
        source = numpyro.sample("source", dist.Normal().expand([size]))
        u = numpyro.sample("u", dist.Normal().expand([size]))
        constraint("pde", u**3 - size**2 * jnp.diff(jnp.pad(u, 1), 2) - source, obs=1)

    return model
