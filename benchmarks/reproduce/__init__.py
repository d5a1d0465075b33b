"""The tables and figures of "The Right Measure for Physics-Constrained Generation"."""
