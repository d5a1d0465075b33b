"""Choosing between two pytrees of one structure."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def select(condition: Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
