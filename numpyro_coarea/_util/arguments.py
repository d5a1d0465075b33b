"""Checks of arguments. Those that begin with `as_` also return the value in its usual type."""

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.errors import ConstraintError


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise ConstraintError(f"{name} must be an integer, got {value!r}.") from None
    if count < minimum:
        raise ConstraintError(f"{name} must be at least {minimum}, got {count}.")
    return count


def as_finite(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ConstraintError(f"{name} must be one fixed number, got {value!r}.") from None
    if not math.isfinite(number):
        raise ConstraintError(f"{name} must be finite, got {number}.")
    return number


def as_positive(name: str, value: Any) -> float:
    if (number := as_finite(name, value)) <= 0:
        raise ConstraintError(f"{name} must be positive, got {number}.")
    return number


def as_fixed_array(name: str, values: Any) -> np.ndarray:
    """Finite, in float64 and in NumPy."""
    try:
        array = np.asarray(values)
        array = np.array(array.tolist()) if array.dtype == object else array  # from pandas
        array = array.astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        is_traced = isinstance(error, jax.errors.TracerArrayConversionError)
        hint = " Make them with NumPy, and not from a traced argument." * is_traced
        raise ConstraintError(f"{name} must be fixed real numbers, got {values!r}.{hint}") from None
    if not np.isfinite(array).all():
        raise ConstraintError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}.")
    return array


def as_shaped(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """In float32 or float64, and of exactly this shape."""
    array = jnp.asarray(values)
    if array.shape != shape:
        is_batch = array.ndim > len(shape)
        hint = "For a batch, use jax.vmap." if is_batch else "Is one for another mesh or grid?"
        raise ConstraintError(f"Expected {name} of shape {shape}, got {array.shape}. {hint}")
    if jnp.iscomplexobj(array):
        raise ConstraintError(f"Expected real {name}, got {array.dtype}.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_nodal(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Of this shape, or else one number that stands for all. A Python number stays weak."""
    if (array := jnp.asarray(values)).shape not in {(), shape} or jnp.iscomplexobj(array):
        raise ConstraintError(
            f"Expected one real number or {name} of shape {shape}, got {array.dtype} of shape "
            f"{array.shape}."
        )
    return array


def require_counts(minimum: int = 1, /, **values: Any) -> None:
    for name, value in values.items():
        as_count(name, value, minimum)


def require_positive(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, str):  # the caller goes on with it unconverted
            raise ConstraintError(f"{name} must be a number, got the text {value!r}.")
        as_positive(name, value)


def require_choice(name: str, value: Any, choices: Collection) -> None:
    if not isinstance(value, str | bool | None) or value not in choices:
        raise ConstraintError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def require_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", float), getattr(key, "shape", None)
    is_typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == np.uint32 and shape == (2,)):
        raise ConstraintError(
            f"The first argument must be one random key, not {type(key).__name__}. "
            "Pass jax.random.key(0), for example."
        )


def require_dict(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise ConstraintError(
            f"`{name}` must be a dict from site names to arrays, not {type(value).__name__}. "
            "Write it as {site: values}."
        )
