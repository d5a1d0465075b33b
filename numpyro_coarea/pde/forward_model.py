"""A field, a solver and sensors joined into one map from coefficients to readings."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.sensors import PointSensors
from numpyro_coarea.pde.spectral_field import SpectralField

Part: TypeAlias = Callable[[Any], Array]


class Solver(eqx.Module):
    """Maps values on `input_grid` to a solution on `output_grid`, or to NaN if it fails."""

    input_grid: eqx.AbstractVar[Grid]
    output_grid: eqx.AbstractVar[Grid]


class ForwardModel(eqx.Module):
    """Maps coefficients to `sensors(solver(field(coefficients)))`.

    Each part is any JAX function or equinox module of one argument.

    Args:
        field: From coefficients to values on a grid.
        solver: From those to the solution.
        sensors: From that to the readings.

    Raises:
        ValueError: if a part cannot be called, or two parts' grids differ.

    Examples:
        >>> rod = pde.Darcy1D()
        >>> mean_pressure = pde.ForwardModel(rod.field, rod.solver, jnp.mean)
        >>> mean_pressure(np.zeros(8)).shape
        ()
    """

    field: Part
    solver: Part
    sensors: Part

    def __init__(self, field: Part, solver: Part, sensors: Part) -> None:
        self.field = _as_pytree("field", field)
        self.solver = _as_pytree("solver", solver)
        self.sensors = _as_pytree("sensors", sensors)
        # Shapes alone cannot tell midpoints from periodic points.
        if isinstance(solver, Solver):
            if isinstance(field, SpectralField):
                _check_same_grid("field", field.grid, "input_grid", solver.input_grid)
            if isinstance(sensors, PointSensors):
                _check_same_grid("sensors", sensors.grid, "output_grid", solver.output_grid)

    def __call__(self, coefficients: ArrayLike) -> Array:
        """Solve, and read the sensors.

        Args:
            coefficients: One field's. For many, use `jax.vmap`.

        Returns:
            The readings, which are NaN if the solve fails.

        Raises:
            ValueError: if the shape is wrong.

        Examples:
            >>> rod(np.zeros(8)).round(3).tolist()
            [0.094, 0.125, 0.094]
        """
        return self.sensors(self.solve(coefficients))

    def solve(self, coefficients: ArrayLike) -> Array:
        """Solve, with no sensors.

        Args:
            coefficients: One field's.

        Returns:
            The solution on the solver's `output_grid`.

        Examples:
            >>> rod.solve(np.zeros(8)).shape
            (49,)
        """
        return self.solver(self.field(coefficients))


def _as_pytree(name: str, part: Part) -> Part:
    if not callable(part):
        raise ValueError(f"{name} must be callable, got {type(part).__name__}.")
    # A bare function would be a leaf, which jax.jit refuses in an argument.
    return jax.tree_util.Partial(part) if jax.tree_util.all_leaves([part]) else part


def _check_same_grid(name: str, grid: Grid, attribute: str, expected: Grid) -> None:
    if grid != expected:
        raise ValueError(
            f"The solver works on {expected}, but the {name} on {grid}. "
            f"Build the {name} on solver.{attribute}."
        )
