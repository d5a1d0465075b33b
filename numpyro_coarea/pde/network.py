"""The linear system of a 2-D diffusion problem, seen as conductances between nodes."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg

from numpyro_coarea.pde.failure import nan_on_failure

Method: TypeAlias = Literal["cholesky", "cg"]
Inverse: TypeAlias = Callable[[Array], Array]


class Network(NamedTuple):
    """Conductances between the nodes of an n × n mesh whose boundary nodes are held at zero.

    Attributes:
        along_x: From (i, j) to (i + 1, j) for interior j, of shape (n, n − 1).
        along_y: From (i, j) to (i, j + 1) for interior i, of shape (n − 1, n).
        across: Along both diagonals of each cell, of shape (n, n); `None` in a five-point stencil.
    """

    along_x: Array
    along_y: Array
    across: Array | None = None

    def outflow(self, interior: Array) -> Array:
        """The matrix times the values at the interior nodes."""
        u = jnp.pad(interior, 1)
        total = -jnp.diff(self.along_x * jnp.diff(u[:, 1:-1], axis=0), axis=0)
        total -= jnp.diff(self.along_y * jnp.diff(u[1:-1], axis=1), axis=1)
        if self.across is not None:
            rising = self.across * (u[1:, 1:] - u[:-1, :-1])
            falling = self.across * (u[1:, :-1] - u[:-1, 1:])
            total += rising[:-1, :-1] - rising[1:, 1:] + falling[:-1, 1:] - falling[1:, :-1]
        return total

    def diagonal(self) -> Array:
        """The total conductance at each interior node."""
        total = self.along_x[:-1] + self.along_x[1:] + self.along_y[:, :-1] + self.along_y[:, 1:]
        if self.across is not None:
            pairs = self.across[:-1] + self.across[1:]
            total += pairs[:, :-1] + pairs[:, 1:]
        return total


def solve(network: Network, load: Array, method: Method) -> Array:
    """The values at all nodes that balance `load` at the interior ones, or NaN."""
    # Derivatives of every order are further solves with the same matrix, so they share this.
    constant = lax.stop_gradient(network)
    inverse = _block_cholesky(constant) if method == "cholesky" else _conjugate_gradients(constant)
    interior = lax.custom_linear_solve(
        network.outflow, load, lambda _, right_side: inverse(right_side), symmetric=True
    )
    # Extreme contrast leaves finite values with no correct digit, and shows as an imbalance.
    imbalance = jnp.linalg.norm(constant.outflow(lax.stop_gradient(interior)) - load)
    balanced = imbalance <= jnp.finfo(load.dtype).eps ** 0.25 * jnp.linalg.norm(load)
    return nan_on_failure(jnp.pad(interior, 1), balanced)


class _Block(NamedTuple):
    """A symmetric tridiagonal block, which ties a row of nodes to itself or to a neighbour."""

    diagonal: Array
    beside: Array | None

    def times(self, operand: Array) -> Array:
        """The product with a vector, or with each row of a matrix."""
        product = jnp.broadcast_to(self.diagonal, operand.shape) * operand
        if self.beside is not None:
            beside = jnp.broadcast_to(self.beside, operand[..., 1:].shape)
            rows = [(0, 0)] * (operand.ndim - 1)
            product += jnp.pad(beside * operand[..., :-1], [*rows, (1, 0)])
            product += jnp.pad(beside * operand[..., 1:], [*rows, (0, 1)])
        return product


def _block_cholesky(network: Network) -> Inverse:
    """Eliminate one row of nodes at a time: O(n⁴) once, then O(n³) for each right side."""
    across = None if network.across is None else network.across[:, 1:-1]
    couplings = _Block(network.along_x, across)
    to_previous = jax.tree.map(lambda band: band[:-1], couplings)
    to_next = jax.tree.map(lambda band: band[1:], couplings)
    identity = jnp.eye(len(network.along_y), dtype=network.along_y.dtype)

    def eliminate(previous: Array, row: tuple[Array, Array, _Block]) -> tuple[Array, Array]:
        diagonal, within, coupling = row
        schur = _Block(diagonal, -within).times(identity)
        schur -= coupling.times(coupling.times(previous).T)
        inverse = cho_solve((lax.linalg.cholesky(schur, symmetrize_input=False), True), identity)
        return inverse, inverse

    rows = (network.diagonal(), network.along_y[:, 1:-1], to_previous)
    _, inverses = lax.scan(eliminate, jnp.zeros_like(identity), rows)

    def descend(previous: Array, row: tuple[Array, _Block, Array]) -> tuple[Array, Array]:
        inverse, coupling, load = row
        partial = jnp.matmul(inverse, load + coupling.times(previous), precision="highest")
        return partial, partial

    def ascend(following: Array, row: tuple[Array, _Block, Array]) -> tuple[Array, Array]:
        inverse, coupling, partial = row
        values = partial + jnp.matmul(inverse, coupling.times(following), precision="highest")
        return values, values

    def substitute(load: Array) -> Array:
        boundary = jnp.zeros_like(load[0])
        _, partials = lax.scan(descend, boundary, (inverses, to_previous, load))
        return lax.scan(ascend, boundary, (inverses, to_next, partials), reverse=True)[1]

    return substitute


def _conjugate_gradients(network: Network) -> Inverse:
    """Iterate with Jacobi's preconditioner, in O(n²) memory."""
    diagonal = network.diagonal()
    precision = jnp.finfo(diagonal.dtype)
    tolerance = float(precision.eps) ** 0.75

    def iterate(load: Array) -> Array:
        # The stopping rule squares the load, and a cotangent can be small enough to underflow.
        scale = jnp.maximum(jnp.abs(load).max(), precision.tiny)
        load = load / scale
        values, _ = cg(
            network.outflow,
            load,
            tol=tolerance,
            maxiter=200 * len(load),
            M=lambda residual: residual / diagonal,
        )
        # cg does not report whether it converged.
        rounding = 100 * precision.eps * jnp.linalg.norm(diagonal * values)
        allowed = 10 * tolerance * jnp.linalg.norm(load) + rounding
        converged = jnp.linalg.norm(network.outflow(values) - load) <= allowed
        return nan_on_failure(scale * values, converged)

    return iterate
