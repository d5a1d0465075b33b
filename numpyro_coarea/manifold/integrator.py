"""One RATTLE step, with the check that it can be run backwards.

Without that check a projection may land on a part of the surface from which the backward step
finds another root, and detailed balance is lost (Lelièvre, Rousset and Stoltz, 2019).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.projection import project, return_tolerance
from numpyro_coarea.manifold.surface import Point, Surface

# A coordinate that moves this many of its scales in one step has diverged. Saying so before the
# model is evaluated there spares solvers that raise.
_MAX_MOVE = 12.0


class PositionStep(NamedTuple):
    """A move from one point of the surface to another."""

    point: Point
    move_back: Array  # tangent at the new point
    failure: Array
    num_solves: Array


class Step(NamedTuple):
    point: Point
    momentum: Array
    failure: Array
    num_solves: Array


def position_step(
    surface: Surface, point: Point, move: Array, step_size: Array, *, with_force: bool = True
) -> PositionStep:
    """Follow a tangent move, and return to the surface along the old normals."""
    is_tame = _is_tame(move, step_size)
    move, failure, num_solves = project(surface, point, move, point.tolerance, skip=~is_tame)
    failure = first_failure(failure, (is_tame, Failure.DIVERGENCE))
    # Derivatives of a failed solve may raise, so a failed step evaluates its own start instead.
    move = jnp.where(failure == Failure.NONE, move, 0)
    if surface.is_guarded:
        failure = first_failure(
            failure, (surface.is_safe(point.position + move), Failure.NON_FINITE)
        )
        move = jnp.where(failure == Failure.NONE, move, 0)
    new = surface.point(point.position + move, with_force=with_force)
    failure = first_failure(
        failure,
        (jnp.isfinite(new.plain_potential + jnp.sum(new.residual)), Failure.NON_FINITE),
        (new.is_finite, Failure.JACOBIAN),
        (new.is_on_surface, Failure.PROJECTION),
        (surface.keeps_dropped_rows(surface.latents_of(new), new.tolerance), Failure.PROJECTION),
    )
    return PositionStep(new, -new.factor.tangent(move), failure, num_solves)


def check_return(
    surface: Surface, origin: Point, there: PositionStep, step_size: Array, skip: Array
) -> PositionStep:
    """Fail the step unless the same projection, run backwards, arrives at `origin`."""
    is_tame = _is_tame(there.move_back, step_size)
    tolerance = return_tolerance(there.point)
    is_idle = skip | (there.failure != Failure.NONE) | ~is_tame
    back = project(surface, there.point, there.move_back, tolerance, skip=is_idle)
    miss = jnp.linalg.norm(there.point.position + back.move - origin.position)
    has_returned = is_tame & (back.failure == Failure.NONE) & (miss <= 10 * tolerance)
    return there._replace(
        failure=first_failure(there.failure, (skip | has_returned, Failure.REVERSE)),
        num_solves=there.num_solves + back.num_solves,
    )


def rattle(
    surface: Surface, point: Point, momentum: Array, step_size: Array, *, split: bool = False
) -> Step:
    """Advance a point and a tangent momentum. A negative `step_size` runs time backwards.

    `split` solves the unit Gaussian part of the potential exactly. That flow is a rotation, which
    is a kick, a drift and a kick, so splitting amounts to a slightly stronger force.
    """
    kick = step_size / 2
    if split:
        kick = step_size / (1 + jnp.sqrt(jnp.where(step_size**2 < 1, 1 - step_size**2, 1)))
    move = step_size * (momentum - kick * point.tangent_gradient)
    there = position_step(surface, point, move, step_size)
    there = check_return(surface, point, there, step_size, skip=jnp.bool_(False))
    momentum = -there.move_back / step_size - kick * there.point.tangent_gradient
    return Step(there.point, momentum, there.failure, there.num_solves)


def _is_tame(move: Array, step_size: Array) -> Array:
    return jnp.all(jnp.abs(move) <= _MAX_MOVE * jnp.maximum(1, jnp.abs(step_size)))
