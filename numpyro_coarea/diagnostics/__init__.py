"""Reports, metrics and plots."""

from numpyro_coarea.diagnostics.metrics import coverage, moment_errors, w1, w1_floor
from numpyro_coarea.diagnostics.summary import Summary

__all__ = ["Summary", "coverage", "moment_errors", "w1", "w1_floor"]
