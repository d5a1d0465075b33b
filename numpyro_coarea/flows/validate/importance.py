"""Pareto-smoothed importance weights, from a flow to a posterior that has a density."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea._util.weights import MAX_PARETO_K, effective_count, pareto_smoothed
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.fit.training_set import MIN_DRAWS
from numpyro_coarea.flows.networks.transport import DENSITIES
from numpyro_coarea.flows.trained import Data, Trained, checked
from numpyro_coarea.flows.variables.coordinates import densities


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
        """Their effective sample size (ESS)."""
        return effective_count(self.weights)


def importance_sample(
    flow: Trained, key: Array, num_samples: int, data: Data | None
) -> WeightedSamples:
    require_counts(MIN_DRAWS, num_samples=num_samples)
    bridge, vector = flow.model_for("importance_sample"), flow.read(data)
    if bridge.hard_sites:
        raise ConstraintError(
            f"Site {bridge.hard_sites} is hard, so a draw that misses its surface at all "
            "has no weight. Use `correct`, or give the site `noise`."
        )
    flow.fitted.require_density()
    # By the ODE even for a mean flow, since only those draws have a known density.
    samples, latents = checked(*flow.draw(key, num_samples, vector, DENSITIES))
    log_prior, log_likelihood, _ = densities(bridge, latents, vector)
    log_q = flow.fitted.log_prob(latents, vector, DENSITIES)
    log_target = np.asarray(log_prior + log_likelihood)
    # A solver's NaN is a point of zero density, as it is to CoCoS.
    log_ratios = np.where(np.isnan(log_target), -np.inf, log_target) - log_q
    if not np.isfinite(log_ratios.max()):
        raise ConstraintError(
            "The weights are all zero, or the flow's density is not finite at some of its draws. "
            "Check that the model can give these data, or raise `max_steps`."
        )
    weights, pareto_k = pareto_smoothed(log_ratios)
    # A small sample cannot support as heavy a tail.
    limit = min(MAX_PARETO_K, 1 - 1 / np.log10(len(log_ratios)))
    if not pareto_k <= limit:
        warn(
            f"The importance weights are unreliable: Pareto k is {pareto_k:.2f}, above "
            f"{limit:.2f}. Train the flow for longer, or use `correct`."
        )
    return WeightedSamples(samples, weights, pareto_k)
