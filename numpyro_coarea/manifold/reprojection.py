"""Keep a cached point up to date, when the scale, the data or the rounding change under it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.trees import max_over_lanes
from numpyro_coarea.manifold.projection import return_tolerance
from numpyro_coarea.manifold.surface import Point, Surface, irregular_signs
from numpyro_coarea.manifold.transitions import Info, Noise, Transition, Tuning

_MAX_STEPS = 200


class Comparison(NamedTuple):
    is_current: Array
    is_nearly_current: Array  # no mere difference in rounding fails this


def compare(surface: Surface, point: Point) -> Comparison:
    """Whether `point` belongs to this surface. It costs one solve."""
    eps = jnp.finfo(point.position.dtype).eps
    potential, _ = surface.plain_potential(point.position)
    distance = jnp.linalg.norm(point.factor.correction(surface.residual(point.position)))
    change, size = jnp.abs(potential - point.plain_potential), jnp.abs(point.plain_potential)
    return Comparison(
        (distance <= 4 * point.tolerance) & (change <= 100 * eps * (1 + size)),
        (distance <= 2 * return_tolerance(point)) & (change <= eps**0.5 * (4 + size)),
    )


def reproject(surface: Surface, position: Array, *, with_force: bool) -> Point:
    """The point there, after damped Gauss–Newton steps if it is off the surface, or else NaN."""

    def iterate(state: _Reprojection) -> _Reprojection:
        state = _newton_step(surface, state, None)
        return state.evaluated(surface, surface.point(state.point.position, with_force=with_force))

    def is_running(state: _Reprojection) -> Array:
        return ~state.is_done & (state.turns < _MAX_STEPS) & ~jnp.isnan(position[0])

    begin = _Reprojection.of(stale_point(surface, position), jnp.bool_(True))
    end = lax.while_loop(is_running, iterate, begin)
    return end.point._replace(position=jnp.where(end.is_done, end.point.position, jnp.nan))


def reproject_and_move(
    transition: Transition,
    noise: Noise,
    surface: Surface,
    point: Point,
    tuning: Tuning,
    is_stale: Array,
    fallback: Array,
) -> tuple[Point, Info]:
    """Reproject a stale point, and move. The transition evaluates for both, to compile only once.

    Half-way the projection begins again from `fallback`. If that fails too, the point stays where
    it was, since NaN must never be a draw. Under `vmap` all lanes go on until the last is done.
    """

    def step_or_give_up(state: _Reprojection) -> _Reprojection:
        state = _newton_step(surface, state, fallback)
        is_lost = ~state.is_done & (state.turns == _MAX_STEPS - 1)
        return state.at(jnp.where(is_lost, point.position, state.point.position))

    def iterate(carry: tuple[_Reprojection, Info, Array]) -> tuple[_Reprojection, Info, Array]:
        state, _, _ = carry
        is_reprojecting = max_over_lanes(~state.is_done & (state.turns < _MAX_STEPS))
        is_off = is_reprojecting & (state.turns > 0)
        state = lax.cond(is_off, step_or_give_up, lambda state: state, state)
        new, info = transition.move(
            noise, surface, state.point, tuning, only_evaluate=is_reprojecting
        )
        moved = state._replace(point=new)
        state = lax.cond(is_reprojecting, lambda: state.evaluated(surface, new), lambda: moved)
        return state, info, is_reprojecting

    begin = _Reprojection.of(point, is_stale), Info.blank(point), jnp.bool_(True)
    end, info, _ = lax.while_loop(lambda carry: carry[2], iterate, begin)
    return end.point, info


def rounding_at(surface: Surface, point: Point) -> Array:
    """Each row's rounding error, from a second difference too fine to see any curvature.

    A factorisation's can grow a millionfold across a posterior. It costs two solves.
    """
    spacing = jnp.finfo(point.position.dtype).eps ** 0.7 * jnp.maximum(1, jnp.abs(point.position))
    nudge = spacing * irregular_signs(point.position)

    def add_side(side: Array, total: Array) -> Array:
        return total + surface.residual(point.position + (1 - 2 * side) * nudge) - point.residual

    total = lax.fori_loop(0, 2, add_side, jnp.zeros_like(point.residual))
    return jnp.nan_to_num(jnp.abs(total) / 6**0.5, posinf=0)


def stale_point(surface: Surface, position: Array) -> Point:
    """A stale point, which saves compiling the model's derivatives just to begin."""
    shapes = jax.eval_shape(_without_force, surface, position)
    blank = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), shapes)
    return blank._replace(position=position)


def _without_force(surface: Surface, position: Array) -> Point:
    return surface.point(position, with_force=False)


class _Reprojection(NamedTuple):
    point: Point
    is_done: Array
    share: Array  # of the last step that was tried
    was_better: Array
    turns: Array

    @classmethod
    def of(cls, point: Point, is_stale: Array) -> "_Reprojection":
        return cls(point, ~is_stale, jnp.zeros_like(point.potential), jnp.bool_(True), jnp.int32(0))

    def at(self, position: Array) -> "_Reprojection":
        return self._replace(point=self.point._replace(position=position))

    def evaluated(self, surface: Surface, point: Point) -> "_Reprojection":
        is_done = point.is_on_surface & point.is_finite
        is_done &= surface.keeps_dropped_rows(surface.latents_of(point), point.tolerance)
        return self._replace(point=point, is_done=is_done, turns=self.turns + 1)


def _newton_step(surface: Surface, state: _Reprojection, fallback: Array | None) -> _Reprojection:
    """With the position to evaluate next. Derivatives are only taken where the rows have shrunk."""
    point, is_first = state.point, state.turns == 0
    step = jnp.where(is_first | state.is_done, 0, point.factor.correction(point.residual))
    reach = 1 / jnp.maximum(1, jnp.max(jnp.abs(surface.split(step)[0])))
    share = jnp.where(state.was_better, jnp.clip(2 * state.share, reach, 1), state.share / 4)
    trial = point.position - share * step
    distance = jnp.linalg.norm(point.factor.correction(surface.residual(trial)))
    is_better = distance < jnp.linalg.norm(step)
    position = jnp.where(is_better, trial, point.position)
    is_half_way = ~state.is_done & (state.turns == _MAX_STEPS // 2)
    if fallback is not None:
        position = jnp.where(is_half_way, fallback, position)
    is_fresh = is_first | is_half_way
    share = jnp.where(is_fresh, 0, share)
    return state.at(position)._replace(share=share, was_better=is_better | is_fresh)
