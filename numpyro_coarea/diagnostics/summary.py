"""Draws in any of their usual forms, and what the metrics need to know of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from numpyro_coarea.errors import ConstraintError

# An array with a row for each draw, or a dict of them by site, as from `get_samples()`.
Samples: TypeAlias = ArrayLike | Mapping[str, Any]

_NUM_LEVELS = 400


@dataclass(frozen=True, eq=False)
class Summary:
    """A distribution in brief. Every metric takes one in place of draws.

    Attributes:
        mean: of shape (d,).
        covariance: of shape (d, d).
        quantiles: of shape (d, n), at the levels (k + ½)/n.
        effective_size: the effective sample size (ESS) behind it.

    Raises:
        ConstraintError: if the shapes do not agree.

    Examples:
        >>> quantiles = dist.Normal().icdf((np.arange(400) + 0.5) / 400)
        >>> exact = diagnostics.Summary(mean=[0.0], covariance=[[1.0]], quantiles=[quantiles])
        >>> diagnostics.w1(np.random.default_rng(0).normal(size=4000), exact) < 0.05
        True
    """

    mean: np.ndarray
    covariance: np.ndarray
    quantiles: np.ndarray
    effective_size: float = np.inf

    def __post_init__(self) -> None:
        for name in ("mean", "covariance", "quantiles"):
            object.__setattr__(self, name, np.asarray(getattr(self, name), float))
        shapes = self.mean.shape, self.covariance.shape, self.quantiles.shape[:-1]
        size = self.mean.size
        if shapes != ((size,), (size, size), (size,)):
            raise ConstraintError(
                "A Summary's mean, covariance and quantiles must have shapes (d,), (d, d) and "
                f"(d, n): got {shapes[0]}, {shapes[1]} and {self.quantiles.shape}."
            )

    @classmethod
    def of(cls, draws: Samples, effective_size: float | None = None) -> Self:
        """Summarise draws.

        Args:
            draws: an array with a row for each draw, or a dict of them by site.
            effective_size: their effective sample size. By default they count as independent.

        Returns:
            Their `Summary`.

        Raises:
            ConstraintError: if they hold NaN, or there are fewer than two.

        Examples:
            >>> diagnostics.Summary.of({"x": [1.0, 2.0, 6.0]}).mean
            array([3.])
        """
        matrix = as_matrix(draws)
        size = len(matrix) if effective_size is None else effective_size
        return cls(*moments(matrix), quantiles(matrix), size)


def as_matrix(draws: Samples) -> np.ndarray:
    """A row for each draw and a column for each coordinate, with sites in sorted order."""
    sites = draws if isinstance(draws, Mapping) else {"draws": draws}
    try:
        arrays = {name: np.atleast_1d(np.asarray(sites[name], float)) for name in sorted(sites)}
    except (TypeError, ValueError) as error:
        raise ConstraintError(
            f"Draws must be an array of numbers or a dict of them by site ({error})."
        ) from error
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or min(counts.values()) < 2:
        raise ConstraintError(
            f"Every site needs the same number of draws, at least two, on its first axis: {counts}."
        )
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ConstraintError(f"'{name}' holds NaN or infinity. Leave the failed draws out.")
    return np.hstack([array.reshape(len(array), -1) for array in arrays.values()])


def levels(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def quantiles(draws: Samples | Summary, count: int = _NUM_LEVELS) -> np.ndarray:
    """A row for each coordinate. A Summary keeps its own levels."""
    if isinstance(draws, Summary):
        return draws.quantiles
    return np.quantile(as_matrix(draws), levels(count), axis=0).T


def moments(draws: Samples | Summary) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(draws, Summary):
        return draws.mean, draws.covariance
    matrix = as_matrix(draws)
    return matrix.mean(axis=0), np.atleast_2d(np.cov(matrix, rowvar=False))


def varies(sd: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """False where a constraint pins a coordinate, which leaves only the projection's tolerance."""
    is_free = sd > 1e-8 * np.maximum(np.abs(mean), np.minimum(sd.max(), 1))
    if not is_free.any():
        raise ConstraintError("The draws do not vary in any coordinate, so they have no spread.")
    return is_free
