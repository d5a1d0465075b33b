"""Set-up on data that an outer `jit` or `vmap` traces.

All is measured in the traced program, with the dense layout and one round of attempts. The usual
checks then run on the host when that program does, and what they raise arrives as JAX's error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.callbacks import on_host
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.checks import crossing, redundancy, refusals
from numpyro_coarea.infer.checks.measurements import Measurements, off_surface
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import Plan, Reason
from numpyro_coarea.infer.planning.charting import BATCH_SIZE, fitter_for, require_chart_limits
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.search.scales import first_scale, revised_scale
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch, flat_params
from numpyro_coarea.manifold.atlas.traced import MAX_COORDINATES, traced_atlas
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.pins import Pins
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.restated import Restatement, equal_ends
from numpyro_coarea.model.sides import with_split_ranges
from numpyro_coarea.model.table import SiteTable


def prepare(request: Request) -> Prepared:
    ties = Ties(request.model, trace := request.model.first_trace(request.init_strategy))
    request = replace(request, model=with_split_ranges(request.model, trace))
    restatement = Restatement.of_constants(request.model) if request.reads_linear else Restatement()
    request = replace(request, model=restatement.applied_to(request.model))
    trace = request.model.first_trace(request.init_strategy)
    table = replace(SiteTable.of(trace), pins=Pins(fixed=restatement.fixed))
    evaluator = replace(request, is_dense=True).evaluator(trace_program(request.model, table))
    refusals.require_freedom(table, request.allows_points, may_drop_rows=False)
    search = StartSearch(request.model, table, request.init_strategy)
    draws, given = search.prior_draws(FIXED_KEY), flat_params(table, request.init_params)
    if found := {name: each for name, each in equal_ends(trace).items() if is_traced(each)}:
        draws = on_host(_unless_equal, draws, draws, found)

    def find(scale: Array) -> Start:
        return search.find_in_one_round(FIXED_KEY, replace(evaluator.surface, scale=scale), given)

    first = on_host(partial(first_scale, table), evaluator.surface.scale, draws)
    scale = on_host(revised_scale, first, first, draws, start := find(first))
    start = lax.cond(jnp.any(scale != first), partial(find, scale), lambda: start)

    def finite(start: Start, *tied: np.ndarray) -> np.ndarray:
        ties.refuse(np.any(tied, axis=0))
        refusals.require_finite(table, evaluator.solvers, start)
        return start.position

    def doubts(start: Start, here: Reading, lines: list[Line]) -> list[bool]:
        lacks_rank = table.num_hard > 0 and redundancy.may_lack_rank(True, start, here)
        return [crossing.is_doubtful(table, start, lines), lacks_rank]

    def rounding(start: Start, here: Reading, lines: list[Line], doubted: list, *far: Any) -> Any:
        if doubted[0]:
            refusals.require_no_redundancy(
                table, crossing.constant_rows(table, start, lines, far[0])
            )
        advice = " With traced data only one mode is tried: try forward_mode_differentiation."
        found = refusals.rounding_of(table, lines, advice)
        if doubted[1]:
            refusals.require_no_redundancy(
                table, redundancy.redundant_rows(table, here, far[1], found)
            )
        return found

    def regular(start: Start, here: Reading, nearby: Reading) -> np.ndarray:
        refusals.require_regular(table, start, here, nearby)
        return start.position

    tied = ties.found(), ties.found((start.position[: len(scale)] * scale)[None])
    # Each check hands on a value, so that JAX keeps it, and in order.
    position = on_host(finite, start.position, start, *tied)
    measured = Measurements(evaluator.with_surface(scale=scale), position)
    lines = measured.lines(here := measured.reading())
    doubted = on_host(doubts, [np.False_] * 2, start, here, lines)
    far = (
        _if_doubted(doubted[0], partial(measured.residuals_elsewhere, here, draws)),
        _if_doubted(doubted[1], partial(measured.hard_jacobians_elsewhere, draws)),
    )
    errors = on_host(rounding, evaluator.surface.rounding, start, here, lines, doubted, *far)
    evaluator = evaluator.with_surface(scale=scale, rounding=errors)
    here = (measured := Measurements(evaluator, position)).reading()
    nearby = measured.reading(on_host(off_surface, position, start, here))
    position = on_host(regular, position, start, here, nearby)
    return Prepared(request, evaluator, evaluator, search, position)


def choose(prepared: Prepared, options: Options, is_searched: bool) -> Choice:
    """No cost can be known, so there are jumps only if they were asked for."""
    surface, seeds = prepared.surface, prepared.start[None]
    if not options.is_chosen:
        return Choice(Plan(options.proposal), surface.scale)
    if options.proposal == "auto":
        return Choice(Plan("nuts"), surface.scale, Reason.TRACED)
    require_chart_limits(prepared.table, surface)
    if len(prepared.start) > MAX_COORDINATES:
        raise ConstraintError(
            f"{prepared.table.site_names()}: under an outer `jit`, charts take at most "
            f"{MAX_COORDINATES:,} coordinates, and this model has {len(prepared.start):,}. Run it "
            "outside the `jit`, or use proposal='auto', which then makes local moves."
        )
    if is_searched:
        search = prepared.search
        found = lax.map(
            lambda i: search.attempts(surface, i, search.explained_attempt), np.arange(2)
        )
        is_found = found.potential[..., None] < np.inf
        seeds = lax.collapse(jnp.where(is_found, found.bottom, prepared.start), 0, 2)
    fitter = fitter_for(prepared)
    atlas, plan = traced_atlas(fitter, surface, seeds), Plan("nuts", is_batched=fitter.is_batched)
    return Choice(plan, surface.scale, atlas=atlas, batch_size=BATCH_SIZE)


def _unless_equal(draws: np.ndarray, found: dict[str, np.ndarray]) -> np.ndarray:
    for name, is_equal in found.items():
        for place in np.argwhere(is_equal):
            raise ConstraintError(
                f"Site '{name}'{place.tolist() or ''} has equal bounds, which cannot be held fixed "
                "while an outer `jit` or `vmap` traces them. Keep the bounds out of its arguments."
            )
    return draws


def _if_doubted(is_doubted: Array, measure: Callable[[], Array]) -> Array:
    """A solver may fail far from the start, so it goes there only if it must."""
    like = jax.eval_shape(measure)
    return lax.cond(is_doubted, measure, lambda: jnp.zeros(like.shape, like.dtype))
