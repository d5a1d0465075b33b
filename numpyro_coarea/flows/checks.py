"""Checks of arguments that several entry points share."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from numpyro_coarea.errors import ConstraintError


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


def require_choice(name: str, value: Any, choices: Iterable) -> None:
    if not isinstance(value, str | bool | None) or value not in choices:
        raise ConstraintError(f"`{name}` must be one of {list(choices)}: got {value!r}.")
