"""What the networks share: a dense layer, features of time, and the arithmetic of their bounds."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows.records import Regularity

SILU_SLOPE = 1.1  # the largest is 1.0998
_FREQUENCIES = np.pi * np.array([0.5, 1, 2, 4], np.float32)


class Dense(eqx.Module):
    """As `eqx.nn.Linear`, with the weight transposed as optax's Muon and fast CPU kernels want."""

    weight: Array
    bias: Array

    def __init__(self, key: Array, fan_in: int, fan_out: int, gain: float = 1.0) -> None:
        spread = gain / max(fan_in, 1) ** 0.5
        self.weight = spread * jax.random.normal(key, (fan_in, fan_out), jnp.float32)
        self.bias = jnp.zeros(fan_out, jnp.float32)

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + jnp.broadcast_to(self.bias, (*x.shape[:-1], len(self.bias)))

    def largest(self, data: np.ndarray, skipped: int = 0) -> np.ndarray:
        """A bound on each output over all times, if the input is zeros and then a context."""
        on_data, on_times = np.split(np.asarray(self.weight[skipped:]), [len(data)])
        return np.abs(data @ on_data + self.bias) + np.abs(on_times).sum(axis=0)


def context_of(times: Array, data: Array) -> Array:
    """The data, then features of the times, which lie in [−1, 1].

    Of two times, the first gets one slow wave: Mean Flows differentiate by it, and fast waves make
    that training diverge.
    """
    first, last = times[:-1], times[-1:]
    phases = jnp.concatenate([last * _FREQUENCIES, first * _FREQUENCIES[0]])
    # The last feature resolves the end, where draws close in on a hard constraint.
    return jnp.concatenate([data, jnp.sin(phases), jnp.cos(phases), 0.05 / (1.05 - last)])


def num_time_features(num_times: int) -> int:
    return 2 * (len(_FREQUENCIES) + num_times - 1) + 1


class Bound(NamedTuple):
    """Of a function h of the state: |h(x) − h(x′)| ≤ slope·|x − x′|, and |h(0)| ≤ size."""

    slope: float
    size: float

    def times(self, factor: float) -> "Bound":
        return Bound(self.slope * factor, self.size * factor)

    def plus(self, other: "Bound") -> "Bound":
        return Bound(self.slope + other.slope, self.size + other.size)

    def shifted(self, length: float) -> "Bound":
        return Bound(self.slope, self.size + length)

    def activated(self) -> "Bound":
        return Bound(SILU_SLOPE * self.slope, self.size)

    def through(self, layer: Dense, num_points: int = 1) -> "Bound":
        return self.times(norm(layer.weight)).shifted(num_points**0.5 * norm(layer.bias))


class Network(eqx.Module):
    """Maps times, a state and data to a vector. Its Lipschitz constant can be bounded.

    So it is smooth, and has no layer norm or attention. It starts at zero.
    """

    def bounds(self, data: np.ndarray) -> Regularity:
        """For these data, and all times and states."""
        on_host = jax.tree.map(lambda leaf: np.asarray(leaf, float), self)
        if not all(np.isfinite(leaf).all() for leaf in [*jax.tree.leaves(on_host), data]):
            return Regularity(np.inf, np.inf)
        return Regularity(*map(float, on_host._bound(np.asarray(data, float))))

    def _bound(self, data: np.ndarray) -> Bound:
        raise NotImplementedError


def norm(array: Any) -> float:
    """A vector's length, or a bound on the spectral norm of each matrix in a stack.

    The bound is the 8-norm of the singular values, which costs two products and no SVD.
    """
    array = np.asarray(array, float)
    if array.ndim == 1:
        return float(np.linalg.norm(array))
    wide = array if array.shape[-2] <= array.shape[-1] else array.mT
    scale = np.abs(wide).max(initial=1e-30)
    gram = (wide / scale) @ (wide / scale).mT
    return float(scale * np.linalg.norm(gram @ gram, axis=(-2, -1)).max() ** 0.25)
