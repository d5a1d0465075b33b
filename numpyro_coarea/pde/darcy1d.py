"""Steady flow through a porous rod."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_count, as_shaped
from numpyro_coarea.pde.failure import nan_on_failure
from numpyro_coarea.pde.forward_model import ForwardModel, Solver
from numpyro_coarea.pde.grid import Grid, GridFunction, Table
from numpyro_coarea.pde.sensors import PointSensors
from numpyro_coarea.pde.spectral_field import PowerLawField

# With more sensors than this, one cumulative sum is cheaper than a sum for each.
_MAX_DIRECT_SENSORS = 16


class Darcy1DSolver(Solver):
    """Maps log κ at the midpoints to u at the nodes, where −(κu′)′ = source and u(0) = u(1) = 0.

    The three-point scheme sums in closed form. The flux κu′ in a cell is c − F, with F the source
    accumulated from the left; u is the running sum of h(c − F)/κ; and u(1) = 0 fixes c.
    """

    input_grid: Grid = eqx.field(static=True)
    output_grid: Grid = eqx.field(static=True)
    source: Table = eqx.field(static=True, repr=False)

    def __init__(self, num_cells: int, source: GridFunction) -> None:
        self.input_grid = Grid(num_cells, points="midpoints")
        self.output_grid = Grid(num_cells)
        self.source = Table.of("source", source, self.output_grid)

    def __call__(self, log_permeability: ArrayLike) -> Array:
        return self._solve(as_shaped("log-permeability", log_permeability, self.input_grid.shape))

    @partial(jax.jit, inline=True)
    def read(self, sensors: PointSensors, log_permeability: Array) -> Array:
        """`sensors(self(log_permeability))`, with every sum taken in one matrix product."""
        log_permeability = as_shaped("log-permeability", log_permeability, self.input_grid.shape)
        resistance = jnp.exp(-log_permeability)
        num_cells, count = resistance.size, len(sensors.locations)
        ends = np.append(sensors.locations, 1.0)
        # How much of each cell lies to the left of each sensor, and of the right end.
        lengths = np.clip(ends[:, None] * num_cells - np.arange(num_cells), 0, 1) / num_cells
        weights = np.concatenate([lengths, lengths * self._accumulated_source()])
        sums = jnp.matmul(jnp.asarray(weights, resistance.dtype), resistance, precision="highest")
        plain, plain_total, loaded, loaded_total = jnp.split(sums, np.cumsum([count, 1, count]))
        return plain * (loaded_total / plain_total) - loaded

    @jax.jit
    def _solve(self, log_permeability: Array) -> Array:
        resistance = jnp.exp(-log_permeability)
        accumulated = jnp.asarray(self._accumulated_source(), resistance.dtype)
        flux = (resistance * accumulated).sum() / resistance.sum() - accumulated
        rises = resistance * flux / resistance.size
        return nan_on_failure(jnp.pad(jnp.cumsum(rises[:-1]), 1))

    def _accumulated_source(self) -> np.ndarray:
        loads = self.source.values[1:-1] / self.output_grid.num_cells
        accumulated = np.cumulative_sum(loads, include_initial=True)
        # c absorbs any constant, and centring leaves the least to cancel.
        return accumulated - accumulated.mean()


class Darcy1D(ForwardModel):
    """Readings of u, where −(κu′)′ = source, u(0) = u(1) = 0 and log κ = Σ θₖ (1.2/k) cos kπx.

    Args:
        num_modes: The number of coefficients θ. It must be below `num_cells`.
        num_cells: The number of cells. κ is taken at their midpoints and u at their ends.
        source: A number, values at the nodes, or a function of x.
        locations: Where the sensors are.

    Raises:
        ValueError: if a setting is out of range, or the grid cannot resolve the modes.

    Examples:
        >>> pde.Darcy1D(num_modes=8)(np.zeros(8)).shape
        (3,)
    """

    def __init__(
        self,
        num_modes: int = 8,
        *,
        num_cells: int = 48,
        source: GridFunction = 1.0,
        locations: ArrayLike = (0.25, 0.5, 0.75),
    ) -> None:
        solver = Darcy1DSolver(num_cells, source)
        num_modes = as_count("num_modes", num_modes)
        field = PowerLawField(solver.input_grid, "neumann", num_modes, scale=1.2, decay=1.0)
        field.check_resolved()
        super().__init__(field, solver, PointSensors(solver.output_grid, locations))

    def __call__(self, coefficients: ArrayLike) -> Array:
        """The sensors' readings."""
        match self.solver, self.sensors:
            case Darcy1DSolver() as solver, PointSensors() as sensors if (
                len(sensors.locations) <= _MAX_DIRECT_SENSORS
            ):
                return solver.read(sensors, self.field(coefficients))
        return super().__call__(coefficients)
