"""Pareto-smoothed importance weights, from a flow to a posterior that has a density."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np
from blackjax.diagnostics import psis_weights

from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.flows.fit.training_set import effective_size

_MAX_PARETO_K = 0.7


@dataclass(frozen=True, eq=False)
class WeightedSamples:
    """A flow's draws, with the weights that turn them into the posterior's.

    Attributes:
        weights: smoothed, and summing to one.
        pareto_k: k̂, the shape of the weights' tail. Estimates are reliable below 0.7.
    """

    samples: dict[str, np.ndarray]
    weights: np.ndarray
    pareto_k: float

    @property
    def effective_size(self) -> float:
        return effective_size(self.weights)


def weigh(
    samples: dict[str, np.ndarray], log_target: np.ndarray, log_q: np.ndarray
) -> WeightedSamples:
    # A solver's NaN is a point of zero density, as it is to CoCoS.
    log_ratios = np.where(np.isnan(log_target), -np.inf, log_target) - log_q
    if not np.isfinite(log_ratios.max()):
        raise ConstraintError(
            "The weights are all zero, or the flow's density is not finite at some of its draws. "
            "Check that the model can give these data, or raise `max_steps`."
        )
    log_weights, pareto_k = jax.device_get(jax.jit(psis_weights)(log_ratios))
    # A small sample cannot support as heavy a tail.
    limit = min(_MAX_PARETO_K, 1 - 1 / np.log10(len(log_ratios)))
    if not pareto_k <= limit:
        warnings.warn(
            f"The importance weights are unreliable: Pareto k is {pareto_k:.2f}, above "
            f"{limit:.2f}. Train the flow for longer, or use `correct`.",
            ConstraintWarning,
            stacklevel=3,
        )
    return WeightedSamples(samples, np.exp(log_weights), float(pareto_k))
