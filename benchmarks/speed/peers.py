"""Rates beside those of Mici and of NumPyro's NUTS. A ratio pairs the runs of one seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.mcmc import MCMCKernel

from benchmarks import real_data
from benchmarks.reproduce import instances
from benchmarks.speed.mici_peer import run_mici
from benchmarks.speed.rates import Measurement, Run, Timer
from examples import pumping_test
from numpyro_coarea import CoCoS, ManifoldConstraint, problems
from numpyro_coarea.diagnostics import w1


def mici(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D with exact readings."""
    case, work = instances.darcy1d(), "Darcy 1-D, hard"
    theirs = _mici_runs(case, seeds, num_samples=2500)
    yield Measurement(work, "Mici: effective draws per second", _rates(theirs))
    settings = {
        "defaults": ("auto", 1, 100),
        "defaults, 8 chains": ("auto", 8, 25),
        "`nuts`": ("nuts", 1, 40),
        "`hmc`": ("hmc", 1, 40),
    }
    for label, (proposal, num_chains, num_chunks) in settings.items():
        timer = Timer(CoCoS(case.model, proposal=proposal), (case.y,), num_chains=num_chains)
        ours = [timer.run(seed, num_chunks) for seed in seeds]
        yield Measurement(work, f"{label}: × Mici", _rates(ours) / _rates(theirs))
        if num_chains == 1:
            counts = [[run.num_steps / run.ess, run.num_solves / run.ess] for run in ours]
            for name, values in zip(("Jacobians", "solves"), np.transpose(counts), strict=True):
                yield Measurement(work, f"{label}: {name} per effective draw", values)


def noise(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D as the noise falls, beside NUTS with a dense mass matrix."""
    case = instances.darcy1d()
    for level in 10.0 ** -np.array([1, 2, 3, 4, 6, 8]):
        model, work = replace(case.model, noise=level), f"Darcy 1-D, noise {level:.0e}"
        ours = _measure(CoCoS(model), (case.y,), seeds, num_chunks=100)
        yield Measurement(work, "effective draws per second", ours, level)
        if level > 5e-5:
            theirs = _measure(NUTS(model, dense_mass=True), (case.y,), seeds, num_chunks=16)
            yield Measurement(work, "NUTS: effective draws per second", theirs, level)
            yield Measurement(work, "× NUTS", ours / theirs, level)


def field(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 2-D with 64 modes."""
    case, work = instances.darcy2d(), "Darcy 2-D, hard"
    timer = Timer(CoCoS(case.model), (case.y,), chunk=250)
    ours = [timer.run(seed, -(-60 // len(seeds))) for seed in seeds]
    pooled = ours[0]._replace(draws=np.concatenate([run.draws for run in ours]))
    yield Measurement(work, "effective draws, all seeds", [pooled.ess])
    yield Measurement(work, "W1 to the reference", [w1(np.vstack(pooled.draws), case.reference)])
    yield Measurement(work, "defaults: effective draws per second", _rates(ours))
    yield Measurement(
        work, "defaults: solves per effective draw", [r.num_solves / r.ess for r in ours]
    )
    theirs = _mici_runs(case, seeds, num_samples=400, num_warmup=100)
    yield Measurement(work, "defaults: × Mici", _rates(ours) / _rates(theirs))


def real(seeds: Sequence[int], folder: Path) -> Iterator[Measurement]:
    """Public data whose noise is not small, beside NUTS with its default metric."""

    def lifted(name: str, build: Callable) -> tuple[Callable, tuple]:
        data, _ = real_data.read_posteriordb(folder / name)
        return ManifoldConstraint(build(data), lift="y"), ()

    lynx_hare = partial(real_data.lynx_hare, solve=real_data.by_runge_kutta)
    readings = np.loadtxt(folder / "poisson-benchmark" / "z_hat.txt")
    works = {
        "ar5": (*lifted("ar5", real_data.ar5), 500, 20),
        "lynx-hare": (*lifted("lynx-hare", lynx_hare), 500, 3),
        "Pumping test": (
            pumping_test.model,
            pumping_test.read_data(folder / "pumping-test"),
            500,
            20,
        ),
        "Poisson benchmark": (problems.poisson_benchmark(), (readings,), 200, 2),
    }
    for work, (model, args, chunk, num_chunks) in works.items():
        # NUTS is given a start for free: from its own it often fails, or finds a poor mode.
        kernel = CoCoS(model)
        start = kernel.postprocess_fn(args, {})(kernel.init(jax.random.key(0), 0, None, args, {}).z)
        kernels = kernel, NUTS(model, init_strategy=init_to_value(values=start))
        timers = (Timer(each, args, chunk=chunk) for each in kernels)
        ours, theirs = (_rates([timer.run(seed, num_chunks) for seed in seeds]) for timer in timers)
        yield Measurement(work, "× NUTS with diagonal mass", ours / theirs)


def _rates(runs: list[Run]) -> np.ndarray:
    return np.array([run.rate for run in runs])


def _measure(kernel: MCMCKernel, args: tuple, seeds: Sequence[int], num_chunks: int) -> np.ndarray:
    timer = Timer(kernel, args)
    return _rates([timer.run(seed, num_chunks) for seed in seeds])


def _mici_runs(case: instances.Instance, seeds: Sequence[int], **sizes: int) -> list[Run]:
    kernel = CoCoS(case.model)
    starts = [kernel.init(jax.random.key(seed), 0, None, (case.y,), {}).z for seed in seeds]
    return [
        run_mici(case.model.forward, case.y, np.array(start["theta"]), seed, **sizes)
        for seed, start in zip(seeds, starts, strict=True)
    ]
