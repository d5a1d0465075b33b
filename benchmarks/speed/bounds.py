"""Inequalities beside a wall of −∞, and flux sampling beside cobra and hopsy."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.speed.rates import Measurement, Run, Timer
from numpyro_coarea import CoCoS, ConstraintWarning, constraint, inequality


def wall(seeds: Sequence[int]) -> Iterator[Measurement]:
    """x·exp(y/2) = 1 and z ≥ y², as an inequality and as a factor of −∞."""

    def model(is_wall: bool) -> None:
        x, y, z = (numpyro.sample(name, dist.Normal()) for name in "xyz")
        constraint("curve", x * jnp.exp(y / 2), obs=1.0)
        if is_wall:
            numpyro.factor("bowl", jnp.where(z >= y**2, 0, -jnp.inf))
        else:
            inequality("bowl", z, lower=y**2)

    def rates(is_wall: bool, proposal: str) -> np.ndarray:
        timer = Timer(CoCoS(model, proposal=proposal), (is_wall,))
        return np.array([timer.run(seed, 40).rate for seed in seeds])

    work, walls = "A curve and a bound", {name: rates(True, name) for name in ("nuts", "auto")}
    yield Measurement(work, "defaults: effective draws per second", ours := rates(False, "auto"))
    yield Measurement(work, "defaults: × a wall under `nuts`", ours / walls["nuts"])
    yield Measurement(work, "defaults: × a wall under the defaults", ours / walls["auto"])
    yield Measurement(work, "`nuts`: × a wall under `nuts`", rates(False, "nuts") / walls["nuts"])


def fluxes(seeds: Sequence[int]) -> Iterator[Measurement]:
    """E. coli's core model as cobra ships it."""
    import cobra
    import hopsy

    from examples import flux_sampling

    network = flux_sampling.shipped_network()
    stoichiometry, lower, upper = arrays = flux_sampling.arrays_of(network)
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        timer = Timer(CoCoS(flux_sampling.model), arrays)
        runs = [timer.run(seed, 40) for seed in seeds]
    box = timer.state.polytope.box
    is_free = np.asarray(timer.state.polytope.is_free)
    ours = [Run(np.asarray(box.values(run.draws))[..., is_free], run.seconds) for run in runs]

    def timed(draw: Callable[[], np.ndarray]) -> Run:
        began = time.process_time()
        draws = np.reshape(draw(), (1, -1, len(lower)))
        return Run(draws[..., is_free], time.process_time() - began)

    def optgp(seed: int) -> Run:
        sampler = cobra.sampling.OptGPSampler(network, processes=1, seed=seed + 1)
        return timed(partial(sampler.sample, 3000))

    walls = np.vstack([np.eye(len(lower)), -np.eye(len(lower))]), np.r_[upper, -lower]
    problem = hopsy.Problem(*walls)
    problem = hopsy.add_equality_constraints(problem, stoichiometry, np.zeros(len(stoichiometry)))
    problem = hopsy.round(problem)

    def by_hopsy(proposal: type, thinning: int, seed: int) -> Run:
        centre, rng = hopsy.compute_chebyshev_center(problem), hopsy.RandomNumberGenerator(seed)
        chain = hopsy.MarkovChain(problem, proposal, starting_point=centre)
        hopsy.sample(chain, rng, 500, thinning)
        return timed(lambda: hopsy.sample(chain, rng, 20_000, thinning)[1])

    peers = {
        "cobra's OptGP": optgp,
        "hopsy's hit-and-run": partial(by_hopsy, hopsy.UniformCoordinateHitAndRunProposal, 200),
        "hopsy's billiard walk": partial(by_hopsy, hopsy.BilliardWalkProposal, 50),
    }
    work, rates = "E. coli core", np.array([run.rate for run in ours])
    yield Measurement(work, "effective draws per second", rates)
    for name, peer in peers.items():
        theirs = [peer(seed) for seed in seeds]
        yield Measurement(work, f"× {name}", rates / [run.rate for run in theirs])
    gaps = [
        np.max(np.abs(a.draws.mean((0, 1)) - b.draws.mean((0, 1))) / b.draws.std((0, 1)))
        for a, b in zip(ours, theirs, strict=True)
    ]
    yield Measurement(work, "largest gap from hopsy's means, in standard deviations", gaps)


def table(seeds: Sequence[int]) -> Iterator[Measurement]:
    """30 × 30 positive cells with both margins given. It takes one seed."""
    cells = np.random.default_rng(0).gamma(2, size=(30, 30))

    def model(prior: dist.Distribution) -> None:
        x = numpyro.sample("x", prior.expand([30, 30]).to_event(2))
        constraint("rows", x.sum(axis=1), obs=cells.sum(axis=1))
        constraint("columns", x.sum(axis=0), obs=cells.sum(axis=0))

    for prior in (dist.Exponential(), dist.Gamma(2.0), dist.LogNormal()):
        work, timer = f"A 30 × 30 table, {type(prior).__name__}", Timer(CoCoS(model), (prior,))
        began = time.process_time()
        with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
            run = timer.run(seeds[0], 2)
        seconds = time.process_time() - began - run.start_seconds
        yield Measurement(work, "seconds for 500 + 1,000 iterations", [seconds])
        yield Measurement(work, "seconds of set-up and compilation", [run.start_seconds])
        yield Measurement(work, "effective draws", [run.ess])
