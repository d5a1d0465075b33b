"""A model and its data, turned into a surface that has been checked. NumPy on an `Evaluator`."""

from dataclasses import replace

import jax
import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.digests import Digest
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.solver import setting_up
from numpyro_coarea.infer.checks import crossing, redundancy, refusals
from numpyro_coarea.infer.checks.measurements import Measurements, off_surface
from numpyro_coarea.infer.checks.ties import require_no_ties
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.polytopes import polytope_of, walls_of
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.region import read_region
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import PreparedSeries, cut_series
from numpyro_coarea.infer.search.scales import first_scale, revised_scale
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch, flat_params
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws, throw_error
from numpyro_coarea.model.traces import Trace

_MAX_ATTEMPTS = 48


def prepare(request: Request, last: Prepared | None = None) -> Prepared:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    `last` is returned if it is of the same program on the very same arguments.
    """
    trace = request.model.first_trace(request.init_strategy)
    program = trace_program(request.model, SiteTable.of(trace))
    # A program does not show what its callbacks do, but its values may.
    values = [site["fn"] for site in trace.values() if site["type"] == "sample"]
    identity = Digest(program.identity, jax.tree.leaves(values), request.model.identity)
    if last is not None and last.identity == identity:
        return last
    try:
        with catching_throws():
            prepared = replace(_within_region(request, program, trace), identity=identity)
    except SolverThrew as error:
        raise throw_error(program.table.site_names(), error) from error
    if (table := prepared.table).dropped:
        warn(
            f"Dropping the redundant rows {table.place_names(table.dropped)}: each is constant or "
            f"follows from the {table.num_hard} independent hard rows, so the posterior is "
            "unchanged. They are still checked at every step."
        )
    return prepared


def unit_surface(model: BoundModel) -> Surface:
    """The surface that CoCoS would sample, with every latent at unit scale."""
    surface = prepare(Request(model)).surface
    return replace(surface, scale=np.ones_like(surface.scale))


def _within_region(request: Request, program: Program, trace: Trace) -> Prepared:
    table = program.table
    region = read_region(request.model, table, trace) if request.reads_linear else None
    if region and region.pins:
        request = replace(request, model=request.model.with_pins(region.pins))
        pinned = region.pinned_table(request.model.first_trace(request.init_strategy))
        program = trace_program(request.model, pinned)
        warn(
            f"The linear rows and bounds pin {pinned.place_names(pinned.pins.entries)}: each "
            "can take no value but its bound, and is fixed there."
        )
    evaluator, search = _evaluator(request, program)
    polytope = polytope_of(region, table, trace) if region and not evaluator.solvers else None
    with setting_up(evaluator.solvers):
        is_curved = request.reads_linear and not (region and region.parts.is_whole)
        if is_curved and program.table.is_slack.any():
            require_no_ties(request.model)
        prepared = _examine(_starting_in(polytope, request, search), evaluator, search)
    walls = walls_of(region, polytope) if region and polytope else ""
    return replace(prepared, request=request, polytope=polytope, walls=walls)


def _evaluator(request: Request, program: Program) -> tuple[Evaluator, StartSearch]:
    return cut_series(request, program.table) or (
        request.evaluator(program),
        StartSearch(request.model, program.table, request.init_strategy),
    )


def _starting_in(polytope: Polytope | None, request: Request, search: StartSearch) -> Request:
    """A polytope's centre needs no search."""
    if polytope is None or request.init_params is not None or not search.is_default:
        return request
    centre = quick_jit(Box.coordinates)(polytope.box, polytope.centre)
    return replace(
        request, init_params=search.table.unflatten(np.where(polytope.is_free, centre, 0))
    )


def _examine(request: Request, evaluator: Evaluator, search: StartSearch) -> Prepared:
    def again(request: Request, table: SiteTable) -> Prepared:
        return _examine(request, *_evaluator(request, trace_program(request.model, table.own)))

    table, draws = evaluator.table, search.prior_draws(FIXED_KEY)
    evaluator, start = _finite_start(request, evaluator, search, draws)
    measured = Measurements(evaluator, start.position)
    here = measured.reading()
    lines = measured.lines(here, may_spare=evaluator.surface.is_costly)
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
        return _examine(request, other, search)
    kept = evaluator = evaluator.with_surface(rounding=refusals.rounding_of(table, lines))

    if table.num_hard and redundancy.may_lack_rank(evaluator.is_dense, start, here):
        if not evaluator.is_dense:
            return _examine(request, *_dense_evaluator(request, table, start))
        kept = _without_redundant_rows(request, evaluator, start, here, draws)
    refusals.require_freedom(kept.table, request.allows_points)
    # Read again, since the resolution depends on the rounding that has been measured since.
    here = (measured := Measurements(kept, start.position)).reading()
    nearby = measured.reading(off_surface(start, here))
    refusals.require_regular(kept.table, start, here, nearby)
    kind = PreparedSeries if table.is_series else Prepared
    return kind(request, kept, evaluator, search, start.position)


def _finite_start(
    request: Request, evaluator: Evaluator, search: StartSearch, draws: np.ndarray
) -> tuple[Evaluator, Start]:
    """A point on the surface, or else the nearest finite miss, and the scale that it is in."""
    table, given = evaluator.table, flat_params(search.table, request.init_params)
    throws: list[SolverThrew] = []

    def find(scale: np.ndarray) -> Start:
        surface = replace(evaluator.surface, scale=scale)
        return search.find(FIXED_KEY, surface, given, _MAX_ATTEMPTS, throws)

    first = first_scale(table, draws)
    scale = revised_scale(first, draws, start := find(first))
    start = start if np.array_equal(scale, first) else find(scale)
    if throws and not np.isfinite(start.potential):
        raise throws[0]
    if throws:
        message = f"{throw_error(table.site_names(), throws[0])} Until then, a throw "
        warn(message + "during sampling will end the run.")
    refusals.require_finite(table, evaluator.solvers, start)
    return evaluator.with_surface(scale=scale), start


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
        return _evaluator(dense, trace_program(request.model, table.own))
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
