"""Coordinates in which a polytope, under a quadratic potential, is about round. NumPy only.

They are those of Laplace's approximation with a logarithmic barrier. Each wall is weighted by its
leverage, so that repeated and distant ones do not count. With no potential that is nearly the
largest ellipsoid inside.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from numpyro_coarea._util.progress import set_up_bar

_MAX_STEPS, _MAX_ROUNDS = 400, 24  # of Newton's method, and of new weights
_CENTRED = 0.02
_LEAST_WEIGHT = 0.05  # of the mean


class Ellipsoid(NamedTuple):
    centre: np.ndarray
    axes: np.ndarray  # as columns


def fit_ellipsoid(
    normals: np.ndarray, rooms: np.ndarray, slope: np.ndarray, curvature: np.ndarray
) -> Ellipsoid | None:
    """For rooms + normals·y > 0, from y = 0. None if the density has no centre."""
    count, size = normals.shape
    centre, weights = np.zeros(size), np.full(count, min(1, size / max(count, 1)))
    least, rounds = _LEAST_WEIGHT * weights, 0
    with set_up_bar("rounding the polytope") as bar:
        for _ in range(_MAX_STEPS):
            pulls = normals / (rooms + normals @ centre)[:, None]
            try:
                root = cholesky(curvature + pulls.T * weights @ pulls)
            except (np.linalg.LinAlgError, ValueError):
                return None
            gradient = slope + curvature @ centre - weights @ pulls
            excess = solve_triangular(root, gradient, trans="T")
            step = -solve_triangular(root, excess)
            if excess @ excess < _CENTRED:
                reach = np.sum(solve_triangular(root, pulls.T, trans="T") ** 2, axis=0)
                leverages, rounds = weights * reach + least, rounds + 1
                if rounds == _MAX_ROUNDS or np.allclose(leverages, weights, rtol=0.2):
                    return Ellipsoid(centre, solve_triangular(root, np.eye(size)))
                # Half-way, or two opposite walls would swap their weights for ever.
                weights = np.sqrt(weights * leverages)
            centre = centre + step / max(1, 2 * np.max(-pulls @ step, initial=0))
            bar.update()
    return None
