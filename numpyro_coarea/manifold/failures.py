"""Why a step was abandoned. A failure is a rejected proposal, never an exception."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array

# The energy error past which a trajectory has diverged, as in Stan and NumPyro.
DIVERGENCE_THRESHOLD = 1000.0


class Failure(IntEnum):
    NONE = 0
    PROJECTION = 1  # no point of the surface was found along the normals
    REVERSE = 2  # the step run backwards did not return
    NON_FINITE = 3  # the model gave NaN or infinity
    DIVERGENCE = 4  # the energy blew up
    JACOBIAN = 5  # the model was finite, but its Jacobian was NaN or singular


def first_failure(earlier: Array, *checks: tuple[Array, Failure | Array]) -> Array:
    """`earlier` if it is a failure, or else the cause of the first check that did not pass."""
    failure = earlier
    for passed, cause in checks:
        failure = jnp.where((failure == Failure.NONE) & ~passed, jnp.int32(cause), failure)
    return failure
