"""Fixed maps that hand the network latents and data of about unit scale."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from numpyro_coarea.flows.variables.fields import values_of
from numpyro_coarea.pde import GaussianField

_MAX_SCORE = 3.5
_NUM_KNOTS = 57
_MAX_FITTED = 2**22  # entries of the rows that quantiles are taken from
_MIN_VARIANCE = 1e-6  # whitening magnifies no direction by more than 1,000


class LatentNormaliser(eqx.Module):
    """Standardises each coordinate. Heavy tails go through asinh: the loss needs a variance."""

    centre: np.ndarray
    scale: np.ndarray
    is_heavy: np.ndarray

    @classmethod
    def fit(cls, latents: np.ndarray, is_unscaled: Any = False) -> "LatentNormaliser":
        low, median, high = np.quantile(_thinned(latents), [0.16, 0.5, 0.84], axis=0)
        sd, width = np.where(is_unscaled, 1, [latents.std(axis=0), (high - low) / 2])
        is_heavy = (sd > 2 * width) & (width > 0)
        scale = np.where(is_heavy, width, sd)
        centre = np.where(is_heavy, median, latents.mean(axis=0))
        return cls(
            centre,
            np.where(scale > 0, scale, 1e-12 * np.where(centre, np.abs(centre), 1)),
            is_heavy,
        )

    def encode(self, latents: np.ndarray) -> np.ndarray:
        standard = (latents - self.centre) / self.scale
        return np.arcsinh(standard, out=standard, where=np.asarray(self.is_heavy))

    def decode(self, x: Array) -> Array:
        x = x.astype(float)
        return self.centre + self.scale * jnp.where(self.is_heavy, jnp.sinh(x * self.is_heavy), x)

    def log_stretch(self, x: np.ndarray) -> np.ndarray:
        """The log-determinant of `decode`."""
        log_cosh = np.logaddexp(x, -x) - np.log(2)
        return np.sum(np.log(self.scale) + self.is_heavy * log_cosh, axis=-1)


class GridNormaliser(eqx.Module):
    """Standardises a field's value at each point: the partner of white noise."""

    field: GaussianField
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, field: GaussianField, coefficients: np.ndarray) -> "GridNormaliser":
        values = values_of(field, coefficients[:10_000]).reshape(-1, np.prod(field.grid.shape))
        sd = values.std(axis=0)  # zero on a Dirichlet boundary
        return cls(field, values.mean(axis=0), np.maximum(sd, 1e-3 * sd.max()))

    def encode(self, coefficients: np.ndarray) -> np.ndarray:
        values = values_of(self.field, coefficients).reshape(len(coefficients), -1)
        return (values - self.centre) / self.scale

    def decode(self, x: Array) -> Array:
        values = self.centre + self.scale * x.astype(float)
        return self.field.coefficients(values.reshape(self.field.grid.shape))


Normaliser = LatentNormaliser | GridNormaliser


class DataNormaliser(eqx.Module):
    """Maps each reading to its normal score, and whitens the scores. It loses no information.

    Attributes:
        knots: each reading's quantiles, at evenly spaced normal scores. If there are only two,
            its mean and one standard deviation more, the score is linear.
    """

    knots: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray

    @classmethod
    def fit(cls, data: np.ndarray, is_linear: bool = False) -> "DataNormaliser":
        data, size = _thinned(data), data.shape[1]
        scores = np.linspace(-_MAX_SCORE, _MAX_SCORE, _NUM_KNOTS)
        rows = [
            _evenly(each, np.arange(2)) if is_linear else _knots(each, scores) for each in data.T
        ]
        knots = np.reshape(rows, (size, 2 if is_linear else _NUM_KNOTS))
        marginal = np.asarray(cls(knots, np.zeros(size), np.eye(size)).encode(data), float)
        centre = marginal.mean(axis=0)
        variances, axes = np.linalg.eigh((marginal - centre).T @ (marginal - centre) / len(data))
        return cls(knots, centre, axes / np.sqrt(np.maximum(variances, _MIN_VARIANCE)))

    @jax.jit
    def encode(self, data: Array) -> Array:
        scores = jax.vmap(_normal_score, (-1, 0), -1)(jnp.asarray(data, float), self.knots)
        return jnp.matmul(scores - self.centre, self.whitening, precision="highest")


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(min(rows.size // _MAX_FITTED, len(rows) // (20 * rows.shape[1] + 1)), 1)]


def _knots(readings: np.ndarray, scores: np.ndarray) -> np.ndarray:
    quantiles = np.quantile(readings, ndtr(scores))
    # Ties, or too few draws for the tails, would make the map jump. It is then linear.
    if len(readings) >= 1000 and np.all(np.diff(quantiles.astype(np.float32)) > 0):
        return quantiles
    return _evenly(readings, scores)


def _evenly(readings: np.ndarray, scores: np.ndarray) -> np.ndarray:
    spread = max(readings.std(), 1e-5 * abs(readings.mean()))
    return readings.mean() + (spread or 1e-12) * scores  # all zeros have no unit to go by


def _normal_score(readings: Array, knots: Any) -> Array:
    """Past the last knots it grows as a logarithm, so an outlier cannot upset training."""
    if len(knots) == 2:
        return (readings - knots[0]) / (knots[1] - knots[0])
    inside = jnp.interp(readings, knots, jnp.linspace(-_MAX_SCORE, _MAX_SCORE, len(knots)))
    unit = len(knots) // 7  # knots to a unit of score
    above = jnp.maximum(readings - knots[-1], 0) / (knots[-1] - knots[-1 - unit])
    below = jnp.maximum(knots[0] - readings, 0) / (knots[unit] - knots[0])
    return inside + jnp.log1p(above) - jnp.log1p(below)
