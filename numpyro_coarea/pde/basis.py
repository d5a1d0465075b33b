"""The Laplacian's orthonormal eigenfunctions on [0, 1], each named by a wavenumber k.

Neumann: √2 cos kπx, k ≥ 0. Dirichlet: √2 sin kπx, k ≥ 1. Periodic: √2 cos 2kπx for k ≥ 0 and
√2 sin 2|k|πx for k < 0. At k = 0 the function is 1. On the square, modes are their products.
"""

from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.pde.grid import Grid

Boundary: TypeAlias = Literal["neumann", "dirichlet", "periodic"]


def frequencies(boundary: Boundary, wavenumbers: np.ndarray) -> np.ndarray:
    """The angular frequency of each mode."""
    return (2 if boundary == "periodic" else 1) * np.pi * np.abs(wavenumbers)


def wavenumbers_up_to(boundary: Boundary, largest: int) -> np.ndarray:
    """Every wavenumber with |k| ≤ `largest`, in increasing order."""
    first = {"neumann": 0, "dirichlet": 1, "periodic": -largest}[boundary]
    return np.arange(first, largest + 1)


def resolved_wavenumbers(boundary: Boundary, grid: Grid) -> np.ndarray:
    """The wavenumbers whose modes are orthogonal, and not zero, on the points of `grid`."""
    wavenumbers = wavenumbers_up_to(boundary, _period(boundary, grid) // 2)
    return wavenumbers[squared_norms(boundary, wavenumbers, grid) > 0]


def squared_norms(boundary: Boundary, wavenumbers: np.ndarray, grid: Grid) -> np.ndarray:
    """The resolved modes' squared norms under the quadrature of `grid`.

    They are 1, except at the Nyquist frequency, where the points hit only peaks or only zeros.
    """
    at_nyquist = 2 * np.abs(wavenumbers) == _period(boundary, grid)
    hits_peaks = _is_sine(boundary, wavenumbers) == (grid.points == "midpoints")
    return np.where(at_nyquist, 2.0 * hits_peaks, 1.0)


def evaluate(boundary: Boundary, wavenumbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The matrix of the modes' values, with a row for each position."""
    return _phasors(boundary, wavenumbers, positions[:, None]).real


def transform(boundary: Boundary, wavenumbers: np.ndarray, grid: Grid, weights: Array) -> Array:
    """Sum the modes with the weights on the last axis, at the points of `grid`, by one FFT."""
    period = _period(boundary, grid)
    phasors = _phasors(boundary, wavenumbers, grid.axis[0])
    # A mode that is too fine for the grid has the same values there as its alias.
    bins = np.abs(wavenumbers) % period
    phasors = np.where(2 * bins > period, phasors.conj(), phasors)
    bins = np.minimum(bins, period - bins)
    # irfft adds the conjugate of each bin but the first and the Nyquist, which must be real.
    phasors = period * np.where(2 * bins % period == 0, phasors.real, phasors / 2)

    dtype = jnp.promote_types(weights.dtype, jnp.complex64)
    spectrum = jnp.zeros((*weights.shape[:-1], period // 2 + 1), dtype)
    terms = weights.astype(dtype) * jnp.broadcast_to(jnp.asarray(phasors, dtype), weights.shape)
    values = jnp.fft.irfft(spectrum.at[..., bins].add(terms), period)
    if grid.axis.size > period:
        return jnp.concatenate([values, values[..., :1]], axis=-1)
    return values[..., : grid.axis.size]


def _period(boundary: Boundary, grid: Grid) -> int:
    """The number of cells after which every mode repeats."""
    return grid.num_cells * (1 if boundary == "periodic" else 2)


def _is_sine(boundary: Boundary, wavenumbers: np.ndarray) -> np.ndarray:
    return (wavenumbers < 0) | (boundary == "dirichlet")


def _phasors(boundary: Boundary, wavenumbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Complex waves whose real parts are the modes."""
    heights = np.where(wavenumbers == 0, 1, np.sqrt(2))
    rotations = np.where(_is_sine(boundary, wavenumbers), -1j, 1)
    return heights * rotations * np.exp(1j * frequencies(boundary, wavenumbers) * positions)
