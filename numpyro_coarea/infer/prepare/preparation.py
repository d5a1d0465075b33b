"""A model and its data, turned into a surface that has been checked. NumPy on an `Evaluator`."""

from dataclasses import replace

import jax
import numpy as np

from numpyro_coarea._util.digests import Digest
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.meter import setting_up, spent_by
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.infer.checks import redundancy
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.prepare.examination import examine, restated
from numpyro_coarea.infer.prepare.far_ends import without_far_ends
from numpyro_coarea.infer.prepare.first_point import evaluator_for
from numpyro_coarea.infer.prepare.flat_start import at_centre, centre_of
from numpyro_coarea.infer.prepare.polytopes import Flat, flat_of, walls_of
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.region import read_region
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.unbounded import require_bounded
from numpyro_coarea.infer.search.starts import StartSearch
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.pins import Pins
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.restated import Restatement
from numpyro_coarea.model.sides import with_split_ranges
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Trace


def prepare(request: Request, last: Prepared | None = None) -> Prepared:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    `last` is returned if it is of the same program on the very same arguments.
    """
    trace = request.model.first_trace(request.init_strategy)
    if request.guesses:
        request.guesses.require_sites(trace)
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
    before = spent_by(solvers := solvers_in(program.density.code.jaxpr))
    try:
        with catching_solver_errors():
            prepared = _within_region(request, program, trace)
    except SolverRaised as error:
        raise solver_error(program.table.site_names(), error) from error
    prepared = replace(prepared, identity=identity, spent=spent_by(solvers) - before)
    is_searched = prepared.may_search and not prepared.solvers
    positions = prepared.mode_search.positions() if is_searched else ()
    if message := prepared.unequally_implied(positions):
        raise ConstraintError(f"{message} {redundancy.EFFECT} {redundancy.KEEP_ONE}")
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
    if request.reads_linear:
        require_bounded(request.model, table, trace)
    is_plain = not solvers_in(program.density.code.jaxpr)
    flat = flat_of(region, table, trace) if region and is_plain else None
    if region and (model := without_far_ends(region, flat, trace)) is not request.model:
        request, table = restated(request, table, model)
        trace = request.model.first_trace(request.init_strategy)
        return _within_region(request, trace_program(request.model, table), trace)
    if region and (region.pins or region.pins.meet_every_row):
        request = replace(request, model=request.model.with_pins(region.pins))
        pinned = request.model.first_trace(request.init_strategy)
        table = replace(SiteTable.of(pinned), pins=region.pins)
        trace = pinned if region.pins else trace
    if table.pins:
        warn(
            f"The linear rows and bounds pin {table.place_names(table.pins.entries)}: each "
            "can take no value but its bound, and is fixed there."
        )
    if dropped := (region.met_rows if region else {}) | (flat.implied if flat else {}):
        rows = {place: row for row, place in enumerate(table.hard_places)}
        table = table.without_rows({rows[place]: each for place, each in dropped.items()})
    is_whole = region and region.parts.is_whole
    ties = Ties(request.model, {} if is_whole else trace)
    if request.splits_ranges and not flat:
        request, table = restated(request, table, with_split_ranges(request.model, trace))
    program = program if table is program.table else trace_program(request.model, table)
    evaluator, search = evaluator_for(request, program)
    with setting_up(evaluator.solvers):
        ties.require_none()
        may_centre = table.num_rows and not evaluator.table.is_series
        prepared = at_centre(flat, request, evaluator, search) if flat and may_centre else None
        prepared = prepared or examine(_starting_in(flat, request, search), evaluator, search)
        ties.require_none(prepared.own_latents[None])
    polytope = flat.polytope if flat else None
    walls = walls_of(region, polytope) if region and polytope else ""
    request = replace(request, model=prepared.model)
    return replace(prepared, request=request, polytope=polytope, walls=walls, ties=ties)


def _starting_in(flat: Flat | None, request: Request, search: StartSearch) -> Request:
    """A polytope's centre needs no search."""
    if flat is None or request.init_params is not None or not search.is_default:
        return request
    return replace(request, init_params=search.table.unflatten(centre_of(flat)))
