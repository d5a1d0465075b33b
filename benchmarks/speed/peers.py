"""Rates beside those of Mici and of NumPyro's NUTS. A ratio pairs the runs of one seed."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS
from numpyro.infer.mcmc import MCMCKernel

from benchmarks.reproduce import instances
from benchmarks.speed.mici_peer import run_mici
from benchmarks.speed.rates import Measurement, Run, Timer, in_a_new_process
from numpyro_coarea import CoCoS
from numpyro_coarea.diagnostics import w1

COLD_ESS = 4000


def mici(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D with exact readings."""
    case, work = instances.darcy1d(), "Darcy 1-D, hard"
    theirs = _mici_runs(case, seeds, num_samples=2500)
    yield Measurement(work, "Mici: effective draws per second", _rates(theirs))
    settings = {
        "defaults": ("nuts", 1, 60),
        "`hmc`": ("hmc", 1, 60),
        "`random_walk`": ("random_walk", 1, 400),
        "`hmc`, 256 chains": ("hmc", 256, 2),
    }
    for label, (proposal, num_chains, num_chunks) in settings.items():
        timer = Timer(CoCoS(case.model, proposal=proposal), (case.y,), num_chains=num_chains)
        ours = [timer.run(seed, num_chunks) for seed in seeds]
        yield Measurement(work, f"{label}: × Mici", _rates(ours) / _rates(theirs))
        if num_chains == 1:
            counts = [[run.num_steps / run.ess, run.num_solves / run.ess] for run in ours]
            for name, values in zip(("Jacobians", "solves"), np.transpose(counts), strict=True):
                yield Measurement(work, f"{label}: {name} per effective draw", values)

    ours_cold = np.array([in_a_new_process(_cold_seconds, seed) for seed in seeds])
    theirs_cold = np.array([run.setup_seconds + COLD_ESS / run.rate for run in theirs])
    work = f"Cold start to {COLD_ESS:,} effective draws"
    yield Measurement(work, "defaults: seconds", ours_cold)
    yield Measurement(work, "defaults: × faster than Mici", theirs_cold / ours_cold)
    yield Measurement(work, "Mici: seconds to compile", [theirs[0].compile_seconds])


def noise(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D as the noise falls, beside NUTS with a dense mass matrix."""
    case, rates = instances.darcy1d(), []
    for level in 10.0 ** -np.arange(1, 9):
        model, work = replace(case.model, noise=level), f"Darcy 1-D, noise {level:.0e}"
        rates.append(_measure(CoCoS(model), case.y, seeds, num_chunks=40))
        yield Measurement(work, "effective draws per second", rates[-1], level)
        if level > 5e-5:
            theirs = _measure(NUTS(model, dense_mass=True), case.y, seeds, num_chunks=16)
            yield Measurement(work, "NUTS: effective draws per second", theirs, level)
            yield Measurement(work, "× NUTS", rates[-1] / theirs, level)
    spread = np.max(rates, axis=0) / np.min(rates, axis=0)
    yield Measurement("Darcy 1-D, all noises", "fastest rate over slowest", spread)


def field(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 2-D with 64 modes."""
    case, work = instances.darcy2d(), "Darcy 2-D, hard"
    timer = Timer(CoCoS(case.model), (case.y,), chunk=250)
    ours = [timer.run(seed, -(-150 // len(seeds))) for seed in seeds]
    pooled = ours[0]._replace(draws=np.concatenate([run.draws for run in ours]))
    yield Measurement(work, "effective draws, all seeds", [pooled.ess])
    yield Measurement(work, "W1 to the reference", [w1(np.vstack(pooled.draws), case.reference)])
    yield Measurement(work, "defaults: effective draws per second", _rates(ours))
    theirs = _mici_runs(case, seeds, num_samples=400, num_warmup=100)
    yield Measurement(work, "defaults: × Mici", _rates(ours) / _rates(theirs))


def _rates(runs: list[Run]) -> np.ndarray:
    return np.array([run.rate for run in runs])


def _measure(
    kernel: MCMCKernel, y: np.ndarray, seeds: Sequence[int], num_chunks: int
) -> np.ndarray:
    timer = Timer(kernel, (y,))
    return _rates([timer.run(seed, num_chunks) for seed in seeds])


def _mici_runs(case: instances.Instance, seeds: Sequence[int], **sizes: int) -> list[Run]:
    kernel = CoCoS(case.model)
    starts = [kernel.init(jax.random.key(seed), 0, None, (case.y,), {}).z for seed in seeds]
    return [
        run_mici(case.model.forward, case.y, np.array(start["theta"]), seed, **sizes)
        for seed, start in zip(seeds, starts, strict=True)
    ]


def _cold_seconds(seed: int) -> float:
    """As a user runs it, through `MCMC`, and for long enough whatever the seed."""
    case, began = instances.darcy1d(), time.process_time()
    mcmc = MCMC(CoCoS(case.model), num_warmup=500, num_samples=6 * COLD_ESS, progress_bar=False)
    mcmc.run(jax.random.key(seed), case.y)
    draws = np.asarray(mcmc.get_samples(group_by_chain=True)["theta"])
    seconds = time.process_time() - began
    return seconds * max(1, COLD_ESS / Run(draws, seconds, 0, 0).ess)
