"""CoCoS as a block of NumPyro's `Gibbs`."""
