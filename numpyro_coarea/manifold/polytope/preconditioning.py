"""Coordinates in which a polytope, under a quadratic potential, is about round. NumPy only.

They are those of Laplace's approximation with a logarithmic barrier. Each wall is weighted by its
leverage, so that repeated and distant ones do not count. With no potential that is nearly the
largest ellipsoid inside. Each step works in the axes of the last, so no matrix is ever as badly
conditioned as the polytope is thin.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from numpyro_coarea._util.progress import set_up_bar

_MAX_STEPS, _MAX_ROUNDS = 400, 24  # of Newton's method, and of new weights
_MAX_GUESSES = 8  # steps whose Hessian is singular in floating point
_CENTRED = 0.02
_LEAST_WEIGHT = 0.05  # of the mean
_STRIDES = 2.0 ** np.arange(-4, 12, 0.5)  # multiples of Newton's step


class Ellipsoid(NamedTuple):
    centre: np.ndarray
    axes: np.ndarray  # as columns


def fit_ellipsoid(
    normals: np.ndarray, rooms: np.ndarray, slope: np.ndarray, curvature: np.ndarray
) -> Ellipsoid | None:
    """For rooms + normals·y > 0, from y = 0. None if the density has no centre."""
    count, size = normals.shape
    centre, axes, pulls = np.zeros(size), np.eye(size), normals / rooms[:, None]
    weights = np.full(count, min(1, size / max(count, 1)))
    least, rounds, guesses = _LEAST_WEIGHT * weights, 0, 0
    with set_up_bar("preconditioning the polytope") as bar, np.errstate(all="ignore"):
        for _ in range(_MAX_STEPS):
            weighted = np.sqrt(weights)[:, None] * pulls
            change, is_exact = _whitening(curvature + weighted.T @ weighted)
            if change is None or (guesses := guesses + (not is_exact)) > _MAX_GUESSES:
                return None
            axes, pulls, slope = axes @ change, pulls @ change, slope @ change
            curvature = change.T @ curvature @ change if curvature.any() else curvature
            step = weights @ pulls - slope
            if is_exact and step @ step < _CENTRED:
                leverages, rounds = weights * np.sum(pulls**2, axis=1) + least, rounds + 1
                if rounds == _MAX_ROUNDS or np.allclose(leverages, weights, rtol=0.2):
                    return Ellipsoid(centre, axes)
                # Half-way, or two opposite walls would swap their weights for ever.
                weights = np.sqrt(weights * leverages)
                step = weights @ pulls - slope
            step *= _stride(pulls @ step, weights, slope @ step, step @ curvature @ step)
            centre, slope = centre + axes @ step, slope + curvature @ step
            pulls /= (1 + pulls @ step)[:, None]
            bar.update()
    return None


def _whitening(hessian: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """Axes in which it is the identity, and whether that needed no stiffening."""
    for stiffening in (0, 1e-12):
        try:
            root = cholesky(hessian + np.diag(stiffening * np.diag(hessian)))
        except (np.linalg.LinAlgError, ValueError):
            continue
        return solve_triangular(root, np.eye(len(root))), not stiffening
    return None, False


def _stride(growths: np.ndarray, weights: np.ndarray, slope: float, curvature: float) -> float:
    """The best multiple of a step that leaves each wall a quarter of its room."""
    strides = np.minimum(_STRIDES, 0.75 / np.max(-growths, initial=np.finfo(float).tiny))
    barrier = np.log1p(np.outer(strides, growths)) @ weights
    return strides[np.argmin(strides * (slope + strides * curvature / 2) - barrier)]
