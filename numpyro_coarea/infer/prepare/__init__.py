"""From a model to a surface that has been checked, and a point on it."""
