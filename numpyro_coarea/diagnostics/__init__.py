"""Reports, metrics and plots."""

from numpyro_coarea.diagnostics.chains import effective_size
from numpyro_coarea.diagnostics.comparison.evidence import evidence
from numpyro_coarea.diagnostics.comparison.leave_one_out import leave_one_out
from numpyro_coarea.diagnostics.geometry import density_ratio, informed_subspace, log_sensitivity
from numpyro_coarea.diagnostics.hutchinson import hutchinson_log_det
from numpyro_coarea.diagnostics.maps import plot_field, plot_sensitivity, write_field
from numpyro_coarea.diagnostics.metrics import coverage, moment_errors, w1, w1_floor
from numpyro_coarea.diagnostics.plots import (
    plot_covariances,
    plot_density_ratio,
    plot_marginals,
)
from numpyro_coarea.diagnostics.summary import Summary
from numpyro_coarea.diagnostics.worth import data_worth

__all__ = [
    "Summary",
    "coverage",
    "data_worth",
    "density_ratio",
    "effective_size",
    "evidence",
    "hutchinson_log_det",
    "informed_subspace",
    "leave_one_out",
    "log_sensitivity",
    "moment_errors",
    "plot_covariances",
    "plot_density_ratio",
    "plot_field",
    "plot_marginals",
    "plot_sensitivity",
    "w1",
    "w1_floor",
    "write_field",
]
