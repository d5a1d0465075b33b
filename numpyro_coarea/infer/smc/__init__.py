"""Sequential Monte Carlo from the prior to the surface."""
