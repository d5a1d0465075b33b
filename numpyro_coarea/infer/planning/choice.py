"""What `proposal="auto"` and `"atlas"` do with a problem, decided before its chains begin.

Costs are counts of solves, and the key is fixed, so one model on one data set gets one plan.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer import mass
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import MIN_WARMUP, Plan, Reason
from numpyro_coarea.infer.planning import lifting
from numpyro_coarea.infer.planning.loose_series import is_loosely_read
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS, Atlas
from numpyro_coarea.manifold.atlas.fitting import Fit, Fitter
from numpyro_coarea.manifold.atlas.schedule import WIDE_BLOCK
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.throws import SolverThrew, catching_throws, throw_error

_DENSE_WARMUP = 100
# Coordinates and rows. Charts are dense, and each takes a determinant of the rows.
LIMITS, FORCED_LIMITS = (512, FEW_ROWS), (1024, 256)
_NEARLY_NORMAL, _SHORT_STAY = 2.5, 6.0  # proposals
_LONG_TAILS, _HEAVY_TAILS = 4.5, 8.0  # kurtosis, which is 3 for a normal
_MANY_LATENTS = 256
BLOCK, _PLAIN_BLOCK = 32, 128  # proposals; with no rows, one is a single solve


class Choice(NamedTuple):
    """A plan, with the numbers that its chains begin from."""

    plan: Plan
    scale: AnyArray  # of the latents
    reason: Reason = Reason.ASKED_FOR
    cost: float = np.nan  # of an effective draw, in solves
    atlas: Atlas | None = None
    block: int = 0
    stay: float = np.nan  # proposals for an effective draw
    num_basins: int = 1


def unchosen(
    prepared: Prepared, options: Options, num_warmup: int, is_block: bool
) -> Choice | None:
    """Local moves alone, if they were asked for or there is nothing to choose from."""
    is_auto = options.proposal == "auto"
    reasons = {
        Reason.ASKED_FOR: not options.is_chosen,
        Reason.GIBBS: is_block,
        Reason.NOT_ADAPTED: is_auto and not (options.adapt_step_size and options.adapt_mass_matrix),
        Reason.SHORT_WARMUP: is_auto and num_warmup < MIN_WARMUP,
    }
    for reason in filter(reasons.get, reasons):
        return Choice(Plan("nuts" if is_auto else options.proposal), prepared.first_scale, reason)
    return None


def with_dense_blocks(
    choice: Choice, prepared: Prepared, options: Options, num_warmup: int
) -> Choice:
    """Charts are tied to a diagonal mass, and hold the correlations themselves."""
    if choice.block or choice.plan.is_billiard:
        return choice
    prepared = prepared.unlifted() if choice.plan.unlifted else prepared
    blocks = mass.given_blocks(prepared.table, options.dense_mass)
    is_left = options.dense_mass is None and options.inverse_mass_matrix is None
    is_learnt = options.adapt_mass_matrix and num_warmup >= _DENSE_WARMUP
    if options.proposal == "auto" and is_left and is_learnt:
        surface = choice.plan.surface(prepared.table, prepared.surface)
        blocks = mass.few_shared(prepared.table, surface.layout)
    return choice._replace(plan=replace(choice.plan, dense=blocks))


def choose(prepared: Prepared, options: Options, is_searched: bool) -> Choice:
    """Unless other basins may be searched for, the start is the only seed."""
    if _should_reflect(prepared, options):
        plan = Plan("billiard", walls=prepared.walls)
        return Choice(plan, prepared.surface.scale, Reason.FLAT)
    if isinstance(prepared, PreparedSeries):
        return _for_series(prepared)
    survey = prepared.survey
    if not (is_searched and options.proposal == "auto" and survey.ambiguity):
        return _on_surface(prepared, options, is_searched, among_roots=False)
    choice = _on_surface(prepared, options, is_searched, among_roots=True)
    if survey.is_product:  # every draw needs the step, whatever charts add
        is_brief = options.may_stop_early and not survey.ambiguity.is_held.any()
        plan = replace(choice.plan, local="nuts", among_roots=True, is_brief=is_brief)
        return choice._replace(plan=plan, stay=np.inf)
    # A sweep solves hundreds of times, which is too dear for a model whose charts do as well.
    is_cheap, is_charted = (
        prepared.evaluator.traits.is_worth_batching,
        choice.block and choice.cost < np.inf,
    )
    return choice._replace(plan=replace(choice.plan, among_roots=is_cheap or not is_charted))


def _on_surface(
    prepared: Prepared, options: Options, is_searched: bool, *, among_roots: bool
) -> Choice:
    """Which sites to lift, and whether to jump."""
    table, survey, start = prepared.table, prepared.survey, prepared.start[None]
    is_forced, ways = options.proposal == "atlas", [lifting.all_lifted(prepared)]
    if not table.is_slack.all():
        positions = survey.typical_positions(among_roots=among_roots) if is_searched else start
        ways.insert(0, lifting.cheapest_lifting(prepared, positions))
    local = Choice(local_plan(prepared, ways[0].unlifted), ways[0].scale, cost=ways[0].cost)
    seeds = cache(lambda: survey.seeds(among_roots=among_roots) if is_searched else start)
    if among_roots and not len(seeds()):
        return local._replace(reason=Reason.PRODUCT)
    if options.dense_mass and len(seeds()) < 2:
        return local._replace(reason=Reason.DENSE)
    found: list[Choice] = []
    reason, limits = Reason.TOO_LARGE, FORCED_LIMITS if is_forced else LIMITS
    for way in ways if local.plan.unlifted else ways[:1]:
        plan = local_plan(prepared, way.unlifted)
        surface = plan.surface(table, prepared.surface)
        if not fits_charts(surface, limits):
            continue
        if found and (surface.num_rows > FEW_ROWS or found[0].stay <= _NEARLY_NORMAL):
            break
        try:
            with catching_throws(), np.errstate(all="ignore"):
                key = jax.random.key(0)
                found.append(jumping_through(key, prepared, plan, way.scale, seeds(), is_forced)[0])
        except SolverThrew as error:
            if is_forced:
                raise throw_error(table.site_names(), error) from error
            reason = Reason.THROWS
        except np.linalg.LinAlgError as error:
            reason = Reason.NO_CHART
            if is_forced:
                message = f"{table.site_names()}: {reason.text} ({error}). Use proposal='auto'."
                raise ConstraintError(message) from error
    if not found:
        if is_forced:
            require_chart_limits(prepared)
        return local._replace(reason=reason)
    best = min(found, key=_likely_cost)
    is_paying = best.cost < local.cost and not options.dense_mass
    if not (is_paying or is_forced or _has_branches(prepared, best)):
        return local._replace(reason=Reason.DENSE if options.dense_mass else Reason.NOT_PAYING)
    # Short trajectories will do where jumps carry the chain far.
    is_carried = is_paying and best.stay < _SHORT_STAY and not best.plan.has_long_tails
    kind = "hmc" if is_carried and options.may_stop_early else "nuts"
    reason = Reason.ASKED_FOR if is_forced else Reason.PAYING if is_paying else Reason.BRANCHES
    return best._replace(plan=replace(best.plan, local=kind), reason=reason)


def require_chart_limits(prepared: Prepared) -> None:
    if not fits_charts(prepared.surface, FORCED_LIMITS):
        table = prepared.table
        raise ConstraintError(
            f"{table.site_names()}: the model has {table.num_latents:,} latents and "
            f"{table.num_rows:,} rows, but charts take at most {FORCED_LIMITS[0]:,} "
            f"coordinates and {FORCED_LIMITS[1]} rows. Each lifted row adds a coordinate. Use "
            "proposal='auto', which then makes local moves."
        )


def fitter_for(prepared: Prepared, is_reused: bool = False) -> Fitter:
    is_batched = prepared.surface.has_workers or prepared.evaluator.traits.is_worth_batching
    return Fitter(is_batched, is_reused)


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
    return choice.num_basins > 1 and (choice.cost < np.inf or prepared.survey.num_sure_basins > 1)


def _likely_cost(choice: Choice) -> float:
    """Unlifted charts that fit only fairly lie along a curved ridge, and miss its thin ends."""
    return choice.cost * (3 if choice.plan.unlifted else 1)


def fits_charts(surface: Surface, limits: tuple[int, int] = LIMITS) -> bool:
    sizes = surface.num_latents + surface.num_lifted, surface.num_rows
    return not np.greater(sizes, limits).any()


def local_plan(prepared: Prepared, unlifted: tuple[str, ...]) -> Plan:
    may_throw = bool(unlifted) and prepared.evaluator.traits.has_callbacks
    return Plan("nuts", unlifted, may_throw=may_throw)


def jumping_through(
    key: Array,
    prepared: Prepared,
    plan: Plan,
    scale: AnyArray,
    seeds: AnyArray,
    is_forced: bool = False,
    guesses: np.ndarray | None = None,
) -> tuple[Choice, Fit]:
    """Fit charts, and judge how many jumps a draw needs."""
    fitter = fitter_for(prepared, is_reused=guesses is not None)
    surface = plan.surface(prepared.table, prepared.surface)
    plan = replace(plan, is_batched=fitter.is_batched)
    seeds = surface.rescaled(plan.position(prepared.table, seeds), scale)
    surface = replace(surface, scale=scale)
    fit = fitter.fit(key, surface, seeds, may_give_up=not is_forced, guesses=guesses)
    is_cheap = fitter.is_batched and not (surface.num_rows or surface.is_costly)
    block = _PLAIN_BLOCK if is_cheap and fit.stay > _NEARLY_NORMAL else BLOCK
    is_useful = fit.stay < block
    cost = fit.stay * _proposal_cost(surface, fit.solves) if is_useful else np.inf
    # Where solves fail there are folds, and corners beyond them that no weight has seen.
    stay = max(fit.stay, 4) if fit.unsolved > 0.02 else fit.stay
    # No chart reaches the end of a long tail, so NUTS must go there: at every draw, if it is heavy.
    if fit.kurtosis > _LONG_TAILS:
        plan = replace(plan, has_long_tails=True)
        stay = max(stay, 1.5 * block / (1 if fit.kurtosis > _HEAVY_TAILS else 4))
    elif surface.has_workers and is_useful:
        block = WIDE_BLOCK
    return Choice(plan, scale, Reason.ASKED_FOR, cost, fit.atlas, block, stay, fit.num_basins), fit


def _proposal_cost(surface: Surface, solves: float) -> float:
    """With a half more, for the local moves and for keeping whole draws."""
    if not surface.num_rows:
        return 4.0  # the charts' own work then counts
    return 1.5 * (solves + lifting.jacobian_cost(surface.num_rows, surface.num_latents))
