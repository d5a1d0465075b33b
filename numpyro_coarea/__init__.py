"""Condition NumPyro models on exact equations."""

from numpyro_coarea.errors import ConstraintError, ConstraintWarning

__all__ = ["ConstraintError", "ConstraintWarning"]
