"""From training pairs to a fitted field."""
