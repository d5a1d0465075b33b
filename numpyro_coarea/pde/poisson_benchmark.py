"""The inverse problem of Aristoff and Bangerth, SIAM Review 65(4), 2023."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_shaped
from numpyro_coarea.pde import network
from numpyro_coarea.pde.forward_model import ForwardModel, Solver
from numpyro_coarea.pde.grid import Grid, GridFunction, Table
from numpyro_coarea.pde.sensors import PointSensors, lattice

_BLOCKS_PER_AXIS = 8


class BlockField(eqx.Module):
    """Spreads one value for each of 8 × 8 blocks over the cells of `grid`; x runs fastest."""

    grid: Grid = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.grid.num_cells % _BLOCKS_PER_AXIS:
            raise ValueError(
                f"num_cells must be a multiple of {_BLOCKS_PER_AXIS}, got {self.grid.num_cells}."
            )

    def __call__(self, coefficients: ArrayLike) -> Array:
        coefficients = as_shaped("coefficients", coefficients, (_BLOCKS_PER_AXIS**2,))
        blocks = coefficients.reshape(_BLOCKS_PER_AXIS, _BLOCKS_PER_AXIS).T
        width = self.grid.num_cells // _BLOCKS_PER_AXIS
        return blocks.repeat(width, axis=0).repeat(width, axis=1)


class BilinearSolver(Solver):
    """Maps log a in each cell to u at the nodes, where −∇·(a∇u) = source and u = 0 on the boundary.

    The elements are bilinear, and the load is lumped at the nodes.
    """

    input_grid: Grid = eqx.field(static=True)
    output_grid: Grid = eqx.field(static=True)
    source: Table = eqx.field(static=True, repr=False)

    def __init__(self, num_cells: int, source: GridFunction) -> None:
        self.input_grid = Grid(num_cells, ndim=2, points="midpoints")
        self.output_grid = Grid(num_cells, ndim=2)
        self.source = Table.of("source", source, self.output_grid)

    def __call__(self, log_permeability: ArrayLike) -> Array:
        return self._solve(as_shaped("log-permeability", log_permeability, self.input_grid.shape))

    @jax.jit
    def _solve(self, log_permeability: Array) -> Array:
        a = jnp.exp(log_permeability)
        # The rows of an element's matrix sum to zero, so its off-diagonal entries say it all.
        elements = network.Network(
            along_x=(a[:, :-1] + a[:, 1:]) / 6, along_y=(a[:-1] + a[1:]) / 6, across=a / 3
        )
        load = self.source.values[1:-1, 1:-1] / self.output_grid.num_cells**2
        return network.solve(elements, jnp.asarray(load, a.dtype), "cholesky")


class PoissonBenchmark(ForwardModel):
    """Maps the logarithms of the 64 values of a to 169 readings of u, where −∇·(a∇u) = source.

    a is constant on each of 8 × 8 blocks, with x running fastest. The sensors are at
    (i/14, j/14) for i, j = 1…13, with y running fastest. The defaults are the published problem.

    Args:
        num_cells: The number of elements along each side: a multiple of 8.
        source: A number, values at the nodes, or a function of x and y.

    Raises:
        ValueError: if `num_cells` is not a multiple of 8.

    Examples:
        >>> pde.PoissonBenchmark(num_cells=8)(np.zeros(64)).shape
        (169,)
    """

    def __init__(self, *, num_cells: int = 32, source: GridFunction = 10.0) -> None:
        solver = BilinearSolver(num_cells, source)
        sensors = PointSensors(solver.output_grid, lattice(np.arange(1, 14) / 14))
        super().__init__(BlockField(solver.input_grid), solver, sensors)
