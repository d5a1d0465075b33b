"""Jacobians and gradients in whichever mode of differentiation a user's solver supports."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# "serial" is reverse mode one row at a time, for callbacks that cannot be batched.
Mode = Literal["forward", "reverse", "serial"]
VectorFn = Callable[[Array], tuple[Array, Any]]


class Modes(NamedTuple):
    """How each derivative is taken."""

    jacobian: Mode = "reverse"
    gradient: Mode = "reverse"  # of the potential
    curvature: Mode | None = "reverse"  # of the log-determinant; None leaves it out of the force


def push_forward(fn: VectorFn, x: Array, directions: Array) -> tuple[Array, Array, Any]:
    """The value of `fn`, J @ each direction as columns, and the auxiliary output."""
    along = jax.vmap(lambda v: jax.jvp(fn, (x,), (v,), has_aux=True), out_axes=(None, 1, None))
    return along(directions.astype(x.dtype))


def jacobian(fn: VectorFn, x: Array, mode: Mode) -> tuple[Array, Array, Any]:
    """The value of `fn`, its full Jacobian and its auxiliary output, from one evaluation."""
    if mode == "forward":
        return push_forward(fn, x, jnp.eye(len(x)))
    value, pull_back, aux = jax.vjp(fn, x, has_aux=True)
    indices = jnp.arange(len(value))

    def row(index: Array) -> Array:
        return pull_back((indices == index).astype(value.dtype))[0]

    return value, lax.map(row, indices) if mode == "serial" else jax.vmap(row)(indices), aux


def value_and_gradient(fn: VectorFn, x: Array, mode: Mode) -> tuple[Array, Array, Any]:
    """The same for a scalar function."""
    if mode == "forward":
        value, gradient, aux = push_forward(lambda x: _as_row(*fn(x)), x, jnp.eye(len(x)))
        return value[0], gradient[0], aux
    (value, aux), gradient = jax.value_and_grad(fn, has_aux=True)(x)
    return value, gradient, aux


def _as_row(value: Array, aux: Any) -> tuple[Array, Any]:
    return value[None], aux
