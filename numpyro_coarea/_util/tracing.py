"""Set-up code that runs the same way on concrete arrays and under a trace.

On concrete arrays it stays in Python and NumPy, which compiles nothing and lets errors be caught.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback

from numpyro_coarea._util.precision import full_precision


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def array_module(tree: Any) -> Any:
    return jax.numpy if is_traced(tree) else np


class quick_jit:
    """`jit` for code that runs a few times, where compiling takes longer than running.

    A check of the sampler's arithmetic is `like_sampler`, to meet the same compiler faults.
    """

    def __init__(self, fn: Callable, *, like_sampler: bool = False) -> None:
        options: dict[str, Any] = {"xla_backend_optimization_level": 0}
        if jax.__version_info__ < (0, 11) and not like_sampler:  # twice as fast there
            options["xla_cpu_use_fusion_emitters"] = False
        self._nested: Any = jax.jit(full_precision(fn))
        self._outer: Any = jax.jit(self._nested, compiler_options=options)

    def __call__(self, *args: Any) -> Any:
        # Only the outermost `jit` may set options.
        return (self._nested if is_traced(jax.device_put(0)) else self._outer)(*args)

    def clear_cache(self) -> None:
        self._outer.clear_cache()
        self._nested.clear_cache()


def fetch(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.device_get(tree)


def on_host(fn: Callable[..., Any], like: Any, *arrays: Any) -> Any:
    """`fn` of the arrays in NumPy, with the structure, shapes and dtypes of `like`.

    Under a trace it runs when the computation does, and what it raises arrives as JAX's error. To
    raise is an effect, which a pure callback may not have.
    """

    def run(*arrays: Any) -> Any:
        result = fn(*jax.tree.map(np.asarray, arrays))
        return jax.tree.map(lambda model, leaf: np.asarray(leaf, model.dtype), like, result)

    if not is_traced(arrays):
        return run(*arrays)
    result = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    return io_callback(run, result, *arrays)


def only_if(condition: Any, fn: Callable[[], Any], otherwise: Any) -> Any:
    if is_traced(condition):
        return lax.cond(condition, fn, lambda: otherwise)
    return fn() if condition else otherwise
