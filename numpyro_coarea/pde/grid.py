"""Uniform grids on the unit interval and the unit square."""

import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_count, as_fixed_array, require_choice

Points: TypeAlias = Literal["nodes", "midpoints", "periodic"]
GridFunction: TypeAlias = ArrayLike | Callable[..., Any]


class Grid(eqx.Module):
    """Where values live on [0, 1] or [0, 1]². Axis 0 of an array is x, and axis 1 is y.

    Args:
        num_cells: The number n of cells along each axis.
        ndim: 1 or 2.
        points: `"nodes"` are i/n for i = 0…n, `"midpoints"` are (i + ½)/n for i < n, and
            `"periodic"` are i/n for i < n, with 1 the same point as 0.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> pde.Grid(4, points="midpoints").axis
        array([0.125, 0.375, 0.625, 0.875])
    """

    num_cells: int = eqx.field(static=True)
    ndim: int = eqx.field(static=True)
    points: Points = eqx.field(static=True)

    def __init__(self, num_cells: int, ndim: int = 1, points: Points = "nodes") -> None:
        self.num_cells = as_count("num_cells", num_cells, minimum=2)
        self.ndim = as_count("ndim", ndim)
        if self.ndim > 2:
            raise ValueError(f"ndim must be 1 or 2, got {ndim}.")
        require_choice("points", points, get_args(Points))
        self.points = points

    @property
    def axis(self) -> np.ndarray:
        """The positions of the points along one axis."""
        indices = np.arange(self.num_cells + (self.points == "nodes"))
        return (indices + (0.5 if self.points == "midpoints" else 0)) / self.num_cells

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array of values."""
        return (self.axis.size,) * self.ndim

    @property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """`(x,)` or `(x, y)` at every point, each of this grid's shape."""
        return tuple(np.meshgrid(*[self.axis] * self.ndim, indexing="ij"))

    def _stencils(self, places: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """For each place, the flat indices of the points around it, and their weights."""
        low, high = (0, 1) if self.points == "periodic" else self.axis[[0, -1]]
        inside = ((low <= places) & (places <= high)).all(axis=1)
        if not inside.all():
            raise ValueError(
                f"The {kind} at {places[~inside][0].tolist()} lies outside the grid, "
                f"which spans [{low:g}, {high:g}]."
            )
        positions = (places - self.axis[0]) * self.num_cells
        corners = np.array(list(itertools.product((0, 1), repeat=self.ndim)))
        points = np.floor(positions).astype(int)[:, None] + corners
        weights = (1 - np.abs(positions[:, None] - points)).prod(axis=-1)
        # Past the end of a grid that is not periodic, the weight is zero.
        indices = np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), self.shape, mode="wrap")
        return indices, weights


class Table(NamedTuple):
    """Fixed values on a grid, held as bytes so that they can be a static field."""

    content: bytes
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, function: GridFunction, grid: Grid) -> Self:
        """Tabulate a number, an array of values or a function of the coordinates."""
        # A model that is being traced may build a solver, and its function may use jax.numpy.
        with jax.ensure_compile_time_eval():
            values = function(*grid.coordinates) if callable(function) else function
        values = as_fixed_array(name, values)
        if values.shape not in {(), grid.shape}:
            raise ValueError(
                f"{name} must be one number or have shape {grid.shape}, got {values.shape}."
            )
        return cls(np.full(grid.shape, values).tobytes(), grid.shape)

    @property
    def values(self) -> np.ndarray:
        """A read-only float64 array."""
        return np.frombuffer(self.content).reshape(self.shape)
