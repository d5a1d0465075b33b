"""The few directions of a large field that its data inform. Along the rest it keeps its prior."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve

NUM_LEADING = 96
MAX_UNREDUCED = 256  # modes
_MAX_DIRECTIONS = 160


class Subspace(eqx.Module):
    """The leading modes, and orthonormal `directions` among the others."""

    directions: Any

    @classmethod
    def fit(cls, coefficients: np.ndarray, data: np.ndarray) -> "Subspace":
        """The directions are those of a linear fit to the data, or the next modes if none fits."""
        count, size = coefficients.shape
        if count < 1.5 * size or not np.ptp(data, axis=0).any():
            return cls(np.eye(size - NUM_LEADING, _MAX_DIRECTIONS))
        mean, data = coefficients.mean(axis=0), data - data.mean(axis=0)
        gram = coefficients.T @ coefficients - count * np.outer(mean, mean)
        gram[np.diag_indices(size)] += 1e-9 * count
        slopes = solve(gram, coefficients.T @ data, assume_a="pos")
        slopes /= np.maximum(np.linalg.norm(slopes, axis=0), 1e-300)
        directions = np.linalg.svd(slopes[NUM_LEADING:], full_matrices=False)[0]
        return cls(directions[:, :_MAX_DIRECTIONS])

    @property
    def size(self) -> int:
        return NUM_LEADING + self.directions.shape[1]

    def reduce(self, coefficients: Any) -> Any:
        return self._map(coefficients, self.directions)

    def expand(self, reduced: Any) -> Any:
        return self._map(reduced, self.directions.T)

    @staticmethod
    def _map(rows: Any, matrix: Any) -> Any:
        module: Any = np if isinstance(rows, np.ndarray) else jnp
        leading, rest = module.split(rows, [NUM_LEADING], axis=-1)
        return module.concatenate([leading, rest @ module.asarray(matrix, rows.dtype)], axis=-1)
