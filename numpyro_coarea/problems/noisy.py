"""Fields on the unit square from noisy readings, each at its published noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_coarea import pde
from numpyro_coarea.problems.inverse_problem import InverseProblem, of_field


def identity(
    num_modes: int | None = None, *, noise: Any = 0.1, num_cells: int = 64
) -> InverseProblem:
    """A Gaussian field from its own values at 49 scattered points, the same on every grid.

    The posterior is Gaussian. Without `num_modes` the field has every mode that the grid resolves.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        num_cells: the number of cells along each side.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.identity(9, num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((9,), (49,))
    """
    grid = pde.Grid(num_cells, ndim=2)
    field = pde.GaussianField(grid, num_modes)
    field.check_resolved()
    # The legacy generator's stream is frozen, so no release of NumPy moves the sensors.
    nodes = np.random.RandomState(0).choice(32**2, size=49, replace=False)
    sensors = pde.PointSensors(grid, np.column_stack(np.divmod(nodes, 32)) / 32)
    return of_field(pde.ForwardModel(field, jnp.asarray, sensors), noise)


def layered_darcy(
    num_modes: int | None = 64, *, noise: Any = 1.0, **settings: Any
) -> InverseProblem:
    """Log-permeability from 7 × 7 pressures.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.Darcy2D.layered`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.layered_darcy(9, num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((9,), (49,))
    """
    return of_field(pde.Darcy2D.layered(num_modes, **settings), noise)


def advection(num_modes: int | None = 64, *, noise: Any = 0.05, **settings: Any) -> InverseProblem:
    """An initial state from 8 × 8 later readings.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.Advection2D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.advection(9, num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((9,), (64,))
    """
    return of_field(pde.Advection2D(num_modes, **settings), noise)


def allen_cahn(num_modes: int | None = 64, *, noise: Any = 0.05, **settings: Any) -> InverseProblem:
    """An initial state from 8 × 8 later readings.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.AllenCahn2D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.allen_cahn(9, num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((9,), (64,))
    """
    return of_field(pde.AllenCahn2D(num_modes, **settings), noise)


def navier_stokes(
    num_modes: int | None = 64, *, noise: Any = 0.01, **settings: Any
) -> InverseProblem:
    """An initial vorticity from 8 × 8 later readings.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.NavierStokes2D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.navier_stokes(9, num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((9,), (64,))
    """
    return of_field(pde.NavierStokes2D(num_modes, **settings), noise)


def poisson_benchmark(*, noise: Any = 0.05, **settings: Any) -> InverseProblem:
    """The benchmark of Aristoff and Bangerth. "theta" is the logarithm of their 64 coefficients.

    They state the prior as a density in the coefficients, with no 1/θ, so the logarithms have mean
    4.

    Args:
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.PoissonBenchmark`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.poisson_benchmark(num_cells=8).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((64,), (169,))
    """
    forward = pde.PoissonBenchmark(**settings)
    return InverseProblem(forward, 64, noise=noise, prior_mean=4.0, prior_sd=2.0)
