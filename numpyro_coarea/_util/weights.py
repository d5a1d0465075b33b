"""Weighted draws: what they are worth, and which to keep."""

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from numpyro_coarea._util.deferred import blackjax


def effective_count(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    weights = np.asarray(weights, float) / max(np.max(weights), np.finfo(float).tiny)
    return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0


def resample(key: Array, log_weights: np.ndarray) -> np.ndarray:
    """Systematically, and among the finite only, so that rounding cannot pick any other."""
    (kept,) = np.nonzero(np.isfinite(log_weights))
    weights = jax.numpy.asarray(softmax(log_weights[kept]))
    return kept[np.asarray(blackjax().smc.resampling.systematic(key, weights, len(log_weights)))]
