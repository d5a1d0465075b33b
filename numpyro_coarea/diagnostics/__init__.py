"""Reports, metrics and plots."""
