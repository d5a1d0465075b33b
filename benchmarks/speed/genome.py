"""Flux sampling at the scale of a genome: a first run through `MCMC`, and hopsy beside it."""

import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from benchmarks.speed.rates import Measurement, Run, in_a_new_process, peak_memory
from numpyro_coarea import CoCoS, ConstraintWarning, diagnose

_NUM_WARMUP, _NUM_DRAWS = 200, 1000
_PEER_DRAWS, _PEER_THINNING = 1000, 75_000


class _Ours(NamedTuple):
    run: Run
    memory: int
    seconds_to_diagnose: float
    num_findings: int
    polytope: Any


class _Clocked(CoCoS):
    """The progress bar asks for its text once each iteration has ended."""

    times: list[float]

    def get_diagnostics_str(self, state: Any) -> str:
        text = super().get_diagnostics_str(state)
        self.times.append(time.process_time())
        return text


def genome(seeds: Sequence[int]) -> Iterator[Measurement]:
    """iJO1366 as cobra ships it. It takes one seed."""
    work, ours = "iJO1366", in_a_new_process(_ours, seeds[0])
    # The rows leave some fluxes a single value, which has only rounding to show.
    moves = np.linalg.norm(ours.polytope.axes, axis=1) > 1e-11
    run = ours.run._replace(draws=ours.run.draws[..., moves])
    yield Measurement(work, "seconds to the first draw", [run.start_seconds])
    yield Measurement(work, "peak memory, GB", [ours.memory / 1e9])
    yield Measurement(work, "seconds for `diagnose`", [ours.seconds_to_diagnose])
    yield Measurement(work, "findings of `diagnose`", [ours.num_findings])
    yield Measurement(work, "effective draws per second", [run.rate])
    theirs = _hopsy(ours.polytope, moves, seeds[0])
    yield Measurement(work, "× hopsy's hit-and-run", [run.rate / theirs.rate])
    both = run.draws, theirs.draws
    # One variance for both, since a skewed flux's own estimate falls with its mean.
    variances = np.concatenate(both, axis=1).var((0, 1))
    errors = np.sqrt(variances * sum(1 / effective_sample_size(each) for each in both))
    gaps = np.abs(np.subtract(*(each.mean((0, 1)) for each in both))) / errors
    subject = f"from hopsy's {len(gaps):,} means, in standard errors"
    yield Measurement(work, f"largest gap {subject}", [gaps.max()])
    yield Measurement(work, "their root mean square", [np.sqrt(np.mean(gaps**2))])


def _ours(seed: int) -> _Ours:
    from examples import flux_sampling

    arrays = flux_sampling.arrays_of(flux_sampling.shipped_network("iJO1366"))
    kernel = _Clocked(flux_sampling.model)
    kernel.times, began = [], time.process_time()
    mcmc = MCMC(kernel, num_warmup=_NUM_WARMUP, num_samples=_NUM_DRAWS)
    mcmc.progress_bar = True  # the environment may have turned it off
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        mcmc.run(jax.random.key(seed), *arrays)
    first, last = kernel.times[-_NUM_DRAWS], kernel.times[-1]
    run = Run(np.asarray(mcmc.get_samples(True)["flux"]), last - first, first - began)
    began = time.process_time()
    diagnosis = diagnose(mcmc)
    print(*diagnosis.findings, sep="\n")
    seconds, polytope = time.process_time() - began, jax.device_get(mcmc.last_state.polytope)
    return _Ours(run, peak_memory(), seconds, len(diagnosis.findings), polytope)


def _hopsy(polytope: Any, moves: np.ndarray, seed: int) -> Run:
    """On our rounded polytope, which spares it a reduction and a rounding of its own."""
    import hopsy

    box, centre = polytope.box, polytope.centre
    rooms = np.r_[centre - box.lower, box.upper - centre][polytope.walls] / polytope.lengths
    problem, rng = hopsy.Problem(-polytope.normals, rooms), hopsy.RandomNumberGenerator(seed)
    proposal, origin = hopsy.UniformCoordinateHitAndRunProposal, np.zeros(len(polytope.slope))
    chain = hopsy.MarkovChain(problem, proposal, starting_point=origin)
    hopsy.sample(chain, rng, _PEER_DRAWS // 10, _PEER_THINNING)
    began = time.process_time()
    draws = hopsy.sample(chain, rng, _PEER_DRAWS, _PEER_THINNING)[1]
    seconds, fluxes = time.process_time() - began, (centre + draws @ polytope.axes.T)[..., moves]
    assert np.all((box.lower[moves] < fluxes) & (fluxes < box.upper[moves]))
    return Run(fluxes, seconds)
