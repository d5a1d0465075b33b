"""Incompressible flow on the periodic square, in vorticity form."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_positive
from numpyro_coarea.pde.evolution import EvolutionSolver, InitialValueModel
from numpyro_coarea.pde.failure import nan_on_failure
from numpyro_coarea.pde.grid import GridFunction, Table

_MAX_DEFAULT_STEP = 1e-3


class NavierStokes2DSolver(EvolutionSolver):
    """Solves ∂ω/∂t + q·∇ω = νΔω + g, where q = (∂ψ/∂y, −∂ψ/∂x) and −Δψ = ω.

    Pseudo-spectral with the 2/3 rule; Crank–Nicolson for diffusion and forward Euler for the rest.
    """

    viscosity: float = eqx.field(static=True)
    forcing: Table = eqx.field(static=True, repr=False)

    def __init__(
        self,
        num_cells: int,
        viscosity: float,
        forcing: GridFunction,
        final_time: float,
        time_step: float | None,
        max_speed: float,
    ) -> None:
        super().__init__(num_cells, final_time)
        self.viscosity = as_positive("viscosity", viscosity)
        self.forcing = Table.of("forcing", forcing, self.input_grid)
        speed = as_positive("max_speed", max_speed)
        limit = min(bound / speed**power for power, bound in self._stability_bounds())
        default = min(limit, _MAX_DEFAULT_STEP)
        self.num_steps = self._count_steps(time_step, default=default, limit=limit)

    def _stability_bounds(self) -> list[tuple[int, float]]:
        """Pairs (p, b) such that a step is stable if step · speedᵖ ≤ b for each.

        The first is the CFL condition. By the second, the finest advected mode, which forward
        Euler amplifies and viscosity damps, grows by less than e over the whole run.
        """
        frequency = 2 * math.pi * self.input_grid.num_cells / 3
        return [(1, 1 / frequency), (2, 2 * self.viscosity + 2 / (self.final_time * frequency**2))]

    def _evolve(self, initial: Array) -> Array:
        start = jnp.fft.rfft2(initial)
        to_factors, decay, response, driven = (
            jnp.asarray(multiplier, start.dtype) for multiplier in self._multipliers()
        )

        @jax.checkpoint
        def step(vorticity: Array, _: None) -> tuple[Array, Array]:
            q_x, q_y, slope_x, slope_y = jnp.fft.irfft2(to_factors * vorticity[None], initial.shape)
            advection = jnp.fft.rfft2(q_x * slope_x + q_y * slope_y)
            speed = lax.stop_gradient(jnp.abs(q_x) + jnp.abs(q_y)).max()
            return decay * vorticity - response * advection + driven, speed

        final, speeds = lax.scan(step, start, length=self.num_steps)
        speed_limit = min(
            (bound / self.time_step) ** (1 / power) for power, bound in self._stability_bounds()
        )
        return nan_on_failure(jnp.fft.irfft2(final, initial.shape), speeds.max() <= speed_limit)

    def _multipliers(self) -> tuple[np.ndarray, ...]:
        """In Fourier space: ω to q and ∇ω, a step's weights for ω and q·∇ω, and its forcing."""
        wavenumbers = self._wavenumbers()
        d_dx, d_dy = 2j * np.pi * wavenumbers
        eigenvalues = np.sum((2 * np.pi * wavenumbers) ** 2, axis=0)
        # The mean vorticity drives no flow and never changes.
        active = (3 * np.abs(wavenumbers) < self.input_grid.num_cells).all(axis=0)
        active[0, 0] = False
        to_stream = 1 / np.where(active, eigenvalues, np.inf)
        to_factors = active * np.stack([d_dy * to_stream, -d_dx * to_stream, d_dx, d_dy])
        damping = self.viscosity * eigenvalues * self.time_step / 2
        response = active * self.time_step / (1 + damping)
        driven = response * np.fft.rfft2(self.forcing.values)
        return to_factors, (1 - damping) / (1 + damping), response, driven


def _diagonal_wave(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    phase = 2 * np.pi * (x + y)
    return 0.1 * (np.sin(phase) + np.cos(phase))


class NavierStokes2D(InitialValueModel):
    """Readings of the vorticity at the final time, when it starts as a Gaussian field.

    The result is NaN for a flow so fast that it makes the time step unstable.

    Args:
        num_modes: The number of coefficients, or `None` for all that the grid resolves.
        num_cells: The number of cells along each side.
        viscosity: ν.
        forcing: The source of vorticity: values on the grid, or a function of x and y. Its mean is
            dropped, since no periodic force has a curl with a mean.
        final_time: When the sensors read.
        time_step: The longest step to take. The default is 0.001, or less if that is unstable.
        max_speed: A time step that is unstable at this value of |q₁| + |q₂| is refused.
        locations: Where the sensors are. The default is (i/8, j/8) for i, j = 0…7.

    Raises:
        ValueError: if a setting is out of range, or the time step is unstable.

    Examples:
        >>> pde.NavierStokes2D(9, num_cells=8)(np.zeros(9)).shape
        (64,)
    """

    def __init__(
        self,
        num_modes: int | None = 64,
        *,
        num_cells: int = 64,
        viscosity: float = 1e-2,
        forcing: GridFunction = _diagonal_wave,
        final_time: float = 0.2,
        time_step: float | None = None,
        max_speed: float = 1.0,
        locations: ArrayLike | None = None,
    ) -> None:
        solver = NavierStokes2DSolver(
            num_cells, viscosity, forcing, final_time, time_step, max_speed
        )
        super().__init__(solver, num_modes, locations)
