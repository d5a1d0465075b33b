"""The path of densities from the prior to the constrained posterior.

Along it every row has extra noise `width / √precision`, so each density is a lifted surface, and
the ordinary likelihoods are raised to the power min(precision, 1). An inequality is blurred by as
much instead. Noisy rows, likelihoods and inequalities become exact together, when that is cheap.

A bound that no particle has reached is also shifted to the population's edge. Otherwise a value
with a heavy tail would put the tempered mass far out, where there is no particle to show it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm
from jax.tree_util import Partial, register_dataclass

from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.trees import joined
from numpyro_coarea.manifold.slacks import Slacks
from numpyro_coarea.manifold.surface import AnyArray, Surface

_EDGE = 0.005  # the share of the particles


class Temperature(NamedTuple):
    precision: Any
    is_soft: Any  # False once only the hard rows are still tempered
    shift: Any = 0.0  # of each row's residual, while it is soft

    @property
    def offset(self) -> Any:
        return self.shift * self.is_soft


@register_dataclass
@dataclass(frozen=True)
class Path:
    exact: Surface
    widths: AnyArray  # each row's typical residual under the prior
    log_likelihood: Callable[[Array], Array] = field(metadata={"static": True})

    def noise(self, own: Array, temperature: Temperature) -> Array:
        extra = self.widths / jnp.sqrt(temperature.precision)
        hard, lifted = jnp.split(extra, [self.exact.num_hard])
        if slacks := self.exact.slacks:  # their widths stay, and may be infinite
            at = slacks.rows.values
            soft = jnp.hypot(own.at[at].set(1), lifted * temperature.is_soft).at[at].set(own[at])
        else:
            soft = jnp.hypot(own, lifted * temperature.is_soft)
        return joined(hard, soft)

    def slacks(self, temperature: Temperature) -> Slacks | None:
        if not self.exact.slacks:
            return None
        rows = self.exact.num_hard + self.exact.slacks.rows.values
        blur = self.widths[rows] / temperature.precision**0.5 * temperature.is_soft
        return replace(self.exact.slacks, rows=Indices(rows), blur=blur)

    def potential(self, temperature: Temperature, x: Array, eta: Array) -> tuple[Array, Array]:
        hard, lifted = jnp.split(eta, [self.exact.num_hard])
        potential, own = self.exact.potential_fn(x, lifted)
        power = jnp.where(temperature.is_soft, jnp.minimum(temperature.precision, 1), 1)
        potential += (1 - power) * self.log_likelihood(x) - jnp.sum(norm.logpdf(hard))
        return potential, self.noise(own, temperature)

    def rows(self, temperature: Temperature, x: Array) -> tuple[Array, Array]:
        residual, own = self.exact.rows_fn(x)
        return residual + temperature.offset, self.noise(own, temperature)

    def surface(self, temperature: Temperature, scale: AnyArray) -> Surface:
        return replace(
            self.exact,
            potential_fn=Partial(Path.potential, self, temperature),
            rows_fn=Partial(Path.rows, self, temperature),
            scale=scale,
            num_lifted=self.exact.num_rows,
            dropped_fn=None,  # they choose among the branches at the end
            slacks=self.slacks(temperature),
        )

    def log_density(self, temperature: Temperature, x: Array, rows: tuple[Array, Array]) -> Array:
        """Of the latents alone, given what `exact.rows_fn` returns there."""
        surface = self.surface(temperature, jnp.ones_like(x))
        residual = rows[0] + temperature.offset
        eta = surface.solved_noise(residual, self.noise(rows[1], temperature))
        return -surface.marginal_potential(joined(x, eta))


def edge_shift(exact: Surface, residuals: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """What each inequality's residual needs, for the foremost particles to meet it."""
    shift = np.zeros(exact.num_rows, residuals.dtype)
    if exact.slacks:
        at = exact.slacks.rows.values
        own = residuals[:, exact.num_hard + at]
        gaps = np.nanquantile([own, -own - widths[:, at]], _EDGE, axis=1, method="higher")
        below, above = np.nan_to_num(np.maximum(gaps, 0), posinf=0)
        shift[exact.num_hard + at] = above - below
    return shift


def typical_widths(residuals: np.ndarray) -> np.ndarray:
    widths = np.nanmedian(np.where(np.isfinite(residuals), np.abs(residuals), np.nan), axis=0)
    # A masked row has no residual. Its width must be nothing, or its noise would enter the weights.
    return np.nan_to_num(widths)
