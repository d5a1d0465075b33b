"""A model and its data, turned into a surface that has been checked, and one point on it.

Under a trace each check runs on the host, and hands on a value so that JAX keeps it, in order.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import init_to_sample, init_to_uniform

from numpyro_coarea._util.tracing import SolverThrew, catching_throws, on_host, only_if
from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.infer.prepare import crossing, refusals
from numpyro_coarea.infer.prepare.measurements import Survey
from numpyro_coarea.infer.prepare.problem import Problem, Request, Tools
from numpyro_coarea.infer.prepare.scales import initial_scale, revised_scale
from numpyro_coarea.infer.prepare.starts import flat_params
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.probes import Line, Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.table import Blueprint, Trace, trace_model
from numpyro_coarea.model.throws import throw_error

_MAX_ATTEMPTS = 48


def prepare(request: Request, reusable: Tools | None = None) -> Problem:
    """Find the surface, or raise a ConstraintError that says why it cannot be sampled.

    The checks use a key of their own, so that what is refused does not depend on the seed.
    """
    blueprint = Blueprint.of(first_trace(request))
    if reusable is None or reusable.blueprint != blueprint:
        reusable = Tools(request, blueprint, sparse=True)
    try:
        with catching_throws():
            return _examine(request, reusable)
    except SolverThrew as error:
        raise throw_error(blueprint.site_names(), error) from error


def first_trace(request: Request) -> Trace:
    """One run of the model, at the first point where its solver does not throw."""
    strategies = (request.init_strategy, init_to_sample, init_to_uniform(radius=0.1))
    for seed in range(_MAX_ATTEMPTS):
        try:
            with catching_throws():
                fill = strategies[seed % len(strategies)]
                return trace_model(request.model, request.args, request.kwargs, seed, fill)
        except SolverThrew as error:
            thrown = error
    raise throw_error("Before any constraint site", thrown) from thrown


def _examine(request: Request, tools: Tools) -> Problem:
    blueprint, surface = tools.blueprint, tools.surface(request)
    prior_draws = tools.starter.prior_draws(jax.random.key(0), tools.data(request))
    surface = replace(surface, scale=_scale(blueprint, surface, prior_draws))
    surface, start = _finite_start(request, tools, surface, prior_draws)

    survey = Survey(tools, surface, start.position)
    here = survey.reading(start.position)
    lines = survey.lines(here)
    start = _crossing_start(survey, start, lines, prior_draws)
    surface = replace(surface, rounding=_rounding(blueprint, surface, start, lines))
    survey = replace(survey, surface=surface)

    if blueprint.num_hard and request.is_traced:
        start = _start_without_redundancy(survey, start, here, prior_draws)
    elif blueprint.num_hard and _may_lack_rank(tools, start, here):
        if not tools.is_dense:
            return _examine(request, _dense_tools(request, tools, start))
        survey = _without_redundant_rows(request, survey, start, here, prior_draws)
    kept = survey.tools.blueprint
    refusals.require_freedom(kept, request.allows_points)
    position = _regular_position(survey, start)
    return Problem(request, kept, survey.surface, position, here.row_sizes, tools, surface)


def _scale(blueprint: Blueprint, surface: Surface, prior_draws: AnyArray) -> AnyArray:
    def judge(prior_draws: np.ndarray) -> np.ndarray:
        scale = initial_scale(prior_draws)
        refusals.require_representable(blueprint, scale, prior_draws.dtype)
        return scale

    return on_host(judge, surface.scale, prior_draws)


def _finite_start(
    request: Request, tools: Tools, surface: Surface, prior_draws: AnyArray
) -> tuple[Surface, Start]:
    """A point on the surface, or else the nearest finite miss, and the scale that it is in."""
    blueprint, starter, data = tools.blueprint, tools.starter, tools.data(request)
    given = request.init_params
    given = None if given is None else flat_params(blueprint, given, ())

    def find(scale: AnyArray) -> Start:
        scaled, key = replace(surface, scale=scale), jax.random.key(0)
        return starter.find(key, scaled, data, given, max_attempts=_MAX_ATTEMPTS)

    starter.throws.clear()
    start = find(surface.scale)
    scale = on_host(revised_scale, surface.scale, surface.scale, prior_draws, start)
    start = only_if((scale != surface.scale).any(), partial(find, scale), start)
    if starter.throws and not np.isfinite(start.potential):
        raise starter.throws[0]
    if starter.throws:
        message = f"{throw_error(blueprint.site_names(), starter.throws[0])} Until then, a throw "
        warnings.warn(
            message + "during sampling will end the run.", ConstraintWarning, stacklevel=2
        )
    start = _checked(start, partial(refusals.require_finite, blueprint))
    return replace(surface, scale=scale), start


def _checked(start: Start, require: Callable[..., None], *measurements: Any) -> Start:
    """The start, once `require(start, *measurements)` has passed on the host."""

    def position(start: Start, *measurements: Any) -> AnyArray:
        require(start, *measurements)
        return start.position

    return start._replace(position=on_host(position, start.position, start, *measurements))


def _crossing_start(
    survey: Survey, start: Start, lines: list[Line], prior_draws: AnyArray
) -> Start:
    blueprint = survey.tools.blueprint
    if not blueprint.num_hard:
        return start

    def confirm() -> Start:
        elsewhere = survey.residuals_elsewhere(lines[0].reading, prior_draws)
        return _checked(start, partial(crossing.require_crossing, blueprint), lines, elsewhere)

    is_doubtful = on_host(partial(crossing.is_doubtful, blueprint), np.False_, start, lines)
    return only_if(is_doubtful, confirm, start)


def _rounding(blueprint: Blueprint, surface: Surface, start: Start, lines: list[Line]) -> AnyArray:
    """Each row's rounding error, once the Jacobian has passed a finite-difference check."""

    def judge(_: Start, lines: list[Line]) -> np.ndarray:
        errors = [probes.slope_error(values, at.slope, at.row_sizes) for values, at in lines]
        refusals.require_right_jacobian(blueprint, np.nan_to_num(np.fmin(*errors)))
        return probes.rounding_error(lines[0].residuals, lines[0].reading.slope)

    return on_host(judge, surface.rounding, start, lines)


