"""The factor of a Jacobian whose rows form a chain, such as a residual at every node of a grid."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.jacobian.factors import take


@register_dataclass
@dataclass(frozen=True)
class Banded:
    """Jᵀ = QR for a block-bidiagonal Jᵀ, keeping R alone.

    The coordinates of group i touch the rows of blocks i and i + 1 and no others. A second
    difference on 2,000 nodes would cost a Cholesky factor of G twelve digits; the shortest
    displacement through this R loses half as many.
    """

    own: Array  # (group, coordinate, row): the part of Jᵀ on block i
    ahead: Array  # and on block i + 1
    inverses: Array  # of R's diagonal blocks
    couplings: Array  # the blocks to their right
    half_log_det: Array
    rows: Indices = field(metadata={"static": True})
    row_slots: Indices = field(metadata={"static": True})
    columns: Indices = field(metadata={"static": True})
    slots: Indices = field(metadata={"static": True})

    @classmethod
    def of(cls, own: Array, ahead: Array, **indices: Indices) -> "Banded":
        identity = jnp.eye(own.shape[-1], dtype=own.dtype)

        def eliminate(carried: Array, group: tuple[Array, Array]) -> tuple[Array, tuple]:
            q, diagonal = jnp.linalg.qr(jnp.concatenate([carried, group[0]]))
            following = jnp.concatenate([jnp.zeros_like(carried), group[1]])
            coupling = q.T @ following
            left = following - q @ coupling
            # `left` may be rank deficient, where QR has no derivative. A frozen basis of its range
            # keeps leftᵀleft exact to first order, and R depends on nothing else.
            basis, _ = jnp.linalg.qr(lax.stop_gradient(left))
            lengths = jnp.abs(jnp.diagonal(diagonal))
            return basis.T @ left, (solve_triangular(diagonal, identity), coupling, lengths)

        _, (inverses, couplings, lengths) = lax.scan(eliminate, 0 * identity, (own, ahead))
        return cls(own, ahead, inverses, couplings, jnp.sum(jnp.log(lengths)), **indices)

    def correction(self, residual: Array) -> Array:
        def forward(carried: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            inverse, coupling, right = block
            solved = (right - carried) @ inverse
            return solved @ coupling, solved

        def backward(following: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            inverse, coupling, right = block
            solved = inverse @ (right - coupling @ following)
            return solved, solved

        right = take(residual, self.rows)
        zero = jnp.zeros_like(right[0])
        _, half = lax.scan(forward, zero, (self.inverses, self.couplings, right))
        _, weights = lax.scan(backward, zero, (self.inverses, self.couplings, half), reverse=True)
        move = jnp.einsum("gcr,gr->gc", self.own, weights)
        move += jnp.einsum("gcr,gr->gc", self.ahead, jnp.roll(weights, -1, axis=0))
        return take(move, self.slots)

    def tangent(self, vector: Array) -> Array:
        grouped = take(vector, self.columns)
        change = jnp.einsum("gcr,gc->gr", self.own, grouped)
        change += jnp.roll(jnp.einsum("gcr,gc->gr", self.ahead, grouped), 1, axis=0)
        return vector - self.correction(take(change, self.row_slots))
