"""Keep a cached point up to date, when the scale, the data or the rounding change under it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea.manifold.projection import return_tolerance
from numpyro_coarea.manifold.surface import Point, Surface, irregular_signs

_MAX_STEPS = 200


def is_current(surface: Surface, point: Point) -> Array:
    """Whether `point` belongs to this surface. It costs one solve."""
    slack = 100 * jnp.finfo(point.position.dtype).eps * (1 + jnp.abs(point.plain_potential))
    potential, _ = surface.plain_potential(point.position)
    is_on_surface = point._replace(residual=surface.residual(point.position)).is_on_surface
    return is_on_surface & (jnp.abs(potential - point.plain_potential) <= slack)


def is_nearly_current(surface: Surface, point: Point) -> Array:
    """The same for a point that a jump gave, which was rounded otherwise in its batch."""
    near, eps = return_tolerance(point), jnp.finfo(point.position.dtype).eps
    potential, _ = surface.plain_potential(point.position)
    distance = jnp.linalg.norm(point.factor.correction(surface.residual(point.position)))
    slack = eps**0.5 * (4 + jnp.abs(potential))
    return (distance <= 2 * near) & (jnp.abs(potential - point.plain_potential) <= slack)


def settle(
    surface: Surface,
    point: Point,
    is_stale: Array,
    *,
    with_force: bool,
    fallback: Array | None = None,
) -> Point:
    """Recompute a stale point, taking damped Gauss–Newton steps if it is off the surface.

    Half-way it begins again from `fallback`. If that fails too, the position becomes NaN.
    It is a loop rather than a branch so that under `vmap` it costs nothing when no chain is stale.
    """

    def iterate(state: _Settling) -> _Settling:
        trial = state.point.position - state.share * state.step
        distance = jnp.linalg.norm(state.point.factor.correction(surface.residual(trial)))
        is_better = (distance < jnp.linalg.norm(state.step)) | (state.turns == 0)
        position = jnp.where(is_better, trial, state.point.position)
        if fallback is not None:
            position = jnp.where(state.turns == _MAX_STEPS // 2, fallback, position)
        point = surface.point(position, with_force=with_force)
        step = point.factor.correction(point.residual)
        reach = 1 / jnp.maximum(1, jnp.max(jnp.abs(surface.split(step)[0])))
        share = jnp.where(is_better, jnp.clip(2 * state.share, reach, 1), state.share / 4)
        share = jnp.where(state.turns == _MAX_STEPS // 2, reach, share)
        is_done = point.is_on_surface & point.is_finite
        is_done &= surface.keeps_dropped_rows(surface.latents_of(point), point.tolerance)
        return _Settling(point, step, share, is_done, state.turns + 1)

    def is_running(state: _Settling) -> Array:
        return ~state.is_done & (state.turns < _MAX_STEPS)

    zero = jnp.zeros_like(point.position)
    is_lost = jnp.isnan(point.position[0])
    begin = _Settling(point, zero, zero[0], ~is_stale, jnp.where(is_lost, _MAX_STEPS, 0))
    end = lax.while_loop(is_running, iterate, begin)
    return end.point._replace(position=jnp.where(end.is_done, end.point.position, jnp.nan))


def rounding_at(surface: Surface, point: Point, is_wanted: Array) -> Array:
    """Each row's rounding error, from a second difference too fine to see any curvature.

    A factorisation's can grow a millionfold across a posterior. It costs two solves, if wanted.
    """
    spacing = jnp.finfo(point.position.dtype).eps ** 0.7 * jnp.maximum(1, jnp.abs(point.position))
    nudge = spacing * irregular_signs(point.position)

    def add_side(state: tuple[Array, Array]) -> tuple[Array, Array]:
        side, total = state
        return side - 2, total + surface.residual(point.position + side * nudge) - point.residual

    begin = jnp.int32(1), jnp.zeros_like(point.residual)
    _, total = lax.while_loop(lambda state: is_wanted & (state[0] >= -1), add_side, begin)
    return jnp.nan_to_num(jnp.abs(total) / 6**0.5, posinf=0)


def unsettled(surface: Surface, position: Array) -> Point:
    """A stale point, which saves compiling the model's derivatives just to begin."""
    shapes = jax.eval_shape(_without_force, surface, position)
    blank = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), shapes)
    return blank._replace(position=position)


def _without_force(surface: Surface, position: Array) -> Point:
    return surface.point(position, with_force=False)


class _Settling(NamedTuple):
    point: Point
    step: Array
    share: Array
    is_done: Array
    turns: Array
