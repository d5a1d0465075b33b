"""The network that corrects a flow's velocity, and certified bounds on it."""

from operator import itemgetter
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.records import Regularity

_SILU_SLOPE = 1.1  # the largest is 1.0998
_FREQUENCIES = np.pi * np.array([0.5, 1, 2, 4], np.float32)
_NUM_TIME_FEATURES = 2 * len(_FREQUENCIES) + 1  # each lies in [−1, 1] for t in [0, 1]


class Dense(eqx.Module):
    """As `eqx.nn.Linear`, with the weight transposed as optax's Muon and fast CPU kernels want."""

    weight: Array
    bias: Array

    def __init__(self, key: Array, fan_in: int, fan_out: int, gain: float = 1.0) -> None:
        self.weight = gain / fan_in**0.5 * jax.random.normal(key, (fan_in, fan_out), jnp.float32)
        self.bias = jnp.zeros(fan_out, jnp.float32)

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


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


class GatedMLP(eqx.Module):
    """Residual blocks whose units are scaled by the time and the data. It starts at zero.

    It is smooth, and has no layer norm or attention, so its Lipschitz constant can be bounded.
    """

    name: ClassVar[str] = "gated_mlp"

    lift: Dense
    blocks: Block  # stacked, so that the optimiser treats them at once
    head: Dense

    def __init__(self, key: Array, *, size: int, data_size: int, width: int, depth: int) -> None:
        keys, context_size = jax.random.split(key, depth + 2), data_size + _NUM_TIME_FEATURES
        self.lift = Dense(keys[0], size + context_size, width)
        self.blocks = jax.vmap(lambda key: Block(key, width, context_size))(keys[2:])
        self.head = Dense(keys[1], width, size, 0.0)

    @property
    def settings(self) -> dict[str, int]:
        """The arguments that build a network of this shape."""
        width, size = self.head.weight.shape
        data_size = len(self.lift.weight) - size - _NUM_TIME_FEATURES
        depth = len(self.blocks.expand.weight)
        return {"size": size, "data_size": data_size, "width": width, "depth": depth}

    def __call__(self, t: Array, x: Array, data: Array) -> Array:
        # The last feature resolves the end, where draws close in on a hard constraint.
        times = jnp.sin(t * _FREQUENCIES), jnp.cos(t * _FREQUENCIES), 0.05 / (1.05 - t[None])
        context = jnp.concatenate([data, *times])
        hidden = self.lift(jnp.concatenate([x, context]))
        for block in self._unstacked():
            hidden = block(hidden, context)
        return self.head(hidden)

    def bounds(self, data: np.ndarray) -> Regularity:
        """Products of spectral norms, with each gate at its largest over all times."""
        net = jax.tree.map(lambda leaf: np.asarray(leaf, float), self)
        if not all(np.isfinite(leaf).all() for leaf in [*jax.tree.leaves(net), data]):
            return Regularity(np.inf, np.inf)

        def largest(weight: np.ndarray, offset: np.ndarray) -> np.ndarray:
            on_data, on_time = np.split(weight, [len(data)])
            return np.abs(data @ on_data + offset) + np.abs(on_time).sum(axis=0)

        on_x, on_context = np.split(net.lift.weight, [net.settings["size"]])
        slope, size = _norm(on_x), _norm(largest(on_context, net.lift.bias))
        for block in net._unstacked():
            gates = largest(block.gate.weight, 1 + block.gate.bias)
            inner, outer = _norm(block.expand.weight), _norm(gates[:, None] * block.contract.weight)
            slope *= 1 + _SILU_SLOPE * inner * outer
            size += outer * (inner * size + _norm(block.expand.bias)) + _norm(block.contract.bias)
        head = _norm(net.head.weight)
        return Regularity(head * slope, head * size + _norm(net.head.bias))

    def _unstacked(self) -> list[Block]:
        return [jax.tree.map(itemgetter(i), self.blocks) for i in range(self.settings["depth"])]


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array, 2))
