"""A model and its data, turned into a surface that has been checked, and one point on it.

Under a trace each check runs on the host, and hands on a value so that JAX keeps it, in order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_coarea._util.tracing import on_host, only_if, quick_jit
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.solver import setting_up
from numpyro_coarea.infer.prepare import crossing, redundancy, refusals
from numpyro_coarea.infer.prepare.compiled import CompiledModel, Request
from numpyro_coarea.infer.prepare.measurements import Measurements
from numpyro_coarea.infer.prepare.polytopes import polytope_of
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.infer.prepare.region import read_region
from numpyro_coarea.infer.prepare.scales import initial_scale, revised_scale, series_scale
from numpyro_coarea.infer.prepare.series import CompiledSeries, SeriesProblem, compiled_series
from numpyro_coarea.infer.prepare.starts import flat_params
from numpyro_coarea.infer.prepare.ties import require_no_ties
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws, gist, throw_error

_MAX_ATTEMPTS = 48
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def prepare(request: Request, reusable: CompiledModel | None = None) -> Problem:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    The checks use a key of their own, so that what is refused does not depend on the seed.
    """
    trace = request.model.first_trace(request.init_strategy)
    table = whole = SiteTable.of(trace)
    try:
        is_read = request.reads_linear and not request.is_traced
        region = read_region(request.model, table, trace) if is_read else None
        if region and region.pins:
            request = replace(request, model=request.model.with_pins(region.pins))
            table = region.pinned_table(request.model.first_trace(request.init_strategy))
            warn(
                f"The linear rows and bounds pin {table.place_names(table.pins.entries)}: each "
                "can take no value but its bound, and is fixed there."
            )
        if reusable is None or reusable.table != table:
            reusable = _compiled(request, table)
        polytope = polytope_of(region, whole, trace) if region and not reusable.solvers else None
        with catching_throws(), setting_up(reusable.solvers):
            if is_read and table.is_slack.any() and not (region and region.parts.is_whole):
                require_no_ties(request.model, is_costly=bool(reusable.solvers))
            problem = _examine(_starting_in(polytope, request, reusable), reusable)
        problem = replace(problem, request=request, polytope=polytope)
    except _NEEDS_VALUES as error:
        raise ConstraintError(
            f"{table.site_names()}: JAX cannot trace the model ({gist(error)}). Use jax.numpy on "
            "the latents, with jnp.where or lax.cond in place of `if` and of boolean indices."
        ) from error
    except SolverThrew as error:
        raise throw_error(table.site_names(), error) from error
    if problem.table.dropped:
        names = problem.table.place_names(problem.table.dropped)
        warn(
            f"Dropping the redundant rows {names}: each is constant or "
            f"follows from the {problem.table.num_hard} independent hard rows, so the posterior is "
            "unchanged. They are still checked at every step."
        )
    return problem


def unit_surface(model: BoundModel) -> Surface:
    """The surface that CoCoS would sample, with every latent at unit scale."""
    surface = prepare(Request(model)).surface
    return replace(surface, scale=jax.numpy.ones_like(surface.scale))


def _starting_in(polytope: Polytope | None, request: Request, compiled: CompiledModel) -> Request:
    """A polytope's centre needs no search."""
    if polytope is None or request.init_params is not None or not compiled.search.is_default:
        return request
    centre = np.where(
        polytope.is_free, quick_jit(Box.coordinates)(polytope.box, polytope.centre), 0
    )
    return replace(request, init_params=compiled.table.own.unflatten(centre))


def _compiled(request: Request, table: SiteTable) -> CompiledModel:
    return compiled_series(request, table) or CompiledModel(request, table, sparse=True)


def _examine(request: Request, compiled: CompiledModel) -> Problem:
    table, surface = compiled.table, compiled.surface(request)
    prior_draws = compiled.search.prior_draws(jax.random.key(0), compiled.data(request))
    surface = replace(surface, scale=_scale(table, surface, prior_draws))
    surface, start = _finite_start(request, compiled, surface, prior_draws)

    measured = Measurements(compiled, surface, start.position)
    here = measured.reading(start.position)
    lines = measured.lines(here)
    try:
        start, constant = _crossing_start(request, measured, start, lines, prior_draws)
    except ConstraintError:
        if not (table.pins and isinstance(compiled, CompiledSeries)):
            raise
        # Over pinned steps a path stands still, and its rows only look flat in pieces.
        whole = replace(request, may_cut=False)
        return _examine(whole, _compiled(whole, table.own))
    if constant:  # their rounding is all that the search saw of them, so it must begin again
        return _examine(request, _compiled(request, table.without_rows(constant).own))
    if other := _better_derivative(request, measured, lines):
        return _examine(request, other.compiled)
    surface = replace(surface, rounding=_rounding(request, table, surface, start, lines))
    measured = replace(measured, surface=surface)

    if table.num_hard and request.is_traced:
        start = _start_without_redundancy(measured, start, here, prior_draws)
    elif table.num_hard and _may_lack_rank(compiled, start, here):
        if not compiled.is_dense:
            return _examine(request, _dense_model(request, compiled, start))
        measured = _without_redundant_rows(request, measured, start, here, prior_draws)
    kept = measured.compiled.table
    refusals.require_freedom(kept, request.allows_points, request.is_traced)
    position = _regular_position(measured, start)
    kind = SeriesProblem if isinstance(compiled, CompiledSeries) else Problem
    return kind(request, kept, measured.surface, position, compiled, surface)


