"""The factorised Jacobian J at a point: one interface, and the pieces that implement it.

Every piece orthogonalises J itself and never forms G = JJᵀ, whose condition number is the square
of J's. Orthogonalisation is also blind to the units of a row.
"""

from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from numpyro_coarea._util.batching import largest_divisor
from numpyro_coarea._util.indices import Indices

# Up to here Gram–Schmidt fuses into a few loops, and beats a LAPACK call for each matrix.
_MAX_UNROLLED_ROWS = 4
_MAX_LAPACK_WORK = 40_000  # rows² × columns in one call. JAX splits a batch from 200,000 flops


class Factor(Protocol):
    """All that a sampler knows of the Jacobian."""

    @property
    def half_log_det(self) -> Array:
        """½ log det G. It is differentiable once."""

    def correction(self, residual: Array) -> Array:
        """JᵀG⁻¹r: the shortest displacement that changes the linearised rows by r."""

    def tangent(self, vector: Array) -> Array:
        """The orthogonal projection onto the null space of J."""


@register_dataclass
@dataclass(frozen=True)
class Dense:
    """Any Jacobian, by J = LQ."""

    normals: Array  # Q: orthonormal rows that span those of J
    duals: Array  # G⁻¹J
    half_log_det: Array

    @classmethod
    def of(cls, rows: Array) -> "Dense":
        if len(rows) > rows.shape[1]:  # they cannot be independent
            return cls(jnp.nan * rows, jnp.nan * rows, jnp.nan * rows.sum())
        orthogonalise = _gram_schmidt if len(rows) <= _MAX_UNROLLED_ROWS else _householder
        normals, duals, lengths = orthogonalise(rows)
        # d(½ log det G) = ⟨G⁻¹J, dJ⟩, which spares the force a pass through the factorisation.
        change = jnp.sum(lax.stop_gradient(duals) * (rows - lax.stop_gradient(rows)))
        return cls(normals, duals, lax.stop_gradient(jnp.sum(jnp.log(lengths))) + change)

    def correction(self, residual: Array) -> Array:
        return combine(residual, self.duals)

    def tangent(self, vector: Array) -> Array:
        return vector - self.normal(vector)

    def normal(self, vector: Array) -> Array:
        return combine(inner(self.normals, vector), self.normals)


@register_dataclass
@dataclass(frozen=True)
class Diagonal:
    """J = [0, diag(noise)]: each row has one coordinate to itself, at the end of the position."""

    noise: Array
    num_latents: int = field(metadata={"static": True})

    @property
    def half_log_det(self) -> Array:
        return jnp.sum(jnp.log(self.noise))

    def correction(self, residual: Array) -> Array:
        return jnp.pad(residual / self.noise, (self.num_latents, 0))

    def tangent(self, vector: Array) -> Array:
        return jnp.pad(vector[: self.num_latents], (0, len(self.noise)))


@register_dataclass
@dataclass(frozen=True)
class Blocks:
    """Groups of rows with no coordinate in common, padded to one size and factorised together."""

    blocks: Dense
    rows: Indices = field(metadata={"static": True})
    columns: Indices = field(metadata={"static": True})
    slots: Indices = field(metadata={"static": True})  # where `columns` holds each coordinate

    @property
    def half_log_det(self) -> Array:
        return jnp.sum(self.blocks.half_log_det)

    def correction(self, residual: Array) -> Array:
        return take(jax.vmap(Dense.correction)(self.blocks, take(residual, self.rows)), self.slots)

    def tangent(self, vector: Array) -> Array:
        normal = jax.vmap(Dense.normal)(self.blocks, take(vector, self.columns))
        return vector - take(normal, self.slots)


