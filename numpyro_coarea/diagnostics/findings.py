"""The checks behind `diagnose`. Each says what is wrong, its effect, and what to do."""

from dataclasses import dataclass, field

import numpy as np
from numpyro.diagnostics import effective_sample_size
from scipy import stats

from numpyro_coarea._util.weights import MAX_PARETO_K
from numpyro_coarea.diagnostics.chains import MAX_R_HAT
from numpyro_coarea.diagnostics.missed_modes import UNFINISHED, MissedModes
from numpyro_coarea.diagnostics.moves import Moves
from numpyro_coarea.diagnostics.replay import Replay
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.infer.checks.refusals import precision_hint
from numpyro_coarea.infer.kernel import FROZEN_AFTER
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.run import Run
from numpyro_coarea.infer.smc.annealing import Record
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.laplace.derivatives import LARGE_SITE
from numpyro_coarea.manifold.roots.trials import MAX_KNOWN
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE

_MIN_ESS = 100
_MIN_ANCESTORS = 20
_MAX_UNSOLVED = 0.06
_BETTER_CHARTS = "Increase `num_warmup`, or compare with a run that has proposal='nuts'."
_RARE_SHARE = 0.005
_FALSE_ALARM_RATE = 1e-6  # of the test of a lifted site's fit
MAX_OUT_OF_REACH = 0.2
_SINGULAR_RANGE = 30.0  # of √det G
_WEIGH_MODES = (
    "Use CoCoSMC to weigh the modes, or rule all but one out with the prior. With the default "
    "proposal, a chain weighs those that the search finds. Separate branches of the solution are "
    "modes, and so are the two sides of a kink, or of an angle's cut at ±π."
)
_MISSING_MODES = "The draws describe only part of the posterior, and R-hat and ESS cannot show it."


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        kind: a short fixed name, such as "branches" or "r_hat".
        message: what is wrong.
        effect: what that does to the answer.
        next_step: what to do about it.
    """

    kind: str
    message: str
    effect: str = field(default="", kw_only=True)
    next_step: str

    def __str__(self) -> str:
        return " ".join(filter(None, (self.message, self.effect, self.next_step)))


def lost(draws: Replay) -> list[Finding]:
    chains = np.flatnonzero(np.isnan(draws.latents).any(axis=(1, 2))).tolist()
    if not chains:
        return []
    message = f"{draws.table.site_names()}: the draws of chains {chains} are NaN."
    effect = "Those chains left the constraints, and any summary that includes them is NaN."
    advice = "If the data changed after warm-up, set `mcmc.post_warmup_state = None` and run again."
    return [Finding("lost", message, advice + precision_hint(), effect=effect)]


def off_surface(draws: Replay, prepared: Prepared, tolerance: float) -> list[Finding]:
    messages = [
        f"Site '{name}' does not hold at the draws: a bound is passed by "
        f"{draws.sites[name].max_residual:.2g}."
        for name in draws.broken
    ]
    if len(rows := _violated_rows(draws, prepared, tolerance)):
        messages.append(
            f"Row {draws.table.row_names(rows)} does not hold at the draws: the residual reaches "
            f"{draws.largest_residuals[rows].max():.2g}."
        )
    advice = (
        "If the data have changed since the run or since its warm-up, set "
        "`mcmc.post_warmup_state = None` and run again."
    )
    effect = "They are not draws from the posterior for these data."
    return [Finding("off_surface", message, advice, effect=effect) for message in messages]


def _violated_rows(draws: Replay, prepared: Prepared, tolerance: float) -> np.ndarray:
    """A residual is judged against its row's slope, which may be far steeper at some draws."""
    table, latents = prepared.all_rows.table.own, np.concatenate(draws.latents)
    places = draws.table.hard_places
    tolerances = {row[:2]: row.tolerance for row in prepared.table.dropped}
    excess = draws.largest_residuals - [tolerances.get(place, 0) for place in places]
    sloped = set(table.hard_places)
    has_slope = np.array([place in sloped for place in places], bool)
    allowance, spread = max(1e-4, 100 * tolerance), latents.std(axis=0)

    def is_excessive(draw: int) -> np.ndarray:
        sizes = np.zeros(len(places))
        sizes[has_slope] = prepared.row_sizes_at(latents[draw], spread)[: table.num_hard]
        return ~(excess <= allowance * np.nan_to_num(sizes, posinf=0))

    is_violated = is_excessive(-1)
    while is_violated.any():
        row = is_violated.argmax()
        is_violated &= is_excessive(draws.worst_draws[row])
        if is_violated[row]:
            break
    return np.flatnonzero(is_violated)


