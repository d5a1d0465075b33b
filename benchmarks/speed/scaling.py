"""How the cost grows with the modes of a field, and with the number of rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.reproduce import instances
from benchmarks.speed.rates import Measurement, Run, Timer, in_a_new_process, peak_memory
from numpyro_coarea import CoCoS, constraint, problems


def modes(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D on ever finer bases, with two cells to a mode."""
    y = instances.darcy1d(16).y
    for size in (16, 256, 4096):
        model, work = problems.darcy1d(size, num_cells=max(48, 2 * size)), f"{size:,} modes"
        timer = Timer(CoCoS(model), (y,))
        runs = [timer.run(seed, 8) for seed in seeds]
        yield Measurement(work, "solves per effective draw", _solves(runs), size)


def rows(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Ten times the rows, for each structured factor."""
    for build, size in ((_regression, 1000), (_plate, 1000), (_grid, 200)):
        small, large = (in_a_new_process(_cost, build, n, "nuts", seeds) for n in (size, 10 * size))
        work = f"{build.__doc__}, {size:,} to {10 * size:,} rows"
        yield Measurement(work, "`nuts`: milliseconds a step, at the larger", 1000 * large.step)
        yield Measurement(work, "growth of the time", large.step / small.step)
        yield Measurement(work, "growth of the sampler's memory", [large.held / small.held])
        yield Measurement(work, "peak memory of the process, GB", [large.peak / 1e9])
        chosen = in_a_new_process(_cost, build, 10 * size, "auto", seeds)
        yield Measurement(work, "defaults: × the rate of `nuts`", chosen.rate / large.rate)


class _Cost(NamedTuple):
    step: np.ndarray  # seconds
    rate: np.ndarray
    held: int  # bytes, by the compiled loop
    peak: int  # bytes, of the process


def _solves(runs: list[Run]) -> np.ndarray:
    return np.array([(run.num_solves + run.num_steps) / run.ess for run in runs])


def _cost(build: Callable, size: int, proposal: Any, seeds: Sequence[int]) -> _Cost:
    timer = Timer(CoCoS(build(size), proposal=proposal), (), chunk=150)
    runs = [timer.run(seed, 1) for seed in seeds]
    held = timer.loop.memory_analysis()
    return _Cost(
        np.array([run.seconds / run.num_steps for run in runs]),
        np.array([run.rate for run in runs]),
        held.temp_size_in_bytes + held.argument_size_in_bytes,
        peak_memory(),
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
