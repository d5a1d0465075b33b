"""The convolutional baseline, which is tied to the grid that it was trained on."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.networks.grid import GridTransform, Modes
from numpyro_coarea.flows.networks.layers import Bound, Dense
from numpyro_coarea.flows.networks.operators import Activation, GridNetwork


class Convolution(eqx.Module):
    """A residual layer with three taps along each axis."""

    taps: Dense
    activation: Activation
    is_periodic: bool = eqx.field(static=True)

    def __init__(self, key: Array, transform: GridTransform, context_size: int, width: int) -> None:
        keys, grid = jax.random.split(key), transform.field.grid
        self.taps = Dense(keys[0], 3**grid.ndim * width, width)
        self.activation = Activation(keys[1], width, context_size, grid.ndim)
        self.is_periodic = grid.points == "periodic"

    def __call__(self, hidden: Array, maps: Array, context: Array) -> Array:
        shape = hidden.shape[:-1]
        margins = [(1, 1)] * len(shape) + [(0, 0)]
        padded = jnp.pad(hidden, margins, "wrap" if self.is_periodic else "constant")
        windows = itertools.product(*([slice(i, i + n) for i in range(3)] for n in shape))
        neighbours = jnp.concatenate([padded[window] for window in windows], axis=-1)
        return hidden + self.activation(self.taps(neighbours), maps, context)

    def bound(
        self, hidden: Bound, maps: Bound, data: np.ndarray, transform: GridTransform
    ) -> Bound:
        mixed = hidden.times(3 ** (transform.field.grid.ndim / 2)).through(
            self.taps, transform.num_points
        )
        return hidden.plus(self.activation.bound(mixed, maps, data, transform.num_points))


class UNet(GridNetwork):
    """`depth` levels, each on half the points along an axis of the one above."""

    down: list[Convolution]
    up: list[Convolution]

    def __init__(
        self,
        key: Array,
        transform: GridTransform,
        modes: Modes,
        context_size: int,
        width: int,
        depth: int,
    ) -> None:
        first, *keys = jax.random.split(key, 2 * depth)
        super().__init__(first, transform, modes, context_size, width)
        layers = [Convolution(key, transform, context_size, width) for key in keys]
        self.down, self.up = layers[:depth], layers[depth:]

    def _mix(self, hidden: Array, maps: Array, context: Array, level: int = 0) -> Array:
        hidden = self.down[level](hidden, maps, context)
        if level == len(self.up):
            return hidden
        coarse = _pool(hidden)
        change = self._mix(coarse, _pool(maps), context, level + 1) - coarse
        return self.up[level](hidden + _spread(change, hidden.shape), maps, context)

    def _mixed_bound(self, hidden: Bound, maps: Bound, data: np.ndarray, level: int = 0) -> Bound:
        # Pooling lengthens no vector.
        hidden = self.down[level].bound(hidden, maps, data, self.transform)
        if level == len(self.up):
            return hidden
        change = self._mixed_bound(hidden, maps, data, level + 1).plus(hidden)
        hidden = hidden.plus(change.times(2 ** (self.transform.field.grid.ndim / 2)))
        return self.up[level].bound(hidden, maps, data, self.transform)


def _pool(values: Array) -> Array:
    """Means of pairs along each axis of the grid. A last odd point is paired with itself."""
    margins = [(0, n % 2) for n in values.shape[:-1]] + [(0, 0)]
    values = jnp.pad(values, margins, "edge")
    for axis in range(values.ndim - 1):
        pairs = (*values.shape[:axis], -1, 2, *values.shape[axis + 1 :])
        values = values.reshape(pairs).mean(axis + 1)
    return values


def _spread(values: Array, shape: tuple[int, ...]) -> Array:
    for axis in range(values.ndim - 1):
        values = jnp.repeat(values, 2, axis)
    return values[tuple(map(slice, shape))]
