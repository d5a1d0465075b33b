"""NumPy code inside a compiled program.

JAX's own callbacks first copy their arguments to a device. A large copy waits for one of XLA's
threads, and the callback itself may hold the only one. They also round to the precision of their
thread, which `with jax.enable_x64()` does not reach. This one hands XLA's arrays straight to NumPy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src import callback as private
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_callback_p = Primitive("numpy_io_callback")
_callback_p.multiple_results = True


def on_host(fn: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`fn` of pytrees of NumPy arrays, with results shaped as `like`. It may raise."""
    tree: Any
    results_like: Any
    (leaves, tree), (wanted, results_like) = jax.tree.flatten(args), jax.tree.flatten(like)
    avals = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in wanted)

    def run(*buffers: Any) -> list[np.ndarray]:
        # Copies, since XLA reuses its buffers once the call returns.
        results = results_like.flatten_up_to(fn(*tree.unflatten(map(np.array, buffers))))
        return [np.asarray(each, aval.dtype) for each, aval in zip(results, avals, strict=True)]

    return results_like.unflatten(_callback_p.bind(*leaves, callback=run, avals=avals))


def _now(*operands: Any, callback: Callable, avals: tuple) -> list[Array]:
    return [jnp.asarray(each) for each in callback(*operands)]


def _batched(operands: tuple, axes: tuple, **params: Any) -> tuple[list[Array], list[int]]:
    def lane(mapped: dict[int, Array]) -> list[Array]:
        return _callback_p.bind(*(mapped.get(i, each) for i, each in enumerate(operands)), **params)

    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return lax.map(lane, mapped), [0] * len(params["avals"])


def _lowered(ctx: Any, *operands: Any, callback: Callable, avals: tuple) -> list[Any]:
    """JAX rounds 64-bit results even here, so each travels as two words."""
    sent = [
        jax.core.ShapedArray((*each.shape, 2), np.uint32) if each.dtype.itemsize == 8 else each
        for each in avals
    ]

    def send(*buffers: np.ndarray) -> tuple[np.ndarray, ...]:
        results = zip(callback(*buffers), sent, strict=True)
        return tuple(np.ravel(each).view(aval.dtype).reshape(aval.shape) for each, aval in results)

    def receive(*words: Array) -> list[Array]:
        return [_as(aval.dtype, each) for each, aval in zip(words, avals, strict=True)]

    sharding = private._callback_op_sharding(ctx.module_context.axis_context, None, sent)
    emit = partial(mlir.emit_python_callback, has_side_effect=True, sharding=sharding)
    words = emit(ctx.replace(avals_out=sent), send, None, operands, ctx.avals_in, sent)[0]
    return mlir.lower_fun(receive)(ctx.replace(avals_in=sent), *words)


def _as(dtype: np.dtype, words: Array) -> Array:
    return words if words.dtype == dtype else lax.bitcast_convert_type(words, dtype)


_callback_p.def_impl(_now)
_callback_p.def_effectful_abstract_eval(lambda *_, callback, avals: (avals, {private._IOEffect}))
batching.primitive_batchers[_callback_p] = _batched
mlir.register_lowering(_callback_p, _lowered, cacheable=False)
