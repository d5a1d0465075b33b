"""How a Jacobian is found, stored and factorised."""
