"""Readings of a solution at points."""

import itertools
from functools import partial
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_fixed_array, as_shaped
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.meshes.mesh import Mesh, not_a_mesh

Locations: TypeAlias = tuple[tuple[float, ...], ...]


class PointSensors(eqx.Module):
    """Maps values on a grid or a mesh to readings at fixed points, by (bi)linear interpolation.

    Args:
        grid: The `Grid` or the `Mesh` where the values live.
        locations: Of shape `(num_sensors, ndim)`, or `(num_sensors,)` in one dimension.

    Raises:
        ValueError: if a sensor lies outside it.

    Examples:
        >>> sensors = pde.PointSensors(pde.Grid(2), [0.25, 1.0])
        >>> sensors([0.0, 4.0, 6.0]).tolist()
        [2.0, 6.0]
    """

    grid: Grid | Mesh = eqx.field(static=True)
    locations: Locations = eqx.field(static=True)

    def __init__(self, grid: Grid | Mesh, locations: ArrayLike) -> None:
        if not isinstance(grid, Grid | Mesh):
            raise not_a_mesh("grid", grid, "a Grid or a Mesh")
        self.grid = grid
        self.locations = as_locations("sensor", locations, grid)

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
        indices, weights = self.grid._stencils(np.array(self.locations), "sensor")
        return (values.ravel()[indices] * jnp.asarray(weights, values.dtype)).sum(axis=1)


def as_locations(kind: str, locations: ArrayLike, domain: Grid | Mesh) -> Locations:
    """Checked, and in a form that can be a static field."""
    points = as_fixed_array("locations", locations)
    if domain.ndim == 1 and points.ndim == 1:
        points = points[:, None]
    if points.shape[1:] != (domain.ndim,) or points.size == 0:
        raise ValueError(
            f"locations must have shape (num_{kind}s, {domain.ndim}) with at least one {kind}, "
            f"got {np.shape(locations)}."
        )
    domain._stencils(points, kind)
    return tuple(map(tuple, points.tolist()))


def lattice(axis: np.ndarray) -> np.ndarray:
    """The locations (x, y) with both coordinates in `axis`; y runs fastest."""
    return np.array(list(itertools.product(axis, repeat=2)))
