"""Projection onto the surface along the normals of a known point, by Broyden's method.

The result is a function of the point and the move alone. The reverse check relies on that, so no
solver memory is carried from one call to the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.jacobian.factors import Factor, combine, inner
from numpyro_coarea.manifold.surface import Point, Surface

# Corrections must stay under an envelope that shrinks at this rate. A projection that stalls then
# ends after a few solves, and the user's solver never sees a far-flung iterate.
_ENVELOPE_START = 6.0
_ENVELOPE_RATE = 0.75
_MAX_SOLVES = 80
_MAX_EXPLICIT_ENTRIES = 2048
_MEMORY = 8


class Projection(NamedTuple):
    move: Array  # from the point to the surface
    failure: Array
    num_solves: Array


def return_tolerance(point: Point) -> Array:
    """How near a step run backwards must come to its start."""
    return jnp.minimum(1000 * point.tolerance, jnp.maximum(4 * point.tolerance, 3e-3))


def project(
    surface: Surface, point: Point, move: Array, tolerance: Array, skip: Array
) -> Projection:
    """Add normal directions to a tangent `move` until it ends within `tolerance` of the surface.

    With `skip`, nothing is evaluated and the result means nothing.
    """
    # Below this the envelope no longer applies. So a backward run, which may stop here, succeeds
    # exactly when a forward run from the same point would.
    near = return_tolerance(point)
    small = len(move) * surface.num_rows <= _MAX_EXPLICIT_ENTRIES
    inverse = (_Explicit if small else _LimitedMemory).start(point.factor, surface.num_rows, move)

    def is_running(state: _Iterate) -> Array:
        allowed = jnp.maximum(state.envelope, near)
        return (state.error > tolerance) & (state.error <= allowed) & (state.turns < _MAX_SOLVES)

    def iterate(state: _Iterate) -> _Iterate:
        newton = state.inverse.solve(point.factor, surface.residual(point.position + state.move))
        # Broyden's good update of the inverse only rescales this step, and adds rank one.
        is_first = state.turns == 0
        length = jnp.where(is_first, 1, inner(state.step, state.step))
        stretch = length / (length + inner(state.step, newton))
        step = -stretch * newton
        return _Iterate(
            move=state.move + step,
            step=step,
            inverse=state.inverse.update(step / length, state.step, state.turns - 1),
            error=jnp.abs(stretch) * jnp.linalg.norm(newton),
            envelope=state.envelope * _ENVELOPE_RATE,
            turns=state.turns + 1,
        )

    reach = _ENVELOPE_START * jnp.linalg.norm(move) + near
    error = jnp.where(skip, 0, reach)
    start = _Iterate(move, jnp.zeros_like(move), inverse, error, reach, jnp.int32(0))
    end = lax.while_loop(is_running, iterate, start)
    failure = first_failure(
        jnp.int32(Failure.NONE),
        (~jnp.isnan(end.error), Failure.NON_FINITE),
        (end.error <= tolerance, Failure.PROJECTION),
    )
    return Projection(end.move, failure, end.turns)


class _Explicit(NamedTuple):
    """The estimate of the pseudo-inverse, transposed, as a matrix."""

    matrix: Array

    @classmethod
    def start(cls, factor: Factor, num_rows: int, like: Array) -> "_Explicit":
        return cls(jax.vmap(factor.correction)(jnp.eye(num_rows, dtype=like.dtype)))

    def solve(self, factor: Factor, residual: Array) -> Array:
        return combine(residual, self.matrix)

    def update(self, left: Array, right: Array, index: Array) -> "_Explicit":
        return _Explicit(self.matrix + jnp.outer(inner(self.matrix, right), left))


class _LimitedMemory(NamedTuple):
    """The same estimate as (I + leftᵀ right) J⁺. It stops learning when its memory is full."""

    left: Array
    right: Array

    @classmethod
    def start(cls, factor: Factor, num_rows: int, like: Array) -> "_LimitedMemory":
        empty = jnp.zeros((_MEMORY, len(like)), like.dtype)
        return cls(empty, empty)

    def solve(self, factor: Factor, residual: Array) -> Array:
        correction = factor.correction(residual)
        return correction + (self.right @ correction) @ self.left

    def update(self, left: Array, right: Array, index: Array) -> "_LimitedMemory":
        right = right + (self.left @ right) @ self.right
        index = jnp.maximum(index, 0)
        return _LimitedMemory(
            self.left.at[index].set(left, mode="drop"), self.right.at[index].set(right, mode="drop")
        )


class _Iterate(NamedTuple):
    move: Array
    step: Array
    inverse: _Explicit | _LimitedMemory
    error: Array
    envelope: Array
    turns: Array
