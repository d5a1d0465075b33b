"""Pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from numpyro_coarea._util.tracing import array_module


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def update_if(condition: Array, fn: Callable[[Any], Any], tree: Any) -> Any:
    """`fn(tree)`, or else `tree`. Under `vmap` it costs nothing unless some lane needs it."""
    return lax.cond(
        _in_any_lane(condition),
        lambda: select(_in_this_lane(condition), fn(tree), tree),
        lambda: tree,
    )


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def num_rows(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


@custom_vmap
def _in_any_lane(condition: Array) -> Array:
    return condition


@custom_vmap
def _in_this_lane(condition: Array) -> Array:
    """Alone, a lane that has taken the branch needs it, and XLA can then drop the selection."""
    return jnp.ones_like(condition)


_in_any_lane.def_vmap(lambda _, __, lanes: (_in_any_lane(lanes.any(axis=0)), False))
_in_this_lane.def_vmap(lambda _, is_batched, lanes: (lanes, is_batched[0]))
