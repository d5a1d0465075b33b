"""Matrix products at the precision of their dtype."""

from collections.abc import Callable
from typing import Any

import jax


def full_precision(fn: Callable) -> Callable:
    """By default a GPU may round the inputs of a float32 product to three digits.

    Batching can turn that on, after the rows' rounding has been measured at a single point.
    """

    def precise(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return precise
