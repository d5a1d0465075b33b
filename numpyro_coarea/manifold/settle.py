"""Bring a cached point up to date, after the scale or the data have changed under it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea.manifold.surface import Point, Surface

_MAX_STEPS = 200


def is_current(surface: Surface, point: Point) -> Array:
    """Whether `point` belongs to this surface. It costs one solve."""
    slack = 100 * jnp.finfo(point.position.dtype).eps * (1 + jnp.abs(point.plain_potential))
    potential, _ = surface.plain_potential(point.position)
    is_on_surface = point._replace(residual=surface.residual(point.position)).is_on_surface
    return is_on_surface & (jnp.abs(potential - point.plain_potential) <= slack)


def settle(surface: Surface, point: Point, is_stale: Array, *, with_force: bool) -> Point:
    """Recompute a stale point, taking damped Gauss–Newton steps if it is off the surface.

    If the surface cannot be reached the position becomes NaN, which no one can mistake for a draw.
    It is a loop rather than a branch so that under `vmap` it costs nothing when no chain is stale.
    """

    def iterate(state: _Settling) -> _Settling:
        trial = state.point.position - state.share * state.step
        distance = jnp.linalg.norm(state.point.factor.correction(surface.residual(trial)))
        is_better = (distance < jnp.linalg.norm(state.step)) | (state.turns == 0)
        position = jnp.where(is_better, trial, state.point.position)
        point = surface.point(position, with_force=with_force)
        step = point.factor.correction(point.residual)
        reach = 1 / jnp.maximum(1, jnp.max(jnp.abs(surface.split(step)[0])))
        share = jnp.where(is_better, jnp.clip(2 * state.share, reach, 1), state.share / 4)
        is_done = point.is_on_surface & point.is_finite
        return _Settling(point, step, share, is_done, state.turns + 1)

    def is_running(state: _Settling) -> Array:
        return ~state.is_done & (state.turns < _MAX_STEPS)

    zero = jnp.zeros_like(point.position)
    is_lost = jnp.isnan(point.position[0])
    begin = _Settling(point, zero, zero[0], ~is_stale, jnp.where(is_lost, _MAX_STEPS, 0))
    end = lax.while_loop(is_running, iterate, begin)
    return end.point._replace(position=jnp.where(end.is_done, end.point.position, jnp.nan))


def unsettled(surface: Surface, position: Array) -> Point:
    """A stale point, which saves compiling the model's derivatives just to begin."""
    shapes = jax.eval_shape(lambda s, q: s.point(q, with_force=False), surface, position)
    blank = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), shapes)
    return blank._replace(position=position)


class _Settling(NamedTuple):
    point: Point
    step: Array
    share: Array
    is_done: Array
    turns: Array
