"""A first point on the surface, and the scales in which it was found."""

from dataclasses import replace

import numpy as np

from numpyro_coarea.errors import warn
from numpyro_coarea.infer.checks import densities, refusals
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import cut_series
from numpyro_coarea.infer.search.open_scales import OpenScales
from numpyro_coarea.infer.search.scales import first_scale
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch, flat_params
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.solver_errors import SolverRaised, solver_error
from numpyro_coarea.model.table import SiteTable

_MAX_ATTEMPTS = 48
_MAX_SEARCHES = 4  # each at the scales that the last one showed


def evaluator_for(request: Request, program: Program) -> tuple[Evaluator, StartSearch]:
    return cut_series(request, program.table) or (
        request.evaluator(program),
        StartSearch(request.model, program.table, request.init_strategy),
    )


def nearest_start(request: Request) -> tuple[np.ndarray, bool]:
    """Latents on the surface or at the nearest miss, and which, with no further check."""
    table = SiteTable.of(request.model.first_trace(request.init_strategy))
    evaluator, search = evaluator_for(request, trace_program(request.model, table))
    surface, start = _search(request, evaluator, search, search.prior_draws(FIXED_KEY), [])
    return start.position[: table.num_latents] * surface.scale, bool(start.potential < np.inf)


def finite_start(
    request: Request, evaluator: Evaluator, search: StartSearch, draws: np.ndarray
) -> tuple[Evaluator, Start]:
    """A point on the surface, or else the nearest finite miss, and the scale that it is in."""
    table = evaluator.table
    errors: list[SolverRaised] = []
    surface, start = _search(request, evaluator, search, draws, errors)
    if errors and not np.isfinite(start.potential):
        raise errors[0]
    if errors:
        message = f"{solver_error(table.site_names(), errors[0])} Until then, an error "
        warn(message + "during sampling will end the run.")
    if not np.isfinite(start.distance):
        densities.require_finite_ends(request.model.first_trace(request.init_strategy))
    refusals.require_finite(table, evaluator.solvers, start)
    return evaluator.with_surface(scale=surface.scale), start


def _search(
    request: Request, evaluator: Evaluator, search: StartSearch, draws: np.ndarray, errors: list
) -> tuple[Surface, Start]:
    table, given = evaluator.table, flat_params(search.table, request.init_params)
    surface = replace(evaluator.surface, scale=first_scale(table, draws))
    open_scales = OpenScales.of(table, surface.scale, draws)
    scale = open_scales.before_search(surface, draws) if given is None else surface.scale
    for _ in range(_MAX_SEARCHES):
        surface = replace(surface, scale=scale)
        start = search.find(FIXED_KEY, surface, given, _MAX_ATTEMPTS, errors)
        scale = open_scales.after_search(surface, draws, start)
        if np.array_equal(scale, surface.scale):
            break
    return surface, start
