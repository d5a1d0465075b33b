"""What `proposal="auto"` and `"atlas"` do with a problem, decided before its chains begin.

Costs are counts of solves, and the key is fixed, so one model on one data set gets one plan.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.prepare import lifting, mass
from numpyro_coarea.infer.prepare.loose_series import is_loosely_read
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.infer.prepare.series import SeriesProblem
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS, Atlas
from numpyro_coarea.manifold.atlas.fitting import Fit
from numpyro_coarea.manifold.atlas.schedule import WIDE_BLOCK
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.throws import SolverThrew, catching_throws, throw_error

MIN_WARMUP, _DENSE_WARMUP = 50, 100
# Coordinates and rows. Charts are dense, and each takes a determinant of the rows.
LIMITS, FORCED_LIMITS = (512, FEW_ROWS), (1024, 256)
_NEARLY_NORMAL, _SHORT_STAY = 2.5, 6.0  # proposals
_LONG_TAILS, _HEAVY_TAILS = 4.5, 8.0  # kurtosis, which is 3 for a normal
_MANY_LATENTS = 256
_BLOCK, _PLAIN_BLOCK = 32, 128  # proposals; with no rows, one is a single solve

_PAYING = "they give an effective draw for fewer solves than local moves do"
_BRANCHES = "the search found several basins, which only jumps can weigh"
_NOT_PAYING = "local moves give an effective draw for fewer solves"
_TOO_LARGE = f"charts seldom pay past {LIMITS[0]} coordinates or {LIMITS[1]} rows"
_DENSE = "a dense mass matrix was asked for"
_SERIES = "the model has a long series, which is sampled by its shocks, in pieces"
_FLAT = "the rows are linear and the log density is quadratic, so paths can reflect off the bounds"
_THROWS = "the solver throws an error at some proposals"


class Choice(NamedTuple):
    plan: Plan
    scale: AnyArray  # of the latents, to begin with
    cost: float = np.nan  # of an effective draw, in solves
    atlas: Atlas | None = None
    block: int = 0
    stay: float = np.nan  # proposals for an effective draw
    num_basins: int = 1


def reason_not_to_choose(problem: Problem, options: Options, num_warmup: int) -> str | None:
    if options.proposal == "atlas":
        return None
    if not (options.adapt_step_size and options.adapt_mass_matrix):
        return "adaptation is switched off"
    if num_warmup < MIN_WARMUP:
        return f"there are fewer than {MIN_WARMUP} iterations of warm-up"
    return "the data are traced by an outer jit" if problem.request.is_traced else None


def with_dense_blocks(
    choice: Choice, problem: Problem, options: Options, num_warmup: int
) -> Choice:
    """Charts are tied to a diagonal mass, and hold the correlations themselves."""
    if choice.block or choice.plan.is_billiard:
        return choice
    problem = problem.unlifted() if choice.plan.unlifted else problem
    blocks = mass.given_blocks(problem.table, options.dense_mass)
    is_left = options.dense_mass is None and options.inverse_mass_matrix is None
    is_learnt = options.adapt_mass_matrix and num_warmup >= _DENSE_WARMUP
    if options.proposal == "auto" and is_left and is_learnt and not problem.request.is_traced:
        surface = choice.plan.surface(problem.table, problem.surface)
        blocks = mass.few_shared(problem.table, surface.layout)
    return choice._replace(plan=replace(choice.plan, dense=blocks))


def choose(problem: Problem, options: Options, is_searched: bool) -> Choice:
    """A start is often chosen because the solver hangs elsewhere, so it is the only seed."""
    if _should_reflect(problem, options):
        return Choice(Plan("billiard", reason=_FLAT), problem.surface.scale)
    if isinstance(problem, SeriesProblem):
        return _for_series(problem)
    is_forced, start = options.proposal == "atlas", problem.start[None]
    ways = [lifting.all_lifted(problem)]
    if not problem.table.is_slack.all() and not problem.request.is_traced:
        positions = problem.typical_positions if is_searched else start
        ways.insert(0, lifting.cheapest_lifting(problem, positions))
    local, reason = ways[0], _TOO_LARGE
    if options.dense_mass and not (is_searched and len(problem.seeds) > 1):
        return Choice(
            replace(local_plan(problem, local.unlifted), reason=_DENSE), local.scale, local.cost
        )
    found: list[Choice] = []
    limits = FORCED_LIMITS if is_forced else LIMITS
    for way in ways if local.unlifted else ways[:1]:
        plan = local_plan(problem, way.unlifted)
        surface = plan.surface(problem.table, problem.surface)
        if not fits_charts(surface, limits):
            continue
        if found and (surface.num_rows > FEW_ROWS or found[0].stay <= _NEARLY_NORMAL):
            break
        try:
            with catching_throws(), np.errstate(all="ignore"):
                seeds = problem.seeds if is_searched else start
                key = jax.random.key(0)
                found.append(jumping_through(key, problem, plan, way.scale, seeds, is_forced)[0])
        except SolverThrew as error:
            if is_forced:
                raise throw_error(problem.table.site_names(), error) from error
            reason = _THROWS
        except np.linalg.LinAlgError as error:
            reason = f"no chart could be fitted ({error})"
            if is_forced:
                message = f"{problem.table.site_names()}: {reason}. Use proposal='auto'."
                raise ConstraintError(message) from error
    if not found and is_forced:
        raise ConstraintError(
            f"{problem.table.site_names()}: the model has {problem.table.num_latents:,} latents "
            f"and {problem.table.num_rows:,} rows, but charts take at most {limits[0]:,} "
            f"coordinates and {limits[1]} rows. Each lifted row adds a coordinate. Use "
            "proposal='auto', which then makes local moves."
        )
    if found:
        best, reason = min(found, key=_likely_cost), _DENSE if options.dense_mass else _NOT_PAYING
        is_paying = best.cost < local.cost and not options.dense_mass
        if is_paying or is_forced or _has_branches(problem, best):
            # Short trajectories will do where jumps carry the chain far.
            is_carried = is_paying and best.stay < _SHORT_STAY and not best.plan.has_long_tails
            kind = "hmc" if is_carried and options.may_stop_early else "nuts"
            reason = Plan.reason if is_forced else _PAYING if is_paying else _BRANCHES
            return best._replace(plan=replace(best.plan, local=kind, reason=reason))
    return Choice(
        replace(local_plan(problem, local.unlifted), reason=reason), local.scale, local.cost
    )


def _should_reflect(problem: Problem, options: Options) -> bool:
    """Many small groups of latents cost linear time on the surface, but not in a polytope."""
    layout, polytope = problem.surface.layout, problem.polytope
    has_mass = options.dense_mass or options.inverse_mass_matrix is not None
    if polytope is None or options.proposal != "auto" or has_mass or problem.table.is_series:
        return False
    if not isinstance(layout, SparseLayout) or layout.core.is_banded or len(layout.shared_rows):
        return True
    return len(polytope.slope) <= _MANY_LATENTS


def _for_series(problem: SeriesProblem) -> Choice:
    if not is_loosely_read(problem):
        return Choice(Plan("nuts", reason=_SERIES), problem.first_scale)
    whole, may_throw = problem.unlifted(), problem.compiled.traits(problem.surface).has_callbacks
    names = tuple(sorted(site.name for site in whole.table.lifted))
    return Choice(Plan("nuts", names, may_throw=may_throw, reason=_TOO_LARGE), whole.surface.scale)


def _has_branches(problem: Problem, choice: Choice) -> bool:
    return choice.num_basins > 1 and (choice.cost < np.inf or problem.num_sure_basins > 1)


def _likely_cost(choice: Choice) -> float:
    """Unlifted charts that fit only fairly lie along a curved ridge, and miss its thin ends."""
    return choice.cost * (3 if choice.plan.unlifted else 1)


def fits_charts(surface: Surface, limits: tuple[int, int] = LIMITS) -> bool:
    sizes = surface.num_latents + surface.num_lifted, surface.num_rows
    return not np.greater(sizes, limits).any()


def local_plan(problem: Problem, unlifted: tuple[str, ...]) -> Plan:
    may_throw = bool(unlifted) and problem.compiled.traits(problem.surface).has_callbacks
    return Plan("nuts", unlifted, may_throw=may_throw)


def jumping_through(
    key: Array,
    problem: Problem,
    plan: Plan,
    scale: AnyArray,
    seeds: AnyArray,
    is_forced: bool = False,
    guesses: np.ndarray | None = None,
) -> tuple[Choice, Fit]:
    """Fit charts, and judge how many jumps a draw needs."""
    fitter = problem.compiled.fitter(problem.surface)
    surface = plan.surface(problem.table, problem.surface)
    plan = replace(plan, is_batched=fitter.is_batched)
    seeds = surface.rescaled(plan.position(problem.table, seeds), scale)
    surface = replace(surface, scale=scale)
    fit = fitter.fit(key, surface, seeds, may_give_up=not is_forced, guesses=guesses)
    is_cheap = fitter.is_batched and not (surface.num_rows or surface.is_costly)
    block = _PLAIN_BLOCK if is_cheap and fit.stay > _NEARLY_NORMAL else _BLOCK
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
    return Choice(plan, scale, cost, fit.atlas, block, stay, fit.num_basins), fit


def _proposal_cost(surface: Surface, solves: float) -> float:
    """With a half more, for the local moves and for keeping whole draws."""
    if not surface.num_rows:
        return 4.0  # the charts' own work then counts
    return 1.5 * (solves + lifting.jacobian_cost(surface.num_rows, surface.num_latents))
