"""`diagnose`: can this run be trusted, and if not, what should be done about it."""

import textwrap
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from numpyro.infer import MCMC

from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea.diagnostics import findings
from numpyro_coarea.diagnostics.blocks import Block, path_to_block
from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.kinks import kinked_rows
from numpyro_coarea.diagnostics.missed_modes import MissedModes, find_missed_modes
from numpyro_coarea.diagnostics.moves import Moves, moves_of
from numpyro_coarea.diagnostics.rechecks import rechecked
from numpyro_coarea.diagnostics.replay import Replay, SiteSummary, by_pieces, replay
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.infer.run import Run, run_of
from numpyro_coarea.infer.smc.sampler import CoCoSMC
from numpyro_coarea.manifold.failures import Failure

_REJECTIONS = "Failed projections and reverse checks are ordinary rejections, and not divergences."
_SENSITIVE = (
    "A loop magnifies rounding error, so running the model again at a draw, as Predictive and "
    "ArviZ's log likelihood do, gives another path. The deterministic sites in get_samples() are "
    "right."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` returns. Print it to read it.

    Attributes:
        findings: what is wrong, each with a `kind`, a `message`, an `effect` and a `next_step`.
        sites: for each constraint site, its `max_residual` and, if it is lifted, its `misfit`.
        failures: the share of iterations after warm-up that ended early, by cause.
        r_hat: the largest rank-normalised split R-hat over the latents. Particles have none.
        ess: their smallest bulk effective sample size, or the effective number of ancestors. In a
            large site, one under 100 may be replaced by the sum of those of the half chains.
        coarea_spread: the ratio of the 95% to the 5% quantile of √det G within a chain.
            `Gibbs` does not record it, so there it is NaN.
        moves: which moves the chains made and why, with the health of their `jumps`.
        is_sensitive: whether a loop magnifies rounding so much that running the model again at a
            draw misses the readings. `sites` then describes each chain's last draw, by pieces.
        calls: what each solver outside JAX has been asked to do, this report's own calls included.
        is_scouted: whether this report made a search of its own, for modes that the run may
            have missed. It makes none for chains that already fail a check.
        pinned: the entries whose ends are equal, or that the linear rows force onto a bound, such
            as "'flux'[3]".
    """

    findings: tuple[Finding, ...]
    sites: dict[str, SiteSummary]
    failures: dict[str, float]
    r_hat: float
    ess: float
    coarea_spread: float
    moves: Moves | None = None
    is_sensitive: bool = False
    calls: tuple[Calls, ...] = ()
    is_scouted: bool = False
    pinned: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __repr__(self) -> str:
        lines = ["No problems found." if self.ok else f"Problems found: {len(self.findings)}."]
        for finding in self.findings:
            for label, text in (
                ("* ", finding.message),
                ("  Effect: ", finding.effect),
                ("  What to do: ", finding.next_step),
            ):
                lines += textwrap.wrap(text, 96, initial_indent=label, subsequent_indent="  ")
        lines += ["", *(f"Site '{name}': {summary}" for name, summary in self.sites.items())]
        if self.pinned:
            lines += textwrap.wrap(f"Pinned to a bound: {', '.join(self.pinned)}.", 96)
        shares = ", ".join(f"{cause} {share:.1%}" for cause, share in self.failures.items())
        r_hat = "" if np.isnan(self.r_hat) else f", largest R-hat {self.r_hat:.3f}"
        lines.append(f"Effective sample size (ESS) {self.ess:.0f}{r_hat}.")
        if not (is_block := np.isnan(self.coarea_spread)):
            spread = f"{self.coarea_spread:.3g}-fold"
            lines.append(f"The co-area (Jacobian) factor varies {spread}. The draws include it.")
        lines.append(f"Trajectories ended early: {shares}.")
        if self.failures["projection"] or self.failures["reverse"]:
            lines.append(_REJECTIONS)
        if self.failures["non_finite"] > 0.01:
            lines.append("The posterior is taken to be zero where the model is not finite.")
        if self.is_sensitive:
            lines += textwrap.wrap(_SENSITIVE, 96)
        for calls in self.calls:
            lines += textwrap.wrap(_of_solver(calls), 96)
        if self.moves is not None and self.moves.local == "billiard":
            lines.append("The posterior has one mode, so no other was looked for.")
        elif not self.is_scouted and self.moves is not None:
            advice = " diagnose(mcmc, scout=True) does that." * (self.ok and not is_block)
            lines.append(f"No other mode was looked for.{advice}")
        if self.moves is not None:
            lines += ["", str(self.moves)]
        return "\n".join(lines)


@obeying_progress_bar
def diagnose(mcmc: MCMC | CoCoSMC, *, scout: bool | None = None) -> Report:
    """Check a finished run of `CoCoS`, of `CoCoSMC`, or of a `Gibbs` with CoCoS as a block.

    Args:
        mcmc: the run.
        scout: whether to look for modes that no chain visited, by fresh searches and short chains.
            By default it does, unless the model calls a solver outside JAX, or you gave initial
            values and it has a loop or a callback that might not end elsewhere. Under `Gibbs` it
            looks only for discrete values that the chains could not reach.

    Returns:
        A `Report`, with `ok` and the `findings`. Print it to read it.

    Raises:
        ConstraintError: if it is given another kind of run, or one with no draws.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> diagnose(mcmc).ok
        True
    """
    if isinstance(mcmc, CoCoSMC):
        return _diagnose_particles(mcmc)
    if path := path_to_block(getattr(mcmc, "sampler", None)):
        return _diagnose_block(run_of(mcmc), path)
    return diagnose_chains(finished(mcmc, "diagnose", " or has it as a block, or a CoCoSMC"), scout)


def diagnose_chains(run: Run, scout: bool | None) -> Report:
    state, prepared = run.last, run.prepared
    tolerance, resolution, counts = _over_chains(state)
    draws, is_sensitive = replay(prepared, run.samples), False
    resolution = resolution[: draws.table.num_latents]
    if isinstance(prepared, PreparedSeries) and not _fits(draws, prepared, tolerance):
        pieces = by_pieces(prepared, draws, state)
        if is_sensitive := _fits(pieces, prepared, tolerance):
            draws = pieces
    failures, moves = _shares(counts), moves_of(state, run.sampler.options.proposal, prepared)
    log_det = np.asarray(run.fields["half_log_det"])

    # A solver may be expensive, or may not end away from a start that was chosen for it.
    is_spared = prepared.surface.is_costly or not prepared.may_search
    may_search = (not is_spared if scout is None else scout) and not state.plan.is_billiard
    missed: MissedModes | None = None
    found = findings.lost(draws)
    r_hat = ess = np.full(1, np.nan)
    if not found:
        r_hat, ess = _mixing(draws, resolution)
        unhealthy = [
            *findings.stuck(draws, run.settings.thinning, failures),
            *findings.divergent(draws, counts, moves, prepared, run.is_searched),
            *findings.heavy_weights(draws, moves),
            *findings.unmixed(draws, r_hat, ess),
        ]
        faults = [
            *findings.off_surface(draws, prepared, tolerance),
            *findings.imprecise(draws, tolerance),
            *findings.cut_short(draws, counts),
            *rechecked(prepared, draws, bool(scout)),
        ]
        is_curved = prepared.polytope is None  # linear rows neither cross nor have kinks
        singular = findings.singular(draws, log_det) if unhealthy and is_curved else []
        if may_search and not (unhealthy or faults):
            missed = find_missed_modes(run, draws, resolution, ess.min())
            unhealthy = findings.unvisited(draws, missed, run.sampler.options.proposal)
            unhealthy = unhealthy or findings.countless_roots(draws, run)
        rows = kinked_rows(prepared, _stillest(draws)) if unhealthy and is_curved else np.zeros(0)
        # Causes before symptoms: the data may fit on another branch.
        found = [*faults, *findings.kinked(prepared, rows), *singular, *unhealthy]
        found = sorted([*found, *findings.unfitted(draws)], key=lambda f: f.kind != "branches")
    mixing = float(r_hat.max()), float(ess.min())
    report = Report(
        tuple(found), draws.sites, failures, *mixing, _spread(log_det), moves, is_sensitive
    )
    return _with_set_up(replace(report, is_scouted=missed is not None), prepared)


def _over_chains(state: Any) -> tuple[float, np.ndarray, np.ndarray]:
    """The coarsest tolerance, the least spread that it resolves by latent, and the failures."""
    tolerance = float(np.max(state.point.tolerance))
    scale = np.sqrt(np.atleast_2d(state.adapt_state.inverse_mass_matrix).max(axis=0))
    return tolerance, 20 * tolerance * scale, np.atleast_2d(state.failure_counts).sum(axis=0)


def _diagnose_block(run: Run, path: tuple[int, ...]) -> Report:
    if run.state is None:
        raise ConstraintError("There are no draws for `diagnose`. Call `mcmc.run` first.")
    block = Block.of(run, path)
    state, prepared, draws, whole = block.state, block.prepared, block.draws, block.with_others
    tolerance, resolution, counts = _over_chains(state)
    r_hat, ess = _mixing(whole, np.pad(resolution, (0, whole.table.num_latents - len(resolution))))
    failures, moves = _shares(counts), moves_of(state, block.kernel._options.proposal, prepared)
    found = (
        *block.trapped(),
        *findings.off_surface(draws, prepared, tolerance),
        *findings.imprecise(draws, tolerance),
        *findings.cut_short(draws, counts),
        *rechecked(prepared, draws),
        *findings.stuck(draws, run.settings.thinning, failures),
        *findings.divergent(draws, counts, moves, prepared, is_searched=False),
        *findings.unmixed(whole, r_hat, ess),
        *findings.unfitted(draws),
    )
    report = Report(
        found, draws.sites, failures, float(r_hat.max()), float(ess.min()), np.nan, moves
    )
    return _with_set_up(report, prepared)


def _diagnose_particles(smc: CoCoSMC) -> Report:
    record, prepared = smc._finished(), smc._as_run().prepared
    draws = replay(prepared, smc.get_samples(group_by_chain=True))
    found = [
        *findings.off_surface(draws, prepared, record.tolerance),
        *findings.unfitted(draws),
        *findings.cut_short(draws, record.failure_counts),
        *findings.degenerate(draws, record),
        *rechecked(prepared, draws),
    ]
    failures, spread = _shares(record.failure_counts), _spread(record.half_log_det[None])
    report = Report(tuple(found), draws.sites, failures, np.nan, record.effective_ancestors, spread)
    return _with_set_up(report, prepared)


def _with_set_up(report: Report, prepared: Prepared) -> Report:
    calls = tuple(solver.calls for solver in prepared.solvers)
    places = sorted(prepared.table.pins.entries + prepared.table.pins.fixed)
    pinned = tuple(prepared.table.place_names([pin]) for pin in places)
    found = (*findings.solver_failed(calls), *report.findings)
    return replace(report, findings=found, calls=calls, pinned=pinned)


def _of_solver(calls: Calls) -> str:
    text = f"Solver '{calls.name}': {calls}."
    if calls.is_differenced:
        text += " Its Jacobians are finite differences: the posterior is exact only to their error."
    if calls.failures and not calls.rejections:
        text += f" It failed only during set-up, first in {calls.first_failure}."
    return text


def _fits(draws: Replay, prepared: Prepared, tolerance: float) -> bool:
    is_finite = all(np.isfinite(site.max_residual) for site in draws.sites.values())
    return is_finite and not (
        findings.off_surface(draws, prepared, tolerance) or findings.unfitted(draws)
    )


def _stillest(draws: Replay) -> np.ndarray:
    """The last draw of the chain that moved least often."""
    moves = np.any(np.diff(draws.latents, axis=1) != 0, axis=2).sum(axis=1)
    return draws.latents[moves.argmin(), -1]


def _shares(counts: np.ndarray) -> dict[str, float]:
    causes = (cause for cause in Failure if cause != Failure.NONE)
    return {cause.name.lower(): float(counts[cause] / max(counts.sum(), 1)) for cause in causes}


def _spread(half_log_det: np.ndarray) -> float:
    low, high = np.quantile(half_log_det, [0.05, 0.95], axis=1)
    with np.errstate(over="ignore"):
        return float(np.exp(np.median(high - low)))


def finished(mcmc: Any, subject: str, or_else: str = "") -> Run:
    if not isinstance(getattr(mcmc, "sampler", None), CoCoS):
        hint = " Open a file with `load` first." * isinstance(mcmc, str | PathLike)
        raise ConstraintError(
            f"`{subject}` takes an MCMC object whose kernel is CoCoS{or_else}.{hint}"
        )
    run = run_of(mcmc)
    if run.state is None or np.all(run.last.i <= run.last.adapt_state.schedule.num_warmup):
        raise ConstraintError(f"There are no draws for `{subject}`. Call `mcmc.run` first.")
    return run


def _mixing(draws: Replay, resolution: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and ESS of each latent. One that the constraint pins has only rounding to show."""
    import arviz as az
    import xarray as xr

    latents = draws.latents
    num_chains, num_draws, size = latents.shape
    is_free = np.ptp(latents, axis=(0, 1)) > resolution
    r_hat, ess = np.ones(size), np.full(size, float(num_chains * num_draws))
    if num_draws < 8 or not is_free.any():
        return r_hat * np.nan, ess * 0
    if num_chains == 1:  # ArviZ asks for two
        latents = latents[:, : num_draws // 2 * 2].reshape(2, -1, size)
    data: Any = xr.Dataset({"x": (("chain", "draw", "latent"), latents[..., is_free])})
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat[is_free], ess[is_free] = az.rhat(data)["x"].values, az.ess(data)["x"].values
    r_hat = np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf)
    return r_hat, findings.second_opinion(draws, r_hat, np.nan_to_num(ess))
