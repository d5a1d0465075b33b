"""The problems of "The Right Measure for Physics-Constrained Generation". Readings are exact."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_coarea import pde
from numpyro_coarea.problems.inverse_problem import InverseProblem, of_field


def curve(*, noise: Any = None) -> InverseProblem:
    """y = θ₂ − sin 2θ₁, of shape (1,): a curve in the plane, steep in places and flat in others.

    Args:
        noise: the readings' standard deviation. None makes them exact.

    Returns:
        The `InverseProblem`.

    Examples:
        >>> theta, y = problems.curve().simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((2,), (1,))
    """
    return InverseProblem(_curve, 2, noise=noise)


def quadric(*, noise: Any = None) -> InverseProblem:
    """y = θ₄ + θ₁² + θ₂²/2 − θ₂θ₃/2, of shape (1,): the d = 4 family, with a member for each y.

    Args:
        noise: the readings' standard deviation. None makes them exact.

    Returns:
        The `InverseProblem`.

    Examples:
        >>> theta, y = problems.quadric().simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((4,), (1,))
    """
    return InverseProblem(_quadric, 4, noise=noise)


def darcy1d(num_modes: int = 8, *, noise: Any = None, **settings: Any) -> InverseProblem:
    """A rod's log-permeability from three pressures.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.Darcy1D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.darcy1d().simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((8,), (3,))
    """
    return of_field(pde.Darcy1D(num_modes, **settings), noise)


def burgers1d(num_modes: int = 8, *, noise: Any = None, **settings: Any) -> InverseProblem:
    """A steady flow's forcing from three velocities.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.Burgers1D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.burgers1d().simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((8,), (3,))
    """
    return of_field(pde.Burgers1D(num_modes, **settings), noise)


def darcy2d(num_modes: int = 64, *, noise: Any = None, **settings: Any) -> InverseProblem:
    """A square's log-permeability from three pressures.

    Args:
        num_modes: the number of unknown coefficients.
        noise: the readings' standard deviation. None makes them exact.
        **settings: those of `pde.Darcy2D`.

    Returns:
        The `InverseProblem`.

    Raises:
        ValueError: if a setting is out of range.

    Examples:
        >>> theta, y = problems.darcy2d(16).simulate(jax.random.key(0))
        >>> theta.shape, y.shape
        ((16,), (3,))
    """
    return of_field(pde.Darcy2D(num_modes, **settings), noise)


def _curve(theta: Array) -> Array:
    return theta[1:] - jnp.sin(2 * theta[:1])


def _quadric(theta: Array) -> Array:
    a, b, c, d = theta
    return jnp.atleast_1d(d + a**2 + b * (b - c) / 2)
