"""Linear rows within linear bounds: whether there is room, its shape, and moves through it."""
