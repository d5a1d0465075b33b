"""Down V itself, from a point of the surface to the bottom of its basin, by L-BFGS on the host.

Along a long path the log-determinant grows with the readings, and without it a noise level would
climb without end. With it, V at the best shocks is Laplace's marginal of the shared latents. The
surface's own metric is near V's Hessian there, so the tangent gradient is close to a Newton step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.optimize import LbfgsInvHessProduct

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.jacobian.derivatives import value_and_gradient
from numpyro_coarea.manifold.projection import project
from numpyro_coarea.manifold.surface import Point, Surface

_MAX_STEPS = 100
_MEMORY = 8
_PROBES, _NUDGE = 4, 0.01
_ROUGHLY = 1e-3  # of a move: how near the surface it must end


class Visit(NamedTuple):
    """What the host needs of a point. The point itself stays on the device."""

    point: Point
    position: np.ndarray
    slope: np.ndarray  # the tangent gradient
    height: float  # the potential whose gradient that is, at the nearest point of the surface
    potential: float  # V there

    def tangents(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(quick_jit(_tangents)(self.point, vectors.astype(self.position.dtype)))


def visit(surface: Surface, position: np.ndarray) -> Visit:
    point, *rest = quick_jit(_visit)(surface, position.astype(surface.scale.dtype))
    return Visit(point, *jax.device_get([point.position, point.tangent_gradient, *rest]))


def descend(surface: Surface, here: Visit, small_gain: float) -> Visit:
    """Until a step promises less than `small_gain`, in nats."""
    history: list[tuple[np.ndarray, np.ndarray]] = []
    share, reach = 1.0, 1.0  # of the direction, and the most that a coordinate may move
    for _ in range(_MAX_STEPS):
        direction = here.slope
        if history:
            uphill = LbfgsInvHessProduct(*np.swapaxes(history[-_MEMORY:], 0, 1)).matvec(direction)
            direction = here.tangents(uphill[None])[0]
        taken = share / max(1, share * float(np.abs(direction).max()) / reach)
        there = landed(surface, here, -taken * direction)
        promised, gain = taken * direction @ here.slope, here.height - there.height
        if gain > 0:
            move, change = there.position - here.position, there.slope - here.slope
            history += [(move, change)] * bool(move @ change > 0)
            here, share, reach = there, min(1, 16 * share), reach * (2 if taken < share else 1)
        else:  # to the bottom of the parabola through both heights
            best = promised / (2 * (promised - gain)) if -np.inf < gain < 0 else 0.25
            share = taken * float(np.clip(best, 0.01, 0.5))
        if not promised >= small_gain * taken**0.5:
            break
    polished = landed(surface, here, 0 * here.slope)
    return polished if np.isfinite(polished.height) else here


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


def landed(surface: Surface, here: Visit, move: np.ndarray) -> Visit:
    """Its height is infinite unless the projection succeeds: a failed solve has no derivative."""
    move = move.astype(here.position.dtype)
    position, has_landed = jax.device_get(quick_jit(_projected)(surface, here.point, move))
    return visit(surface, position) if has_landed else here._replace(height=np.inf)


def _projected(surface: Surface, point: Point, move: Array) -> tuple[Array, Array]:
    tolerance = jnp.maximum(_ROUGHLY * jnp.linalg.norm(move), point.tolerance)
    move -= point.factor.correction(point.residual)
    move, failure, _ = project(surface, point, move, tolerance, skip=jnp.bool_(False))
    return point.position + move, failure == Failure.NONE


def _visit(surface: Surface, position: Array) -> tuple[Point, Array, Array]:
    point = surface.point(position)
    fall = point.gradient @ point.factor.correction(point.residual)
    return point, jnp.where(point.is_finite, point.guidance - fall, jnp.inf), point.potential - fall


def _tangents(point: Point, vectors: Array) -> Array:
    return jax.vmap(point.factor.tangent)(vectors)
