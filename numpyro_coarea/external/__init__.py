"""Solvers that are not written in JAX, as functions that any model can call."""

from numpyro_coarea.external.model import ExternalModel

__all__ = ["ExternalModel"]
