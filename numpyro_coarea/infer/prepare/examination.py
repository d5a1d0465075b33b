"""The checks of a surface about its first point, and the rows that they drop or make exact."""

from dataclasses import replace
from functools import partial

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.checks import crossing, densities, redundancy, refusals
from numpyro_coarea.infer.checks.edges import require_off_the_edge
from numpyro_coarea.infer.checks.measurements import Measurements, off_surface
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.checks.tiny_noise import exact_readings
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.drift import require_no_drift
from numpyro_coarea.infer.prepare.first_point import evaluator_for, finite_start
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import PreparedSeries, meets_a_threshold
from numpyro_coarea.infer.search.path_starts import PathSearch
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.exact import with_exact_readings
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable


def examine(request: Request, evaluator: Evaluator, search: StartSearch) -> Prepared:
    draws = search.prior_draws(FIXED_KEY)
    evaluator, start = finite_start(request, evaluator, search, draws)
    trace = request.model.first_trace(request.init_strategy)
    require_no_drift(evaluator, start, trace)
    try:
        return _checked(request, evaluator, search, start, draws)
    except ConstraintError:
        # These show only where the search ends, and the other checks then name a false cause.
        size = evaluator.table.own.num_latents
        latents = start.position[None, :size] * evaluator.surface.scale[:size]
        Ties(request.model, trace).require_none(latents)
        require_off_the_edge(Measurements(evaluator, start.position), draws)
        densities.require_finite_gradient(evaluator, start)
        raise


def restated(request: Request, table: SiteTable, model: BoundModel) -> tuple[Request, SiteTable]:
    """For the same latents under other constraint sites."""
    if model is request.model:
        return request, table
    new = SiteTable.of(model.first_trace(request.init_strategy))
    old = {site.name: site for site in table.hard}
    hard = tuple(old.get(site.name, site) for site in new.hard)
    return replace(request, model=model), replace(table.own, hard=hard, lifted=new.lifted)


def _checked(
    request: Request, evaluator: Evaluator, search: StartSearch, start: Start, draws: np.ndarray
) -> Prepared:
    def again(request: Request, table: SiteTable) -> Prepared:
        return examine(request, *evaluator_for(request, trace_program(request.model, table.own)))

    table, measured = evaluator.table, Measurements(evaluator, start.position)
    if isinstance(search, PathSearch) and meets_a_threshold(
        search, partial(search.latents_near, evaluator.surface, start.position)
    ):
        return again(replace(request, may_cut=False), table)
    here = measured.reading()
    lines = measured.lines(here, may_spare=evaluator.surface.is_costly)
    if exact := exact_readings(measured, lines[0]):
        try:
            return again(*restated(request, table, with_exact_readings(request.model, exact)))
        except ConstraintError as error:
            raise refusals.of_exact_readings(exact, error, start.position.dtype) from error
    if crossing.is_doubtful(table, start, lines):
        try:
            constant = crossing.constant_rows(
                table, start, lines, measured.residuals_elsewhere(here, draws)
            )
        except ConstraintError:
            if not (table.pins and table.is_series):
                raise
            # Over pinned steps a path stands still, and its rows only look flat in pieces.
            return again(replace(request, may_cut=False), table)
        if constant:  # their rounding is all that the search saw of them, so it must begin again
            return again(request, table.without_rows(constant))
    if other := _better_derivative(measured, lines):
        return examine(request, other, search)
    kept = evaluator = evaluator.with_surface(rounding=refusals.rounding_of(table, lines))

    if table.num_hard and redundancy.may_lack_rank(evaluator.is_dense, start, here):
        if not evaluator.is_dense:
            return examine(request, *_dense_evaluator(request, table, start))
        kept = _without_redundant_rows(request, evaluator, start, here, draws)
    refusals.require_freedom(kept.table, request.allows_points)
    # Read again, since the resolution depends on the rounding that has been measured since.
    here = (measured := Measurements(kept, start.position)).reading()
    nearby = measured.reading(off_surface(start, here))
    refusals.require_regular(kept.table, start, here, nearby)
    kind = PreparedSeries if table.is_series else Prepared
    return kind(request, kept, evaluator, search, start.position)


def _better_derivative(measured: Measurements, lines: list[Line]) -> Evaluator | None:
    """Another way to take the Jacobian, if this one fails its check: JAX itself may be at fault."""
    if measured.evaluator.surface.is_costly:  # another mode would only hide the user's mistake
        return None
    if (error := probes.slope_errors(lines).max()) <= refusals.DOUBTFUL_SLOPE:
        return None
    for evaluator in measured.evaluator.with_other_derivatives():
        other = Measurements(evaluator, measured.position)
        again = other.lines(here := other.reading())
        if np.isfinite(here.slope).all() and probes.slope_errors(again).max() < error / 2:
            return evaluator
    return None


def _dense_evaluator(
    request: Request, table: SiteTable, start: Start
) -> tuple[Evaluator, StartSearch]:
    """Only the dense factor can say which rows are at fault."""
    try:
        dense = replace(request, is_dense=True, may_cut=False)
        return evaluator_for(dense, trace_program(request.model, table.own))
    except ConstraintError as error:
        refusals.require_feasible(table, start)
        raise ConstraintError(
            f"{table.site_names()}: the hard rows are rank deficient, and too many to "
            "search for the redundant ones. Remove rows that others imply, or give the site "
            f"`noise`.{refusals.precision_hint(start.position.dtype)}"
        ) from error


def _without_redundant_rows(
    request: Request, evaluator: Evaluator, start: Start, here: Reading, draws: np.ndarray
) -> Evaluator:
    table, surface = evaluator.table, evaluator.surface
    elsewhere = Measurements(evaluator, start.position).hard_jacobians_elsewhere(draws)
    dropped = redundancy.redundant_rows(table, here, elsewhere, surface.rounding)
    refusals.require_freedom(table.without_rows(dropped), request.allows_points)
    refusals.require_feasible(table, start)
    if not dropped:
        return evaluator
    table = table.without_rows(redundancy.with_misfits(table, here, dropped))
    kept = request.evaluator(trace_program(request.model, table)).with_surface(
        scale=surface.scale, rounding=np.delete(surface.rounding, list(dropped))
    )
    # This is another program, whose derivative has not been checked yet.
    measured = Measurements(kept, start.position)
    lines = measured.lines(measured.reading(), may_spare=surface.is_costly)
    if other := _better_derivative(measured, lines):
        return other
    if (errors := probes.slope_errors(lines)).max() > refusals.WRONG_SLOPE:
        refusals.require_right_jacobian(table, errors)
    return kept
