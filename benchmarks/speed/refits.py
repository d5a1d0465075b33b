"""What it costs to fit again after a small change, and whether the reading chosen next pays."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from benchmarks.aquifer import Aquifer, Flow, reference
from benchmarks.speed.fields import Counted, counted, errors_of
from benchmarks.speed.rates import Measurement, in_a_new_process
from numpyro_coarea import CoCoS, constraint, diagnostics, pde
from numpyro_coarea.pde.sensors import lattice

_DRAWS, _NUM_NEW, _NUM_RANDOM = 1000, 5, 3
_FEW_WELLS = 15


def second_run(seeds: Sequence[int]) -> Iterator[Measurement]:
    """One `MCMC` on Darcy 1-D, and again with another prior and other data."""
    first, second, error = np.transpose([in_a_new_process(_two_runs, seed) for seed in seeds])
    work = "A second run of one `MCMC` on `darcy1d_d16_0`"
    yield Measurement(work, "seconds", second)
    yield Measurement(work, "× the time of the first", second / first)
    yield Measurement(work, "worst error of a mean, in s.e.", error)


def warm_start(seeds: Sequence[int]) -> Iterator[Measurement]:
    """The aquifer from a run on 45 of its wells, and from one that misleads."""
    for name in ("aquifer_n32_m50", "aquifer_n32_m50_hyper"):
        aquifer, exact = Aquifer.named(name), reference(name)
        sources = {"from a run on 45 wells": _with_wells(aquifer, slice(45))}
        if aquifer.amplitude:  # each well has the head of its mirror image, under a narrower prior
            mirrored = aquifer.wells * [1, -1] + [0, 1]
            sources["from a misleading run"] = replace(aquifer, wells=mirrored, amplitude=0.6)
        cold = np.array([_counted(aquifer, seed, 1).set_up for seed in seeds])
        for label, source in sources.items():
            runs = [_counted(aquifer, seed, _DRAWS, _fitted(source, seed, 300)) for seed in seeds]
            work, spent = f"`{name}`, {label}", np.array([run.set_up for run in runs])
            yield Measurement(work, "solves of set-up", spent[:, 0])
            yield Measurement(work, "the same, over a cold start's", spent[:, 0] / cold[:, 0])
            yield Measurement(work, "adjoints, over a cold start's", spent[:, 1] / cold[:, 1])
            each = [run.per_effective_draw[0] for run in runs]
            yield Measurement(work, "solves per effective draw", each)
            worst = [np.abs(errors_of(run, exact)).max() for run in runs]
            yield Measurement(work, "worst error of a mean, in s.e.", worst)
            ratios = [np.median(run.quantities.std(axis=0) / exact["sd"]) for run in runs]
            yield Measurement(work, "median sd, over the reference's", ratios)


def next_wells(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Five more wells in the aquifer, by `data_worth` and at random, each fitted again."""
    found = np.transpose([_with_next_wells(seed) for seed in seeds])
    names = "predicted for the best five", "after the best five", "after five at random"
    for forecast, left in zip(("the mean head", "ln K in the middle"), found, strict=True):
        work = f"Five more wells, for {forecast}"
        for name, values in zip(names, left, strict=True):
            yield Measurement(work, f"share of its variance left, {name}", values)
        yield Measurement(work, "the best five's, over the others'", left[1] / left[2])


def _two_runs(seed: int) -> tuple[float, float, float]:
    numpyro.enable_x64()

    def model(forward: Any, y: Any, scale: float) -> None:
        theta = numpyro.sample("theta", dist.Normal(0, scale).expand([16]).to_event(1))
        constraint("pressure", forward(theta), obs=y)

    exact, forward, seconds = reference("darcy1d_d16_0"), pde.Darcy1D(num_modes=16), []
    mcmc, y = (
        MCMC(CoCoS(model), num_warmup=200, num_samples=500, jit_model_args=True),
        exact["observed"],
    )
    mcmc.progress_bar = True  # the environment may have turned it off
    for key, (size, scale) in zip(
        jax.random.split(jax.random.key(seed)), [(1.05, 0.9), (1.0, 1.0)], strict=True
    ):
        began = time.process_time()
        mcmc.run(key, forward, size * np.array(y), scale)
        draws = np.asarray(mcmc.get_samples()["theta"])
        seconds.append(time.process_time() - began)
    errors = np.multiply(exact["sd"], effective_sample_size(draws[None]) ** -0.5)
    return *seconds, np.abs((draws.mean(axis=0) - exact["mean"]) / errors).max()


def _with_wells(aquifer: Aquifer, kept: slice) -> Aquifer:
    return replace(aquifer, wells=aquifer.wells[kept], observed=aquifer.observed[kept])


def _counted(aquifer: Aquifer, seed: int, num_draws: int, init_from: MCMC | None = None) -> Counted:
    args = ((flow := Flow(aquifer)).wrapped(),)
    return counted(flow, aquifer.model, args, aquifer.quantities, seed, num_draws, init_from)


def _fitted(aquifer: Aquifer, seed: int, num_draws: int, init_from: MCMC | None = None) -> MCMC:
    mcmc = MCMC(CoCoS(aquifer.model, init_from=init_from), num_warmup=200, num_samples=num_draws)
    mcmc.run(jax.random.key(100 + seed), Flow(aquifer).wrapped())
    return mcmc


def _with_next_wells(seed: int) -> np.ndarray:
    """By stage and forecast. One posterior draw is the truth."""
    aquifer = _with_wells(Aquifer.named("aquifer_n32_m50"), slice(_FEW_WELLS))
    places, rng = lattice(np.linspace(0.06, 0.94, 12)), np.random.default_rng(seed)
    cells = lattice((np.arange(aquifer.cells) + 0.5) / aquifer.cells)
    flow = Flow(replace(aquifer, wells=np.vstack([places, cells])))

    def heads_and_forecasts(mcmc: MCMC) -> tuple[np.ndarray, np.ndarray]:
        log_k = aquifer.log_k(np.asarray(mcmc.get_samples()["z"]), aquifer.amplitude, 8.0)
        heads, everywhere = np.split(np.array([*map(flow.forward, log_k)]), [len(places)], axis=1)
        return heads, np.array([everywhere.mean(axis=1), log_k[:, 12:20, 12:20].mean(axis=(1, 2))])

    heads, forecasts = heads_and_forecasts(before := _fitted(aquifer, seed, 2 * _DRAWS))
    truth = rng.choice(heads)

    def left_after(chosen: np.ndarray) -> np.ndarray:
        wells = np.vstack([aquifer.wells, places[chosen]])
        more = replace(aquifer, wells=wells, observed=np.r_[aquifer.observed, truth[chosen]])
        after = heads_and_forecasts(_fitted(more, seed, _DRAWS, before))[1]
        return after.var(axis=1) / forecasts.var(axis=1)

    others = [rng.choice(len(places), _NUM_NEW, replace=False) for _ in range(_NUM_RANDOM)]
    at_random, found = np.mean([*map(left_after, others)], axis=0), []
    for index, forecast in enumerate(forecasts):
        best = (worth := diagnostics.data_worth(heads, forecast)).best(_NUM_NEW)
        found.append([1 - worth.share_of(best), left_after(best)[index], at_random[index]])
    return np.transpose(found)