def unfitted(draws: Replay) -> list[Finding]:
    advice = (
        "Rule out other modes that fit better, with several chains from the default initial values "
        "or with CoCoSMC. Then raise `noise`, infer it, or improve the model or its priors."
    )
    return [
        Finding(
            "misfit",
            f"Site '{name}': the data cannot be fitted at the stated noise. The residuals are "
            f"{site.misfit:.3g} times as large.",
            advice,
            effect="The posterior is too narrow, and may be centred in the wrong place.",
        )
        for name, site in draws.sites.items()
        if site.misfit is not None
        and site.misfit**2 * site.num_rows > stats.chi2.isf(_FALSE_ALARM_RATE, site.num_rows)
    ]


def imprecise(draws: Replay, tolerance: float) -> list[Finding]:
    if tolerance < 0.99 * COARSEST_TOLERANCE:
        return []
    message = (
        f"{draws.table.site_names()}: rounding error in the constraints is at least 1% of the "
        "latents' scale."
    )
    effect = "The draws meet the constraints only that closely, and may be biased by as much."
    advice = "Subtract large offsets from the latents, or tighten the solver's tolerances."
    return [Finding("precision", message, advice + precision_hint(), effect=effect)]


def singular(draws: Replay, half_log_det: np.ndarray) -> list[Finding]:
    """A wide range of √det G is normal for a PDE, so ask this only of a run that mixes poorly."""
    if not draws.table.num_hard or draws.table.num_lifted:
        return []
    fall = np.ptp(half_log_det, axis=1).max() / draws.table.num_hard
    if fall < np.log(_SINGULAR_RANGE):
        return []
    message = (
        f"{draws.table.site_names()}: the Jacobian is nearly singular at some draws. √det G falls "
        f"towards zero, by a factor of {np.exp(fall):.2g} for each row."
    )
    effect = (
        "The density is nearly infinite there, which traps chains. If two branches of the solution "
        "cross at that point, the posterior may be improper."
    )
    advice = "Condition on one branch at a time, keep the prior away from there, or add `noise`."
    return [Finding("singular", message, advice, effect=effect)]


def stuck(draws: Replay, thinning: int, failures: dict[str, float]) -> list[Finding]:
    has_moved = np.any(np.diff(draws.latents, axis=1) != 0, axis=2)
    waits = [np.diff(np.flatnonzero(np.r_[True, moves, True])).max() - 1 for moves in has_moved]
    # A long run meets a long wait by chance, so the wait must also be a real share of the run.
    limit = min(max(FROZEN_AFTER / thinning, has_moved.shape[1] / 100), has_moved.shape[1])
    chains = [chain for chain, wait in enumerate(waits) if wait >= max(limit, 1)]
    if not chains:
        return []
    message = (
        f"{draws.table.site_names()}: chains {chains} are stuck, for up to "
        f"{max(waits) * thinning} iterations in a row."
    )
    effect = "One point is repeated in the draws, so means and intervals are unreliable."
    advice = "Increase `num_warmup`, raise `target_accept_prob`, or lower a fixed `step_size`."
    if failures["non_finite"] > 0.2:
        advice = "The model often gives NaN there: make its solver more robust."
    return [Finding("stuck", message, advice + precision_hint(), effect=effect)]


