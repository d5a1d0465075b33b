"""Independent proposals through charts that are fitted to the surface, and the jumps they make."""