@register_dataclass
@dataclass(frozen=True)
class SharedColumns:
    """A factor with a few dense columns U added: G = SSᵀ + UUᵀ, the Woodbury form.

    Each new column adds one direction to the tangent space: its own coordinate, together with the
    move in the others that cancels it. The determinant grows by the volume of those directions.
    """

    base: Factor
    directions: Dense
    columns: Indices = field(metadata={"static": True})

    @classmethod
    def of(cls, base: Factor, entries: Array, columns: Indices) -> "SharedColumns":
        cancelling = -jax.vmap(base.correction, in_axes=1)(entries)
        directions = cancelling.at[jnp.arange(len(columns)), columns.values].set(1.0)
        return cls(base, Dense.of(directions), columns)

    @property
    def half_log_det(self) -> Array:
        return self.base.half_log_det + self.directions.half_log_det

    def correction(self, residual: Array) -> Array:
        return self.directions.tangent(self.base.correction(residual))

    def tangent(self, vector: Array) -> Array:
        local = self.base.tangent(vector).at[self.columns.values].set(0.0)
        return local + self.directions.normal(vector)


@register_dataclass
@dataclass(frozen=True)
class SharedRows:
    """A factor with a few dense rows added, factorised within its tangent space."""

    base: Factor
    entries: Array
    restricted: Dense
    base_rows: Indices = field(metadata={"static": True})
    rows: Indices = field(metadata={"static": True})

    @classmethod
    def of(cls, base: Factor, entries: Array, base_rows: Indices, rows: Indices) -> "SharedRows":
        return cls(base, entries, Dense.of(jax.vmap(base.tangent)(entries)), base_rows, rows)

    @property
    def half_log_det(self) -> Array:
        return self.base.half_log_det + self.restricted.half_log_det

    def correction(self, residual: Array) -> Array:
        move = self.base.correction(residual[self.base_rows.values])
        left = residual[self.rows.values] - inner(self.entries, move)
        return move + self.restricted.correction(left)

    def tangent(self, vector: Array) -> Array:
        return self.restricted.tangent(self.base.tangent(vector))


def take(values: Array, indices: Indices) -> Array:
    """Gather from the flattened values. The index -1 is padding, and reads zero."""
    return jnp.pad(values.ravel(), (0, 1))[indices.values]


def inner(rows: Array, vector: Array) -> Array:
    """rows @ vector. As a sum it fuses with its neighbours."""
    return jnp.sum(rows * vector, axis=-1)


def combine(weights: Array, rows: Array) -> Array:
    """weights @ rows, written as a sum for the same reason."""
    return jnp.sum(weights[:, None] * rows, axis=0)


def _qr(rows: Array) -> tuple[Array, Array, Array]:
    q, r = jnp.linalg.qr(rows.mT)
    return q.mT, solve_triangular(r, q.mT), jnp.abs(jnp.linalg.diagonal(r))


@custom_vmap
def _qr_on_one_thread(rows: Array) -> tuple[Array, Array, Array]:
    """JAX gives a large batch to XLA's threads and waits. Parallel chains may hold them all."""
    *batch, height, width = rows.shape
    most = max(_MAX_LAPACK_WORK // (height**2 * width), 1)
    if prod(batch) <= most or jax.default_backend() != "cpu":
        return _qr(rows)
    parts = lax.map(_qr, rows.reshape(-1, largest_divisor(prod(batch), most), height, width))
    return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[2:]), parts)


_qr_on_one_thread.def_vmap(lambda _, __, rows: (_qr_on_one_thread(rows), (True,) * 3))
_householder = jax.custom_jvp(lambda rows: _qr_on_one_thread(rows))
_householder.defjvp(partial(jax.jvp, _qr))  # a custom batching rule has no reverse mode


@jax.jit  # so that it is traced and differentiated once
def _gram_schmidt(rows: Array) -> tuple[Array, Array, Array]:
    # Dividing by the largest entry first keeps the squares of extreme units in range.
    units = lax.stop_gradient(jnp.max(jnp.abs(rows), axis=1))
    left = list(rows / units[:, None])
    normals, lengths, overlaps = [], [], {}
    for i in range(len(left)):
        lengths.append(jnp.linalg.norm(left[i]))
        normals.append(left[i] / lengths[i])
        for j in range(i + 1, len(left)):
            overlaps[j, i] = inner(left[j], normals[i])
            left[j] = left[j] - overlaps[j, i] * normals[i]
    duals = list(normals)
    for i in reversed(range(len(left))):
        later = sum(overlaps[j, i] * duals[j] for j in range(i + 1, len(left)))
        duals[i] = (normals[i] - later) / lengths[i]
    return jnp.stack(normals), jnp.stack(duals) / units[:, None], jnp.stack(lengths) * units
