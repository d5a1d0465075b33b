"""Condition NumPyro models on exact equations."""

from numpyro_coarea.diagnostics.report import diagnose
from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.handlers import ManifoldConstraint, constraint
from numpyro_coarea.infer.kernel import CoCoS

__all__ = [
    "CoCoS",
    "ConstraintError",
    "ConstraintWarning",
    "ManifoldConstraint",
    "constraint",
    "diagnose",
]
