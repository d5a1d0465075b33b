"""HMC whose paths reflect off the walls of a polytope (Neal, 2011; Gryazina and Polyak, 2014).

In the latents' own values the surface is flat, so there is no projection and the co-area factor is
constant. A few paths, each accepted under the polytope's own quadratic potential, make a proposal
that is reversible for that potential. The model then corrects for any difference from its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea._util.trees import select
from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.jacobian.factors import Factor
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.projection import return_tolerance
from numpyro_coarea.manifold.surface import AnyArray, Point, Surface
from numpyro_coarea.manifold.transitions import Info, Noise, Transition, Tuning, accept_probability

LENGTH = 3.0  # the mean of a path, in radii of the polytope
_MAX_STEPS = 1024
_NUM_PATHS = 4  # for each verdict of the model


class Polytope(NamedTuple):
    """Latents have the values centre + axes·y, and y has the potential slope·y + ½ y·curvature·y.

    Attributes:
        duals: from values to y.
        walls: which of `rooms` can run out.
        normals: of those walls, in y, with unit length.
        lengths: how fast each room grows along its normal.
        overlaps: normals·normalsᵀ, where keeping it is cheaper than a product at each reflection.
    """

    box: Box
    is_free: AnyArray  # False for a pinned latent
    centre: AnyArray
    axes: AnyArray
    duals: AnyArray
    slope: AnyArray
    curvature: AnyArray
    walls: AnyArray
    normals: AnyArray
    lengths: AnyArray
    overlaps: AnyArray | None

    def rooms(self, surface: Surface, latents: Array) -> Array:
        """The distances to the walls, as the model has them now."""
        rooms = self.box.rooms(latents)
        if surface.slacks:
            residual, noise = surface.rows_fn(latents)
            rooms = jnp.append(rooms, surface.slacks.rooms(residual[surface.num_hard :], noise))
        return rooms[self.walls] / self.lengths


@dataclass(frozen=True)
class Billiard(Transition):
    polytope: Any = None  # it travels in the chain's state, since new data change it
    target_acceptance: ClassVar[float] = 0.85
    with_force: ClassVar[bool] = False

    def draw(self, key: Array, point: Point) -> Noise:
        size, dtype = len(self.polytope.slope), point.position.dtype
        return Noise(*normals_and_uniforms(key, size, 3, dtype, (_NUM_PATHS,)))

    def move(
        self, noise: Noise, surface: Surface, point: Point, tuning: Tuning, only_evaluate: Array
    ) -> tuple[Point, Info]:
        shape, latents = self.polytope, surface.latents_of(point)
        values = shape.box.values(latents)
        force = shape.slope + shape.curvature @ (shape.duals @ (values - shape.centre))
        start = _Path(0 * force, 0 * force, shape.rooms(surface, latents), jnp.int32(0))
        follow: Callable = partial(_follow, shape, force, tuning.step_size, only_evaluate)
        end, (qualities, num_steps) = lax.scan(follow, start, noise)

        moved = shape.box.coordinates(values + shape.axes @ end.move)
        moved = jnp.where(shape.is_free, moved, latents)
        position = jnp.where(only_evaluate, point.position, surface.lift(moved))
        new = _carried(surface, point, position, only_evaluate)
        allowance = jnp.finfo(latents.dtype).eps ** 0.25 * (1 + end.rooms)
        misses = jnp.abs(shape.rooms(surface, moved) - end.rooms) > allowance
        distance = jnp.linalg.norm(new.factor.correction(new.residual))
        failure = first_failure(
            jnp.int32(Failure.NONE),
            (new.is_finite, Failure.NON_FINITE),
            ((distance <= return_tolerance(new)) & ~misses.any(), Failure.PROJECTION),
        )

        def potential(at: Point) -> Array:
            stretch = shape.box.log_stretch(surface.latents_of(at))
            return surface.marginal_potential(at.position) + jnp.sum(stretch * shape.is_free)

        error = potential(new) - potential(point) - _height(shape, force, end.move)
        acceptance = accept_probability(error, failure)
        accept = (noise.uniforms[0, 2] < acceptance) & jnp.any(end.move != 0)
        point, quality = (
            select(accept | only_evaluate, new, point._replace(factor=new.factor)),
            qualities.mean(),
        )
        energy = point.potential + end.momentum @ end.momentum / 2
        counts = jnp.int32(num_steps.sum()), jnp.int32(1)
        momentum = jnp.pad(end.momentum, (0, len(point.position) - len(force)))
        return point, Info(acceptance * quality, quality, energy, failure, *counts, momentum)


def _carried(surface: Surface, point: Point, position: Array, is_stale: Array) -> Point:
    """A flat surface needs its factor only to measure distances, so any point's will do."""

    def geometry(at: Point) -> tuple[Factor, Array]:
        return at.factor, at.tolerance

    factor, tolerance = lax.cond(
        is_stale,
        lambda: geometry(surface.point(position, with_force=False)),
        lambda: geometry(point),
    )
    plain, zeros = surface.plain_potential(position)[0], jnp.zeros_like(position)
    potential = plain + factor.half_log_det if surface.coarea else plain
    residual = surface.residual(position)
    return Point(position, potential, plain, zeros, zeros, factor, residual, tolerance, plain)


