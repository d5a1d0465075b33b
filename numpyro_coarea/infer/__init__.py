"""Inference on NumPyro models with constraint sites."""
