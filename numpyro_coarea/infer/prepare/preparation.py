"""A model and its data, turned into a surface that has been checked, and one point on it.

Under a trace each check runs on the host, and hands on a value so that JAX keeps it, in order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_coarea._util.tracing import on_host, only_if
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.infer.prepare import crossing, refusals
from numpyro_coarea.infer.prepare.measurements import Measurements
from numpyro_coarea.infer.prepare.problem import CompiledModel, Problem, Request
from numpyro_coarea.infer.prepare.scales import initial_scale, revised_scale
from numpyro_coarea.infer.prepare.starts import flat_params
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws, throw_error

_MAX_ATTEMPTS = 48


def prepare(request: Request, reusable: CompiledModel | None = None) -> Problem:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    The checks use a key of their own, so that what is refused does not depend on the seed.
    """
    table = SiteTable.of(request.model.first_trace(request.init_strategy))
    if reusable is None or reusable.table != table:
        reusable = CompiledModel(request, table, sparse=True)
    try:
        with catching_throws():
            return _examine(request, reusable)
    except SolverThrew as error:
        raise throw_error(table.site_names(), error) from error


def unit_surface(model: BoundModel) -> Surface:
    """The surface that CoCoS would sample, with every latent at unit scale."""
    surface = prepare(Request(model)).surface
    return replace(surface, scale=jax.numpy.ones_like(surface.scale))


def _examine(request: Request, compiled: CompiledModel) -> Problem:
    table, surface = compiled.table, compiled.surface(request)
    prior_draws = compiled.search.prior_draws(jax.random.key(0), compiled.data(request))
    surface = replace(surface, scale=_scale(table, surface, prior_draws))
    surface, start = _finite_start(request, compiled, surface, prior_draws)

    measured = Measurements(compiled, surface, start.position)
    here = measured.reading(start.position)
    lines = measured.lines(here)
    start = _crossing_start(measured, start, lines, prior_draws)
    surface = replace(surface, rounding=_rounding(table, surface, start, lines))
    measured = replace(measured, surface=surface)

    if table.num_hard and request.is_traced:
        start = _start_without_redundancy(measured, start, here, prior_draws)
    elif table.num_hard and _may_lack_rank(compiled, start, here):
        if not compiled.is_dense:
            return _examine(request, _dense_model(request, compiled, start))
        measured = _without_redundant_rows(request, measured, start, here, prior_draws)
    kept = measured.compiled.table
    refusals.require_freedom(kept, request.allows_points)
    position = _regular_position(measured, start)
    return Problem(request, kept, measured.surface, position, here.row_sizes, compiled, surface)


def _scale(table: SiteTable, surface: Surface, prior_draws: AnyArray) -> AnyArray:
    def judge(prior_draws: np.ndarray) -> np.ndarray:
        scale = initial_scale(prior_draws)
        refusals.require_representable(table, scale, prior_draws.dtype)
        return scale

    return on_host(judge, surface.scale, prior_draws)


def _finite_start(
    request: Request, compiled: CompiledModel, surface: Surface, prior_draws: AnyArray
) -> tuple[Surface, Start]:
    """A point on the surface, or else the nearest finite miss, and the scale that it is in."""
    table, search, data = compiled.table, compiled.search, compiled.data(request)
    given = request.init_params
    given = None if given is None else flat_params(table, given, ())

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
    start = _checked(start, partial(refusals.require_finite, table))
    return replace(surface, scale=scale), start


def _checked(start: Start, require: Callable[..., None], *measurements: Any) -> Start:
    """The start, once `require(start, *measurements)` has passed on the host."""

    def position(start: Start, *measurements: Any) -> AnyArray:
        require(start, *measurements)
        return start.position

    return start._replace(position=on_host(position, start.position, start, *measurements))


def _crossing_start(
    measured: Measurements, start: Start, lines: list[Line], prior_draws: AnyArray
) -> Start:
    table = measured.compiled.table
    if not table.num_hard:
        return start

    def confirm() -> Start:
        elsewhere = measured.residuals_elsewhere(lines[0].reading, prior_draws)
        return _checked(start, partial(crossing.require_crossing, table), lines, elsewhere)

    is_doubtful = on_host(partial(crossing.is_doubtful, table), np.False_, start, lines)
    return only_if(is_doubtful, confirm, start)


def _rounding(table: SiteTable, surface: Surface, start: Start, lines: list[Line]) -> AnyArray:
    """Each row's rounding error, once the Jacobian has passed a finite-difference check."""

    def judge(_: Start, lines: list[Line]) -> np.ndarray:
        errors = [probes.slope_error(values, at.slope, at.row_sizes) for values, at in lines]
        refusals.require_right_jacobian(table, np.nan_to_num(np.fmin(*errors)))
        return probes.rounding_error(lines[0].residuals, lines[0].reading.slope)

    return on_host(judge, surface.rounding, start, lines)


def _may_lack_rank(compiled: CompiledModel, start: Start, here: Reading) -> bool:
    if not np.isfinite(start.potential):
        return True
    eps = np.finfo(here.normal.dtype).eps
    limit = eps ** (-0.35 if compiled.is_dense else -0.7)
    is_sound = np.abs(here.normal).max() < limit and here.factor_error < eps**0.25
    return not is_sound or compiled.table.num_hard > compiled.table.num_latents


def _dense_model(request: Request, compiled: CompiledModel, start: Start) -> CompiledModel:
    """Only the dense factor can say which rows are at fault."""
    try:
        return CompiledModel(request, compiled.table, sparse=False)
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
    dropped = refusals.redundant_rows(table, here, elsewhere, surface.rounding)
    kept = table.without_rows(dropped)
    refusals.require_freedom(kept, request.allows_points)
    refusals.require_feasible(table, start)
    if not dropped:
        return measured
    warn(
        f"Dropping the redundant rows {table.row_names(dropped, most=20)}: each is a "
        "fixed combination of earlier hard rows, so the posterior is unchanged. Remove or "
        "mask them to silence this warning."
    )
    compiled, rounding = (
        CompiledModel(request, kept, sparse=True),
        np.delete(surface.rounding, dropped),
    )
    surface = replace(compiled.surface(request), scale=surface.scale, rounding=rounding)
    return Measurements(compiled, surface, start.position)


def _start_without_redundancy(
    measured: Measurements, start: Start, here: Reading, prior_draws: AnyArray
) -> Start:
    """With traced data the number of rows is fixed before they can be measured."""
    table = measured.compiled.table

    def require(_: Start, *measurements: Any) -> None:
        refusals.require_no_redundancy(table, refusals.redundant_rows(table, *measurements))

    def confirm() -> Start:
        elsewhere = measured.hard_jacobians_elsewhere(prior_draws)
        return _checked(start, require, here, elsewhere, measured.surface.rounding)

    may_lack_rank = partial(_may_lack_rank, measured.compiled)
    is_doubtful = on_host(may_lack_rank, np.False_, start, here._replace(entries=None))
    return only_if(is_doubtful, confirm, start)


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
