"""What a baseline returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_coarea._util.weights import effective_count, resample
from numpyro_coarea.diagnostics import effective_size
from numpyro_coarea.errors import ConstraintError, warn


@dataclass(frozen=True, eq=False)
class Draws:
    """Equally weighted draws.

    Attributes:
        samples: by site, as from `get_samples()`.
        effective_size: their effective sample size (ESS).
        acceptance: the share of the attempts that gave a draw.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve()
        >>> draws = baselines.projection(key, model, (0.0,), num_samples=100, progress_bar=False)
        >>> draws.samples["theta"].shape, draws.acceptance > 0.9
        ((100, 2), True)
    """

    samples: dict[str, np.ndarray]
    effective_size: float
    acceptance: float = 1.0


def from_weighted(
    key: Array, samples: Mapping[str, Any], log_weights: np.ndarray, acceptance: float
) -> Draws:
    """Resample, unless the weights are equal."""
    count = len(log_weights)
    log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
    if not np.isfinite(log_weights.max()):
        raise ConstraintError("The likelihood is zero or not finite at every draw. Check its data.")
    if np.ptp(log_weights) == 0:
        return Draws(dict(samples), count, acceptance)
    chosen = resample(key, log_weights)
    size = effective_count(np.bincount(chosen))
    if size < count / 20:
        warn(
            f"The importance weights are degenerate: {count} draws have an ESS of {size:.0f}. "
            "Raise `num_samples`, or write a sharp likelihood as a `constraint` with noise."
        )
    # Systematic resampling leaves copies side by side, which would bias any leading part.
    chosen = np.asarray(jax.random.permutation(jax.random.fold_in(key, 1), chosen))
    return Draws({name: values[chosen] for name, values in samples.items()}, size, acceptance)


def from_chains(chains: Mapping[str, Any]) -> Draws:
    """Pool draws that are grouped by chain."""
    samples = {name: np.concatenate(np.asarray(values)) for name, values in chains.items()}
    return Draws(samples, effective_size(chains))
