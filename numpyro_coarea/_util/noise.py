"""Random numbers for a compiled loop, where each call of `jax.random` is ten kernels to compile."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

_ODD = np.uint32(0x9E3779B9)  # so that no two counts share a key, nor do neighbouring seeds


def key_at(key: Array, count: Array) -> Array:
    """Like `fold_in`, but without its hash: a counter-based generator needs only distinct keys.

    It must not be applied to its own result.
    """
    words = jax.random.key_data(key)
    change = count.astype(words.dtype) * _ODD * (np.arange(len(words)) == 0)
    return jax.random.wrap_key_data(words ^ change, impl=jax.random.key_impl(key))


def normals_and_uniforms(
    key: Array, num_normals: int, num_uniforms: int, dtype: DTypeLike, batch: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Along the last axis, from one call of the generator. No uniform is 0 or 1."""
    half = (num_normals + 1) // 2
    shape = *batch, 2 * half + num_uniforms
    # Flat, since LLVM would unroll the generator along a short last axis.
    drawn = jax.random.uniform(key, (math.prod(shape),), dtype).reshape(shape)
    radial, angular, uniforms = jnp.split(drawn + jnp.finfo(dtype).eps / 2, [half, 2 * half], -1)
    # Box and Muller's method, since the inverse of erf is hundreds of operations.
    radius, angle = jnp.sqrt(-2 * jnp.log(radial)), 2 * np.pi * angular
    normals = jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)], axis=-1)
    return normals[..., :num_normals], uniforms
