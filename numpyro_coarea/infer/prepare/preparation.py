"""A model and its data, turned into a surface that has been checked. NumPy on an `Evaluator`."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from numpyro_coarea._util.digests import Digest
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.external.solver import setting_up
from numpyro_coarea.infer.checks import crossing, redundancy, refusals
from numpyro_coarea.infer.checks.edges import require_off_the_edge
from numpyro_coarea.infer.checks.measurements import Measurements, off_surface
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.checks.tiny_noise import exact_readings
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.far_ends import without_far_ends
from numpyro_coarea.infer.prepare.flat_start import at_centre, centre_of
from numpyro_coarea.infer.prepare.polytopes import Flat, flat_of, walls_of
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.region import read_region
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import PreparedSeries, cut_series, meets_a_threshold
from numpyro_coarea.infer.prepare.unbounded import require_bounded
from numpyro_coarea.infer.search.open_scales import OpenScales
from numpyro_coarea.infer.search.path_starts import PathSearch
from numpyro_coarea.infer.search.scales import first_scale
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch, flat_params
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.exact import with_exact_readings
from numpyro_coarea.model.pins import Pins
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.restated import Restatement
from numpyro_coarea.model.sides import with_split_ranges
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws, throw_error
from numpyro_coarea.model.traces import Trace

_MAX_ATTEMPTS = 48
_MAX_SEARCHES = 4  # each at the scales that the last one showed


def prepare(request: Request, last: Prepared | None = None) -> Prepared:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    `last` is returned if it is of the same program on the very same arguments.
    """
    trace = request.model.first_trace(request.init_strategy)
    restatement = Restatement.of(request.model, trace) if request.reads_linear else Restatement()
    if restatement:
        request = replace(request, model=restatement.applied_to(request.model))
        trace = request.model.first_trace(request.init_strategy)
    table = replace(SiteTable.of(trace), pins=Pins(fixed=restatement.fixed))
    program = trace_program(request.model, table)
    # A program does not show what its callbacks do, but its values may.
    values = [site["fn"] for site in trace.values() if site["type"] == "sample"]
    identity = Digest(
        program.identity, jax.tree.leaves(values), request.model.identity, request.splits_ranges
    )
    if last is not None and last.identity == identity:
        return last
    try:
        with catching_throws():
            prepared = replace(_within_region(request, program, trace), identity=identity)
    except SolverThrew as error:
        raise throw_error(program.table.site_names(), error) from error
    is_searched = request.init_params is None and prepared.search.is_default
    positions = prepared.survey.positions() if is_searched and not prepared.solvers else ()
    if message := prepared.unequally_implied(positions):
        raise ConstraintError(f"{message} {redundancy.KEEP_ONE}")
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


def nearest_start(request: Request) -> tuple[np.ndarray, bool]:
    """Latents on the surface or at the nearest miss, and which, with no further check."""
    table = SiteTable.of(request.model.first_trace(request.init_strategy))
    evaluator, search = _evaluator(request, trace_program(request.model, table))
    surface, start = _search(request, evaluator, search, search.prior_draws(FIXED_KEY), [])
    return start.position[: table.num_latents] * surface.scale, bool(start.potential < np.inf)


def _within_region(request: Request, program: Program, trace: Trace) -> Prepared:
    table = program.table
    region = read_region(request.model, table, trace) if request.reads_linear else None
    if request.reads_linear:
        require_bounded(request.model, table, trace)
    is_plain = not solvers_in(program.density.code.jaxpr)
    flat = flat_of(region, table, trace) if region and is_plain else None
    if region and (model := without_far_ends(region, flat, trace)) is not request.model:
        request, table = _restated(request, table, model)
        trace = request.model.first_trace(request.init_strategy)
        return _within_region(request, trace_program(request.model, table), trace)
    if region and (region.pins or region.pins.meet_every_row):
        request = replace(request, model=request.model.with_pins(region.pins))
        table = SiteTable.of(request.model.first_trace(request.init_strategy))
        table = replace(table, pins=region.pins)
    if table.pins:
        warn(
            f"The linear rows and bounds pin {table.place_names(table.pins.entries)}: each "
            "can take no value but its bound, and is fixed there."
        )
    if dropped := (region.met_rows if region else {}) | (flat.implied if flat else {}):
        rows = {place: row for row, place in enumerate(table.hard_places)}
        table = table.without_rows({rows[place]: each for place, each in dropped.items()})
    trace = request.model.first_trace(request.init_strategy) if table.pins else trace
    is_whole = region and region.parts.is_whole
    ties = Ties(request.model, {} if is_whole else trace)
    if request.splits_ranges and not flat:
        request, table = _restated(request, table, with_split_ranges(request.model, trace))
    program = program if table is program.table else trace_program(request.model, table)
    evaluator, search = _evaluator(request, program)
    with setting_up(evaluator.solvers):
        ties.require_none()
        is_settled = table.num_rows and not evaluator.table.is_series
        prepared = at_centre(flat, request, evaluator, search) if flat and is_settled else None
        prepared = prepared or _examine(_starting_in(flat, request, search), evaluator, search)
        ties.require_none(prepared.own_latents[None])
    polytope = flat.polytope if flat else None
    walls = walls_of(region, polytope) if region and polytope else ""
    request = replace(request, model=prepared.model)
    return replace(prepared, request=request, polytope=polytope, walls=walls, ties=ties)


