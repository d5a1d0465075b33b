"""Down V itself, from a point of the surface to the bottom of its basin.

Along a long path the log-determinant grows with the readings, and without it a noise level would
climb without end. With it, V at the best shocks is Laplace's marginal of the shared latents. The
surface's own metric is near V's Hessian there, so the tangent gradient is close to a Newton step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.trees import select
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.projection import project
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Point, Surface

_MAX_STEPS = 80
_SMALL_GAIN = 0.2  # nats
_ROUGHLY = 1e-3  # of a move: how near the surface it must end


def descend(surface: Surface, start: Start, blank: Point) -> Start:
    """`blank` is any point with a force, and gives only the shapes."""

    def improve(state: _Descent) -> _Descent:
        here, is_first = state.point, state.turns == 0
        slope = here.tangent_gradient
        share = jnp.minimum(state.share, state.reach / jnp.max(jnp.abs(slope)))
        move = -share * slope - here.factor.correction(here.residual)
        tolerance = jnp.maximum(_ROUGHLY * jnp.linalg.norm(move), 10 * here.tolerance)
        move, failure, _ = project(surface, here, move, tolerance, skip=is_first)
        # Only a point at which the rows are finite is ever differentiated.
        has_landed = (failure == Failure.NONE) & ~is_first
        there = surface.point(jnp.where(has_landed, here.position + move, here.position))
        height = there.potential - there.gradient @ there.factor.correction(there.residual)
        gain = state.height - height
        accept = is_first | (has_landed & there.is_finite & (gain > 0))
        # The parabola through both heights has its bottom at this multiple of the step.
        promised = share * slope @ slope
        best = promised / (2 * jnp.maximum(promised - gain, promised / 8))
        stretch = jnp.where(has_landed & jnp.isfinite(gain), jnp.clip(best, 0.1, 4), 0.25)
        is_done = ~is_first & (promised < _SMALL_GAIN)
        return _Descent(
            *select(accept, (there, height), (here, state.height)),
            share=jnp.where(is_first, 1, jnp.minimum(stretch * share, 1)),
            reach=jnp.where(accept & ~is_first & (share < state.share), 2, 1) * state.reach,
            is_done=is_done | ~jnp.isfinite(jnp.where(accept, height, state.height)),
            turns=state.turns + 1,
        )

    one = jnp.ones((), start.position.dtype)
    begin = _Descent(blank._replace(position=start.position), jnp.inf * one, one, one, False, 0)
    end = lax.while_loop(lambda state: ~state.is_done & (state.turns < _MAX_STEPS), improve, begin)

    def polish(_: Array, position: Array) -> Array:
        return position - end.point.factor.correction(surface.residual(position))

    position = lax.fori_loop(0, 6, polish, end.point.position)
    bottom = start._replace(
        position=position,
        residual=surface.residual(position),
        potential=end.height,
        bottom=position,
    )
    return select(jnp.isfinite(end.height + jnp.sum(bottom.residual)), bottom, start)


class _Descent(NamedTuple):
    point: Point
    height: Array  # V at the nearest point of the surface
    share: Array  # of the gradient, in the next step
    reach: Array  # the most that a coordinate may move
    is_done: Array | bool
    turns: Array | int
