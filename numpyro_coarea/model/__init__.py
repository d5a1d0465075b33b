"""The sites and handlers, and the one reading of a NumPyro model."""
