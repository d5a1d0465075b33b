"""The path of densities from the prior to the constrained posterior.

Along it every row has extra noise `width / √precision`, so each density is a lifted surface, and
the ordinary likelihoods are raised to the power min(precision, 1).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm
from jax.tree_util import Partial, register_dataclass

from numpyro_coarea.manifold.surface import AnyArray, Surface


class Temperature(NamedTuple):
    precision: Any
    is_soft: Any  # False once only the hard rows are still tempered


@register_dataclass
@dataclass(frozen=True)
class Path:
    exact: Surface
    widths: AnyArray  # each row's typical residual under the prior
    log_likelihood: Callable[[Array], Array] = field(metadata={"static": True})

    def noise(self, own: Array, temperature: Temperature) -> Array:
        extra = self.widths / jnp.sqrt(temperature.precision)
        hard, lifted = jnp.split(extra, [self.exact.num_hard])
        return jnp.concatenate([hard, jnp.hypot(own, lifted * temperature.is_soft)])

    def potential(self, temperature: Temperature, x: Array, eta: Array) -> tuple[Array, Array]:
        hard, lifted = jnp.split(eta, [self.exact.num_hard])
        potential, own = self.exact.potential_fn(x, lifted)
        power = jnp.where(temperature.is_soft, jnp.minimum(temperature.precision, 1), 1)
        potential += (1 - power) * self.log_likelihood(x) - jnp.sum(norm.logpdf(hard))
        return potential, self.noise(own, temperature)

    def rows(self, temperature: Temperature, x: Array) -> tuple[Array, Array]:
        residual, own = self.exact.rows_fn(x)
        return residual, self.noise(own, temperature)

    def surface(self, temperature: Temperature, scale: AnyArray) -> Surface:
        return replace(
            self.exact,
            potential_fn=Partial(Path.potential, self, temperature),
            rows_fn=Partial(Path.rows, self, temperature),
            scale=scale,
            num_lifted=self.exact.num_rows,
            dropped_fn=None,  # they choose among the branches at the end
        )

    def log_density(self, temperature: Temperature, x: Array, rows: tuple[Array, Array]) -> Array:
        """Of the latents alone, given what `exact.rows_fn` returns there."""
        noise = self.noise(rows[1], temperature)
        potential, _ = self.potential(temperature, x, -rows[0] / noise)
        return -potential - jnp.sum(jnp.log(noise))


def typical_widths(residuals: np.ndarray) -> np.ndarray:
    widths = np.nanmedian(np.where(np.isfinite(residuals), np.abs(residuals), np.nan), axis=0)
    # A masked row has no residual. Its width must be nothing, or its noise would enter the weights.
    return np.nan_to_num(widths)
