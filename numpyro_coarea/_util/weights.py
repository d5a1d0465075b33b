"""Draws: the effective sample size of their weights, and which to keep."""

import jax
import numpy as np
from jax import Array
from scipy import stats
from scipy.special import softmax

from numpyro_coarea._util.deferred import blackjax

MAX_PARETO_K = 0.7  # past it, an estimate from weights converges too slowly to be of use


def effective_count(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    weights = np.asarray(weights, float) / max(np.max(weights), np.finfo(float).tiny)
    return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0


def pareto_smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised, with the largest replaced by a fitted tail, and that tail's index k."""
    weights = np.exp(np.asarray(log_weights, float) - np.max(log_weights))
    count = int(min(3 * len(weights) ** 0.5, len(weights) / 5))
    order = np.argsort(weights)
    tail, floor, shape = order[len(order) - count :], weights[order[-count - 1]], np.inf
    # Weights that differ only by rounding have no tail.
    if count >= 5 and floor > 0.999:
        shape = 0.0
    elif count >= 5 and floor > 0:
        excess = weights[tail] - floor
        unit = np.median(excess) or excess.mean()
        with np.errstate(all="ignore"):
            shape, _, scale = stats.genpareto.fit(excess / unit, 0.3, floc=0, scale=1)
        levels = (np.arange(count) + 0.5) / count
        weights[tail] = np.minimum(floor + unit * stats.genpareto.ppf(levels, shape, 0, scale), 1)
    return weights / weights.sum(), float(shape)


def far_apart(points: np.ndarray, count: int) -> list[int]:
    """Each is the farthest from those before, so that a small part of the posterior gets one."""
    points = points.astype(float)
    scores = (points - points.mean(axis=0)) / (points.std(axis=0) + np.finfo(float).tiny)
    scores, chosen, gaps = np.nan_to_num(scores), [0], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)):
        gaps = np.minimum(gaps, np.linalg.norm(scores - scores[chosen[-1]], axis=1))
        chosen.append(int(gaps.argmax()))
    return chosen


def resample(key: Array, log_weights: np.ndarray) -> np.ndarray:
    """Systematically, and among the finite only, so that rounding cannot pick any other."""
    (kept,) = np.nonzero(np.isfinite(log_weights))
    weights = jax.numpy.asarray(softmax(log_weights[kept]))
    return kept[np.asarray(blackjax().smc.resampling.systematic(key, weights, len(log_weights)))]