def divergent(
    draws: Replay, counts: np.ndarray, moves: Moves, prepared: Prepared, is_searched: bool
) -> list[Finding]:
    """One step size cannot suit basins of different widths, which matters little to good jumps."""
    count, jumps = counts[Failure.DIVERGENCE], moves.jumps
    if not _is_frequent(count, moves.num_local):
        return []
    are_good = jumps and jumps.efficiency > 0.5 and jumps.out_of_reach < 0.05
    # The seeds cost a search, which a run that was spared one must never make.
    if are_good and is_searched and len(prepared.mode_search.seeds()) > 1:
        return []
    message = (
        f"{draws.table.site_names()}: there were {count} divergent transitions after warm-up, in "
        f"{moves.num_local} trajectories."
    )
    effect = "The chains may miss a sharply curved part of the posterior, which biases estimates."
    advice = (
        "Raise `target_accept_prob` (Stan's adapt_delta), or use a non-centred parameterisation "
        "for hierarchical priors."
    )
    return [Finding("divergences", message, advice, effect=effect)]


def heavy_weights(draws: Replay, moves: Moves) -> list[Finding]:
    """Only where jumps do most of the mixing: a local move at each iteration needs no charts."""
    jumps = moves.jumps
    if jumps is None or moves.num_local >= moves.num_iterations:
        return []
    # A fold that set-up missed: the chain may never have been beyond it, and so shows nothing.
    is_sparing = jumps.num_charts == 1 and moves.num_iterations > 16 * moves.num_local
    if is_sparing and jumps.unsolved > _MAX_UNSOLVED and draws.table.num_rows:
        message = (
            f"{draws.table.site_names()}: {jumps.unsolved:.0%} of the jumps (independence "
            "proposals) found no point that meets the constraints."
        )
        effect = (
            "The posterior may curve away from the one Gaussian approximation that proposes them, "
            "and HMC moves were too few to tell. That part would be missing from the draws."
        )
        return [Finding("charts", message, _BETTER_CHARTS, effect=effect)]
    is_heavy = jumps.pareto_k > MAX_PARETO_K and jumps.efficiency < 0.05
    if not (is_heavy or jumps.out_of_reach > MAX_OUT_OF_REACH):
        return []
    message = (
        f"{draws.table.site_names()}: the jumps (independence proposals) cover part of the "
        f"posterior poorly. Their importance weights have a Pareto k of {jumps.pareto_k:.2f}, "
        f"{jumps.out_of_reach:.0%} of the posterior is never proposed, and a chain stayed at one "
        f"point for {moves.longest_stay} iterations."
    )
    effect = "The tails are less certain than the effective sample size (ESS) suggests."
    return [Finding("charts", message, _BETTER_CHARTS, effect=effect)]


def cut_short(draws: Replay, counts: np.ndarray) -> list[Finding]:
    if not _is_frequent(count := counts[Failure.JACOBIAN], counts.sum()):
        return []
    message = (
        f"{draws.table.site_names()}: {count} of {counts.sum()} trajectories met a point where the "
        "value is finite but its Jacobian is NaN or singular."
    )
    effect = "The draws leave such points out, so part of the posterior may be missing."
    advice = (
        "A jnp.where does this when its unused branch is NaN: give that branch a safe input, as in "
        "jnp.sqrt(jnp.where(x > 0, x, 1))."
    )
    return [Finding("jacobian", message, advice, effect=effect)]


def solver_failed(calls: tuple[Calls, ...]) -> list[Finding]:
    advice = (
        "Make the solver more robust. If such inputs are impossible, rule them out in the prior."
    )
    return [
        Finding(
            "solver",
            f"The solver '{each.name}' failed at {each.rejections:,} proposals, which were "
            f"rejected. The first failure was in {each.first_failure}.",
            advice,
            effect="The posterior leaves out the region where it fails.",
        )
        for each in calls
        if each.rejections
    ]


