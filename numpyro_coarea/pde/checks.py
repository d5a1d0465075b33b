"""Argument checks shared by fields, solvers and sensors."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def as_floats(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return `values` as a float32 or float64 array, refusing any shape but `shape`."""
    array = jnp.asarray(values)
    if array.shape != shape:
        raise ValueError(
            f"Expected {name} of shape {shape}, got {array.shape}. For a batch, use jax.vmap."
        )
    if jnp.iscomplexobj(array):
        raise ValueError(f"Expected real {name}, got {array.dtype}.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_fixed_array(name: str, values: Any) -> np.ndarray:
    """Return `values` as a finite float64 NumPy array."""
    try:
        array = np.asarray(values).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be fixed real numbers, got {values!r}.") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}.")
    return array


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an integer no smaller than `minimum`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, got {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {count}.")
    return count


def as_finite(name: str, value: Any) -> float:
    """Return `value` as a finite Python float."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be one fixed number, got {value!r}.") from None
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}.")
    return number


def as_positive(name: str, value: Any) -> float:
    """Return `value` as a finite Python float above zero."""
    number = as_finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {number}.")
    return number


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def nan_on_failure(values: Array, succeeded: Array | bool = True) -> Array:
    """Return `values`, or NaN where a solve failed or overflowed anywhere.

    A product, because `jnp.where` would report the derivatives of a failure as zero.
    """
    succeeded = jnp.isfinite(values).all() & succeeded
    return values * jnp.where(succeeded, 1, jnp.nan).astype(values.dtype)
