"""A flow's state as values on a grid, and the modes in which an operator mixes them."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.networks.layers import norm
from numpyro_coarea.flows.networks.subspace import Subspace
from numpyro_coarea.pde import GaussianField, basis

_MAX_SNAPSHOTS = 1000


class GridTransform(eqx.Module):
    """Between a state and values of about unit size. Under white noise they are the same."""

    field: GaussianField
    subspace: Subspace | None
    is_white: bool = eqx.field(static=True)

    @property
    def num_points(self) -> int:
        return math.prod(self.field.grid.shape)

    def to_values(self, x: Array) -> Array:
        if self.is_white:
            return x.reshape(self.field.grid.shape)
        return self.field(self.subspace.expand(x) if self.subspace else x) / self._scale

    def to_state(self, values: Array) -> Array:
        if self.is_white:
            return values.ravel()
        coefficients = self.field.coefficients(values * self._scale)
        return self.subspace.reduce(coefficients) if self.subspace else coefficients

    def variances(self) -> np.ndarray:
        """What each coordinate of the state adds to the mean square of the values."""
        if self.is_white:
            return np.full(self.num_points, 1 / self.num_points)
        shares = (self.field.amplitudes / self._scale) ** 2
        return Subspace(self.subspace.directions**2).reduce(shares) if self.subspace else shares

    def norms(self) -> tuple[float, float]:
        """Bounds on both directions. The modes are orthonormal, and at most √2 on each axis."""
        if self.is_white:
            return 1.0, 1.0
        grid = self.field.grid
        stretch = max(norm(self.subspace.directions), 1) if self.subspace else 1
        back = self._scale / self.field.amplitudes.min() / grid.num_cells ** (grid.ndim / 2)
        return stretch * (self.num_points * 2**grid.ndim) ** 0.5, stretch * back

    @property
    def _scale(self) -> float:
        return float(np.linalg.norm(self.field.amplitudes))


class FourierModes(eqx.Module):
    """The lowest terms of the Fourier series that suits the field's boundary, on any grid."""

    field: GaussianField
    wavenumbers: tuple[int, ...] = eqx.field(static=True)  # along each axis

    def __init__(self, field: GaussianField, per_axis: int) -> None:
        resolved = basis.resolved_wavenumbers(field.boundary, field.grid)
        self.field = field
        self.wavenumbers = tuple(sorted(resolved.tolist(), key=abs)[:per_axis])

    @property
    def size(self) -> int:
        return len(self.wavenumbers) ** self.field.grid.ndim

    def analyse(self, values: Array) -> Array:
        """From (*grid.shape, channels) to (size, channels)."""
        return self._along_axes(self._matrices()[0], values).reshape(self.size, -1)

    def synthesise(self, weights: Array) -> Array:
        shape = (len(self.wavenumbers),) * self.field.grid.ndim
        return self._along_axes(self._matrices()[1], weights.reshape(*shape, -1))

    def norms(self) -> tuple[float, float]:
        analysis, synthesis = (norm(each) ** self.field.grid.ndim for each in self._matrices())
        return analysis, synthesis

    def _matrices(self) -> tuple[np.ndarray, np.ndarray]:
        grid = self.field.grid
        modes = basis.evaluate(self.field.boundary, np.array(self.wavenumbers), grid.axis)
        return np.linalg.pinv(modes), modes

    def _along_axes(self, matrix: np.ndarray, array: Array) -> Array:
        for axis in range(self.field.grid.ndim):
            product = jnp.tensordot(jnp.asarray(matrix, array.dtype), array, (1, axis))
            array = jnp.moveaxis(product, 0, axis)
        return array


class PODModes(eqx.Module):
    """The principal components of the training fields, which exist only on their own grid."""

    modes: Any  # (*grid.shape, size), each of mean square one

    @classmethod
    def fit(cls, transform: GridTransform, states: np.ndarray, size: int) -> "PODModes":
        snapshots = np.asarray(jax.jit(jax.vmap(transform.to_values))(states[:_MAX_SNAPSHOTS]))
        axes = np.linalg.svd(snapshots.reshape(len(snapshots), -1), full_matrices=False)[2][:size]
        axes = np.pad(axes, [(0, size - len(axes)), (0, 0)]) * transform.num_points**0.5
        return cls(axes.T.reshape(*snapshots.shape[1:], size).astype(np.float32))

    @property
    def size(self) -> int:
        return self.modes.shape[-1]

    def analyse(self, values: Array) -> Array:
        matrix = self.modes.reshape(-1, self.size)
        return matrix.T @ values.reshape(len(matrix), -1) / len(matrix)

    def synthesise(self, weights: Array) -> Array:
        return self.modes @ weights

    def norms(self) -> tuple[float, float]:
        matrix = self.modes.reshape(-1, self.size)
        return norm(matrix) / len(matrix), norm(matrix)


Modes = FourierModes | PODModes
