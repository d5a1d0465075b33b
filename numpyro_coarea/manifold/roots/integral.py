"""The integral of the target, one group at a time.

Given the other latents, each group's integral is the mean weight of its roots at fresh coordinates.
Their product, times the terms that tie groups together at roots picked by weight, estimates the
whole. Draws of the posterior get the same weights, for the bridge of `atlas/integral.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from scipy import stats

from numpyro_coarea._util.compiling import shared_jit
from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea._util.weights import effective_count, pareto_smoothed
from numpyro_coarea.manifold.atlas.integral import NUM_CHAINS, Integral, bridge
from numpyro_coarea.manifold.roots.groups import Groups, pick, roots, with_own_terms
from numpyro_coarea.manifold.roots.trials import SMALL_SHARE

BATCH, _NUM_DRAWS = 16 * NUM_CHAINS, 32 * NUM_CHAINS
_FAR_SHARE = 0.15
_FREEDOM = 10  # of the Student t from which the other latents are drawn


class Effort(NamedTuple):
    num_sets: int  # of coordinates, in each weight
    num_weights: int


def integrate(
    key: Array,
    groups: Groups,
    draws: np.ndarray,
    is_shared: np.ndarray,
    prior: np.ndarray,
    effort: Effort,
    advance: Callable[[int], object],
) -> Integral:
    """`draws` are values from the posterior, in order. Those that are `is_shared` are in no group.

    `prior` holds each value's centre and spread.
    """
    sets, count = np.zeros(effort.num_sets), effort.num_weights
    values, log_densities = with_shared_drawn(key, draws, is_shared, prior, count)
    is_draw, parts = np.arange(len(values)) < _NUM_DRAWS, []
    for turn, batch in enumerate(np.split(values, len(values) // BATCH)):
        inputs = groups, sets, batch, is_draw[turn * BATCH]
        parts.append(np.asarray(shared_jit(_log_weights)(key, turn, *inputs), float))
        advance(BATCH * (not is_draw[turn * BATCH]))
    log_weights = np.concatenate(parts) - log_densities
    offered, own = (log_weights[each].reshape(NUM_CHAINS, -1) for each in (~is_draw, is_draw))
    if not (np.isfinite(offered).any() and np.isfinite(own).any()):
        return Integral(np.nan, np.inf, 0.0, np.inf, 1.0, 0.0)
    log_value, error = bridge(offered, own)
    return Integral(
        log_value=log_value,
        standard_error=float(np.hypot(error, len(groups) * SMALL_SHARE)),  # roots too light to find
        effective_size=effective_count(np.exp(offered - offered.max())),
        pareto_k=pareto_smoothed(offered[np.isfinite(offered)])[1],
        out_of_reach=float(np.mean(np.isinf(own))),
        at_edge=0.0,
    )


def first_effort(groups: Groups, num_proposals: int) -> Effort:
    """The groups' errors multiply, so many groups need many sets."""
    num_sets = int(np.clip(len(groups) // 8, 4, 64))
    return Effort(num_sets, BATCH * max(num_proposals // (num_sets * BATCH), 2))


def with_shared_drawn(
    key: Array, draws: np.ndarray, is_shared: np.ndarray, prior: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Some of the draws, and `count` more with fresh shared values. And their log density."""
    # A law that was fitted to the very draws that it is judged on would bias the bridge.
    fitted, others = np.array_split(draws, 2) if is_shared.any() else (draws, draws)
    spaced = others[np.linspace(0, len(others) - 1, _NUM_DRAWS, dtype=int)]
    values = np.resize(spaced, (_NUM_DRAWS + count, draws.shape[1]))
    if not is_shared.any():
        return values, np.zeros(len(values))
    shared, words = fitted[:, is_shared].astype(float), np.asarray(jax.random.key_data(key))
    mean, sd = shared.mean(axis=0), shared.std(axis=0) + np.finfo(draws.dtype).eps
    shape = 0.99 * np.cov(shared.T / sd[:, None]) + 0.01 * np.eye(len(sd))
    rng, (centre, spread) = np.random.default_rng(words), prior[:, is_shared]
    law = stats.multivariate_t(0 * mean, shape, _FREEDOM, seed=rng)
    near = mean + sd * law.rvs(count).reshape(count, -1)
    # Some come from the prior, in case the readings that are left out rule out a mode.
    far = centre + spread * rng.standard_t(_FREEDOM, near.shape)
    values[_NUM_DRAWS:, is_shared] = np.where(rng.uniform(size=(count, 1)) < _FAR_SHARE, far, near)
    shared = values[:, is_shared]
    return values, np.logaddexp(
        np.log1p(-_FAR_SHARE) + law.logpdf((shared - mean) / sd) - np.log(sd).sum(),
        np.log(_FAR_SHARE) + stats.t.logpdf(shared, _FREEDOM, centre, spread).sum(axis=1),
    )


def _log_weights(
    key: Array, turn: Array, groups: Groups, sets: Array, batch: Array, are_draws: Array
) -> Array:
    """A draw keeps its own coordinates and root. If no start reaches that, it weighs ∞."""
    size, shape = len(groups), (len(sets), *groups.centre.shape)
    starts = groups.starts[: groups.num_known]

    def weigh(inputs: tuple[Array, Array]) -> Array:
        key, values = inputs
        uniforms = normals_and_uniforms(key, 0, size + int(np.prod(shape)), values.dtype)[1]
        drawn = groups.drawn(uniforms[size:].reshape(shape))
        own = jnp.where(are_draws, groups.coordinates(values), drawn[0])
        found = roots(groups, values, drawn.at[0].set(own), starts)
        weights = lax.collapse(with_own_terms(groups, values, found), 0, 2)
        chosen = lax.collapse(found.own, 0, 2)[pick(weights, uniforms[:size]), np.arange(size)]
        terms = groups.terms.terms_fn(jnp.where(are_draws, values, groups.with_own(values, chosen)))
        total = jnp.sum(logsumexp(weights, axis=0) - float(np.log(len(sets))))
        total += jnp.sum(jnp.where(groups.sole_owners < size, 0, terms))
        total = jnp.where(jnp.isfinite(total), total, -jnp.inf)
        return jnp.where(are_draws & jnp.any(found.present[0] == len(starts)), jnp.inf, total)

    return lax.map(weigh, (jax.random.split(jax.random.fold_in(key, turn), len(batch)), batch))
