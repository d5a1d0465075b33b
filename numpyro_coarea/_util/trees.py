"""Pytrees of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_coarea._util.tracing import array_module


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def num_rows(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])
