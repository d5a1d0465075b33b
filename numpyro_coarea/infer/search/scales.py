"""The units in which the latents are measured until warm-up learns better ones. NumPy only.

All are powers of two, so that changing between them rounds nothing.
"""

from typing import Any

import numpy as np

from numpyro_coarea.infer.checks.refusals import require_representable
from numpyro_coarea.manifold.adaptation import PATH_MASS
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.series.cutting import MIN_STEPS
from numpyro_coarea.model.table import SiteTable

FAR_OFF = 64  # warm-up soon makes up a smaller factor


def first_scale(table: SiteTable, prior_draws: np.ndarray) -> np.ndarray:
    scale = _series_scale(table, prior_draws) if table.is_series else _plain_scale(prior_draws)
    require_representable(table, scale, prior_draws.dtype)
    return scale.astype(prior_draws.dtype)


def _plain_scale(prior_draws: np.ndarray) -> np.ndarray:
    """The prior's spread. A vague prior about zero says nothing: it gets 1."""
    low, high = _bulk(prior_draws)
    return _power_of_two(np.minimum(_spread(low, high), np.maximum(1, np.maximum(low, -high))))


def _series_scale(table: SiteTable, prior_draws: np.ndarray) -> np.ndarray:
    """From a few draws. Entries of a site that differ only by chance get one scale."""
    parts = []
    for scale in table.unflatten(_plain_scale(prior_draws)).values():
        usual = _power_of_two(np.median(scale)) if scale.size >= MIN_STEPS else scale
        parts.append(np.where((scale >= usual / 4) & (scale <= 2 * usual), usual, scale).ravel())
    return np.concatenate(parts)


def path_metric(table: SiteTable, scale: np.ndarray, curvatures: Any = 0.0) -> np.ndarray:
    """Scales at which all of a path weighs less than one shock, unless U itself is that stiff.

    The metric is then the shocks' own, in which a shared latent drags the path at no extra cost.
    `curvatures` are U's, in units of `scale`.
    """
    lightest = np.where(table.is_path, np.sqrt(table.is_path.sum() / PATH_MASS), 1)
    factor = np.fmax(np.nan_to_num(curvatures, posinf=0), lightest**-2) ** -0.5
    return scale * _power_of_two(factor).astype(scale.dtype)


def prior_spread(prior_draws: np.ndarray) -> np.ndarray:
    return _spread(*_bulk(prior_draws))


def revised_scale(scale: np.ndarray, prior_draws: np.ndarray, start: Start) -> np.ndarray:
    """The same, unless a start on the surface shows that it was far too small.

    A wide prior about zero may mean large units after all, and under a vague prior on its own
    scale a latent is drawn as next to nothing.
    """
    bulk = _bulk(prior_draws)
    spread, size = _spread(*bulk), np.abs(start.position[: len(scale)]) * scale.astype(float)
    ceiling = np.where(size > FAR_OFF * np.abs(bulk).max(axis=0), np.maximum(spread, 1), spread)
    wide = np.minimum(np.minimum(ceiling, size), np.sqrt(np.finfo(scale.dtype).max) / 2)
    is_needed = np.isfinite(start.potential) & (wide > FAR_OFF * scale)
    return np.where(is_needed, _power_of_two(wide), scale).astype(scale.dtype)


def _bulk(prior_draws: np.ndarray) -> np.ndarray:
    draws = np.nan_to_num(prior_draws.reshape(-1, prior_draws.shape[-1]), posinf=1e30, neginf=-1e30)
    return np.quantile(draws, [0.1, 0.9], axis=0)


def _spread(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low) / 2.56  # the standard deviation, if it is normal


def _power_of_two(scale: np.ndarray) -> np.ndarray:
    return 2.0 ** np.round(np.log2(np.where(scale > 0, scale, 1)))
