"""Sequential Monte Carlo from the prior to the surface."""

from numpyro_coarea.infer.smc.sampler import CoCoSMC as CoCoSMC
