"""How jumps and local moves share a chain's iterations, and what is counted of them.

A batch of jumps follows a local move, and every `stride`-th state on its path is a draw. During
warm-up, and afterwards if jumps have seldom moved the chain, every iteration is a local move
instead, and a whole batch follows now and then. On a low budget, warm-up makes no batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea.manifold.atlas.jumps import JumpBatch
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.surface import Point

SPARSE_PERIOD = 8  # iterations from batch to batch, while each is a local move
_STRIDES = np.array([2, 4, 8, 16, 32])
_MAX_REPEATS = 1.45  # how often a draw may occur in its batch, on average
_MIN_MOVING = 0.3  # the share of batches that must move the chain
_KEPT_WEIGHTS = 2048


class Tally(NamedTuple):
    """Sums over the batches of warm-up, and then over those after it."""

    batches: Array
    within_reach: Array
    moving: Array
    accepted: Array
    repeats: Array  # for each number of draws in a batch


class JumpState(NamedTuple):
    stride: Array
    is_sparse: Array
    # The last batch, by entry: the chain's position, V and U; the proposal's solves and failure.
    entries: Array
    tally: Tally
    log_weights: Array  # of the latest batches, NaN at first
    correlation: Array | None = None  # of autoregressive jumps

    @classmethod
    def of(cls, point: Point, size: int, stride: Array, correlation: Array | None) -> "JumpState":
        strides, dtype = _strides(size), point.position.dtype
        zero = jnp.zeros((), dtype)
        return cls(
            stride=stride,
            is_sparse=jnp.bool_(False),
            entries=jnp.zeros((size, len(point.position) + 4), dtype),
            tally=Tally(zero, zero, zero, zero, jnp.zeros(len(strides), dtype)),
            log_weights=jnp.full((_KEPT_WEIGHTS // size, size - 1), jnp.nan, dtype),
            correlation=correlation,
        )

    @property
    def size(self) -> int:
        return self.entries.shape[-2]

    def with_batch(self, batch: JumpBatch) -> "JumpState":
        path, dtype = batch.path, self.entries.dtype
        points = batch.points
        visited = jnp.column_stack([points.position, points.potential, points.plain_potential])
        # A solve that fails is the charts' fault. The other failures are the model's.
        failures = jnp.where(batch.failures == Failure.PROJECTION, Failure.NONE, batch.failures)
        counts = jnp.stack([batch.num_solves, failures], axis=1).astype(dtype)
        kept = [path[stride - 1 :: stride] for stride in _strides(self.size)]
        repeats = jnp.array([jnp.sum(each == each[:, None]) / len(each) for each in kept])
        accepted = jnp.mean(path[1:] != path[:-1])
        seen = Tally._make([1, batch.is_within_reach, path[-1] > 0, accepted, repeats])
        row = self.tally.batches.astype(jnp.int32) % len(self.log_weights)
        return self._replace(
            entries=jnp.hstack([visited.at[path].get(mode="promise_in_bounds"), counts]),
            tally=jax.tree.map(lambda a, b: (a + b).astype(dtype), self.tally, seen),
            log_weights=self.log_weights.at[row].set(batch.log_weights[1:]),
        )

    def point_at(self, index: Array | int, other: Point) -> Point:
        """`other`, with the position and the potentials of this entry."""
        entry = lax.dynamic_index_in_dim(self.entries, index, keepdims=False)
        return other._replace(position=entry[:-4], potential=entry[-4], plain_potential=entry[-3])

    def read(self, first: Array, last: Array, before: Point) -> tuple[Point, Array, Array]:
        """The point after entries `first` to `last`, the solves they took, and the last failure.

        If the chain has left `before`, the point's guidance is NaN: it must be evaluated afresh.
        """
        point, index = self.point_at(last, before), np.arange(self.size)
        guidance = jnp.where(jnp.all(point.position == before.position), before.guidance, jnp.nan)
        solves = jnp.sum(self.entries[:, -2] * ((index >= first) & (index <= last)))
        point = point._replace(guidance=guidance)
        return point, jnp.int32(solves), jnp.int32(self.entries[last, -1])

    def after_warmup(self, axis_name: str | None) -> "JumpState":
        """At the end of warm-up. Chains side by side share a stride, to refill together."""
        own = self.tally
        pooled = own if axis_name is None else lax.pmean(own, axis_name)
        strides = _strides(self.size)
        is_enough = (pooled.repeats <= _MAX_REPEATS * pooled.batches) & (strides >= self.stride)
        return self._replace(
            stride=jnp.where(is_enough, strides, strides[-1]).min().astype(jnp.int32),
            is_sparse=own.moving < _MIN_MOVING * own.batches,
            tally=jax.tree.map(jnp.zeros_like, own),
            log_weights=jnp.nan * self.log_weights,
        )


def first_stride(size: int, inefficiency: float, *, is_low_budget: bool) -> int:
    """`inefficiency` is the number of proposals for an effective draw, as far as it is known.

    Where they are costly, a draw that repeats is better than one that is thrown away.
    """
    if is_low_budget:
        return min(1 << int(np.log2(max(inefficiency / 3, 1))), size)
    return int(np.where(1.5 * _strides(size) < inefficiency, size, _strides(size)).min())


def _strides(size: int) -> np.ndarray:
    return _STRIDES * size // _STRIDES[-1]
