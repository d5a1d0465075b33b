"""Inequalities as lifted rows. 0 < −r(x) < w becomes r(x) + s(η) = 0, with a slack s in (0, w).

s = 1/(exp(−η) + 1/w), which is exp(η) where the width w is infinite. The slack has density one, so
integrating it out leaves the indicator. The surface's metric gains ∇r∇rᵀ/s², that of the
logarithmic barrier, which does not depend on the row's units.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from numpyro_coarea._util.indices import Indices

_BISECTIONS = 72
_PER_DIMENSION = 2  # bounds, at full weight


@register_dataclass
@dataclass(frozen=True)
class Slacks:
    """Each method takes vectors over all the lifted rows, whose `noise` is a slack's width.

    Attributes:
        rows: which of the lifted rows are inequalities.
        weight: the coordinate is η times this, so the barrier's metric is its square times as much.
        blur: how far s may pass its ends, so that every x has some density. Zero is exact.
    """

    rows: Indices = field(metadata={"static": True})
    weight: float = field(default=1.0, metadata={"static": True})
    blur: Any = None

    @classmethod
    def of(cls, is_slack: np.ndarray, dimension: int) -> "Slacks":
        """Far more bounds than dimensions mostly repeat each other, or are far away."""
        weight = min(1, _PER_DIMENSION * max(dimension, 1) / is_slack.sum()) ** 0.5
        return cls(Indices(np.flatnonzero(is_slack)), float(weight))

    def terms(self, noise: Array, eta: Array) -> tuple[Array, Array]:
        """What the lifted rows add to their residuals, and its derivative in η."""
        at, (width, own) = self.rows.values, self._own(noise, eta / self.weight)
        slack, slope = self._slack(width, own), jnp.exp(_log_slope(width, own))
        if self.blur is not None:
            slope += self.blur
        # An infinite width must not meet η, even in a branch that is thrown away.
        noise = noise.at[at].set(1)
        return (noise * eta).at[at].set(slack), noise.at[at].set(slope / self.weight)

    def log_density(self, noise: Array, eta: Array) -> Array:
        width, own = self._own(noise, eta / self.weight)
        total = jnp.sum(_log_slope(width, own) - math.log(self.weight))
        if self.blur is None:
            return total
        # Normal tails outside the bounds keep η at unit scale, however rare the event.
        low = self._knee(width)
        excess = jnp.maximum(0, jnp.maximum(low - own, own - (2 * jnp.log(width) - low)))
        return total - jnp.sum(jnp.where(self.blur > 0, excess, 0) ** 2) / 2

    def solved(self, residual: Array, noise: Array) -> Array:
        """The η that satisfies each row. It is NaN where an exact bound does not hold."""
        at, (width, own) = self.rows.values, self._own(noise, residual)
        eta = _inverse(width, -own)
        if self.blur is not None:
            eta = jnp.where(self.blur > 0, self._bisected(width, own, eta), eta)
        return (-residual / noise.at[at].set(1)).at[at].set(self.weight * eta)

    def first_guess(self, residual: Array, noise: Array) -> Array:
        """Zero noise. A bound that is broken gets as much slack as it is broken by."""
        width, own = self._own(noise, residual)
        depth = jnp.minimum(jnp.abs(own), jnp.abs(width + own))
        depth = jnp.minimum(jnp.where(depth > 0, depth, 1), width / 2)
        eta = _inverse(width, depth)
        eta = jnp.where(-own > width / 2, 2 * jnp.log(width) - eta, eta)
        return jnp.zeros_like(noise).at[self.rows.values].set(self.weight * eta)

    def rooms(self, residual: Array, noise: Array) -> Array:
        """How far each value is above its first bound, and then below its second."""
        width, own = self._own(noise, residual)
        return jnp.concatenate([-own, width + own])

    def among(self, kept: np.ndarray) -> "Slacks":
        """For a surface with only these lifted rows, which must include the slacks."""
        return replace(self, rows=Indices(np.searchsorted(kept, self.rows.values)))

    def _own(self, *vectors: Array) -> tuple[Array, ...]:
        return tuple(vector[self.rows.values] for vector in vectors)

    def _slack(self, width: Array, eta: Array) -> Array:
        slack = jnp.exp(_log_slack(width, eta))
        return slack if self.blur is None else slack + self.blur * (eta - self._knee(width))

    def _knee(self, width: Array) -> Array:
        """The η below which the blur is steeper than the slack."""
        return _log_slack(width, jnp.log(jnp.where(self.blur > 0, self.blur, 1)))

    def _bisected(self, width: Array, residual: Array, exact: Array) -> Array:
        near = self._knee(width)
        far = near - (residual + self._slack(width, near)) / self.blur
        far = jnp.where(jnp.abs(exact - near) < jnp.abs(far - near), exact, far)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            is_above = residual + self._slack(width, middle) > 0
            return jnp.where(is_above, ends[0], middle), jnp.where(is_above, middle, ends[1])

        ends = jnp.minimum(near, far), jnp.maximum(near, far)
        return lax.fori_loop(0, _BISECTIONS, halve, ends)[0]


def _log_slack(width: Array, eta: Array) -> Array:
    return -jnp.logaddexp(-eta, -jnp.log(width))


def _log_slope(width: Array, eta: Array) -> Array:
    return 2 * _log_slack(width, eta) - eta


def _inverse(width: Array, slack: Array) -> Array:
    return jnp.log(slack) - jnp.log1p(-slack / width)
