"""The charts of a prepared problem under one plan, and the schedule of jumps that they call for."""

from dataclasses import replace

import jax
import numpy as np
from jax import Array

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.plan import Plan, Reason
from numpyro_coarea.infer.planning import budget, lifting
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.planning.lifting import Lifting
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.search.fields import fits_charts
from numpyro_coarea.manifold.atlas.charts import covers, units
from numpyro_coarea.manifold.atlas.fitting import (
    FEW_UNSOLVED,
    MANY_DIMENSIONS,
    Fit,
    Fitter,
    first_order,
)
from numpyro_coarea.manifold.atlas.reuse import Precedent
from numpyro_coarea.manifold.laplace.derivatives import Derivatives
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.solver_errors import ignoring_solver_errors
from numpyro_coarea.model.table import SiteTable

FORCED_ROWS = 256
BATCH_SIZE, _PLAIN_BATCH = 32, 128  # proposals; with no rows, one is a single solve
NEARLY_NORMAL, _ROUGH, _MAX_FOR_LOW_BUDGET = 2.5, 4, 16  # proposals for an effective draw
_SMOOTH = 3  # the inefficiency that would call for no correlation between proposals
_LONG_TAILS, _HEAVY_TAILS = 4.5, 8.0  # kurtosis, which is 3 for a normal
_LONGEST_BATCH, _LONGEST_IF_SPLIT = 128, 64  # proposals, on a low budget
_BATCH_ROWS, _BATCH_ENTRIES = 4096, 2**22  # of all a batch's Jacobians, and of all its positions
_NUM_STARTS, _NUM_TRIES = 32, 4


def require_chart_limits(
    table: SiteTable,
    surface: Surface,
    subject: str = "proposal='atlas'",
    remedy: str = "Use proposal='auto', which then makes local moves",
) -> None:
    if not fits_charts(surface, FORCED_ROWS):
        raise ConstraintError(
            f"{table.site_names()}: {subject} needs charts, and the model has "
            f"{surface.num_rows:,} rows. Charts take at most {FORCED_ROWS} if they are bounds, "
            f"have few latents each, or far outnumber the latents. {remedy}."
        )


def fitter_for(prepared: Prepared, is_reused: bool = False) -> Fitter:
    is_batched = prepared.surface.has_workers or prepared.evaluator.traits.is_worth_batching
    return Fitter(is_batched, is_reused)


def local_plan(prepared: Prepared, way: Lifting | Plan) -> Plan:
    has_likelihood = bool(way.unlifted or way.combinations)
    may_throw = has_likelihood and prepared.evaluator.traits.has_callbacks
    return Plan("nuts", way.unlifted, may_throw=may_throw, combinations=way.combinations)


def placed_modes(prepared: Prepared, plan: Plan, scale: AnyArray, seeds: AnyArray) -> list[Mode]:
    """Those of the seeds, on the plan's surface at this scale."""
    surface = plan.surface(prepared.table, prepared.surface)

    def placed(position: np.ndarray) -> np.ndarray:
        return surface.rescaled(plan.position(prepared.table, position), scale)

    modes = prepared.mode_search.modes(seeds)
    return [mode._replace(position=placed(mode.position)) for mode in modes]


def jumping_through(
    key: Array,
    prepared: Prepared,
    plan: Plan,
    scale: AnyArray,
    seeds: AnyArray,
    is_forced: bool = False,
    guesses: np.ndarray | None = None,
    effort: float = 1.0,
    precedent: Precedent | None = None,
) -> tuple[Choice, Fit]:
    """Fit charts, and judge how many jumps a draw needs."""
    fitter, priors = fitter_for(prepared, guesses is not None), prepared.mode_search.field.priors
    surface = replace(plan.surface(prepared.table, prepared.surface), scale=scale)
    modes = placed_modes(prepared, plan, scale, seeds)
    plan = replace(plan, is_batched=fitter.is_batched)
    fit = fitter.fit(
        key,
        surface,
        modes,
        may_give_up=not is_forced,
        guesses=guesses,
        priors=priors,
        effort=effort,
        precedent=precedent,
    )
    is_cheap = fitter.is_batched and not (surface.num_rows or surface.is_costly)
    batch_size = _PLAIN_BATCH if is_cheap and fit.inefficiency > NEARLY_NORMAL else BATCH_SIZE
    is_usable = fit.inefficiency < batch_size
    cost = fit.inefficiency * _proposal_cost(surface, fit.solves) if is_usable else np.inf
    inefficiency = max(fit.inefficiency, 4) if fit.unsolved > FEW_UNSOLVED else fit.inefficiency
    # No chart reaches the end of a long tail, so NUTS must go there: at every draw, if it is heavy.
    if fit.kurtosis > _LONG_TAILS:
        plan = replace(plan, has_long_tails=True)
        least = 1.5 * batch_size / (1 if fit.kurtosis > _HEAVY_TAILS else 4)
        inefficiency = max(inefficiency, least)
    choice = Choice(
        plan, scale, Reason.ASKED_FOR, cost, fit.atlas, batch_size, inefficiency, fit.num_basins
    )
    if not surface.modes.curvature and surface.num_rows:
        choice = choice._replace(slope=fit.slope)
    if fit.sample is not None and fit.sample.weights.any():
        drawn = fit.sample.resampled(key, _NUM_STARTS)
        choice = choice._replace(starts=_on_prepared_surface(prepared, choice, drawn))
    if prepared.solvers:
        derivatives = Derivatives(first_order(surface), priors)
        calls = budget.proposal_cost(prepared.solvers, derivatives, modes[0].position, fit.solves)
        choice = choice._replace(proposal=calls)
    # In JAX, only where the charts are too large to be refined, or too good to need it.
    is_large = surface.dimension > MANY_DIMENSIONS and fit.inefficiency < NEARLY_NORMAL
    is_unrefined = is_large or not fit.atlas.is_refitted
    is_low_budget = surface.is_costly or (not fitter.is_batched and is_unrefined)
    is_low_budget &= fit.inefficiency < _MAX_FOR_LOW_BUDGET and not plan.has_long_tails
    # Only local moves go beyond a fold, unless refitted charts do and solves are counted.
    is_low_budget &= not fit.is_folded or (fit.atlas.is_refitted and surface.is_costly)
    is_low_budget &= choice.starts is not None or fit.is_inherited
    return _on_low_budget(choice, fit, surface) if is_low_budget else choice, fit


