"""A model and its data, turned into a surface that has been checked, and one point on it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_sample, init_to_uniform

from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.infer import refusals
from numpyro_coarea.infer.blueprint import Blueprint, Trace, trace_model
from numpyro_coarea.infer.crossing import require_crossing
from numpyro_coarea.infer.host import (
    SolverThrew,
    catching_throws,
    fetch,
    on_host,
    quick_jit,
)
from numpyro_coarea.infer.program import array_arguments, trace_program
from numpyro_coarea.infer.starts import Starter, flat_params, initial_scale
from numpyro_coarea.infer.strategy import candidate_layouts, with_strategy
from numpyro_coarea.infer.throws import throw_error
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.layout import DenseLayout
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface

_MAX_ATTEMPTS = 48


@dataclass(frozen=True)
class Request:
    """What is to be sampled, and the user's wishes about it."""

    model: Callable
    args: tuple
    kwargs: dict
    init_strategy: Callable = init_to_uniform
    init_params: Any = None  # of one chain
    prefer_forward: bool = False
    is_traced: bool = False  # whether the data are
    allows_points: bool = False  # whether a surface of isolated points will do


class Tools:
    """Everything that is traced or compiled for one blueprint, and the surface that it acts on."""

    def __init__(self, request: Request, blueprint: Blueprint, *, sparse: bool) -> None:
        model, args, kwargs = request.model, request.args, request.kwargs
        self.blueprint = blueprint
        # Only a dense program is reused for other data: an index array can change the structure.
        self.program = trace_program(model, args, kwargs, blueprint, takes_data=False)
        dtype = jax.numpy.result_type(float)
        surface = Surface(
            *self.program.bind(args, kwargs),
            scale=np.ones(blueprint.num_latents, dtype),
            rounding=np.zeros(blueprint.num_rows, dtype),
            layout=DenseLayout(blueprint.num_rows, blueprint.num_latents),
            num_lifted=blueprint.num_lifted,
        )
        layouts = candidate_layouts(surface, blueprint, sparse=sparse and not request.is_traced)
        if isinstance(layouts[0], DenseLayout) and not request.is_traced:
            # A model that needs its arguments concrete fails here, and keeps them as constants.
            with suppress(Exception):
                self.program = trace_program(model, args, kwargs, blueprint, takes_data=True)
        self._surface = surface
        self._surface = with_strategy(
            self.surface(request), blueprint, layouts, prefer_forward=request.prefer_forward
        )
        self.starter = Starter(model, args, kwargs, blueprint, request.init_strategy)
        self.probe = quick_jit(probes.probe)
        self.residuals = quick_jit(lambda surface, points: lax.map(surface.residual, points))

    @property
    def is_dense(self) -> bool:
        return isinstance(self._surface.layout, DenseLayout)

    def surface(self, request: Request) -> Surface:
        potential_fn, rows_fn = self.program.bind(request.args, request.kwargs)
        return replace(self._surface, potential_fn=potential_fn, rows_fn=rows_fn)

    def data(self, request: Request) -> list[Any]:
        return array_arguments(request.args, request.kwargs) if self.program.takes_data else []


@dataclass(frozen=True)
class Problem:
    request: Request
    blueprint: Blueprint  # without its redundant rows
    surface: Surface
    start: Array
    row_sizes: Array  # of the Jacobian at the start, with the redundant rows
    tools: Tools  # for all the rows, redundant ones included
    search_surface: Surface

    def start_of_chain(self, key: Array, given: Any) -> Array:
        """A start of this chain's own, or the shared one if its search fails."""
        starter = self.tools.starter
        data = self.tools.data(self.request)
        found = starter.find(key, self.search_surface, data, given, max_attempts=16)
        is_found = found.potential < np.inf
        if isinstance(is_found, jax.core.Tracer):
            return jax.numpy.where(is_found, found.position, self.start)
        return found.position if is_found else self.start

    def rival_starts(self, key: Array, known: np.ndarray) -> np.ndarray:
        """Unconstrained latents where further chains could start, given one chain's latents."""
        surface, data = self.search_surface, self.tools.data(self.request)
        positions = self.tools.starter.rivals(key, surface, data, known)
        return positions[:, : surface.num_latents] * surface.scale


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


def _examine(request: Request, tools: Tools) -> Problem:
    blueprint, starter, data = tools.blueprint, tools.starter, tools.data(request)
    key = jax.random.key(0)
    surface = tools.surface(request)
    prior_draws = starter.prior_draws(key, data)
    surface = replace(surface, scale=on_host(initial_scale, surface.scale, prior_draws))
    given = request.init_params
    given = None if given is None else flat_params(blueprint, given, ())
    starter.throws.clear()
    start = starter.find(key, surface, data, given, max_attempts=_MAX_ATTEMPTS)
    if starter.throws and not np.isfinite(start.potential):
        raise starter.throws[0]

    if starter.throws:
        message = f"{throw_error(blueprint.site_names(), starter.throws[0])} Until then, a throw "
        warnings.warn(
            message + "during sampling will end the run.", ConstraintWarning, stacklevel=2
        )

    lines = _lines(tools, surface, start)
    if not request.is_traced:
        normal = lines[0].reading.normal
        elsewhere = partial(_residuals_elsewhere, tools, surface, start, normal, prior_draws)
        require_crossing(blueprint, start, lines, elsewhere)
    surface = replace(surface, rounding=_rounding(blueprint, surface, start, lines))
    here = _probe(tools, surface, start.position)
    kept, final_tools, final = blueprint, tools, surface
    if not request.is_traced and blueprint.num_hard and _may_lack_rank(tools, here, start):
        if not tools.is_dense:
            return _examine(request, _dense_tools(request, tools, start))
        dropped = _redundant_rows(tools, surface, start, here, prior_draws)
        kept = blueprint.without_rows(dropped)
        refusals.require_freedom(kept, request.allows_points)
        refusals.require_feasible(blueprint, start)
        if dropped:
            warnings.warn(
                f"Dropping the redundant rows {blueprint.row_names(dropped, most=20)}: each is a "
                "fixed combination of earlier hard rows, so the posterior is unchanged. Remove or "
                "mask them to silence this warning.",
                ConstraintWarning,
                stacklevel=2,
            )
            final_tools = Tools(request, kept, sparse=True)
            rounding = np.delete(surface.rounding, dropped)
            final = replace(final_tools.surface(request), scale=surface.scale, rounding=rounding)
    refusals.require_freedom(kept, request.allows_points)
    position = _regular_position(final_tools, final, start)
    return Problem(request, kept, final, position, here.row_sizes, tools, surface)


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


