"""How far a trained flow is from the posterior, and the ways to close the gap."""
