"""A regression of noiseless readings on the latents, which stands in for a costly solver."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.batching import fast_key, in_batches
from numpyro_coarea.flows.fit.options import Budget
from numpyro_coarea.flows.fit.training import train
from numpyro_coarea.flows.networks.mlp import GatedMLP, regressor

MAX_ERROR = 0.1  # in noise standard deviations, so it adds at most 1% to the noise's variance
_LINEAR_ENOUGH = 0.02
_BATCH = 4096


class Remainder(eqx.Module):
    network: GatedMLP

    def loss(self, key: Array, targets: Array, inputs: Array) -> Array:
        return jnp.mean((jax.vmap(self.network.regress)(inputs) - targets) ** 2)

    validation_loss = loss


class Emulator(NamedTuple):
    """A linear fit, and a network for what it leaves. Readings are in units of their noise.

    Attributes:
        relevance: scales the network's inputs, so that it looks first where the readings vary.
        spread: scales its outputs.
        error: the root mean square on held-out simulations.
    """

    slopes: np.ndarray
    intercept: np.ndarray
    relevance: np.ndarray
    spread: float
    remainder: Remainder | None
    error: float

    @classmethod
    def fit(
        cls,
        key: Array,
        latents: np.ndarray,
        readings: np.ndarray,
        held_out: np.ndarray,
        budget: Budget,
    ) -> "Emulator":
        design = np.column_stack([latents, np.ones(len(latents))])
        *rows, intercept = np.linalg.lstsq(design[~held_out], readings[~held_out])[0]
        slopes = np.array(rows)
        left = readings - latents @ slopes - intercept
        spread, relevance = _rms(left[held_out]), np.linalg.norm(slopes, axis=1)
        relevance = relevance / max(_rms(relevance), 1e-30) + 0.05
        linear = cls(slopes, intercept, relevance, spread, None, spread)
        if spread <= _LINEAR_ENOUGH:
            return linear

        network_key, training_key = jax.random.split(fast_key(key))
        blank = Remainder(regressor(network_key, latents.shape[1], readings.shape[1]))
        targets, inputs = (each.astype(np.float32) for each in (left / spread, latents * relevance))
        split = (targets[~held_out], inputs[~held_out]), (targets[held_out], inputs[held_out])
        fitted = linear._replace(remainder=train(training_key, blank, *split, budget).best)
        return fitted._replace(error=_rms(fitted(latents[held_out]) - readings[held_out]))

    def __call__(self, latents: np.ndarray) -> np.ndarray:
        readings = latents @ self.slopes + self.intercept
        if (remainder := self.remainder) is None:
            return readings
        inputs = (latents * self.relevance).astype(np.float32)
        left = in_batches(lambda rows: _regress(remainder.network, rows), inputs, _BATCH)
        return readings + self.spread * left


def _rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


_regress = jax.jit(jax.vmap(GatedMLP.regress, (None, 0)))
