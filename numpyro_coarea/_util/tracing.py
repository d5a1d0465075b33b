"""Set-up code that runs the same way on concrete arrays and under a trace.

On concrete arrays it stays in Python and NumPy, which compiles nothing and lets errors be caught.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.errors import ConstraintError

THROW_REMEDY = (
    "Make the solver return NaN where it fails, which CoCoS treats as a rejected step: pass "
    "throw=False, and return jnp.where(solution.result == RESULTS.successful, value, jnp.nan)."
)


class SolverThrew(Exception):
    """The user's model raised an error while it was being executed."""


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def array_module(tree: Any) -> Any:
    return jax.numpy if is_traced(tree) else np


def fast_key(key: Array) -> Array:
    """A Philox key from any key, for large batches: on a CPU the default generator is slow."""
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(words[:2] ^ words[2:].sum(dtype=words.dtype), impl="philox4x32")


def quick_jit(fn: Callable) -> Callable:
    """`jit` for code that runs a few times, where compiling takes longer than running."""
    nested = jax.jit(full_precision(fn))
    unoptimised = jax.jit(nested, compiler_options={"xla_backend_optimization_level": 0})
    # Only the outermost `jit` may set options.
    return lambda *args: (nested if is_traced(jax.device_put(0)) else unoptimised)(*args)


def fetch(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.device_get(tree)


def on_host(fn: Callable[..., Any], like: Any, *arrays: Any) -> Any:
    """`fn` of the arrays in NumPy, as an array of the shape and dtype of `like`.

    Under a trace it runs when the computation does, and what it raises arrives as JAX's error.
    """

    def run(*arrays: Any) -> np.ndarray:
        return np.asarray(fn(*jax.tree.map(np.asarray, arrays)), like.dtype)

    if not is_traced(arrays):
        return run(*arrays)
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return jax.pure_callback(run, result, *arrays, vmap_method="sequential")


def each(fn: Callable[[Any], Any], inputs: Any) -> Any:
    """`fn` of every entry along the leading axis, one after another."""
    if is_traced(inputs):
        return lax.map(fn, inputs)
    count = len(jax.tree.leaves(inputs)[0])
    return stack([fn(jax.tree.map(lambda leaf, i=i: leaf[i], inputs)) for i in range(count)])


def stack(trees: list[Any]) -> Any:
    module = array_module(trees)
    return jax.tree.map(lambda *leaves: module.stack(leaves), *trees)


def only_if(condition: Any, fn: Callable[[], Any], otherwise: Any) -> Any:
    if is_traced(condition):
        return lax.cond(condition, fn, lambda: otherwise)
    return fn() if condition else otherwise


@contextmanager
def catching_throws() -> Iterator[None]:
    """Tell an error raised by running the model from a mistake in writing it."""
    # JAX would log a traceback for each error that we go on to handle.
    log = logging.getLogger("jax._src.callback")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    except (RuntimeError, ValueError) as error:
        is_runtime = isinstance(error, jax.errors.JaxRuntimeError | eqx.EquinoxRuntimeError)
        if isinstance(error, ConstraintError) or not (is_runtime or "CpuCallback" in str(error)):
            raise
        # Outside `jit`, `vmap` runs the checks at once, and JAX wraps what they raise.
        _, is_ours, message = str(error).rpartition("ConstraintError: ")
        if is_ours:
            raise ConstraintError(message.strip()) from None
        raise SolverThrew(gist(error)) from error
    finally:
        log.disabled = was_disabled


def gist(error: BaseException) -> str:
    """The line that says what went wrong, out of a message that may hold whole tracebacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    telling = [line for line in lines if "Error: " in line and "raise " not in line]
    return (telling[-1] if telling else lines[0]).split("Error: ")[-1][:300]
