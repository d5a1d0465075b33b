"""Pytrees of arrays."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from numpyro_coarea._util.tracing import array_module

Tree = TypeVar("Tree")


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def choose(condition: Array, new: Tree, old: Tree) -> Tree:
    """`select` for many leaves. As a branch it compiles no kernel for each, except under `vmap`."""
    return lax.cond(condition, lambda: new, lambda: old)


@custom_vmap
def max_over_lanes(value: Array) -> Array:
    """`value`, or under `vmap` the largest in any lane, so that `lax.cond` on it still branches."""
    return value


max_over_lanes.def_vmap(lambda _, __, lanes: (max_over_lanes(lanes.max(axis=0)), False))


def joined(*parts: Any) -> Array:
    """End to end along the last axis, without the empty ones.

    JAX 0.10 never finishes simplifying a slice of those, and on one core then fails to compile.
    """
    return jnp.concatenate([part for part in parts if part.shape[-1]] or parts[:1], axis=-1)


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def concatenated(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys, which NumPy cannot hold."""
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def num_rows(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])
