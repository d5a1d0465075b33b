"""From a prepared problem to the moves that its chains will make."""
