"""Fields that are weighted sums of the Laplacian's eigenfunctions."""

import abc
import copy
import functools
import math
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_shaped
from numpyro_coarea.pde import basis
from numpyro_coarea.pde.grid import Grid

# The largest basis matrix whose product is cheaper than an FFT.
_MAX_DENSE_ENTRIES = 2**15


class SpectralField(eqx.Module):
    """Maps coefficients θ to values of Σ θₖ aₖ eₖ, with amplitudes a and orthonormal modes e."""

    grid: eqx.AbstractVar[Grid]
    boundary: eqx.AbstractVar[basis.Boundary]

    @property
    @abc.abstractmethod
    def wavenumbers(self) -> np.ndarray:
        """Each mode's wavenumber along each axis, of shape `(num_modes, ndim)`."""

    @property
    @abc.abstractmethod
    def amplitudes(self) -> np.ndarray:
        """The L² norm of the field that each unit coefficient gives."""

    def __check_init__(self) -> None:
        if self.grid.points == "periodic" and self.boundary != "periodic":
            raise ValueError(
                f"A periodic grid needs boundary='periodic', got {self.boundary!r}. "
                "Change the boundary, or use a grid of nodes or midpoints."
            )

    @property
    def num_modes(self) -> int:
        """The number of coefficients."""
        return len(self.wavenumbers)

    def __call__(self, coefficients: ArrayLike) -> Array:
        """Evaluate the field.

        Args:
            coefficients: One for each mode.

        Returns:
            The values at the points of its grid.

        Raises:
            ValueError: if the shape is wrong.
        """
        coefficients = as_shaped("coefficients", coefficients, (self.num_modes,))
        if self.num_modes * math.prod(self.grid.shape) <= _MAX_DENSE_ENTRIES:
            return self._sum_directly(coefficients)
        return self._sum_by_fft(coefficients)

    def coefficients(self, values: ArrayLike) -> Array:
        """The inverse of a call.

        Args:
            values: On the field's grid.

        Returns:
            The coefficients of the field nearest to `values` in L².

        Examples:
            >>> np.allclose(field.coefficients(field(np.ones(5))), 1)
            True
        """
        values = as_shaped("values", values, self.grid.shape)
        self.check_resolved()
        return self._project(values)

    def on(self, grid: Grid) -> Self:
        """The same map from coefficients to functions, evaluated on another grid.

        Args:
            grid: With as many dimensions.

        Returns:
            The field on that grid.

        Raises:
            ValueError: if the dimensions differ.

        Examples:
            >>> field.on(pde.Grid(32))(np.ones(5)).shape
            (33,)
        """
        if not isinstance(grid, Grid) or grid.ndim != self.grid.ndim:
            raise ValueError(f"Expected a Grid with ndim={self.grid.ndim}, got {grid!r}.")
        # The grid is static, which puts it beyond the reach of eqx.tree_at.
        field = copy.copy(self)
        object.__setattr__(field, "grid", grid)
        field.__check_init__()
        return field

    def check_resolved(self) -> None:
        """Refuse a grid on which some modes cannot be told apart.

        Raises:
            ValueError: if the grid is too coarse.

        Examples:
            >>> field.check_resolved()
        """
        resolved = basis.resolved_wavenumbers(self.boundary, self.grid)
        if not np.isin(self.wavenumbers, resolved).all():
            raise ValueError(
                f"{self.grid.num_cells} cells cannot resolve {self.num_modes} modes, whose "
                f"wavenumbers reach {np.abs(self.wavenumbers).max()}. "
                "Raise num_cells or lower num_modes."
            )

    @jax.jit
    def _project(self, values: Array) -> Array:
        weights = np.full(self.grid.axis.size, 1 / self.grid.num_cells)
        if self.grid.points == "nodes":
            weights[[0, -1]] /= 2
        quadrature = functools.reduce(np.multiply.outer, [weights] * self.grid.ndim)
        norms = basis.squared_norms(self.boundary, self.wavenumbers, self.grid).prod(axis=1)

        transpose = jax.linear_transpose(self, jnp.zeros(self.num_modes, values.dtype))
        (overlaps,) = transpose(values * jnp.asarray(quadrature, values.dtype))
        return overlaps / jnp.asarray(norms * self.amplitudes**2, values.dtype)

    @partial(jax.jit, inline=True)
    def _sum_directly(self, coefficients: Array) -> Array:
        matrix = self.amplitudes
        for wavenumbers in self.wavenumbers.T:
            modes = basis.evaluate(self.boundary, wavenumbers, self.grid.axis)
            matrix = matrix[..., None, :] * modes
        return jnp.matmul(
            jnp.asarray(matrix, coefficients.dtype), coefficients, precision="highest"
        )

    @partial(jax.jit, inline=True)
    def _sum_by_fft(self, coefficients: Array) -> Array:
        axis_wavenumbers, slots = np.unique(self.wavenumbers, return_inverse=True)
        weights = coefficients * jnp.asarray(self.amplitudes, coefficients.dtype)
        values = jnp.zeros((axis_wavenumbers.size,) * self.grid.ndim, weights.dtype)
        values = values.at[tuple(slots.T)].add(weights)
        for _ in range(self.grid.ndim):
            values = basis.transform(self.boundary, axis_wavenumbers, self.grid, values).T
        return values


class PowerLawField(SpectralField):
    """Σ θₖ · scale · |k|^(−decay) · Π cos kπx (Neumann) or Π sin kπx (Dirichlet).

    Each axis has the wavenumbers 1…`modes_per_axis`, and the last runs fastest.
    """

    grid: Grid = eqx.field(static=True)
    boundary: basis.Boundary = eqx.field(static=True)
    modes_per_axis: int = eqx.field(static=True)
    scale: float = eqx.field(static=True)
    decay: float = eqx.field(static=True)

    @property
    def wavenumbers(self) -> np.ndarray:
        ndim = self.grid.ndim
        return np.indices((self.modes_per_axis,) * ndim).reshape(ndim, -1).T + 1

    @property
    def amplitudes(self) -> np.ndarray:
        lengths = np.linalg.norm(self.wavenumbers, axis=1)
        return self.scale * lengths**-self.decay / np.sqrt(2) ** self.grid.ndim
