"""Pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.tracing import array_module


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def update_if(condition: Array, fn: Callable[..., Any], tree: Any, *inputs: Any) -> Any:
    """`fn(tree, *inputs)`, or else `tree`. Under `vmap` it costs nothing unless a lane needs it.

    It is a loop of one turn or none. XLA would move what `fn` computes from its closure alone out
    of that loop, so the inputs go through it and are changed.
    """

    def turn(state: tuple) -> tuple:
        _, tree, inputs = state
        return jnp.bool_(False), fn(tree, *inputs), jax.tree.map(jnp.zeros_like, inputs)

    return lax.while_loop(lambda state: state[0], turn, (condition, tree, inputs))[1]


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def num_rows(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])
