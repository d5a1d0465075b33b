"""Choose how to store and differentiate a Jacobian, by finding out what the model allows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_coarea._util.compiling import by_structure
from numpyro_coarea._util.jaxprs import equations
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.primitives import derivative_calls
from numpyro_coarea.manifold.jacobian.derivatives import Mode, Modes, value_and_gradient
from numpyro_coarea.manifold.jacobian.layout import DenseLayout, Layout
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.jacobian.sparsity import sparsity_pattern
from numpyro_coarea.manifold.jacobian.structure import MIN_BAND, sparse_layout
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.program import flat
from numpyro_coarea.model.solver_errors import gist
from numpyro_coarea.model.table import SiteTable

MAX_FACTOR_SIZE = 25_000_000
# Below this many rows or latents, the dense factor is as fast as any.
_MIN_SPARSE = 24
# Forward mode over forward mode takes a pass for every pair of coordinates.
_MAX_FORWARD_CURVATURE = 16
# Operations in a Jacobian, past which a CPU loses more to a batch's idle lanes than it gains.
_MAX_BATCHED_FLOPS = 3e5


def candidate_layouts(surface: Surface, table: SiteTable, *, sparse: bool) -> list[Layout]:
    """The layouts that fit in memory, cheapest first. `sparse` needs concrete data."""
    dense = DenseLayout(surface.num_rows, surface.num_latents)
    size = dense.size(surface.num_lifted)
    layouts: list[Layout] = [dense]
    cause = ""
    if sparse and min(surface.num_rows, surface.num_latents) >= _MIN_SPARSE:
        found, filler = layout_by_pattern(surface)
        cause = f" The operation that does most to link the rows is {filler}."
        if found is not None and _gain_needed(found) * found.size(surface.num_lifted) < size:
            layouts.insert(0, found)
    layouts = [each for each in layouts if each.size(surface.num_lifted) <= MAX_FACTOR_SIZE]
    if not layouts:
        raise ConstraintError(
            f"{table.site_names()}: {surface.num_rows:,} rows on {surface.num_latents:,} "
            f"latents need a dense factor of {size:,} numbers, which is too large: the limit is "
            f"{MAX_FACTOR_SIZE:,}. Use fewer rows, or write each with a few latents of its own "
            f"(in a plate or along a grid) so that a block or banded factor applies.{cause}"
        )
    return layouts


def _gain_needed(layout: SparseLayout) -> float:
    """In size. A wide border takes most of the time, which grows as the square of its rows."""
    return 1.7 if len(layout.shared_rows) >= _MIN_SPARSE else 3


def layout_by_pattern(
    surface: Surface, *, is_series: bool = False
) -> tuple[SparseLayout | None, str]:
    """And the primitive that does most to link the rows."""
    # The noise is included because it enters a row too, multiplied by η.
    pattern, filler = sparsity_pattern(
        lambda x: surface.residual(jax.numpy.pad(x, (0, surface.num_lifted))),
        surface.scale,
        is_fine=is_series,
    )
    min_band = 1 if is_series else MIN_BAND
    return None if pattern is None else sparse_layout(pattern, surface.num_lifted, min_band), filler


def with_modes(
    surface: Surface,
    table: SiteTable,
    layouts: tuple[Layout, ...],
    prefer_forward: bool,
    tried: tuple[tuple[Layout, Mode], ...] = (),
) -> Surface | None:
    """With the best layout and modes that JAX can compile. None if all have been `tried`."""
    found = _working_modes(surface, table.site_names(), layouts, prefer_forward, tried)
    return found and replace(surface, layout=found[0], modes=found[1])


@by_structure
def _working_modes(
    surface: Surface, subject: str, layouts: tuple[Layout, ...], prefer_forward: bool, tried: tuple
) -> tuple[Layout, Modes] | None:
    position = flat(surface.num_latents + surface.num_lifted)
    errors: list[Exception] = []

    def working(fn: Callable, options: list[Surface]) -> Surface | None:
        errors.clear()
        if surface.is_costly:
            options = sorted(options, key=partial(_solver_calls, fn, position))
        for option in options:
            if (error := _failure(fn, option, position)) is None:
                return option
            errors.append(error)
        return None

    def refusal(what: str) -> ConstraintError:
        return ConstraintError(
            f"{subject}: JAX cannot differentiate {what} in either mode "
            f"({gist(errors[0])}). The co-area factor needs the exact Jacobian: give the "
            "solver a derivative with jax.custom_vjp or jax.custom_jvp."
        )

    def ordered(modes: tuple[Mode, ...]) -> list[Mode]:
        return sorted(modes, key=lambda mode: not (prefer_forward and mode == "forward"))

    options = [
        replace(surface, layout=layout, modes=Modes(jacobian=mode))
        for layout in layouts
        for mode in ordered(layout.preferred_modes)
        if mode != "reverse" or surface.num_rows**2 <= MAX_FACTOR_SIZE
        if (layout, mode) not in tried
    ]
    if (best := working(Surface.linearize, options)) is None:
        if tried:
            return None
        raise refusal("the constraint") from errors[0]
    options = [_with_modes(best, gradient=mode) for mode in ordered(("reverse", "forward"))]
    if (best := working(Surface.first_order_guidance, options)) is None:
        raise refusal("the log density") from errors[0]
    curvatures: list[Mode] = ["reverse"]
    if best.modes.jacobian == "forward" and len(position) <= _MAX_FORWARD_CURVATURE:
        curvatures.append("forward")
    curved = working(_second_derivative, [_with_modes(best, curvature=m) for m in curvatures])
    return best.layout, (curved or _with_modes(best, curvature=None)).modes


def _failure(fn: Callable, surface: Surface, position: Any) -> Exception | None:
    try:
        traced = jax.jit(full_precision(fn)).trace(surface, position)
        # Forward mode through a rule for reverse mode fails only when it is lowered.
        if any(each.primitive.name == "custom_lin" for each in equations(traced.jaxpr)):
            traced.lower()
    except ConstraintError:
        raise
    except Exception as error:
        return error
    return None


class Traits(NamedTuple):
    """What a model's program allows."""

    has_callbacks: bool
    is_worth_batching: bool  # on a CPU, only small plain programs are
    has_gradient: bool  # in reverse mode, through the rows and the density together
    may_hang: bool  # whether it has a loop or a callback that need not end


