"""The routes to training pairs."""
