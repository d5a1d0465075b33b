"""What the time-dependent problems on the periodic square share."""

import abc
import math

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_positive, as_shaped
from numpyro_coarea.pde.forward_model import ForwardModel, Solver
from numpyro_coarea.pde.gaussian_field import GaussianField
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.sensors import PointSensors, lattice


class EvolutionSolver(Solver):
    """Maps an initial state to the state at `final_time`, in `num_steps` equal steps."""

    input_grid: Grid = eqx.field(static=True)
    output_grid: Grid = eqx.field(static=True)
    final_time: float = eqx.field(static=True)
    num_steps: int = eqx.field(static=True)

    def __init__(self, num_cells: int, final_time: float) -> None:
        self.input_grid = self.output_grid = Grid(num_cells, ndim=2, points="periodic")
        self.final_time = as_positive("final_time", final_time)

    @property
    def time_step(self) -> float:
        """The step that is taken."""
        return self.final_time / self.num_steps

    def __call__(self, initial: ArrayLike) -> Array:
        return _evolve(self, as_shaped("initial state", initial, self.input_grid.shape))

    @abc.abstractmethod
    def _evolve(self, initial: Array) -> Array:
        """The final state, or NaN."""

    def _count_steps(self, time_step: float | None, *, default: float, limit: float) -> int:
        """The fewest steps that are no longer than `time_step`, which must not exceed `limit`."""
        step = default if time_step is None else as_positive("time_step", time_step)
        # Rounding must neither refuse the limit itself nor add a step.
        margin = 1 + 1e-12
        if step > limit * margin:
            raise ValueError(
                f"time_step={step:g} is unstable on {self.input_grid.num_cells} cells, where the "
                f"limit is {limit:g}. Lower time_step, or leave it out."
            )
        return max(1, math.ceil(self.final_time / (step * margin)))

    def _wavenumbers(self) -> np.ndarray:
        """The integer wavenumbers along x and along y, stacked, in the layout of `rfft2`."""
        size = self.input_grid.num_cells
        along_x = np.fft.ifftshift(np.arange(size) - size // 2)
        return np.stack(np.meshgrid(along_x, np.arange(size // 2 + 1), indexing="ij"))


@jax.jit
def _evolve(solver: EvolutionSolver, initial: Array) -> Array:
    return solver._evolve(initial)


class InitialValueModel(ForwardModel):
    """A periodic `GaussianField` as the initial state, with 8 × 8 sensors by default."""

    def __init__(
        self, solver: EvolutionSolver, num_modes: int | None, locations: ArrayLike | None
    ) -> None:
        field = GaussianField(solver.input_grid, num_modes)
        field.check_resolved()
        locations = lattice(np.arange(8) / 8) if locations is None else locations
        super().__init__(field, solver, PointSensors(solver.output_grid, locations))
