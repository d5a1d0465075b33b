"""Steady flow through a porous square."""

import math
from typing import get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_count, as_shaped, require_choice
from numpyro_coarea.pde import network
from numpyro_coarea.pde.forward_model import ForwardModel, Solver
from numpyro_coarea.pde.gaussian_field import GaussianField
from numpyro_coarea.pde.grid import Grid, GridFunction, Table
from numpyro_coarea.pde.sensors import PointSensors, lattice
from numpyro_coarea.pde.spectral_field import PowerLawField


class Darcy2DSolver(Solver):
    """Maps log κ to u, both at the nodes, where −∇·(κ∇u) = source and u = 0 on the boundary.

    The stencil has five points, and a face takes the arithmetic mean of its two nodes' κ.
    """

    input_grid: Grid = eqx.field(static=True)
    output_grid: Grid = eqx.field(static=True)
    source: Table = eqx.field(static=True, repr=False)
    method: network.Method = eqx.field(static=True)

    def __init__(self, num_cells: int, source: GridFunction, method: network.Method) -> None:
        require_choice("method", method, get_args(network.Method))
        self.input_grid = self.output_grid = Grid(num_cells, ndim=2)
        self.source = Table.of("source", source, self.output_grid)
        self.method = method

    def __call__(self, log_permeability: ArrayLike) -> Array:
        return self._solve(as_shaped("log-permeability", log_permeability, self.input_grid.shape))

    @jax.jit
    def _solve(self, log_permeability: Array) -> Array:
        kappa = jnp.exp(log_permeability)
        faces = network.Network(
            along_x=(kappa[:-1, 1:-1] + kappa[1:, 1:-1]) / 2,
            along_y=(kappa[1:-1, :-1] + kappa[1:-1, 1:]) / 2,
        )
        load = self.source.values[1:-1, 1:-1] / self.output_grid.num_cells**2
        return network.solve(faces, jnp.asarray(load, kappa.dtype), self.method)


class Darcy2D(ForwardModel):
    """Readings of u, where −∇·(κ∇u) = source on the unit square and u = 0 on its boundary.

    log κ = Σ θ_pq · 2(p² + q²)^(−3/4) sin pπx sin qπy, with p and q from 1, and q running fastest.

    Args:
        num_modes: The number of coefficients θ: a square, whose root is below `num_cells`.
        num_cells: The number of cells along each side.
        source: A number, values at the nodes, or a function of x and y.
        locations: Where the sensors are.
        method: `"cholesky"` factorises once for the solution and all its derivatives. `"cg"`
            iterates without a matrix, which saves time and memory on large grids.

    Raises:
        ValueError: if a setting is out of range, or the grid cannot resolve the modes.

    Examples:
        >>> pde.Darcy2D(num_modes=16)(np.zeros(16)).shape
        (3,)
    """

    def __init__(
        self,
        num_modes: int = 64,
        *,
        num_cells: int = 17,
        source: GridFunction = 1.0,
        locations: ArrayLike = ((4 / 17, 4 / 17), (8 / 17, 12 / 17), (13 / 17, 6 / 17)),
        method: network.Method = "cholesky",
    ) -> None:
        solver = Darcy2DSolver(num_cells, source, method)
        modes_per_axis = math.isqrt(as_count("num_modes", num_modes))
        if modes_per_axis**2 != num_modes:
            raise ValueError(
                f"num_modes must be a square, such as {modes_per_axis**2} or "
                f"{(modes_per_axis + 1) ** 2}, got {num_modes}."
            )
        field = PowerLawField(solver.input_grid, "dirichlet", modes_per_axis, scale=2.0, decay=1.5)
        field.check_resolved()
        super().__init__(field, solver, PointSensors(solver.output_grid, locations))

    @staticmethod
    def layered(
        num_modes: int | None = 64, *, num_cells: int = 64, method: network.Method = "cholesky"
    ) -> ForwardModel:
        """The variant with a `GaussianField` for log κ, a layered source and 7 × 7 sensors.

        The source is 1000 up to y = 4/6, 2000 up to y = 5/6, and 3000 above.

        Args:
            num_modes: The number of coefficients, or `None` for all that the grid resolves.
            num_cells: The number of cells along each side.
            method: As for `Darcy2D`.

        Returns:
            The `ForwardModel`.

        Raises:
            ValueError: if a setting is out of range, or the grid cannot resolve the modes.

        Examples:
            >>> pde.Darcy2D.layered(9, num_cells=8)(np.zeros(9)).shape
            (49,)
        """
        solver = Darcy2DSolver(num_cells, _layered_source, method)
        field = GaussianField(solver.input_grid, num_modes)
        field.check_resolved()
        sensors = PointSensors(solver.output_grid, lattice(np.arange(1, 8) / 8))
        return ForwardModel(field, solver, sensors)


def _layered_source(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.select([y <= 4 / 6, y <= 5 / 6], [1000.0, 2000.0], 3000.0)
