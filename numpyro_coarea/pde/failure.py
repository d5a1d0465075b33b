"""How a solver reports that it failed."""

import jax.numpy as jnp
from jax import Array


def nan_on_failure(values: Array, succeeded: Array | bool = True) -> Array:
    """Return `values`, or NaN where a solve failed or overflowed anywhere.

    A product, because `jnp.where` would report the derivatives of a failure as zero.
    """
    succeeded = jnp.isfinite(values).all() & succeeded
    return values * jnp.where(succeeded, 1, jnp.nan).astype(values.dtype)