@by_structure
def traits_of(surface: Surface) -> Traits:
    def evaluate(surface: Surface, position: Any) -> tuple:
        return surface.linearize(position), surface.plain_potential(position)

    def total(surface: Surface, position: Any) -> Any:
        return surface.residual(position).sum() + surface.plain_potential(position)[0]

    position = flat(surface.num_latents + surface.num_lifted)
    lowered = jax.jit(full_precision(evaluate)).lower(surface, position)
    text = lowered.as_text()
    has_callbacks = surface.modes.jacobian == "serial" or "callback" in text
    is_small = jax.default_backend() != "cpu" or (
        "custom_call" not in text
        and (lowered.cost_analysis() or {}).get("flops", np.inf) <= _MAX_BATCHED_FLOPS
    )
    has_gradient = surface.num_lifted > 0 and not _failure(jax.grad(total, 1), surface, position)
    names = (each.primitive.name for each in equations(jax.make_jaxpr(total)(surface, position)))
    may_hang = has_callbacks or "while" in names
    return Traits(has_callbacks, is_small and not has_callbacks, has_gradient, may_hang)


def _solver_calls(fn: Callable, position: Any, surface: Surface) -> float:
    """A mode that cannot be traced goes last, as does one whose loop would hide its calls."""
    with suppress(Exception):
        if surface.modes.jacobian != "serial":
            return derivative_calls(jax.make_jaxpr(fn)(surface, position))
    return np.inf


def _with_modes(surface: Surface, **modes: Any) -> Surface:
    return replace(surface, modes=surface.modes._replace(**modes))


def _second_derivative(surface: Surface, position: Any) -> Any:
    def size(position: Any) -> tuple[Any, None]:
        return sum((part**2).sum() for part in jax.tree.leaves(surface.linearize(position))), None

    assert surface.modes.curvature is not None
    return value_and_gradient(size, position, surface.modes.curvature)
