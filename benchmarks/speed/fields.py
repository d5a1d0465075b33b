"""What fields of thousands of unknowns cost, as counted inside the solver."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC
from tqdm import trange

from benchmarks import numpy_darcy
from benchmarks.aquifer import Aquifer, Flow, reference
from benchmarks.speed.rates import Measurement, in_a_new_process, peak_memory
from numpyro_coarea import CoCoS, laplace
from numpyro_coarea.external import ExternalModel

_WARMUP = 200
_DRAWS = {
    "aquifer_n32_m50": 1500,
    "aquifer_n64_m50": 1000,
    "aquifer_n32_m50_hyper": 1500,
    "aquifer_n32_m300": 1500,
    "aquifer_n32_m50_rough": 2000,
    "darcy1d_d8_0": 10_000,
}
_FINE_CELLS, _FINE_DRAWS = 256, 128
_PCN_STEPS = 100_000


class Counted(NamedTuple):
    """One run. Its costs are pairs of solves and adjoints."""

    set_up: np.ndarray  # with warm-up and the first draw
    per_draw: np.ndarray
    predicted: np.ndarray  # for an effective draw
    quantities: np.ndarray

    @property
    def ess(self) -> np.ndarray:
        return effective_sample_size(self.quantities[None])

    @property
    def per_effective_draw(self) -> np.ndarray:
        return self.per_draw * len(self.quantities) / self.ess.min()


def aquifers(seeds: Sequence[int]) -> Iterator[Measurement]:
    """The reference problems through `ExternalModel`, under the defaults, and gpCN on one."""
    for name, num_draws in _DRAWS.items():
        runs, exact = list(_runs(name, seeds, num_draws)), reference(name)
        yield from _costs(f"`{name}`", runs)
        shares = [run.predicted / run.per_effective_draw for run in runs]
        for kind, values in zip(("solves", "adjoints"), np.transpose(shares), strict=True):
            yield Measurement(f"`{name}`", f"{kind} predicted, over the real ones", values)
        errors = [errors_of(run, exact) for run in runs]
        yield Measurement(f"`{name}`", "worst error of a mean, in s.e.", np.abs(errors).max(axis=1))
        ratios = [np.median(run.quantities.std(axis=0) / exact["sd"]) for run in runs]
        yield Measurement(f"`{name}`", "median sd, over the reference's", ratios)
        if name == "aquifer_n32_m300":
            theirs = _generalised_pcn(Aquifer.named(name), seeds[0])
            yield Measurement(f"`{name}`", "gpCN: effective draws", [theirs])
            yield Measurement(f"`{name}`", "gpCN: solves per effective draw", [_PCN_STEPS / theirs])
    name = "aquifer_n32_m50"
    yield from _costs(f"`{name}`, `vjp` alone", list(_runs(name, seeds, _DRAWS[name], "vjp")))


def quick_answer(seeds: Sequence[int]) -> Iterator[Measurement]:
    """`laplace` on the aquifer."""
    aquifer, exact, found = Aquifer.named(name := "aquifer_n32_m50"), reference(name), []
    for seed in seeds:
        flow, key = Flow(aquifer), jax.random.key(seed)
        drawn = aquifer.quantities(laplace(key, aquifer.model, flow.wrapped()).sample(key, 10_000))
        error = np.mean(((drawn.mean(axis=0) - exact["mean"]) / exact["sd"]) ** 2) ** 0.5
        found.append([flow.solves, flow.adjoints, error, np.median(drawn.std(0) / exact["sd"])])
    names = "solves", "adjoints", "rms error of the means, in sd", "median sd, over the reference's"
    for quantity, values in zip(names, np.transpose(found), strict=True):
        yield Measurement(f"`laplace` on `{name}`", quantity, values)


def fine_aquifer(seeds: Sequence[int]) -> Iterator[Measurement]:
    """A short run on 256 × 256 cells, of one seed, in a process of its own."""
    for quantity, value in in_a_new_process(_fine_run, seeds[0]).items():
        yield Measurement("The aquifer on 256 × 256 cells", quantity, [value])


class _CountedRod:
    """Darcy 1-D, counted as a solver that keeps only its last factorisation would be."""

    def __init__(self) -> None:
        self._rod, self._point, self.solves, self.adjoints = numpy_darcy.Rod(), None, 0, 0

    def wrapped(self) -> ExternalModel:
        return ExternalModel(self.forward, 3, vjp=self.vjp, jacobian=self.jacobian)

    def forward(self, theta: np.ndarray) -> np.ndarray:
        self.solves, self._point = self.solves + 1, theta
        return self._rod.forward(theta)

    def jacobian(self, theta: np.ndarray, num_adjoints: int = 3) -> np.ndarray:
        if not np.array_equal(theta, self._point):
            self.forward(theta)
        self.adjoints += num_adjoints
        return self._rod.jacobian(theta)

    def vjp(self, theta: np.ndarray, w: np.ndarray) -> np.ndarray:
        return w @ self.jacobian(theta, 1)


def _runs(name: str, seeds: Sequence[int], num_draws: int, *kinds: str) -> Iterator[Counted]:
    for seed in seeds:
        if name.startswith("aquifer"):
            aquifer = Aquifer.named(name)
            flow = Flow(aquifer)
            problem = flow, aquifer.model, (flow.wrapped(*kinds),), aquifer.quantities
        else:
            rod, y = _CountedRod(), np.array(reference(name)["observed"])
            problem = rod, numpy_darcy.model, (rod.wrapped(), y), lambda draws: draws["theta"]
        yield counted(*problem, seed, num_draws)


def counted(
    counter: Any,
    model: Callable,
    args: tuple,
    quantities: Callable,
    seed: int,
    num_draws: int,
    init_from: Any = None,
) -> Counted:
    def spent() -> np.ndarray:
        jax.block_until_ready(mcmc.last_state)
        return np.array([counter.solves, counter.adjoints])

    mcmc = MCMC(CoCoS(model, init_from=init_from), num_warmup=_WARMUP, num_samples=1)
    mcmc.run(jax.random.key(seed), *args)
    set_up, mcmc.post_warmup_state, mcmc.num_samples = spent(), mcmc.last_state, num_draws
    mcmc.run(mcmc.last_state.rng_key, *args)
    predicted, found = mcmc.sampler.budget.per_effective_draw, quantities(mcmc.get_samples())
    return Counted(set_up, (spent() - set_up) / num_draws, np.array(predicted), np.asarray(found))


def _costs(work: str, runs: list[Counted]) -> Iterator[Measurement]:
    for index, kind in enumerate(("solves", "adjoints")):
        each = [run.per_effective_draw[index] for run in runs]
        yield Measurement(work, f"{kind} per effective draw", each)
        yield Measurement(work, f"{kind} of set-up", [run.set_up[index] for run in runs])


def errors_of(run: Counted, exact: dict) -> np.ndarray:
    errors = np.multiply(exact["sd"], np.sqrt(1 / run.ess + 1 / exact["effective_draws"]))
    return (run.quantities.mean(axis=0) - exact["mean"]) / errors


def _fine_run(seed: int) -> dict[str, float]:
    numpyro.enable_x64()
    aquifer = replace(Aquifer.named("aquifer_n32_m50"), cells=_FINE_CELLS)
    flow, inside = Flow(aquifer), [0.0]

    def timed(fn: Callable) -> Callable:
        def call(*args: np.ndarray) -> np.ndarray:
            began, result = time.process_time(), fn(*args)
            inside[0] += time.process_time() - began
            return result

        return call

    kinds = {"vjp": timed(flow.vjp), "jacobian": timed(flow.jacobian)}
    args, began = (ExternalModel(timed(flow.forward), 50, **kinds),), time.process_time()
    run = counted(flow, aquifer.model, args, aquifer.quantities, seed, _FINE_DRAWS)
    seconds, moves = time.process_time() - began, np.diff(run.quantities, axis=0).any(axis=1)
    return {
        "solves of set-up": run.set_up[0],
        "solves per kept draw": run.per_draw[0],
        "share of the draws that moved": moves.mean(),
        "solves per effective draw, by the median size": (
            run.per_draw[0] * _FINE_DRAWS / np.median(run.ess)
        ),
        "peak memory of the process, GB": peak_memory() / 1e9,
        "our own time, over the solver's": seconds / inside[0] - 1,
    }


def _generalised_pcn(aquifer: Aquifer, seed: int) -> float:
    """Rudolf and Sprungk's, about the prior, with the Gauss–Newton Hessian at the mode.

    It is given that mode and a start for free, and a tenth more steps tune it to accept a quarter.
    Returns the least effective sample size.
    """
    flow, rng, key = Flow(aquifer), np.random.default_rng(seed), jax.random.key(seed)
    solver = flow.wrapped()
    mode = laplace(key, aquifer.model, solver).mode["z"]
    slopes = jax.jacrev(lambda z: solver(aquifer.log_k(z, 1.0, 8.0)))(mode) / aquifer.noise
    _, values, directions = np.linalg.svd(slopes, full_matrices=False)
    mcmc = MCMC(CoCoS(aquifer.model), num_warmup=_WARMUP, num_samples=1)
    mcmc.run(key, solver)

    def misfit(z: np.ndarray) -> float:
        heads = flow.forward(aquifer.log_k(z, 1.0, 8.0))
        return np.sum(((heads - aquifer.observed) / aquifer.noise) ** 2) / 2

    z, step, draws = np.array(mcmc.get_samples()["z"][0]), 0.1, []
    level, variances, num_tuning = misfit(z), 1 / (1 + values**2), _PCN_STEPS // 10
    for index in trange(num_tuning + _PCN_STEPS, desc="gpCN", leave=False):
        noise, kept = rng.normal(size=len(z)), np.sqrt(1 - step**2)
        inside = (np.sqrt(1 - step**2 * variances) - kept) * (directions @ z)
        inside += step * (variances**0.5 - 1) * (directions @ noise)
        proposal = kept * z + step * noise + inside @ directions
        if is_accepted := (proposed := misfit(proposal)) < level + rng.exponential():
            z, level = proposal, proposed
        if index < num_tuning:
            step = min(1, step * np.exp((is_accepted - 0.25) / np.sqrt(10 + index)))
        elif index % 10 == 0:
            draws.append(z)
    return effective_sample_size(aquifer.quantities({"z": draws})[None]).min()
