"""Flows that are trained once, answer each data set quickly, and say how far to trust them."""

from numpyro_coarea.flows.flow import CoCoFlow
from numpyro_coarea.flows.queries import to_arviz
from numpyro_coarea.flows.student import projection_student
from numpyro_coarea.flows.validate.field_diagnostics import (
    FieldMoments,
    energy_spectrum,
    field_errors,
    field_moments,
    plot_errors,
    plot_spectra,
)

__all__ = [
    "CoCoFlow",
    "FieldMoments",
    "energy_spectrum",
    "field_errors",
    "field_moments",
    "plot_errors",
    "plot_spectra",
    "projection_student",
    "to_arviz",
]
