"""What `proposal="auto"` and `"atlas"` do with a problem, decided before its chains begin.

Costs are counts of solves, and the key is fixed, so one model on one data set gets one plan.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer import mass
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import MIN_WARMUP, Plan, Reason
from numpyro_coarea.infer.planning import lifting
from numpyro_coarea.infer.planning.charting import (
    FORCED_ROWS,
    NEARLY_NORMAL,
    jumping_through,
    local_plan,
    require_chart_limits,
)
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.planning.loose_series import is_loosely_read
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.infer.search.fields import fits_charts
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.atlas.reuse import Precedent
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.laplace.derivatives import FEW_COORDINATES
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error

_DENSE_WARMUP = 100
_LOW_INEFFICIENCY = 6.0  # proposals
_MANY_LATENTS, _FEW_SEEDS = 256, 4
_USUAL_WARMUP = 200  # iterations; set-up on an outside solver is in proportion


class Means(NamedTuple):
    """What the fitting of charts may spend, and what it may begin from."""

    effort: float
    precedent: Precedent | None = None


def unchosen(
    prepared: Prepared, options: Options, num_warmup: float, is_block: bool
) -> Choice | None:
    """Local moves alone, if they were asked for or there is nothing to choose from."""
    is_auto = options.proposal == "auto"
    reasons = {
        Reason.ASKED_FOR: not options.is_chosen,
        Reason.GIBBS: is_block,
        Reason.NOT_ADAPTED: is_auto and not (options.adapt_step_size and options.adapt_mass_matrix),
        Reason.SHORT_WARMUP: is_auto and num_warmup < MIN_WARMUP and not _is_large(prepared),
    }
    for reason in filter(reasons.get, reasons):
        return Choice(Plan("nuts" if is_auto else options.proposal), prepared.first_scale, reason)
    return None


def with_dense_blocks(
    choice: Choice, prepared: Prepared, options: Options, num_warmup: int
) -> Choice:
    """Charts are tied to a diagonal mass, and hold the correlations themselves."""
    if choice.batch_size or choice.plan.is_billiard:
        return choice
    prepared = prepared.unlifted() if choice.plan.unlifted else prepared
    blocks = mass.given_blocks(prepared.table, options.dense_mass)
    is_left = options.dense_mass is None and options.inverse_mass_matrix is None
    is_learnt = options.adapt_mass_matrix and num_warmup >= _DENSE_WARMUP
    if options.proposal == "auto" and is_left and is_learnt:
        surface = choice.plan.surface(prepared.table, prepared.surface)
        blocks = mass.few_shared(prepared.table, surface.layout)
    return choice._replace(plan=replace(choice.plan, dense=blocks))


def with_slope(choice: Choice, prepared: Prepared, options: Options, is_block: bool) -> Choice:
    """Without it, the force on an unknown amplitude would be so wrong as to freeze the chain."""
    plan = choice.plan
    if is_block or plan.is_billiard or options.proposal == "random_walk" or choice.num_basins > 1:
        return choice
    if plan.unlifted or plan.combinations or choice.slope is not None:
        return choice
    return choice._replace(slope=prepared.mode_search.field.frozen_slope)


def effort_of(prepared: Prepared, num_warmup: int) -> float:
    """The share of its usual proposals and products that set-up may spend."""
    return float(np.clip(num_warmup / _USUAL_WARMUP, 0.25, 4)) if prepared.solvers else 1.0


def choose(prepared: Prepared, options: Options, is_searched: bool, means: Means) -> Choice:
    """Unless other basins may be searched for, the start is the only seed."""
    if _should_reflect(prepared, options):
        plan = Plan("billiard", walls=prepared.walls)
        return Choice(plan, prepared.surface.scale, Reason.FLAT)
    if isinstance(prepared, PreparedSeries):
        return _for_series(prepared)
    mode_search = prepared.mode_search
    if not (is_searched and options.proposal == "auto" and mode_search.ambiguity):
        return _on_surface(prepared, options, is_searched, means, among_roots=False)
    choice = _on_surface(prepared, options, is_searched, means, among_roots=True)
    if mode_search.is_product:  # every draw needs the step, whatever charts add
        has_short_moves = options.may_stop_early and not mode_search.ambiguity.is_shared.any()
        plan = replace(choice.plan, local="nuts", among_roots=True, has_short_moves=has_short_moves)
        plan = replace(plan, is_low_budget=False)
        return choice._replace(plan=plan, inefficiency=np.inf)
    # A sweep solves hundreds of times, which is too costly for a model whose charts do as well.
    is_cheap = prepared.evaluator.traits.is_worth_batching
    is_charted = choice.batch_size and choice.cost < np.inf
    return choice._replace(plan=replace(choice.plan, among_roots=is_cheap or not is_charted))


def _on_surface(
    prepared: Prepared, options: Options, is_searched: bool, means: Means, *, among_roots: bool
) -> Choice:
    """Which sites to lift, and whether to jump."""
    table, mode_search, start = prepared.table, prepared.mode_search, prepared.start[None]
    seeds = cache(lambda: mode_search.seeds(among_roots=among_roots) if is_searched else start)
    is_forced, ways = options.proposal == "atlas", [lifting.all_lifted(prepared)]
    field = mode_search.field
    if field.is_field and len(seeds()) and (mode := field.mode_near(seeds()[0])):
        ways = [lifting.informed_lifting(prepared, mode)]
    elif not table.is_slack.all():
        positions = mode_search.typical_positions(among_roots=among_roots) if is_searched else start
        cheapest = lifting.cheapest_lifting(prepared, positions)
        ways = [cheapest, *ways] if cheapest.unlifted else ways
    local = Choice(local_plan(prepared, ways[0]), ways[0].scale, cost=ways[0].cost)
    if among_roots and not len(seeds()):
        return local._replace(reason=Reason.PRODUCT)
    if options.dense_mass and len(seeds()) < 2:
        return local._replace(reason=Reason.DENSE)
    found: list[Choice] = []
    reason = Reason.TOO_LARGE
    for way in ways:
        plan = local_plan(prepared, way)
        surface = plan.surface(table, prepared.surface)
        if not fits_charts(surface, FORCED_ROWS if is_forced else FEW_ROWS):
            continue
        if found and (surface.num_rows > FEW_ROWS or found[0].inefficiency <= NEARLY_NORMAL):
            break
        try:
            with catching_solver_errors(), np.errstate(all="ignore"):
                found.append(_charted(prepared, plan, way.scale, seeds(), is_forced, means))
        except SolverRaised as error:
            if is_forced:
                raise solver_error(table.site_names(), error) from error
            reason = Reason.SOLVER_ERRORS
        except np.linalg.LinAlgError as error:
            reason = Reason.NO_CHART
            if is_forced:
                message = f"{table.site_names()}: {reason.text} ({error}). Use proposal='auto'."
                raise ConstraintError(message) from error
    if not found:
        if is_forced:
            require_chart_limits(prepared.table, prepared.surface)
        return local._replace(reason=reason)
    best = min(found, key=_likely_cost)
    is_paying = best.cost < local.cost and not options.dense_mass
    if not (is_paying or is_forced or _has_branches(prepared, best)):
        reason = Reason.DENSE if options.dense_mass else Reason.NOT_PAYING
        return local._replace(reason=reason, slope=found[0].slope if len(ways) == 1 else None)
    # Short trajectories will do where jumps do most of the mixing.
    plan = best.plan
    is_carried = is_paying and best.inefficiency < _LOW_INEFFICIENCY and not plan.has_long_tails
    # Beyond a fold, each rejection would waste a whole batch of jumps. NUTS seldom rejects.
    is_carried &= not (plan.is_low_budget and best.is_folded_field)
    kind = "hmc" if (is_carried or plan.has_short_moves) and options.may_stop_early else "nuts"
    reason = Reason.ASKED_FOR if is_forced else Reason.PAYING if is_paying else Reason.BRANCHES
    plan = replace(plan, local=kind, has_short_moves=plan.has_short_moves and kind == "hmc")
    return best._replace(plan=plan, reason=reason)


def _charted(
    prepared: Prepared,
    plan: Plan,
    scale: np.ndarray,
    seeds: np.ndarray,
    is_forced: bool,
    means: Means,
) -> Choice:
    """A field's charts are costly. Of many doubtful basins, the heaviest is tried first."""

    def through(seeds: np.ndarray) -> Choice:
        key = jax.random.key(0)
        return jumping_through(key, prepared, plan, scale, seeds, is_forced, **means._asdict())[0]

    is_expensive = len(seeds) > _FEW_SEEDS and _is_large(prepared) and not is_forced
    is_doubtful = is_expensive and prepared.mode_search.num_sure_basins < 2
    if is_doubtful and (heaviest := through(seeds[:1])).cost == np.inf:
        return heaviest
    return through(seeds)


