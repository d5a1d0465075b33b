"""What little code must run on concrete arrays and under a trace alike."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import lax

from numpyro_coarea.errors import ConstraintError


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transformed(inputs: Any) -> bool:
    """Whether JAX records work on these. Under `jit` it does so even if they are concrete."""
    return is_traced(inputs) or is_traced(jax.device_put(0))


def require_untraced(inputs: Any, message: str) -> None:
    if is_transformed(inputs):
        raise ConstraintError(message)


def array_module(tree: Any) -> Any:
    """NumPy where that will do, since it compiles nothing."""
    return jax.numpy if is_traced(tree) else np


def fetch(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.device_get(tree)


def each(fn: Callable[[Any], Any], rows: Any) -> Any:
    """`fn` of every row in turn. Concrete rows stay in Python, where errors can be caught."""
    if is_traced(rows):
        return lax.map(fn, rows)
    count = len(jax.tree.leaves(rows)[0])
    results = [fn(jax.tree.map(itemgetter(i), rows)) for i in range(count)]
    return jax.tree.map(lambda *leaves: array_module(leaves).stack(leaves), *results)


def only_if(condition: Any, fn: Callable[[], Any], otherwise: Any) -> Any:
    if is_traced(condition):
        return lax.cond(condition, fn, lambda: otherwise)
    return fn() if condition else otherwise
