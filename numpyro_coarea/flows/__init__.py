"""Flows that are trained once, answer each data set quickly, and say how far to trust them."""

from numpyro_coarea.flows.conversion import to_arviz
from numpyro_coarea.flows.flow import CoCoFlow
from numpyro_coarea.flows.student import projection_student

__all__ = ["CoCoFlow", "projection_student", "to_arviz"]
