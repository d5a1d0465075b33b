"""Latents between fixed ends, and NumPyro's unconstrained coordinates for them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid

from numpyro_coarea.manifold.surface import AnyArray


class Box(NamedTuple):
    lower: AnyArray
    upper: AnyArray

    def rooms(self, coordinates: Array) -> Array:
        """Each value's distance from its lower end, and then from its upper one."""
        return jnp.concatenate(self._gaps(coordinates))

    def values(self, coordinates: Array) -> Array:
        below, above = self._gaps(coordinates)
        bounded = jnp.where(below < above, self.lower + below, self.upper - above)
        return self._by_kind(bounded, bounded, bounded, coordinates)

    def coordinates(self, values: Array) -> Array:
        below, above = jnp.log(values - self.lower), jnp.log(self.upper - values)
        return self._by_kind(below - above, below, above, values)

    def log_stretch(self, coordinates: Array) -> Array:
        """Of each value against its coordinate, up to a constant."""
        both = log_sigmoid(coordinates) + log_sigmoid(-coordinates)
        return self._by_kind(both, coordinates, coordinates, 0)

    def _gaps(self, u: Array) -> tuple[Array, Array]:
        width, grown = self.upper - self.lower, jnp.exp(u)
        return (
            self._by_kind(width / (1 + 1 / grown), grown, jnp.inf, jnp.inf),
            self._by_kind(width / (1 + grown), jnp.inf, grown, jnp.inf),
        )

    def _by_kind(self, both: AnyArray, lower: AnyArray, upper: AnyArray, none: AnyArray) -> Array:
        has_upper = jnp.isfinite(self.upper)
        return jnp.where(
            jnp.isfinite(self.lower),
            jnp.where(has_upper, both, lower),
            jnp.where(has_upper, upper, none),
        )