def _restated(request: Request, table: SiteTable, model: BoundModel) -> tuple[Request, SiteTable]:
    """For the same latents under other constraint sites."""
    if model is request.model:
        return request, table
    new = SiteTable.of(model.first_trace(request.init_strategy))
    old = {site.name: site for site in table.hard}
    hard = tuple(old.get(site.name, site) for site in new.hard)
    return replace(request, model=model), replace(table.own, hard=hard, lifted=new.lifted)


def _evaluator(request: Request, program: Program) -> tuple[Evaluator, StartSearch]:
    return cut_series(request, program.table) or (
        request.evaluator(program),
        StartSearch(request.model, program.table, request.init_strategy),
    )


def _starting_in(flat: Flat | None, request: Request, search: StartSearch) -> Request:
    """A polytope's centre needs no search."""
    if flat is None or request.init_params is not None or not search.is_default:
        return request
    return replace(request, init_params=search.table.unflatten(centre_of(flat)))


def _examine(request: Request, evaluator: Evaluator, search: StartSearch) -> Prepared:
    draws = search.prior_draws(FIXED_KEY)
    evaluator, start = _finite_start(request, evaluator, search, draws)
    try:
        return _checked(request, evaluator, search, start, draws)
    except ConstraintError:
        # These show only where the search ends, and the other checks then name a false cause.
        latents = (start.position[: draws.shape[-1]] * evaluator.surface.scale)[
            : evaluator.table.own.num_latents
        ]
        Ties(request.model, request.model.first_trace(request.init_strategy)).require_none(
            latents[None]
        )
        require_off_the_edge(Measurements(evaluator, start.position), draws)
        raise


def _checked(
    request: Request, evaluator: Evaluator, search: StartSearch, start: Start, draws: np.ndarray
) -> Prepared:
    def again(request: Request, table: SiteTable) -> Prepared:
        return _examine(request, *_evaluator(request, trace_program(request.model, table.own)))

    table, measured = evaluator.table, Measurements(evaluator, start.position)
    if isinstance(search, PathSearch) and meets_a_threshold(
        search, partial(search.latents_near, evaluator.surface, start.position)
    ):
        return again(replace(request, may_cut=False), table)
    here = measured.reading()
    lines = measured.lines(here, may_spare=evaluator.surface.is_costly)
    if exact := exact_readings(measured, lines[0]):
        try:
            return again(*_restated(request, table, with_exact_readings(request.model, exact)))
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
    table = evaluator.table
    throws: list[SolverThrew] = []
    surface, start = _search(request, evaluator, search, draws, throws)
    if throws and not np.isfinite(start.potential):
        raise throws[0]
    if throws:
        message = f"{throw_error(table.site_names(), throws[0])} Until then, a throw "
        warn(message + "during sampling will end the run.")
    refusals.require_finite(table, evaluator.solvers, start)
    return evaluator.with_surface(scale=surface.scale), start


def _search(
    request: Request, evaluator: Evaluator, search: StartSearch, draws: np.ndarray, throws: list
) -> tuple[Surface, Start]:
    table, given = evaluator.table, flat_params(search.table, request.init_params)
    surface = replace(evaluator.surface, scale=first_scale(table, draws))
    unsettled = OpenScales.of(table, surface.scale, draws)
    scale = unsettled.before_search(surface, draws) if given is None else surface.scale
    for _ in range(_MAX_SEARCHES):
        surface = replace(surface, scale=scale)
        start = search.find(FIXED_KEY, surface, given, _MAX_ATTEMPTS, throws)
        scale = unsettled.after_search(surface, draws, start)
        if np.array_equal(scale, surface.scale):
            break
    return surface, start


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