class _Path(NamedTuple):
    move: Array
    momentum: Array
    rooms: Array
    num_hits: Array


def _follow(
    shape: Polytope, force: Array, step_size: Array, is_idle: Array, last: _Path, noise: Noise
) -> tuple[_Path, tuple[Array, Array]]:
    """One path with a fresh momentum, its chance of acceptance, and its steps."""
    jitter, threshold, _ = noise.uniforms
    length = jnp.where(is_idle, 0, LENGTH * (1 + 4 * jitter) / 3)
    count = jnp.clip(jnp.ceil(length / step_size), 1, _MAX_STEPS).astype(jnp.int32)
    start = last._replace(momentum=noise.normals, num_hits=jnp.int32(0))
    end = _leapfrog(shape, start, force, jnp.minimum(length / count, step_size), count)
    before, after = (
        _height(shape, force, p.move) + p.momentum @ p.momentum / 2 for p in (start, end)
    )
    chance = accept_probability(after - before, jnp.int32(Failure.NONE))
    accept = (threshold < chance) & (end.num_hits < _max_hits(shape))
    return select(accept, end, start), (chance, count)


def _height(shape: Polytope, force: Array, move: Array) -> Array:
    """Of the potential, over where the paths began. `force` is its slope there."""
    return (force + shape.curvature @ move / 2) @ move


def _leapfrog(shape: Polytope, path: _Path, force: Array, step_size: Array, count: Array) -> _Path:
    def advance(index: Array, path: _Path) -> _Path:
        path = _drift(shape, path, step_size)
        kick = jnp.where(index == count - 1, step_size / 2, step_size)
        return path._replace(momentum=path.momentum - kick * (force + shape.curvature @ path.move))

    kick = step_size / 2 * (force + shape.curvature @ path.move)
    return lax.fori_loop(0, count, advance, path._replace(momentum=path.momentum - kick))


def _drift(shape: Polytope, path: _Path, time: Array) -> _Path:
    if not len(shape.walls):
        return path._replace(move=path.move + time * path.momentum)

    def to_next_wall(state: tuple[_Path, Array, Array]) -> tuple[_Path, Array, Array]:
        (move, momentum, rooms, num_hits), speeds, left = state
        times = jnp.where(speeds < 0, jnp.maximum(rooms, 0) / -speeds, jnp.inf)
        wall = jnp.argmin(times)
        has_hit, time = times[wall] < left, jnp.minimum(times[wall], left)
        bounce, normal = jnp.where(has_hit, 2 * speeds[wall], 0), shape.normals[wall]
        overlap = shape.normals @ normal if shape.overlaps is None else shape.overlaps[wall]
        after = move + time * momentum, momentum - bounce * normal, rooms + time * speeds
        return _Path(*after, num_hits + has_hit), speeds - bounce * overlap, left - time

    def is_running(state: tuple[_Path, Array, Array]) -> Array:
        return (state[2] > 0) & (state[0].num_hits < _max_hits(shape))

    return lax.while_loop(is_running, to_next_wall, (path, shape.normals @ path.momentum, time))[0]


def _max_hits(shape: Polytope) -> int:
    """A path that is caught in a corner is rejected, as the same path backwards would be."""
    return 100 * (len(shape.slope) + 10)
