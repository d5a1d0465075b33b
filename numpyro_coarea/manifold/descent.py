"""Down V itself, from a point of the surface to the bottom of its basin.

Along a long path the log-determinant grows with the readings, and without it a noise level would
climb without end. With it, V at the best shocks is Laplace's marginal of the shared latents. The
surface's own metric is near V's Hessian there, so the tangent gradient is close to a Newton step.
L-BFGS makes up for the few directions that a prior or an ordinary likelihood stiffens.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from numpyro_coarea._util.trees import select
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.jacobian.derivatives import value_and_gradient
from numpyro_coarea.manifold.projection import project
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Point, Surface

_MAX_STEPS = 100
_MEMORY = 8
_PROBES, _NUDGE = 4, 0.01
_SMALL_GAIN = 0.2  # nats
_ROUGHLY = 1e-3  # of a move: how near the surface it must end


def descend(surface: Surface, start: Start) -> Start:
    quasi_newton = optax.scale_by_lbfgs(_MEMORY, scale_init_precond=False)
    no_memory = quasi_newton.init(start.position)

    def improve(state: _Descent) -> _Descent:
        here, is_first = state.here.point, jnp.equal(state.turns, 0)
        direction = state.here.direction
        share = jnp.minimum(state.share, state.reach / jnp.max(jnp.abs(direction)))
        move = -share * direction - here.factor.correction(here.residual)
        tolerance = jnp.maximum(_ROUGHLY * jnp.linalg.norm(move), 10 * here.tolerance)
        move, failure, _ = project(surface, here, move, tolerance, skip=is_first)
        # Only a point at which the rows are finite is ever differentiated.
        has_landed = (failure == Failure.NONE) & ~is_first
        there = visit(jnp.where(has_landed, here.position + move, here.position), state.here.memory)
        gain = state.here.height - there.height
        accept = is_first | (has_landed & there.point.is_finite & (gain > 0))
        # The parabola through both heights has its bottom at this multiple of the step.
        promised = share * direction @ here.tangent_gradient
        best = jnp.where(has_landed & jnp.isfinite(gain), promised / (2 * (promised - gain)), 0.25)
        there = select(accept, there, state.here)
        return _Descent(
            there,
            share=jnp.where(
                accept, jnp.minimum(1, 16 * state.share), share * jnp.clip(best, 0.01, 0.5)
            ),
            reach=jnp.where(accept & ~is_first & (share < state.share), 2, 1) * state.reach,
            is_done=(~is_first & (promised < _SMALL_GAIN * share**0.5))
            | ~jnp.isfinite(there.height),
            turns=state.turns + 1,
        )

    def visit(position: Array, memory: Any) -> _Visit:
        point = surface.point(position)
        height = point.potential - point.gradient @ point.factor.correction(point.residual)
        slope = point.tangent_gradient
        direction, memory = quasi_newton.update(slope, memory, position)
        direction = point.factor.tangent(direction)
        is_downhill = direction @ slope > 0
        return _Visit(point, height, *select(is_downhill, (direction, memory), (slope, no_memory)))

    one = jnp.ones((), start.position.dtype)
    shapes = jax.eval_shape(partial(surface.point, with_force=False), start.position)
    blank = jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.nan, leaf.dtype), shapes)
    nowhere = _Visit(
        blank._replace(position=start.position), jnp.inf * one, start.position, no_memory
    )
    begin = _Descent(nowhere, one, one, False, 0)
    end = lax.while_loop(lambda s: ~s.is_done & (s.turns < _MAX_STEPS), improve, begin).here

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


def curvatures(surface: Surface, position: Array) -> Array:
    """For each latent, roughly the size of its row in the Hessian of U. NaN where U fails."""

    def gradient(move: Array) -> Array:
        return value_and_gradient(surface.plain_potential, position + move, surface.modes.gradient)[
            1
        ]

    signs = np.random.default_rng(0).choice([-1, 1], (_PROBES, len(position)))
    moves = _NUDGE * np.vstack([0 * signs[0], signs]).astype(position.dtype)
    gradients = lax.map(gradient, moves)[:, : surface.num_latents]
    return jnp.sqrt(jnp.mean((gradients[1:] - gradients[0]) ** 2, axis=0)) / _NUDGE


class _Visit(NamedTuple):
    point: Point
    height: Array  # V at the nearest point of the surface
    direction: Array  # tangent, and uphill
    memory: Any


class _Descent(NamedTuple):
    here: _Visit
    share: Array  # of the direction, in the next step
    reach: Array  # the most that a coordinate may move
    is_done: Array | bool
    turns: Array | int
