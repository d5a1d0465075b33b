"""From a model and its data to a checked surface, with a start on it."""