def _scale(table: SiteTable, surface: Surface, prior_draws: AnyArray) -> AnyArray:
    def judge(prior_draws: np.ndarray) -> np.ndarray:
        scale = series_scale(table, prior_draws) if table.is_series else initial_scale(prior_draws)
        refusals.require_representable(table, scale, prior_draws.dtype)
        return scale

    return on_host(judge, surface.scale, prior_draws)


def _finite_start(
    request: Request, compiled: CompiledModel, surface: Surface, prior_draws: AnyArray
) -> tuple[Surface, Start]:
    """A point on the surface, or else the nearest finite miss, and the scale that it is in."""
    table, search, data = compiled.table, compiled.search, compiled.data(request)
    given = request.init_params
    given = None if given is None else flat_params(table.own, given, ())

    def find(scale: AnyArray) -> Start:
        scaled, key = replace(surface, scale=scale), jax.random.key(0)
        return search.find(key, scaled, data, given, max_attempts=_MAX_ATTEMPTS)

    search.throws.clear()
    start = find(surface.scale)
    scale = on_host(revised_scale, surface.scale, surface.scale, prior_draws, start)
    start = only_if((scale != surface.scale).any(), partial(find, scale), start)
    if search.throws and not np.isfinite(start.potential):
        raise search.throws[0]
    if search.throws:
        message = f"{throw_error(table.site_names(), search.throws[0])} Until then, a throw "
        warn(message + "during sampling will end the run.")
    start = _checked(start, partial(refusals.require_finite, table, compiled.solvers))
    return replace(surface, scale=scale), start


def _checked(start: Start, require: Callable[..., Any], *measurements: Any) -> Start:
    """The start, once `require(start, *measurements)` has passed on the host."""

    def position(start: Start, *measurements: Any) -> AnyArray:
        require(start, *measurements)
        return start.position

    return start._replace(position=on_host(position, start.position, start, *measurements))


def _if_doubtful(is_doubtful: AnyArray, measure: Callable[[], AnyArray]) -> AnyArray:
    """Under a trace, NaN in place of a measurement that is not needed."""
    like = jax.eval_shape(measure)
    return only_if(is_doubtful, measure, np.full(like.shape, np.nan, like.dtype))


def _better_derivative(
    request: Request, measured: Measurements, lines: list[Line]
) -> Measurements | None:
    """Another way to take the Jacobian, if this one fails its check: JAX itself may be at fault."""
    if measured.surface.is_costly:  # another mode would only hide the user's mistake
        return None
    if request.is_traced or (error := probes.slope_errors(lines).max()) <= refusals.DOUBTFUL_SLOPE:
        return None
    for compiled in measured.compiled.with_other_derivatives(request):
        like = measured.surface
        surface = replace(compiled.surface(request), scale=like.scale, rounding=like.rounding)
        other = replace(measured, compiled=compiled, surface=surface)
        again = other.lines(other.reading(other.position))
        if (
            np.isfinite(again[0].reading.slope).all()
            and probes.slope_errors(again).max() < error / 2
        ):
            return other
    return None


def _crossing_start(
    request: Request, measured: Measurements, start: Start, lines: list[Line], draws: AnyArray
) -> tuple[Start, dict[int, float]]:
    """The start, once each hard row is known to cross zero there or else to read 0 = 0."""
    table = measured.compiled.table
    if not table.num_hard:
        return start, {}
    is_doubtful = on_host(partial(crossing.is_doubtful, table), np.False_, start, lines)
    elsewhere = partial(measured.residuals_elsewhere, lines[0].reading, draws)
    if not request.is_traced:
        return start, crossing.constant_rows(
            table, start, lines, elsewhere()
        ) if is_doubtful else {}

    def require(start: Start, *measurements: Any) -> None:
        refusals.require_no_redundancy(table, crossing.constant_rows(table, start, *measurements))

    return _checked(start, require, lines, _if_doubtful(is_doubtful, elsewhere)), {}


