"""Gaussian random fields of the Matérn kind."""

import functools
import itertools
import math
from typing import get_args

import equinox as eqx
import numpy as np

from numpyro_coarea._util.arguments import as_count, as_finite, require_choice
from numpyro_coarea.pde import basis
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.spectral_field import SpectralField


class GaussianField(SpectralField):
    """Maps standard normal coefficients to a field with covariance (κ² − Δ)^(−α).

    Modes come in order of decreasing variance, so a shorter truncation is a prefix of a longer.

    Args:
        grid: Where the field is evaluated.
        num_modes: How many leading modes to keep, whatever the grid. `None` keeps every mode that
            `grid` resolves.
        boundary: `"neumann"`, `"dirichlet"` or `"periodic"`. The default is periodic on a periodic
            grid, and Neumann on any other.
        kappa: The inverse of the correlation length.
        alpha: The smoothness. The variance stays finite under refinement if it exceeds ndim/2.

    Raises:
        ValueError: if `kappa` or `alpha` is negative, or the variance would be infinite.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(16), num_modes=5)
        >>> field(np.ones(5)).shape
        (17,)
    """

    grid: Grid = eqx.field(static=True)
    boundary: basis.Boundary = eqx.field(static=True)
    kappa: float = eqx.field(static=True)
    alpha: float = eqx.field(static=True)
    # A number of leading modes, or the grid whose every mode is kept.
    truncation: int | Grid = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        num_modes: int | None = None,
        *,
        boundary: basis.Boundary | None = None,
        kappa: float = 3.0,
        alpha: float = 2.0,
    ) -> None:
        if not isinstance(grid, Grid):
            raise ValueError(f"grid must be a Grid, got {grid!r}.")
        if boundary is None:
            boundary = "periodic" if grid.points == "periodic" else "neumann"
        require_choice("boundary", boundary, get_args(basis.Boundary))
        self.grid = grid
        self.boundary = boundary
        self.kappa = as_finite("kappa", kappa)
        self.alpha = as_finite("alpha", alpha)
        self.truncation = grid if num_modes is None else as_count("num_modes", num_modes)
        if self.kappa < 0 or self.alpha < 0:
            raise ValueError(f"kappa and alpha must not be negative, got {kappa} and {alpha}.")
        if self.kappa == 0 and boundary != "dirichlet":
            raise ValueError(
                "kappa=0 gives the constant mode an infinite variance. "
                "Raise kappa, or use boundary='dirichlet'."
            )

    @property
    def wavenumbers(self) -> np.ndarray:
        return _leading_wavenumbers(self.boundary, self.grid.ndim, self.truncation)

    @property
    def amplitudes(self) -> np.ndarray:
        eigenvalues = np.sum(basis.frequencies(self.boundary, self.wavenumbers) ** 2, axis=1)
        return (self.kappa**2 + eigenvalues) ** (-self.alpha / 2)


@functools.lru_cache
def _leading_wavenumbers(boundary: basis.Boundary, ndim: int, truncation: int | Grid) -> np.ndarray:
    if isinstance(truncation, Grid):
        axis, count = basis.resolved_wavenumbers(boundary, truncation), None
    else:
        # This box holds a ball that in turn holds at least `truncation` modes.
        largest = math.ceil(math.sqrt(ndim) * math.ceil(truncation ** (1 / ndim)))
        axis, count = basis.wavenumbers_up_to(boundary, largest), truncation
    candidates = np.array(list(itertools.product(axis, repeat=ndim)))
    leading = candidates[np.argsort(np.sum(candidates**2, axis=1), stable=True)[:count]]
    leading.flags.writeable = False
    return leading
