"""One walk in search of a region on which some margin is exactly zero. JAX only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_OVERSHOOTS = np.array([1.001, 1.1, 2.3, 4.7])  # of Newton's step, for ever flatter approaches
_HALVINGS, _WIDTHS = 18, 2.0 ** np.array([-4, -9, -14])  # of the stride that met the edge


@dataclass(frozen=True)
class Walk:
    """From the origin, by these strides along `ray`, or by Newton's steps on one margin.

    Attributes:
        typical: each margin's usual size.
        ends: the size of the bound from which each is measured.
    """

    margins: Callable[[Array], Array]
    typical: Array
    ends: Array
    strides: np.ndarray

    def found(self, ray: Array, target: Array, is_newton: Array | None) -> Array:
        """A mark on the margin that came to rest, if any did. None takes no derivatives."""
        positions, values = self._path(ray, target, is_newton)
        entries = jnp.arange(len(self.typical))
        # Of the strides that reach a bound, those that begin or end on it come first.
        is_on, sizes = values == 0, jnp.abs(values[1:] + values[:-1])
        crosses = (values[1:] * jnp.sign(values[:-1]) < 0) & (entries == target)
        merit = jnp.where(is_on[1:] != is_on[:-1], 2 + jnp.fmin(sizes / self.typical, 1), crosses)
        merit = jnp.where(jnp.isfinite(sizes), merit, 0)
        step, entry = jnp.unravel_index(merit.argmax(), merit.shape)
        first, last = positions[step + is_on[step, entry]], positions[step + ~is_on[step, entry]]

        def margin(share: Array) -> Array:
            return self.margins(first + share * (last - first))[entry]

        sign = jnp.where(merit.max() > 1, 0, jnp.sign(values[step, entry]))
        eps = jnp.finfo(values.dtype).eps
        rounding = eps**0.45 * self.typical[entry] + eps**0.7 * self.ends[entry]
        is_edge = partial(_is_edge, margin, sign, rounding)
        return lax.cond(merit.max() > 0, is_edge, lambda: jnp.bool_(False)) & (entries == entry)

    def _path(self, ray: Array, target: Array, is_newton: Array | None) -> tuple[Array, Array]:
        def stride(position: Array, sizes: Array) -> tuple[Array, tuple[Array, Array]]:
            step = sizes[0] * ray
            if is_newton is None:
                return position + step, (position, self.margins(position))
            values, pull_back = jax.vjp(self.margins, position)
            (slope,) = pull_back(jax.nn.one_hot(target, len(values), dtype=values.dtype))
            newton = -sizes[1] * values[target] * slope / (slope @ slope)
            newton *= jnp.minimum(1, self.strides[-1] / jnp.abs(newton).max(initial=0))
            step = jnp.where(is_newton & jnp.isfinite(newton).all(), newton, step)
            return position + step, (position, values)

        strides = np.append(self.strides, 0)
        sizes = np.c_[strides, np.resize(_OVERSHOOTS, len(strides))].astype(ray.dtype)
        return lax.scan(stride, 0 * ray, sizes)[1]


def _is_edge(margin: Callable[[Array], Array], sign: Array, rounding: Array) -> Array:
    """Whether a margin comes to rest at zero between 0 and 1, from well above its rounding.

    An underflow comes to rest too, but only after it has all but vanished. `sign` is the margin's
    at 0 if it has the other at 1, and zero if it rests there.
    """

    def halve(_: Array, ends: Array) -> Array:
        middle = margin(ends.mean())
        return ends.at[jnp.int32((middle == 0) | (sign * middle < 0))].set(ends.mean())

    edge = lax.fori_loop(0, _HALVINGS, halve, jnp.array([0, 1], rounding.dtype))[1]
    widths = np.outer([-1, 1, 2], _WIDTHS).astype(rounding.dtype)
    before, *after = lax.map(margin, edge + widths.ravel()).reshape(widths.shape)
    return jnp.any((jnp.abs(before) > rounding) & (after[0] == 0) & (after[1] == 0))