def _rounding(
    request: Request, table: SiteTable, surface: Surface, start: Start, lines: list[Line]
) -> AnyArray:
    """Each row's rounding error, once the Jacobian has passed a finite-difference check."""
    is_traced = request.is_traced

    def judge(_: Start, lines: list[Line]) -> np.ndarray:
        refusals.require_right_jacobian(table, probes.slope_errors(lines), is_traced)
        return probes.rounding_error(lines[0].residuals, lines[0].reading.slope)

    return on_host(judge, surface.rounding, start, lines)


def _may_lack_rank(compiled: CompiledModel, start: Start, here: Reading) -> bool:
    return not np.isfinite(start.potential) or redundancy.may_lack_rank(compiled.is_dense, here)


def _dense_model(request: Request, compiled: CompiledModel, start: Start) -> CompiledModel:
    """Only the dense factor can say which rows are at fault."""
    try:
        return CompiledModel(request, compiled.table.own, sparse=False)
    except ConstraintError as error:
        refusals.require_feasible(compiled.table, start)
        raise ConstraintError(
            f"{compiled.table.site_names()}: the hard rows are rank deficient, and too many to "
            "search for the redundant ones. Remove rows that others imply, or give the site "
            f"`noise`.{refusals.precision_hint(start.position.dtype)}"
        ) from error


def _without_redundant_rows(
    request: Request, measured: Measurements, start: Start, here: Reading, prior_draws: AnyArray
) -> Measurements:
    table, surface = measured.compiled.table, measured.surface
    elsewhere = measured.hard_jacobians_elsewhere(prior_draws)
    dropped = redundancy.redundant_rows(table, here, elsewhere, surface.rounding)
    refusals.require_freedom(table.without_rows(dropped), request.allows_points, is_traced=False)
    refusals.require_feasible(table, start)
    if not dropped:
        return measured
    kept = table.without_rows(redundancy.with_misfits(table, here, dropped))
    compiled = measured.compiled.reduced_to(request, kept)
    rounding = np.delete(surface.rounding, list(dropped))
    surface = replace(compiled.surface(request), scale=surface.scale, rounding=rounding)
    # This is another program, whose derivative has not been checked yet.
    measured = Measurements(compiled, surface, start.position)
    lines = measured.lines(measured.reading(start.position))
    if other := _better_derivative(request, measured, lines):
        return other
    if (errors := probes.slope_errors(lines)).max() > refusals.WRONG_SLOPE:
        refusals.require_right_jacobian(kept, errors, is_traced=False)
    return measured


def _start_without_redundancy(
    measured: Measurements, start: Start, here: Reading, prior_draws: AnyArray
) -> Start:
    """With traced data the number of rows is fixed before they can be measured."""
    table, may_lack_rank = measured.compiled.table, partial(_may_lack_rank, measured.compiled)

    def require(_: Start, *measurements: Any) -> None:
        refusals.require_no_redundancy(table, redundancy.redundant_rows(table, *measurements))

    is_doubtful = on_host(may_lack_rank, np.False_, start, here._replace(entries=None))
    elsewhere = _if_doubtful(is_doubtful, partial(measured.hard_jacobians_elsewhere, prior_draws))
    return _checked(start, require, here, elsewhere, measured.surface.rounding)


def _regular_position(measured: Measurements, start: Start) -> Any:
    """The start, provided that the surface is smooth there and rounding can resolve it."""
    table = measured.compiled.table

    def off_surface(start: Start, here: Reading) -> AnyArray:
        with np.errstate(invalid="ignore"):
            normal = here.normal / np.abs(here.normal).max()
            offset = np.minimum(30 * np.maximum(here.resolution, start.distance), 0.3) * normal
        generic = 1e-3 * probes.generic_direction(len(normal))
        return start.position + (offset if np.isfinite(offset).all() else generic)

    def require(start: Start, here: Reading, nearby: Reading) -> None:
        if len(start.residual) == table.num_rows:
            refusals.require_feasible(table, start)
        refusals.require_regular(table, here, nearby)

    # Read again, since the resolution depends on the rounding that has been measured since.
    here = measured.reading(start.position)._replace(entries=None)
    nearby = measured.reading(on_host(off_surface, start.position, start, here))
    return _checked(start, require, here, nearby._replace(entries=None)).position
