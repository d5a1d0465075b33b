"""Moves among the roots of small groups of latents, for posteriors with too many modes to chart."""
