"""Each reading's density given the others, from the proposals of `integral.py`.

Without a reading only its own group's integral changes. The group's roots serve again, with that
reading's density divided out. If they were solved from that very reading, the prior serves instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from scipy import special

from numpyro_coarea._util.compiling import shared_jit
from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea._util.trees import joined
from numpyro_coarea._util.weights import effective_count
from numpyro_coarea.manifold.jacobian.dependence import dependence
from numpyro_coarea.manifold.roots import integral
from numpyro_coarea.manifold.roots.groups import Groups, pick, roots, with_own_terms
from numpyro_coarea.manifold.surface import AnyArray

_MAX_ROUNDING = 0.01  # nats
_NUM_BROAD = 32  # draws, for a group that has lost its only row


class LeftOut(NamedTuple):
    log_densities: np.ndarray
    standard_error: float  # of their sum
    effective_sizes: np.ndarray  # zero where that cannot be found in this way


class _Readings(NamedTuple):
    log_densities: Callable
    owners: AnyArray  # the only group that each depends on, or else the number of groups
    is_solved: AnyArray
    centre: AnyArray  # of the groups' latents under the prior
    spread: AnyArray


def left_out(
    key: Array,
    groups: Groups,
    draws: np.ndarray,
    is_shared: np.ndarray,
    log_densities: Callable,
    rows: np.ndarray,
    prior: np.ndarray,
    effort: integral.Effort,
    advance: Callable[[int], object],
) -> LeftOut:
    """`log_densities` are the readings', of the values: zero for a hard one.

    `rows` are their places in `rows_fn`, or −1. `prior` holds each value's centre and spread.
    """
    size, own = len(groups), np.hstack([groups.solved, groups.free])
    group_of = np.full(draws.shape[1] + 1, size)
    group_of[own] = np.arange(size)[:, None]
    owners, links = np.full(len(rows), size), dependence(log_densities, draws[0])
    for index in range(len(rows)) if links is not None else ():
        touched = set(group_of[links[[index]].indices]) - {size}  # type: ignore[index]
        owners[index] = touched.pop() if len(touched) == 1 else size
    reading, group, _ = np.nonzero(rows[:, None, None] == groups.rows)
    owners[reading], is_solved = group, np.isin(np.arange(len(rows)), reading)
    centre, spread = np.pad(prior, ((0, 0), (0, 1)), constant_values=1)[:, own].astype(draws.dtype)
    readings = _Readings(log_densities, owners, is_solved, centre, spread)

    sets, count = np.zeros(effort.num_sets), effort.num_weights
    values, log_proposal = integral.with_shared_drawn(key, draws, is_shared, prior, count)
    parts = []
    for turn, batch in enumerate(np.split(values[-count:], count // integral.BATCH)):
        parts.append(np.asarray(shared_jit(_log_weights)(key, turn, groups, readings, sets, batch)))
        advance(len(batch))
    logs = np.concatenate(parts).astype(float) - log_proposal[-count:, None]
    totals = special.logsumexp(logs, axis=0)
    shares = np.nan_to_num(np.exp(logs - totals))
    sizes = np.array([effective_count(each) for each in shares.T[1:]])
    sizes[reading[np.sum(groups.solved[group] < draws.shape[1], axis=1) > 1]] = 0
    influence = len(rows) * shares[:, 0] - shares[:, 1:].sum(axis=1)
    return LeftOut(totals[0] - totals[1:], float(np.linalg.norm(influence)), sizes)


def _log_weights(
    key: Array, turn: Array, groups: Groups, readings: _Readings, sets: Array, batch: Array
) -> Array:
    """For each of the values, a weight with every reading, and then one without each."""
    size, shape = len(groups), groups.centre.shape
    each_group, each_reading = np.arange(size), jnp.arange(len(readings.owners))

    def weigh(inputs: tuple[Array, Array]) -> Array:
        key, values = inputs
        count = (len(sets) + _NUM_BROAD + 1) * groups.centre.size
        uniforms = normals_and_uniforms(key, 0, count, values.dtype)[1].reshape(-1, *shape)
        fresh, broad, (picks,) = jnp.split(uniforms, [len(sets), len(sets) + _NUM_BROAD])
        found = roots(groups, values, groups.drawn(fresh), groups.starts[: groups.num_known])
        # Student's t with two degrees of freedom, whose tails outlast most priors'.
        t = (2 * broad - 1) / jnp.sqrt(2 * broad * (1 - broad))
        inverse = 1.5 * jnp.log(2 + t**2) + jnp.log(readings.spread)
        inverse = jnp.where(joined(groups.solved, groups.free) < len(values), inverse, 0)
        spread = found._replace(
            own=(readings.centre + readings.spread * t)[None],
            log_weights=inverse.sum(axis=-1)[None],
        )
        own, weights = (
            jnp.concatenate([lax.collapse(a, 0, 2), b[0]])
            for a, b in (
                (found.own, spread.own),
                (
                    with_own_terms(groups, values, found) - float(np.log(len(sets))),
                    with_own_terms(groups, values, spread) - float(np.log(_NUM_BROAD)),
                ),
            )
        )
        is_broad = (np.arange(len(own)) >= len(own) - _NUM_BROAD)[:, None]
        usual = jnp.where(is_broad, -jnp.inf, weights)
        chosen, masses = own[pick(usual, picks[:, 0]), each_group], logsumexp(usual, axis=0)

        def ties(own: Array) -> Array:
            terms = groups.terms.terms_fn(groups.with_own(values, own))
            return jnp.sum(jnp.where(groups.sole_owners < size, 0, terms))

        def densities(own: Array) -> Array:
            return readings.log_densities(groups.with_own(values, own))

        owners = readings.owners
        removed = jax.vmap(densities)(own)
        is_tried = jnp.append(lax.collapse(found.log_weights, 0, 2), spread.log_weights[0], 0)
        is_tried = jnp.isfinite(is_tried)[:, owners] & (is_broad == readings.is_solved)
        without = weights[:, owners] - removed
        # Where a reading all but rules a root out, rounding leaves nothing of its other terms.
        error = 4 * jnp.finfo(values.dtype).eps * jnp.abs(removed)
        is_lost = is_tried & (error > _MAX_ROUNDING) & (owners < size)
        most = jnp.where(is_lost, jnp.nan_to_num(without + error, nan=jnp.inf), -jnp.inf).max(
            axis=0
        )
        without = jnp.where(is_tried & ~is_lost & ~jnp.isnan(without), without, -jnp.inf)
        is_unknown = most > logsumexp(without, axis=0) + float(np.log(_MAX_ROUNDING)) - 3
        others = own[pick(without, picks[owners, 0]), owners]

        def tied_without(index: Array) -> Array:
            return ties(chosen.at[owners[index]].set(others[index], mode="drop"))

        is_other = owners[:, None] != each_group
        rest = jnp.sum(jnp.where(is_other, masses, 0), axis=1) + jax.vmap(tied_without)(
            each_reading
        )
        rest += jnp.where(owners < size, logsumexp(without, axis=0), -densities(chosen))
        both = jnp.append(masses.sum() + ties(chosen), rest)
        both = jnp.where(jnp.isfinite(both), both, -jnp.inf)
        return jnp.where(jnp.append(False, is_unknown), jnp.nan, both)

    return lax.map(weigh, (jax.random.split(jax.random.fold_in(key, turn), len(batch)), batch))
