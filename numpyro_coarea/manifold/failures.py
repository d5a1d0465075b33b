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

    Examples:
        >>> sampler = manifold.nuts(lambda x: 2 * x[2], lambda x: x @ x - 1, step_size=0.1)
        >>> _, info = jax.jit(sampler.step)(jax.random.key(0), sampler.init(jnp.ones(3)))
        >>> manifold.Failure(int(info.failure)).name
        'NONE'
    """

    NONE = 0
    PROJECTION = 1
    REVERSE = 2
    NON_FINITE = 3
    DIVERGENCE = 4
    JACOBIAN = 5


def first_failure(earlier: Array, *checks: tuple[Array, Failure | Array]) -> Array:
    """`earlier` if it is a failure, or else the cause of the first check that did not pass."""
    failure = earlier
    for passed, cause in checks:
        failure = jnp.where((failure == Failure.NONE) & ~passed, jnp.int32(cause), failure)
    return failure