def _may_lack_rank(tools: Tools, start: Start, here: Reading) -> bool:
    if not np.isfinite(start.potential):
        return True
    eps = np.finfo(here.normal.dtype).eps
    limit = eps ** (-0.35 if tools.is_dense else -0.7)
    is_sound = np.abs(here.normal).max() < limit and here.factor_error < eps**0.25
    return not is_sound or tools.blueprint.num_hard > tools.blueprint.num_latents


def _dense_tools(request: Request, tools: Tools, start: Start) -> Tools:
    """Only the dense factor can say which rows are at fault."""
    try:
        return Tools(request, tools.blueprint, sparse=False)
    except ConstraintError as error:
        refusals.require_feasible(tools.blueprint, start)
        raise ConstraintError(
            f"{tools.blueprint.site_names()}: the hard rows are rank deficient, and too many to "
            "search for the redundant ones. Remove rows that others imply, or give the site "
            f"`noise`.{refusals.precision_hint(start.position.dtype)}"
        ) from error


def _without_redundant_rows(
    request: Request, survey: Survey, start: Start, here: Reading, prior_draws: AnyArray
) -> Survey:
    blueprint, surface = survey.tools.blueprint, survey.surface
    elsewhere = survey.hard_jacobians_elsewhere(prior_draws)
    dropped = refusals.redundant_rows(blueprint, here, elsewhere, surface.rounding)
    kept = blueprint.without_rows(dropped)
    refusals.require_freedom(kept, request.allows_points)
    refusals.require_feasible(blueprint, start)
    if not dropped:
        return survey
    warnings.warn(
        f"Dropping the redundant rows {blueprint.row_names(dropped, most=20)}: each is a "
        "fixed combination of earlier hard rows, so the posterior is unchanged. Remove or "
        "mask them to silence this warning.",
        ConstraintWarning,
        stacklevel=2,
    )
    tools, rounding = Tools(request, kept, sparse=True), np.delete(surface.rounding, dropped)
    surface = replace(tools.surface(request), scale=surface.scale, rounding=rounding)
    return Survey(tools, surface, start.position)


def _start_without_redundancy(
    survey: Survey, start: Start, here: Reading, prior_draws: AnyArray
) -> Start:
    """With traced data the number of rows is fixed before they can be measured."""
    blueprint = survey.tools.blueprint

    def require(_: Start, *measurements: Any) -> None:
        refusals.require_no_redundancy(blueprint, refusals.redundant_rows(blueprint, *measurements))

    def confirm() -> Start:
        elsewhere = survey.hard_jacobians_elsewhere(prior_draws)
        return _checked(start, require, here, elsewhere, survey.surface.rounding)

    may_lack_rank = partial(_may_lack_rank, survey.tools)
    is_doubtful = on_host(may_lack_rank, np.False_, start, here._replace(entries=None))
    return only_if(is_doubtful, confirm, start)


def _regular_position(survey: Survey, start: Start) -> Any:
    """The start, provided that the surface is smooth there and rounding can resolve it."""
    blueprint = survey.tools.blueprint

    def off_surface(start: Start, here: Reading) -> AnyArray:
        with np.errstate(invalid="ignore"):
            normal = here.normal / np.abs(here.normal).max()
            offset = np.minimum(30 * np.maximum(here.resolution, start.distance), 0.3) * normal
        generic = 1e-3 * probes.generic_direction(len(normal))
        return start.position + (offset if np.isfinite(offset).all() else generic)

    def require(start: Start, here: Reading, nearby: Reading) -> None:
        if len(start.residual) == blueprint.num_rows:
            refusals.require_feasible(blueprint, start)
        refusals.require_regular(blueprint, here, nearby)

    # Read again, since the resolution depends on the rounding that has been measured since.
    here = survey.reading(start.position)._replace(entries=None)
    nearby = survey.reading(on_host(off_surface, start.position, start, here))
    return _checked(start, require, here, nearby._replace(entries=None)).position
