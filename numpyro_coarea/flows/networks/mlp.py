"""The network on vectors, and on a field's coefficients."""

from operator import itemgetter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.networks.layers import Bound, Dense, Network, context_of, norm


class Block(eqx.Module):
    expand: Dense
    gate: Dense
    contract: Dense

    def __init__(self, key: Array, width: int, context_size: int) -> None:
        keys = jax.random.split(key, 3)
        self.expand = Dense(keys[0], width, width)
        self.gate = Dense(keys[1], context_size, width, 0.5)
        self.contract = Dense(keys[2], width, width, 0.3)

    def __call__(self, hidden: Array, context: Array) -> Array:
        return hidden + self.contract(jax.nn.silu(self.expand(hidden)) * (1 + self.gate(context)))

    def bound(self, hidden: Bound, data: np.ndarray) -> Bound:
        gates = 1 + self.gate.largest(data)
        outer = norm(gates[:, None] * self.contract.weight)
        inner = hidden.through(self.expand).activated()
        return hidden.plus(inner.times(outer)).shifted(norm(self.contract.bias))


class GatedMLP(Network):
    """Residual blocks whose units are scaled by the times and the data."""

    lift: Dense
    blocks: Block  # stacked, so that the optimiser treats them at once
    head: Dense

    def __init__(
        self, key: Array, size: int, context_size: int, num_outputs: int, width: int, depth: int
    ) -> None:
        keys = jax.random.split(key, depth + 2)
        self.lift = Dense(keys[0], size + context_size, width)
        self.blocks = jax.vmap(lambda key: Block(key, width, context_size))(keys[2:])
        self.head = Dense(keys[1], width, num_outputs, 0.0)

    def __call__(self, times: Array, x: Array, data: Array) -> Array:
        context = context_of(times, data)
        return self._apply(jnp.concatenate([x, context]), context)

    def regress(self, inputs: Array) -> Array:
        """For a network with no state and no times."""
        return self._apply(inputs, inputs)

    def _apply(self, inputs: Array, context: Array) -> Array:
        hidden = self.lift(inputs)
        for block in self._unstacked():
            hidden = block(hidden, context)
        return self.head(hidden)

    def _bound(self, data: np.ndarray) -> Bound:
        size = len(self.head.bias)
        hidden = Bound(norm(self.lift.weight[:size]), norm(self.lift.largest(data, skipped=size)))
        for block in self._unstacked():
            hidden = block.bound(hidden, data)
        return hidden.through(self.head)

    def _unstacked(self) -> list[Block]:
        depth = len(self.blocks.expand.weight)
        return [jax.tree.map(itemgetter(i), self.blocks) for i in range(depth)]


@eqx.filter_jit
def regressor(key: Array, num_inputs: int, num_outputs: int, depth: int = 2) -> GatedMLP:
    """A small network for a regression that prepares a flow's training."""
    width = min(max(32, 2 * max(num_inputs, num_outputs)), 128)
    return GatedMLP(key, 0, num_inputs, num_outputs, width, depth)