def _should_reflect(prepared: Prepared, options: Options) -> bool:
    """Many small groups of latents cost linear time on the surface, but not in a polytope."""
    layout, polytope = prepared.surface.layout, prepared.polytope
    has_mass = options.dense_mass or options.inverse_mass_matrix is not None
    if polytope is None or options.proposal != "auto" or has_mass or prepared.table.is_series:
        return False
    if not isinstance(layout, SparseLayout) or layout.core.is_banded or len(layout.shared_rows):
        return True
    return len(polytope.slope) <= _MANY_LATENTS


def _for_series(prepared: PreparedSeries) -> Choice:
    if not is_loosely_read(prepared):
        return Choice(Plan("nuts"), prepared.first_scale, Reason.SERIES)
    whole, may_throw = prepared.unlifted(), prepared.evaluator.traits.has_callbacks
    names = tuple(sorted(site.name for site in whole.table.lifted))
    return Choice(Plan("nuts", names, may_throw=may_throw), whole.surface.scale, Reason.TOO_LARGE)


def _has_branches(prepared: Prepared, choice: Choice) -> bool:
    is_usable = choice.cost < np.inf
    return choice.num_basins > 1 and (is_usable or prepared.mode_search.num_sure_basins > 1)


def _likely_cost(choice: Choice) -> float:
    """Unlifted charts that fit only fairly lie along a curved ridge, and miss its thin ends."""
    return choice.cost * (3 if choice.plan.unlifted else 1)


def _is_large(prepared: Prepared) -> bool:
    """Such a model's local moves are so costly that charts pay in the shortest run."""
    return prepared.table.num_latents > FEW_COORDINATES and prepared.mode_search.field.is_field