def second_opinion(draws: Replay, r_hat: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """The ESS of each latent, with those of a large site that are too low by chance put right.

    Among a thousand latents, some have halves whose means differ by over three errors. ArviZ reads
    that as a correlation at every lag. Where R-hat allows the gap, the halves' own sizes are added.
    """
    sizes = [site.size for site in draws.table.latents]
    is_doubted = (np.repeat(sizes, sizes) >= LARGE_SITE) & (r_hat <= _r_hat_limits(draws))
    if not (is_doubted := is_doubted & (ess < _MIN_ESS) & (ess > 0)).any():
        return ess
    halves = np.array_split(stats.rankdata(draws.latents[..., is_doubted], axis=1), 2, axis=1)
    with np.errstate(all="ignore"):
        each = [np.clip(effective_sample_size(own[None]), 0, len(own)) for h in halves for own in h]
    found = ess.copy()
    found[is_doubted] = np.fmax(ess[is_doubted], np.sum(each, axis=0))
    return found


def unmixed(draws: Replay, r_hat: np.ndarray, ess: np.ndarray) -> list[Finding]:
    names, latents = draws.table, draws.latents
    is_high = r_hat > _r_hat_limits(draws)
    is_split = (_gaps(list(latents)) > 0) & (r_hat > MAX_R_HAT)
    found = []
    if is_split.any():
        message = (
            f"{names.site_names()}: the posterior is multimodal. The chains are in different "
            f"modes, and do not overlap in {names.latent_name(int(np.argmax(is_split)))}."
        )
        effect = "Each mode's share of the draws reflects the initial values, not its probability."
        found.append(Finding("branches", message, _WEIGH_MODES, effect=effect))
    elif is_high.any():
        worst = int(np.argmax(np.where(is_high, r_hat, 0)))
        parts = "chains" if len(latents) > 1 else "chain's two halves"
        message = (
            f"R-hat is {r_hat[worst]:.2f} for {names.latent_name(worst)}: the {parts} disagree."
        )
        effect = "The run has not converged, so means and intervals are unreliable."
        advice = (
            "Run more iterations. If that does not help, the posterior may have several modes, "
            "which CoCoSMC can weigh."
        )
        found.append(Finding("r_hat", message, advice, effect=effect))
    if ess.min() < _MIN_ESS and not is_split.any():
        name = names.latent_name(int(np.argmin(ess)))
        message = f"The bulk effective sample size (ESS) of {name} is only {int(ess.min())}."
        effect = "Its mean and quantiles have a large Monte Carlo error."
        advice = (
            f"Draw more samples, for an ESS of at least {_MIN_ESS}. If it is the scale of other "
            "latents, use a non-centred parameterisation: that scale times standard normals."
        )
        found.append(Finding("ess", message, advice, effect=effect))
    return found


def unvisited(draws: Replay, missed: MissedModes, proposal: str) -> list[Finding]:
    if missed.latent is None:
        return []
    cause, advice = "the posterior is multimodal, and the draws miss a mode", _WEIGH_MODES
    if missed.unfound > UNFINISHED:
        cause = (
            "the search for modes has not finished. It keeps finding new ones, so about "
            f"{min(missed.unfound, 0.99):.0%} of the posterior may lie in modes that no move visits"
        )
        advice = "Use CoCoSMC, which weighs modes with no search, and `diagnose` that."
        if proposal != "auto":
            advice = f"Try proposal='auto', which steps among the roots of small groups. {advice}"
    message = (
        f"{draws.table.site_names()}: {cause}. A short chain from other initial values stayed "
        f"apart from the draws in {draws.table.latent_name(missed.latent)}."
    )
    return [Finding("branches", message, advice, effect=_MISSING_MODES)]


def countless_roots(draws: Replay, run: Run) -> list[Finding]:
    if run.ambiguity is None or run.ambiguity.fit.is_finished:
        return []
    message = (
        f"{draws.table.site_names()}: the search for roots has not finished. A group of latents "
        f"has more than {MAX_KNOWN} modes, and the chains seldom or never visit the rest."
    )
    advice = "Narrow its prior, or use CoCoSMC, which needs no search."
    return [Finding("branches", message, advice, effect=_MISSING_MODES)]


def kinked(prepared: Prepared, rows: np.ndarray) -> list[Finding]:
    if not len(rows):
        return []
    message = (
        f"Row {prepared.all_rows.table.row_names(rows)} has a kink near the draws: its gradient "
        "is discontinuous, as at a tie in sort, max or a median, or at a corner of abs, clip, "
        "where or interp."
    )
    effect = "A chain seldom crosses a kink, so it may get stuck or miss the other side."
    advice = (
        "In place of sorting, sample the sorted values themselves, with an ordered support. Smooth "
        "a corner (logsumexp, softplus, a spline), or use CoCoSMC, which weighs the sides."
    )
    return [Finding("kink", message, advice, effect=effect)]


def degenerate(draws: Replay, record: Record) -> list[Finding]:
    """The ways in which a population of particles fails."""
    sites, found = draws.table.site_names(), []
    if record.smallest_ess_share < 0.1:
        message = (
            f"{sites}: the importance weights were degenerate at one stage, with an effective "
            f"sample size (ESS) of {record.smallest_ess_share:.1%} of the particles."
        )
        effect = "The draws and the evidence rest on few particles, and a mode may have been lost."
        advice = "Use more particles, or a prior under which the model seldom gives NaN."
        found.append(Finding("weights", message, advice, effect=effect))
    if record.effective_ancestors < _MIN_ANCESTORS:
        message = (
            f"{sites}: the particles descend from about {record.effective_ancestors:.0f} prior "
            "draws."
        )
        effect = "That is too few to estimate the probability of each mode, or the evidence."
        found.append(Finding("ancestors", message, "Raise `num_particles`.", effect=effect))
    if record.lost_share > 0.01 or not record.has_converged:
        message = (
            f"{sites}: {record.lost_share:.1%} of the particles could not be projected onto the "
            "constraints" + ("." if record.has_converged else ", and tempering did not converge.")
        )
        effect = "The draws and the evidence may give some parts of the posterior the wrong weight."
        advice = "The Jacobian may be singular, or two branches may nearly touch. Add `noise`."
        found.append(Finding("projection", message, advice + precision_hint(), effect=effect))
    return found


def _r_hat_limits(draws: Replay) -> np.ndarray:
    """R-hat − 1 is about χ² times a constant, so the largest of many is larger by chance.

    Each site answers for its own size, or a plate would excuse the parameter that it shares.
    """
    sizes = np.array([site.size for site in draws.table.latents])
    freedom = 2 * max(len(draws.latents), 2) - 1
    growth = stats.chi2.isf(0.01 / np.maximum(sizes, 1), freedom) / stats.chi2.isf(0.01, freedom)
    return np.repeat(1 + (MAX_R_HAT - 1) * growth, sizes)


def _is_frequent(count: int, total: int) -> bool:
    return count >= max(3, _RARE_SHARE * total)


def _gaps(chains: list[np.ndarray]) -> np.ndarray:
    """For each latent, the widest gap between the ranges of two stationary chains."""
    lows, highs = [], []
    for chain in chains:
        # Chains that drift apart slowly also fail to overlap, but they do not mix by themselves.
        first, second = (half.mean(axis=0) for half in np.array_split(chain, 2))
        has_moved = np.any(chain != chain[0])
        is_stationary = has_moved & (np.abs(first - second) <= chain.std(axis=0) / 2)
        low, high = np.quantile(chain, [0.01, 0.99], axis=0)
        lows.append(np.where(is_stationary, low, -np.inf))
        highs.append(np.where(is_stationary, high, np.inf))
    return np.max(lows, axis=0) - np.min(highs, axis=0)
