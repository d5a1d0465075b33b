"""The factor of a Jacobian whose rows form a chain, such as a residual at every node of a grid."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.jacobian.factors import combine, inner, take


@register_dataclass
@dataclass(frozen=True)
class Banded:
    """Jᵀ = QR for a block-bidiagonal Jᵀ, keeping R alone, as its diagonal blocks times I + N.

    The coordinates of group i touch the rows of blocks i and i + 1 and no others. A second
    difference on 2,000 nodes would cost a Cholesky factor of G twelve digits; the shortest
    displacement through this R loses half as many. No derivative passes through the QR.
    """

    own: Array  # (group, coordinate, row): the part of Jᵀ on block i
    ahead: Array  # and on block i + 1
    inverses: Array  # of R's diagonal blocks
    transfers: Array  # the blocks of N, just right of the diagonal
    half_log_det: Array
    rows: Indices = field(metadata={"static": True})
    row_slots: Indices = field(metadata={"static": True})
    columns: Indices = field(metadata={"static": True})
    slots: Indices = field(metadata={"static": True})

    @classmethod
    def of(cls, own: Array, ahead: Array, **indices: Indices) -> "Banded":
        height = own.shape[-1]
        identity = jnp.eye(height, dtype=own.dtype)

        def eliminate(carried: Array, group: Array) -> tuple[Array, Array]:
            stacked = jnp.concatenate([jnp.pad(carried, ((0, 0), (0, height))), group])
            r = jnp.linalg.qr(stacked, mode="r")
            return r[height:, height:], r[:height]

        groups = lax.stop_gradient(jnp.concatenate([own, ahead], axis=-1))
        groups = jnp.pad(groups, ((0, 0), (0, max(height - own.shape[1], 0)), (0, 0)))
        _, blocks = lax.scan(eliminate, 0 * identity, groups)
        diagonal, right = jnp.split(blocks, 2, axis=-1)
        solved = lax.map(
            lambda pair: solve_triangular(pair[0], jnp.hstack([identity, pair[1]])),
            (diagonal, right),
        )
        inverses, transfers = jnp.split(solved, 2, axis=-1)
        return cls(
            own,
            ahead,
            inverses,
            transfers,
            _half_log_det(own, ahead, inverses, transfers),
            **indices,
        )

    def correction(self, residual: Array) -> Array:
        return take(self._shortest(take(residual, self.rows)), self.slots)

    def tangent(self, vector: Array) -> Array:
        return vector - take(self._shortest(self._change(take(vector, self.columns))), self.slots)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "couplings" in state:  # an earlier release kept R's own blocks
            state["transfers"] = state["inverses"] @ state.pop("couplings")
        vars(self).update(state)

    def _change(self, move: Array) -> Array:
        """J times a move, by groups."""
        return _left(move, self.own) + jnp.roll(_left(move, self.ahead), 1, axis=0)

    def _move(self, weights: Array) -> Array:
        """Jᵀ times weights, by blocks."""
        return _right(self.own, weights) + _right(self.ahead, jnp.roll(weights, -1, axis=0))

    def _shortest(self, change: Array) -> Array:
        def gram(weights: Array) -> Array:
            return self._change(self._move(weights))

        return self._move(lax.custom_linear_solve(gram, change, self._solve, symmetric=True))

    def _solve(self, _: Any, change: Array) -> Array:
        def forward(carried: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
            solved = block[1] - carried
            return combine(solved, block[0]), solved

        def backward(following: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
            solved = block[1] - inner(block[0], following)
            return solved, solved

        zero = jnp.zeros_like(change[0])
        _, half = lax.scan(forward, zero, (self.transfers, change))
        half = _right(self.inverses, _left(half, self.inverses))
        return lax.scan(backward, zero, (self.transfers, half), reverse=True)[1]


@jax.custom_jvp
def _half_log_det(own: Array, ahead: Array, inverses: Array, transfers: Array) -> Array:
    return -jnp.sum(jnp.log(jnp.abs(jnp.diagonal(inverses, axis1=-2, axis2=-1))))


@_half_log_det.defjvp
def _half_log_det_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """It is ⟨G⁻¹J, dJ⟩, which needs only the band of G⁻¹ (Takahashi, Fagan and Chen, 1973)."""
    own, ahead, inverses, transfers = primals

    def backward(following: Array, block: tuple[Array, Array]) -> tuple[Array, Any]:
        transfer, alone = block
        beside = -transfer @ following
        diagonal = alone - beside @ transfer.T
        return diagonal, (diagonal, beside, following)

    blocks = transfers, inverses @ inverses.mT
    _, (diagonal, beside, following) = lax.scan(
        backward, jnp.zeros_like(inverses[0]), blocks, reverse=True
    )
    duals = own @ diagonal + ahead @ beside.mT, own @ beside + ahead @ following
    return _half_log_det(*primals), jnp.sum(duals[0] * tangents[0] + duals[1] * tangents[1])


def _left(vectors: Array, matrices: Array) -> Array:
    return jnp.einsum("gi,gij->gj", vectors, matrices)


def _right(matrices: Array, vectors: Array) -> Array:
    return jnp.einsum("gij,gj->gi", matrices, vectors)
