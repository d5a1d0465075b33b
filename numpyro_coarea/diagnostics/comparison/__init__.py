"""Scores by which models are compared: the evidence, and each reading given the others."""
