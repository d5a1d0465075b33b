"""Sampling on a surface c(x) = 0 in pure JAX. Nothing here knows of NumPyro."""

from numpyro_coarea.manifold.algorithms import atlas_hmc, hmc, nuts, random_walk
from numpyro_coarea.manifold.failures import Failure

__all__ = ["Failure", "atlas_hmc", "hmc", "nuts", "random_walk"]
