"""Readings of a solution at points."""

import itertools
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_fixed_array, as_shaped
from numpyro_coarea.pde.grid import Grid


class PointSensors(eqx.Module):
    """Maps values on a grid to readings at fixed points, by linear or bilinear interpolation.

    Args:
        grid: Where the values live.
        locations: Of shape `(num_sensors, ndim)`, or `(num_sensors,)` in one dimension.

    Raises:
        ValueError: if a sensor lies outside the grid.

    Examples:
        >>> sensors = pde.PointSensors(pde.Grid(2), [0.25, 1.0])
        >>> sensors([0.0, 4.0, 6.0]).tolist()
        [2.0, 6.0]
    """

    grid: Grid = eqx.field(static=True)
    locations: tuple[tuple[float, ...], ...] = eqx.field(static=True)

    def __init__(self, grid: Grid, locations: ArrayLike) -> None:
        if not isinstance(grid, Grid):
            raise ValueError(f"grid must be a Grid, got {grid!r}.")
        points = as_fixed_array("locations", locations)
        if grid.ndim == 1 and points.ndim == 1:
            points = points[:, None]
        if points.shape[1:] != (grid.ndim,) or points.size == 0:
            raise ValueError(
                f"locations must have shape (num_sensors, {grid.ndim}) with at least one sensor, "
                f"got {np.shape(locations)}."
            )
        low, high = (0, 1) if grid.points == "periodic" else grid.axis[[0, -1]]
        inside = ((low <= points) & (points <= high)).all(axis=1)
        if not inside.all():
            raise ValueError(
                f"The sensor at {points[~inside][0].tolist()} lies outside the grid, "
                f"which spans [{low:g}, {high:g}]."
            )
        self.grid = grid
        self.locations = tuple(map(tuple, points.tolist()))

    def __call__(self, values: ArrayLike) -> Array:
        """Read the sensors.

        Args:
            values: On the grid.

        Returns:
            One reading for each location.

        Raises:
            ValueError: if the shape is not the grid's.
        """
        return self._interpolate(as_shaped("values", values, self.grid.shape))

    @partial(jax.jit, inline=True)
    def _interpolate(self, values: Array) -> Array:
        indices, weights = self._stencils()
        return (values.ravel()[indices] * jnp.asarray(weights, values.dtype)).sum(axis=1)

    def _stencils(self) -> tuple[np.ndarray, np.ndarray]:
        """For each sensor, the flat indices of the points around it, and their weights."""
        grid = self.grid
        positions = (np.array(self.locations) - grid.axis[0]) * grid.num_cells
        corners = np.array(list(itertools.product((0, 1), repeat=grid.ndim)))
        points = np.floor(positions).astype(int)[:, None] + corners
        weights = (1 - np.abs(positions[:, None] - points)).prod(axis=-1)
        # Past the end of a grid that is not periodic, the weight is zero.
        indices = np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), grid.shape, mode="wrap")
        return indices, weights


def lattice(axis: np.ndarray) -> np.ndarray:
    """The locations (x, y) with both coordinates in `axis`; y runs fastest."""
    return np.array(list(itertools.product(axis, repeat=2)))
