"""Where chains may start: attempts from afar, and the basins that they end in."""
