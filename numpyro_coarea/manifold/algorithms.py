"""The transitions behind BlackJAX's interface, for use without NumPyro."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea._util.deferred import blackjax
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.atlas.fitting import MAX_CHARTS, Fitter
from numpyro_coarea.manifold.atlas.jumps import JumpBatch, jump
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.reprojection import reproject
from numpyro_coarea.manifold.surface import Point, Surface
from numpyro_coarea.manifold.transitions import (
    Hamiltonian,
    Info,
    NoUTurn,
    RandomWalk,
    Transition,
    Tuning,
)

if TYPE_CHECKING:
    from blackjax.base import SamplingAlgorithm

ArrayFn = Callable[[Array], Array]


def nuts(
    logdensity_fn: ArrayFn, constraint_fn: ArrayFn, step_size: float, *, max_tree_depth: int = 10
) -> SamplingAlgorithm:
    """NUTS on a density conditioned on `constraint_fn(x) = 0`, with the co-area factor.

    Args:
        logdensity_fn: the log of prior times likelihood, of a vector x.
        constraint_fn: the rows, which must be zero. It may return any shape.
        step_size: the length of a step. It is not adapted.
        max_tree_depth: the most doublings of a trajectory.

    Returns:
        A BlackJAX `SamplingAlgorithm`. Its `init` moves a position onto the surface, or to NaN if
        it cannot. Its `step` gives the next state, and an info whose `failure` is a `Failure`.

    Examples:
        >>> sampler = manifold.nuts(lambda x: 2 * x[2], lambda x: x @ x - 1, step_size=0.4)
        >>> state, info = jax.jit(sampler.step)(jax.random.key(0), sampler.init(jnp.ones(3)))
        >>> bool(jnp.isclose(state.position @ state.position, 1))
        True
    """
    return _algorithm(NoUTurn(max_tree_depth), logdensity_fn, constraint_fn, step_size)


def hmc(
    logdensity_fn: ArrayFn,
    constraint_fn: ArrayFn,
    step_size: float,
    *,
    trajectory_length: float = Hamiltonian.trajectory_length,
) -> SamplingAlgorithm:
    """Static HMC with a jittered length, on the same target as `nuts`.

    Args:
        logdensity_fn: the log of prior times likelihood, of a vector x.
        constraint_fn: the rows, which must be zero. It may return any shape.
        step_size: the length of a step. It is not adapted.
        trajectory_length: its mean.

    Returns:
        The algorithm, as for `nuts`.

    Examples:
        >>> sampler = manifold.hmc(lambda x: 2 * x[2], lambda x: x @ x - 1, step_size=0.4)
        >>> state, info = jax.jit(sampler.step)(jax.random.key(0), sampler.init(jnp.ones(3)))
        >>> bool(jnp.isclose(state.position @ state.position, 1))
        True
    """
    return _algorithm(Hamiltonian(trajectory_length), logdensity_fn, constraint_fn, step_size)


def random_walk(
    logdensity_fn: ArrayFn, constraint_fn: ArrayFn, step_size: float
) -> SamplingAlgorithm:
    """A tangent random walk, on the same target as `nuts`.

    Args:
        logdensity_fn: the log of prior times likelihood, of a vector x.
        constraint_fn: the rows, which must be zero. It may return any shape.
        step_size: the length of a step. It is not adapted.

    Returns:
        The algorithm, as for `nuts`.

    Examples:
        >>> sampler = manifold.random_walk(lambda x: 2 * x[2], lambda x: x @ x - 1, step_size=0.4)
        >>> state, info = jax.jit(sampler.step)(jax.random.key(0), sampler.init(jnp.ones(3)))
        >>> bool(jnp.isclose(state.position @ state.position, 1))
        True
    """
    return _algorithm(RandomWalk(), logdensity_fn, constraint_fn, step_size)


def atlas_hmc(
    logdensity_fn: ArrayFn,
    constraint_fn: ArrayFn,
    step_size: float,
    starts: Array,
    *,
    num_jumps: int = 31,
) -> SamplingAlgorithm:
    """A move of `hmc`, and then jumps through charts, which are fitted here and now.

    Both functions must allow `vmap`.

    Args:
        logdensity_fn: the log of prior times likelihood, of a vector x.
        constraint_fn: the rows, which must be zero. It may return any shape.
        step_size: the length of a step. It is not adapted.
        starts: a row near each branch that is to be weighed, and at most 32.
        num_jumps: how many follow each move.

    Returns:
        The algorithm. The info of a step is the pair of the move's and the batch of jumps,
        whose `points.position[path]` are all draws.

    Raises:
        ConstraintError: if a start does not lead to the surface.

    Examples:
        >>> starts = jnp.array([[1.0, 0.0], [-1.0, 0.0]])
        >>> hyperbola = lambda x: x[0] ** 2 - x[1] ** 2 - 1
        >>> sampler = manifold.atlas_hmc(lambda x: -x @ x / 2, hyperbola, 0.4, starts)
        >>> point = sampler.init(starts[0])
        >>> point, (info, batch) = jax.jit(sampler.step)(jax.random.key(0), point)
        >>> batch.points.position[batch.path].shape
        (32, 2)
    """
    require_counts(num_jumps=num_jumps)
    local, starts = hmc(logdensity_fn, constraint_fn, step_size), jnp.atleast_2d(starts)
    if len(starts) > MAX_CHARTS:
        raise ConstraintError(f"There are {len(starts)} `starts`, and the limit is {MAX_CHARTS}.")
    seeds = np.asarray(jax.lax.map(local.init, starts).position)
    if len(lost := np.flatnonzero(np.isnan(seeds[:, 0]))):
        raise ConstraintError(f"No point of the surface was found from `starts` {lost.tolist()}.")
    surface = plain_surface(logdensity_fn, constraint_fn, jnp.asarray(seeds[0]))
    fit = Fitter(is_batched=True).fit(
        jax.random.key(0), surface, list(map(Mode, seeds)), may_give_up=False
    )
    atlas = jax.device_put(fit.atlas)

    def step(rng_key: Array, state: Point) -> tuple[Point, tuple[Info, JumpBatch]]:
        local_key, key = jax.random.split(rng_key)
        point, info = local.step(local_key, state)
        batch = jump(key, atlas, surface, point, 1 + num_jumps, is_batched=True)
        return surface.point(batch.points.position[batch.path[-1]]), (info, batch)

    return blackjax().base.SamplingAlgorithm(local.init, full_precision(step))


def plain_surface(logdensity_fn: ArrayFn, constraint_fn: ArrayFn, like: Array) -> Surface:
    """The surface of hard rows alone, at unit scale."""
    no_noise = jnp.zeros(0, like.dtype)
    num_rows = jax.eval_shape(constraint_fn, like).size
    return Surface(
        potential_fn=jax.tree_util.Partial(lambda x, eta: (-logdensity_fn(x), no_noise)),
        rows_fn=jax.tree_util.Partial(lambda x: (jnp.ravel(constraint_fn(x)), no_noise)),
        scale=jnp.ones_like(like),
        rounding=jnp.zeros(num_rows, like.dtype),
        layout=DenseLayout(num_rows, len(like)),
    )


def _algorithm(
    transition: Transition, logdensity_fn: ArrayFn, constraint_fn: ArrayFn, step_size: float
) -> SamplingAlgorithm:
    def init(position: Array, rng_key: Array | None = None) -> Point:
        position = jnp.asarray(position, float)
        surface = plain_surface(logdensity_fn, constraint_fn, position)
        return reproject(surface, position, with_force=transition.with_force)

    def step(rng_key: Array, state: Point) -> tuple[Point, Info]:
        surface = plain_surface(logdensity_fn, constraint_fn, state.position)
        tuning = Tuning(jnp.asarray(step_size, state.position.dtype))
        return transition(rng_key, surface, state, tuning)

    return blackjax().base.SamplingAlgorithm(full_precision(init), full_precision(step))
