"""Checks of the numbers that the diagnostics and the baselines are given."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from numpyro_coarea.errors import ConstraintError


def require_counts(minimum: int = 1, /, **values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, Integral) and int(value) >= minimum):
            raise ConstraintError(f"`{name}` must be an integer from {minimum} up: got {value!r}.")


def require_positive(**values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < float(value) < np.inf):
            raise ConstraintError(f"`{name}` must be one positive number: got {value!r}.")
