"""Published inverse problems as ready NumPyro models."""

from numpyro_coarea.problems.exact import burgers1d, curve, darcy1d, darcy2d, quadric
from numpyro_coarea.problems.inverse_problem import InverseProblem
from numpyro_coarea.problems.noisy import (
    advection,
    allen_cahn,
    identity,
    layered_darcy,
    navier_stokes,
    poisson_benchmark,
)

__all__ = [
    "InverseProblem",
    "advection",
    "allen_cahn",
    "burgers1d",
    "curve",
    "darcy1d",
    "darcy2d",
    "identity",
    "layered_darcy",
    "navier_stokes",
    "poisson_benchmark",
    "quadric",
]