def proposed_starts(prepared: Prepared, choice: Choice, words: AnyArray) -> np.ndarray | None:
    """A proposal from each chain's key, for charts that had no pilot. None if they keep failing."""
    assert choice.atlas is not None
    plan, fitter = choice.plan, replace(fitter_for(prepared), batch_size=1)
    surface = replace(plan.surface(prepared.table, prepared.surface), scale=choice.scale)
    safe = prepared.surface.rescaled(prepared.start, choice.scale)
    charted = choice.atlas, first_order(surface), plan.position(prepared.table, safe)

    def proposed(own: AnyArray) -> np.ndarray | None:
        key = jax.random.fold_in(jax.random.wrap_key_data(own, impl="threefry2x32"), 0)
        samples = (fitter.batches(key, *charted, np.array([turn])) for turn in range(_NUM_TRIES))
        return next((each.positions[0] for each in samples if each.weights.all()), None)

    with jax.core.eval_context(), ignoring_solver_errors():
        found = [proposed(own) for own in words]
        if all(each is not None for each in found):
            return _on_prepared_surface(prepared, choice, np.array(found))
    return None


def are_charted(choice: Choice, prepared: Prepared, positions: AnyArray) -> bool:
    """Whether the charts propose near each of these positions on the prepared surface."""
    if choice.atlas is None or is_traced(positions):
        return False
    positions = np.reshape(positions, (-1, len(prepared.start))) * units(prepared.surface)
    return bool(covers(choice.atlas, choice.plan.position(prepared.table, positions)).all())


def _on_prepared_surface(prepared: Prepared, choice: Choice, positions: np.ndarray) -> np.ndarray:
    lifted = choice.plan.lifted_position(prepared.table, positions)
    return replace(prepared.surface, scale=choice.scale).rescaled(lifted, prepared.surface.scale)


def _on_low_budget(choice: Choice, fit: Fit, surface: Surface) -> Choice:
    """Long batches, so that workers seldom wait on a local move. But only that leaves a fold."""
    most = min(_BATCH_ROWS // max(surface.num_rows, 1), _BATCH_ENTRIES // surface.num_latents)
    is_split = len(fit.atlas.depth) > 2 * fit.num_basins
    longest = _LONGEST_IF_SPLIT if is_split else _LONGEST_BATCH
    longest = BATCH_SIZE if choice.is_folded_field else longest
    batch_size = 1 << int(np.log2(np.clip(most, BATCH_SIZE, longest)))
    plan = replace(choice.plan, is_low_budget=True, has_short_moves=not fit.atlas.is_refitted)
    is_rough = fit.inefficiency > _ROUGH and not fit.atlas.is_refitted
    correlation = is_rough * float(1 - (_SMOOTH / fit.inefficiency) ** 0.5)
    choice = choice._replace(plan=plan, batch_size=batch_size, is_tuned=fit.is_inherited)
    return choice._replace(inefficiency=fit.inefficiency, correlation=correlation)


def _proposal_cost(surface: Surface, solves: float) -> float:
    """With a half more, for the local moves and for keeping whole draws."""
    if not surface.num_rows:
        return 4.0  # the charts' own work then counts
    return 1.5 * (solves + lifting.jacobian_cost(surface.num_rows, surface.num_latents))
