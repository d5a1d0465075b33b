"""Transport at a constant velocity on the periodic square."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_finite
from numpyro_coarea.pde.evolution import EvolutionSolver, InitialValueModel
from numpyro_coarea.pde.failure import nan_on_failure


class Advection2DSolver(EvolutionSolver):
    """Solves ∂u/∂t + b·∇u = 0 by first-order upwind differences and forward Euler."""

    velocity: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        num_cells: int,
        velocity: tuple[float, float],
        final_time: float,
        time_step: float | None,
    ) -> None:
        super().__init__(num_cells, final_time)
        if np.shape(velocity) != (2,):
            raise ValueError(f"velocity must have two components, got {velocity!r}.")
        self.velocity = tuple(as_finite("velocity", component) for component in velocity)
        cells_per_time = num_cells * sum(map(abs, self.velocity))
        limit = 1 / cells_per_time if cells_per_time else math.inf
        self.num_steps = self._count_steps(time_step, default=0.6 * limit, limit=limit)

    def _evolve(self, initial: Array) -> Array:
        # A step multiplies each Fourier mode by a constant, so one power takes all the steps.
        size = self.input_grid.num_cells
        courant = np.reshape(self.velocity, (2, 1, 1)) * self.time_step * size
        upwind_shift = np.exp(-2j * np.pi * np.sign(courant) * self._wavenumbers() / size)
        gain = 1 - np.sum(np.abs(courant) * (1 - upwind_shift), axis=0)
        spectrum = jnp.fft.rfft2(initial)
        spectrum *= jnp.asarray(gain**self.num_steps, spectrum.dtype)
        return nan_on_failure(jnp.fft.irfft2(spectrum, initial.shape))


class Advection2D(InitialValueModel):
    """Readings of u at the final time, where ∂u/∂t + b·∇u = 0 and u starts as a Gaussian field.

    Args:
        num_modes: The number of coefficients, or `None` for all that the grid resolves.
        num_cells: The number of cells along each side.
        velocity: b.
        final_time: When the sensors read.
        time_step: The longest step to take. The default has a Courant number of 0.6, and one above
            1 is refused.
        locations: Where the sensors are. The default is (i/8, j/8) for i, j = 0…7.

    Raises:
        ValueError: if a setting is out of range, or the time step is unstable.

    Examples:
        >>> pde.Advection2D(9, num_cells=8)(np.zeros(9)).shape
        (64,)
    """

    def __init__(
        self,
        num_modes: int | None = 64,
        *,
        num_cells: int = 64,
        velocity: tuple[float, float] = (0.8, 0.4),
        final_time: float = 1.0,
        time_step: float | None = None,
        locations: ArrayLike | None = None,
    ) -> None:
        solver = Advection2DSolver(num_cells, velocity, final_time, time_step)
        super().__init__(solver, num_modes, locations)
