"""Pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.tracing import array_module


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def update_if(condition: Array, fn: Callable[[Any], Any], tree: Any) -> Any:
    """A loop rather than a branch, so that under `vmap` it costs nothing unless a lane needs it."""
    return lax.while_loop(lambda s: s[0], lambda s: (False, fn(s[1])), (condition, tree))[1]


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def num_rows(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])
