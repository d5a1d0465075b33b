"""Conditional flow matching along straight lines, from noise at t = 0 to a draw at t = 1."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.network import GatedMLP
from numpyro_coarea.flows.records import Regularity


class FlowMatching(eqx.Module):
    """A velocity field: the exact one between two standard normals, plus a network."""

    name: ClassVar[str] = "flow_matching"

    network: GatedMLP

    def __call__(self, t: Array, x: Array, data: Array) -> Array:
        return (2 * t - 1) / (t**2 + (1 - t) ** 2) * x + self.network(t, x, data)

    def loss(self, key: Array, latents: Array, data: Array) -> Array:
        """The mean squared error of the velocity, over a batch and over coordinates."""
        time_key, noise_key = jax.random.split(key)
        t = jax.random.uniform(time_key, latents.shape[:1], latents.dtype)
        noise = jax.random.normal(noise_key, latents.shape, latents.dtype)
        x = noise + t[:, None] * (latents - noise)
        return jnp.mean((jax.vmap(self)(t, x, data) - (latents - noise)) ** 2)

    def regularity(self, data: np.ndarray) -> Regularity:
        """The field is smooth in (t, x, data), so finite bounds make its flow a diffeomorphism."""
        bounds = self.network.bounds(data)
        return Regularity(1 + bounds.lipschitz, bounds.growth)
