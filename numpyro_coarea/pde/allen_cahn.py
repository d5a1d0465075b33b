"""The Allen–Cahn reaction–diffusion equation on the periodic square."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_positive
from numpyro_coarea.pde.evolution import EvolutionSolver, InitialValueModel
from numpyro_coarea.pde.failure import nan_on_failure

Height = TypeVar("Height", float, Array)

# On coarse grids diffusion would allow steps that are too long to follow the reaction.
_MAX_DEFAULT_STEP = 1 / 64


class AllenCahn2DSolver(EvolutionSolver):
    """Solves ∂u/∂t = DΔu + u − u³ by the five-point Laplacian and forward Euler."""

    diffusivity: float = eqx.field(static=True)

    def __init__(
        self, num_cells: int, diffusivity: float, final_time: float, time_step: float | None
    ) -> None:
        super().__init__(num_cells, final_time)
        self.diffusivity = as_positive("diffusivity", diffusivity)
        default = min(0.25 / (4 * self._exchange_rate), _MAX_DEFAULT_STEP)
        # Solutions tend to ±1, so the step must be stable there whatever the start.
        self.num_steps = self._count_steps(time_step, default=default, limit=self._step_limit(1.0))

    @property
    def _exchange_rate(self) -> float:
        return self.diffusivity * self.input_grid.num_cells**2

    def _step_limit(self, height: Height) -> Height:
        """The longest stable step where |u| reaches `height`, which is at least 1."""
        return 2 / (8 * self._exchange_rate + 3 * height**2 - 1)

    def _evolve(self, initial: Array) -> Array:
        @jax.checkpoint
        def step(u: Array, _: None) -> tuple[Array, None]:
            neighbours = sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            return u + self.time_step * (
                self._exchange_rate * (neighbours - 4 * u) + u - u**3
            ), None

        final, _ = lax.scan(step, initial, length=self.num_steps)
        height = jnp.abs(initial).max()
        stable = (height <= 1) | (self.time_step <= self._step_limit(height))
        return nan_on_failure(final, stable)


class AllenCahn2D(InitialValueModel):
    """Readings of u at the final time, where ∂u/∂t = DΔu + u − u³ and u starts as a Gaussian field.

    The result is NaN for a start so large that the reaction makes the time step unstable.

    Args:
        num_modes: The number of coefficients, or `None` for all that the grid resolves.
        num_cells: The number of cells along each side.
        diffusivity: D.
        final_time: When the sensors read.
        time_step: The longest step to take. The default is the lesser of h²/16D and 1/64, and one
            above 1/(1 + 4D/h²) is refused.
        locations: Where the sensors are. The default is (i/8, j/8) for i, j = 0…7.

    Raises:
        ValueError: if a setting is out of range, or the time step is unstable.

    Examples:
        >>> pde.AllenCahn2D(9, num_cells=8)(np.zeros(9)).shape
        (64,)
    """

    def __init__(
        self,
        num_modes: int | None = 64,
        *,
        num_cells: int = 64,
        diffusivity: float = 1e-3,
        final_time: float = 2.0,
        time_step: float | None = None,
        locations: ArrayLike | None = None,
    ) -> None:
        solver = AllenCahn2DSolver(num_cells, diffusivity, final_time, time_step)
        super().__init__(solver, num_modes, locations)
