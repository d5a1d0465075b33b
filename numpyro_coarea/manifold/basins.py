"""The mass of a basin of the potential, by Laplace's method along the surface.

Peak density is no guide to it: a scale that shrinks raises the peak of every latent under it, and
takes away as much volume. Only `measure` is compiled, and it needs no more than a step does.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.optimize import LbfgsInvHessProduct

from numpyro_coarea._util.lanczos import ritz_quadratures
from numpyro_coarea.manifold.surface import AnyArray, Point, Surface

_MAX_DESCENTS = 40
_MAX_EXACT = 64  # dimensions, past which random probes estimate the Hessian's determinant
_NUM_PROBES, _LANCZOS_STEPS = 4, 12
_SPACING = 1e-2  # of the differences; a finer one would take a kink for a needle
_FLATTEST = 0.1  # a direction of less curvature ends somewhere too


class Evaluator(NamedTuple):
    """A surface's compiled functions, with their results in NumPy."""

    measure: Callable[[np.ndarray], tuple[Point, np.ndarray]]
    tangent: Callable[[Point, AnyArray], np.ndarray]
    dimension: int


def measure(surface: Surface, position: Array) -> tuple[Point, Array]:
    """The point, and the Newton step that leads from it to the surface."""
    point = surface.point(position)
    return point, point.factor.correction(point.residual)


def tangents(point: Point, vectors: Array) -> Array:
    return jax.vmap(point.factor.tangent)(vectors)


def bottom(at: Evaluator, here: Point) -> Point:
    """The lowest point nearby, by L-BFGS."""
    history: list[tuple[Array, Array]] = []
    for _ in range(_MAX_DESCENTS):
        step = -here.tangent_gradient
        if history:
            step = LbfgsInvHessProduct(*np.swapaxes(history[-8:], 0, 1)).matvec(step)
        step = at.tangent(here, step[None].astype(here.position.dtype))[0]
        step = step / max(1, np.abs(step).max())
        trials = (onto_surface(at, here.position + step / 4**k) for k in range(6))
        there = next((each for each in trials if each and each.guide < here.guide), None)
        if there is None:
            break
        move, change = (
            there.position - here.position,
            there.tangent_gradient - here.tangent_gradient,
        )
        if move @ change > 0:
            history.append((move, change))
        here, gain = there, here.guide - there.guide
        if gain < 1e-3:
            break
    return here


def log_masses(at: Evaluator, point: Point) -> np.ndarray:
    """Estimates, up to a constant. Every basin gets the same probes, so their errors cancel."""
    rng, dtype = np.random.default_rng(0), point.position.dtype

    def times_hessian(vector: np.ndarray) -> np.ndarray:
        moved, _ = at.measure(point.position + (_SPACING * vector).astype(dtype))
        change = np.nan_to_num(moved.tangent_gradient - point.tangent_gradient, posinf=0, neginf=0)
        return at.tangent(point, change[None] / _SPACING)[0]

    def log_curvature(values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(np.abs(values), _FLATTEST))

    if at.dimension <= _MAX_EXACT:
        spanning = rng.normal(size=(at.dimension, len(point.position))).astype(dtype)
        basis = np.linalg.qr(at.tangent(point, spanning).T)[0].T
        hessian = np.reshape([basis @ times_hessian(each) for each in basis], (len(basis),) * 2)
        log_dets = [log_curvature(np.linalg.eigvalsh(hessian + hessian.T) / 2).sum()] * _NUM_PROBES
    else:
        signs, log_dets = rng.choice([-1, 1], (_NUM_PROBES, len(point.position))).astype(dtype), []
        for probe in at.tangent(point, signs):
            *_, (nodes, weights) = ritz_quadratures(times_hessian, probe, _LANCZOS_STEPS)
            log_dets.append(weights @ log_curvature(nodes))
    return -float(point.potential) - np.array(log_dets) / 2


def onto_surface(at: Evaluator, position: np.ndarray) -> Point | None:
    longest = np.inf
    for _ in range(8):
        point, step = at.measure(position)
        length = float(np.linalg.norm(step))
        if not (length < longest and np.isfinite(point.potential + point.tangent_gradient.sum())):
            break
        if length <= max(1e-5, 4 * float(point.tolerance)):
            return point
        position, longest = position - step, length
    return None
