"""Why a step was abandoned. A failure is a rejected proposal, never an exception."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array

# The energy error past which a trajectory has diverged, as in Stan and NumPyro.
DIVERGENCE_THRESHOLD = 1000.0


class Failure(IntEnum):
    """Why a trajectory ended early. The proposal is then rejected.

    Attributes:
        NONE: it did not.
        PROJECTION: a step could not be brought back to the surface. Correct runs have these.
        REVERSE: a step, run backwards, did not return. Correct runs have these too.
        NON_FINITE: the model gave NaN or infinity.
        DIVERGENCE: the energy grew, as in NUTS.
        JACOBIAN: the model was finite, but its Jacobian was NaN or singular.
    """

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
