"""Posteriors with many modes, against their exact answers."""