def _probe(tools: Tools, surface: Surface, position: Any) -> probes.Reading:
    direction = probes.generic_direction(len(position)).astype(position.dtype)
    return fetch(tools.probe(surface, position, direction))


def _lines(tools: Tools, surface: Surface, start: Start) -> list[probes.Line]:
    """One through the start, and one nearby in case the start lies on a kink."""
    if not isinstance(start.distance, jax.core.Tracer):
        refusals.require_finite(tools.blueprint, start)
    direction = probes.generic_direction(len(start.position)).astype(start.position.dtype)
    return [
        probes.Line(
            fetch(tools.residuals(surface, centre + probes.stencil(direction))),
            _probe(tools, surface, centre)._replace(entries=None),
        )
        for centre in (start.position, start.position + 0.05 * direction)
    ]


def _residuals_elsewhere(
    tools: Tools, surface: Surface, start: Start, normal: Array, prior_draws: np.ndarray
) -> list[np.ndarray]:
    """Along the normal, towards the origin, along other lines and at draws of the prior."""
    position = np.asarray(start.position)
    with np.errstate(invalid="ignore"):
        directions = [normal / np.abs(normal).max(), 3 * position]
    directions += [probes.generic_direction(len(position), seed) for seed in (1, 2, 3)]
    batches = [position + probes.stencil(np.nan_to_num(each)) for each in directions]
    draws = np.concatenate(prior_draws)[: len(batches[0])] / surface.scale
    batches.append(np.pad(draws, ((0, 0), (0, surface.num_lifted))))
    found = []
    for batch in batches:
        with suppress(SolverThrew), catching_throws():
            found.append(fetch(tools.residuals(surface, batch.astype(position.dtype))))
    return found


def _rounding(
    blueprint: Blueprint, surface: Surface, start: Start, lines: list[probes.Line]
) -> Any:
    """Each row's rounding error, once the Jacobian has passed a finite-difference check."""

    def judge(start: Start, lines: list[probes.Line]) -> np.ndarray:
        refusals.require_finite(blueprint, start)
        errors = [probes.slope_error(values, at.slope, at.row_sizes) for values, at in lines]
        refusals.require_right_jacobian(blueprint, np.nan_to_num(np.fmin(*errors)))
        return probes.rounding_error(lines[0].residuals, lines[0].reading.slope)

    return on_host(judge, surface.rounding, start, lines)


def _may_lack_rank(tools: Tools, here: probes.Reading, start: Start) -> bool:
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


def _redundant_rows(
    tools: Tools, surface: Surface, start: Start, here: probes.Reading, prior_draws: np.ndarray
) -> list[int]:
    size = len(start.position)
    points = [
        start.position + spread * probes.generic_direction(size, seed)
        for seed, spread in enumerate((0.1, 0.5, 1.0), start=1)
    ]
    points += [np.pad(x / surface.scale, (0, surface.num_lifted)) for x in prior_draws[0, :2]]
    jacobians = [here.entries]
    for point in points:
        try:
            with catching_throws():
                point = point.astype(start.position.dtype)
                if np.isfinite(fetch(tools.residuals(surface, point[None]))).all():
                    jacobians.append(_probe(tools, surface, point).entries)
        except SolverThrew:
            continue
    if len(jacobians) == 1:
        return []  # dependence on the surface alone does not make a row redundant
    return refusals.redundant_rows(tools.blueprint, jacobians, here.residual, surface.rounding)


def _regular_position(tools: Tools, surface: Surface, start: Start) -> Any:
    """The start, provided that the surface is smooth there and rounding can resolve it."""
    here = _probe(tools, surface, start.position)._replace(entries=None)

    def off_surface(start: Start, here: probes.Reading) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            normal = here.normal / np.abs(here.normal).max()
            offset = np.minimum(30 * np.maximum(here.resolution, start.distance), 0.3) * normal
        generic = 1e-3 * probes.generic_direction(len(normal))
        return start.position + (offset if np.isfinite(offset).all() else generic)

    nearby = _probe(tools, surface, on_host(off_surface, start.position, start, here))

    def judge(start: Start, here: probes.Reading, nearby: probes.Reading) -> Array:
        if len(start.residual) == tools.blueprint.num_rows:
            refusals.require_feasible(tools.blueprint, start)
        refusals.require_regular(tools.blueprint, here, nearby)
        return start.position

    return on_host(judge, start.position, start, here, nearby._replace(entries=None))
