"""Sampling on a surface c(x) = 0 in pure JAX. Nothing here knows of NumPyro."""

from numpyro_coarea.manifold.algorithms import hmc, nuts, random_walk
from numpyro_coarea.manifold.failures import Failure

__all__ = ["Failure", "hmc", "nuts", "random_walk"]
