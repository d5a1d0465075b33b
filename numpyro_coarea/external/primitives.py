"""A solver as two JAX primitives: its value, and a product with its Jacobian.

Both take a flat input behind any leading axes, so that a whole batch reaches the host at once.
The product's vectors have the input's leading axes, and may have more of their own after them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numpyro_coarea._util import callbacks, lanes
from numpyro_coarea._util.jaxprs import equations, shape_of
from numpyro_coarea.external.derivatives import cheapest_route, products
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.external.solver import Solver

solve_p, product_p = Primitive("external_solve"), Primitive("external_product")


def solve(solver: Solver, x: Array) -> Array:
    return solve_p.bind(x.ravel(), solver=solver, shape=x.shape).reshape(solver.output_shape)


def solvers_in(program: Any) -> tuple[Meter, ...]:
    """Those outside JAX that are costly."""
    found = (each.params.get("solver") for each in equations(program))
    return tuple(dict.fromkeys(s for s in found if isinstance(s, Meter) and s.is_costly))


def derivative_calls(program: Any) -> float:
    """How many its derivatives take, if each loop turns once."""
    total = 0.0
    for each in filter(lambda each: each.primitive is product_p, equations(program)):
        x, vectors = map(shape_of, each.invars)
        count, params = math.prod(vectors[len(x) - 1 : -1]), each.params
        route = cheapest_route(params["solver"], x[-1], count, params["is_transposed"])
        total += math.prod(x[:-1]) * route.num_calls
    return total


def _solve_on_host(x: np.ndarray, *, solver: Solver, shape: tuple[int, ...]) -> np.ndarray:
    points = x.reshape(-1, *shape)
    return solver.ask("forward", [(points[i, ...],) for i in range(len(points))])


def _product_on_host(
    x: np.ndarray, vectors: np.ndarray, *, solver: Solver, shape: tuple, is_transposed: bool
) -> np.ndarray:
    points = x.reshape(-1, *shape)
    return products(
        solver, points, vectors.reshape(len(points), -1, vectors.shape[-1]), is_transposed
    )


def _result(*operands: Any, solver: Solver, shape: tuple, is_transposed: bool = False) -> Any:
    size = math.prod(shape) if is_transposed else solver.output_size
    return jax.core.ShapedArray((*operands[-1].shape[:-1], size), operands[0].dtype)


def _run(on_host: Callable, *operands: Any, **params: Any) -> np.ndarray:
    result = _result(*operands, **params)
    if not result.size:
        return np.zeros(result.shape, result.dtype)
    values = on_host(*(np.asarray(each, float) for each in operands), **params)
    return values.reshape(result.shape).astype(result.dtype)


def _solve_jvp(primals: tuple, tangents: tuple, **params: Any) -> tuple[Array, Array]:
    value = solve_p.bind(primals[0], **params)
    # So the solve comes first, and one that has failed is not differentiated.
    x = jnp.where(jnp.isnan(value[..., :1]), jnp.nan, primals[0])
    return value, product_p.bind(x, tangents[0], is_transposed=False, **params)


def _product_jvp(primals: tuple, tangents: tuple, **params: Any) -> tuple[Array, Array]:
    if type(tangents[0]) is not ad.Zero:
        raise NotImplementedError(f"The solver '{params['solver']}' has no second derivative.")
    return product_p.bind(*primals, **params), product_p.bind(primals[0], tangents[1], **params)


def _product_transpose(
    cotangent: Any, x: Array, _: Any, *, is_transposed: bool, **rest: Any
) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    return None, product_p.bind(x, cotangent, is_transposed=not is_transposed, **rest)


def _solve_batched(operands: tuple, axes: tuple, **params: Any) -> tuple[Array, int]:
    return solve_p.bind(jnp.moveaxis(operands[0], axes[0], 0), **params), 0


def product_batched(
    primitive: Primitive, operands: tuple, axes: tuple, **params: Any
) -> tuple[Array, int]:
    """For any primitive of a point and of vectors that belong to it."""
    (x, vectors), (x_axis, axis) = operands, axes
    if x_axis is None:
        return primitive.bind(x, jnp.moveaxis(vectors, axis, x.ndim - 1), **params), x.ndim - 1
    x = jnp.moveaxis(x, x_axis, 0)
    if axis is None:
        vectors, axis = jnp.broadcast_to(vectors, (len(x), *vectors.shape)), 0
    return primitive.bind(x, jnp.moveaxis(vectors, axis, 0), **params), 0


def define(
    primitive: Primitive, run: Callable, result: Callable, jvp: Callable, batched: Callable
) -> None:
    """To JAX's transformations it is pure. To XLA it is not, and so `run` may raise."""

    def now(*operands: Any, **params: Any) -> Array:
        return jnp.asarray(run(*operands, **params))

    def later(*operands: Any, **params: Any) -> Array:
        return callbacks.on_host(partial(run, **params), result(*operands, **params), *operands)

    primitive.def_impl(now)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(later, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batched
    lanes.IDLE_AT_NAN.add(primitive)


define(solve_p, partial(_run, _solve_on_host), _result, _solve_jvp, _solve_batched)
_product_batched = partial(product_batched, product_p)
define(product_p, partial(_run, _product_on_host), _result, _product_jvp, _product_batched)
ad.primitive_transposes[product_p] = _product_transpose
