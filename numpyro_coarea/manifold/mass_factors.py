"""The dense blocks of a mass matrix: how they act, and what a window of warm-up makes of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from numpyro_coarea._util.indices import Indices


@register_dataclass
@dataclass(frozen=True)
class MassFactors:
    """For each block of latents, the Cholesky factor of the inverse mass's correlations."""

    factors: tuple[Array, ...]
    blocks: tuple[Indices, ...] = field(metadata={"static": True})

    def correlate(self, vector: Array) -> Array:
        return self._by_block(jnp.matmul, vector)

    def whiten(self, vector: Array) -> Array:
        return self._by_block(lambda a, b: solve_triangular(a, b, lower=True), vector)

    def rounding(self, vector: Array) -> Array:
        """How far apart two evaluations of `correlate` may be."""
        sizes = replace(self, factors=tuple(map(jnp.abs, self.factors))).correlate(jnp.abs(vector))
        return 16 * jnp.finfo(vector.dtype).eps * sizes

    def _by_block(self, apply: Callable[[Array, Array], Array], vector: Array) -> Array:
        vector = jnp.asarray(vector)
        for factor, block in zip(self.factors, self.blocks, strict=True):
            vector = vector.at[block.values].set(apply(factor, vector[block.values]))
        return vector


def block_factor(covariances: Array, num_draws: Array, trust: float) -> Array:
    """The Cholesky factor of a block's next inverse mass, in the coordinates of its present one.

    `covariances` are those of the position, the tangent gradient and the momentum. The rule is the
    diagonal's, in matrices. All three vanish across a flat surface, where nothing then changes.
    """
    size = covariances.shape[-1]
    variances = jnp.diagonal(covariances, axis1=1, axis2=2)
    # Fewer draws than coordinates say nothing of correlations.
    ridge = (size / num_draws) ** 2 * variances + 100 * jnp.finfo(covariances.dtype).eps
    position, gradient, freedom = covariances + ridge[:, None] * jnp.eye(size)
    spread = _between(_power(freedom, -0.5), position)
    curvature = _between(
        _power(gradient, -0.5), _power(_between(_power(gradient, 0.5), position), 0.5)
    )
    relative = _between(_power(spread, -0.5), curvature)
    clipped = _of_eigenvalues(lambda values: jnp.clip(values, 1 / trust, trust), relative)
    factor = jnp.linalg.cholesky(_between(_power(spread, 0.5), clipped))
    is_usable = jnp.isfinite(factor).all() & jnp.any(variances[0] > 0)
    return jnp.where(is_usable, factor, jnp.eye(size))


def _between(outer: Array, inner: Array) -> Array:
    return outer @ inner @ outer


def _power(matrix: Array, exponent: float) -> Array:
    eps = jnp.finfo(matrix.dtype).eps
    return _of_eigenvalues(lambda values: jnp.maximum(values, eps * values[-1]) ** exponent, matrix)


def _of_eigenvalues(fn: Callable[[Array], Array], matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return vectors * fn(values) @ vectors.T
