"""Groups of a few latents, each with the rows that pin them, and the roots of those rows.

A group's coordinates are its readings' standard errors and its free latents. Given those, and all
other latents, its rows are as many equations as it has solved latents.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from numpyro_coarea._util.trees import joined
from numpyro_coarea.manifold.surface import AnyArray

_MAX_STEPS, _LEAST_SHARE = 16, 1 / 40
_SAME = 10  # tolerances


@register_dataclass
@dataclass(frozen=True)
class Terms:
    """A posterior as exp(Σ terms)·δ(hard rows), over a vector of values.

    Attributes:
        values_fn: from the latents to the values.
        rows_fn: the hard rows, and then each reading's error in units of its noise.
        terms_fn: the terms. The first are the log priors of the `followers`, one each.
        follow_fn: (key, values, mask) to values, with the marked followers drawn from their priors.
        latents_fn: (key, values) to latents. It draws those on which no term depends.
    """

    values_fn: Callable
    rows_fn: Callable
    terms_fn: Callable
    follow_fn: Callable
    latents_fn: Callable
    followers: AnyArray


@register_dataclass
@dataclass(frozen=True)
class Groups:
    """G groups, padded to k rows and f free latents with indices that are out of range.

    Attributes:
        solved, free, rows: (G, k), (G, f) and (G, k).
        is_drawn: (G, k + f), the coordinates that are neither hard rows nor padding.
        centre, width: of the logistic law from which those are drawn afresh.
        units, slopes: (G, k), lengths of the solved latents, and the rows' change over them.
        starts: of solves, by start and group. The first `num_known` reach the roots met so far.
        members, owners: for each colour, the group of each value and of each term, or else G.
            Groups of one colour share no term, and so move side by side.
        sole_owners: for each term, the only group that it depends on, or else G.
    """

    terms: Terms
    solved: AnyArray
    free: AnyArray
    rows: AnyArray
    is_drawn: AnyArray
    centre: AnyArray
    width: AnyArray
    units: AnyArray
    slopes: AnyArray
    starts: AnyArray
    members: AnyArray
    owners: AnyArray
    sole_owners: AnyArray
    num_known: int = field(default=0, metadata={"static": True})
    has_followers: bool = field(default=False, metadata={"static": True})
    is_forward: bool = field(default=True, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.solved)

    def coordinates(self, values: Array) -> Array:
        both = joined(_taken(self.terms.rows_fn(values), self.rows), _taken(values, self.free))
        return jnp.where(self.is_drawn, both, 0)

    def drawn(self, uniforms: Array) -> Array:
        logits = jnp.log(uniforms) - jnp.log1p(-uniforms)
        return jnp.where(self.is_drawn, self.centre + self.width * logits, 0)

    def log_density(self, coordinates: Array) -> Array:
        size = jnp.abs(coordinates - self.centre) / self.width
        logs = -size - 2 * jnp.log(1 + jnp.exp(-size)) - jnp.log(self.width)
        return jnp.sum(jnp.where(self.is_drawn, logs, 0), axis=-1)

    def with_own(self, values: Array, own: Array) -> Array:
        """`own` has each group's solved latents, and then its free ones."""
        return values.at[joined(self.solved, self.free)].set(own, mode="drop")

    def by_group(self, terms: Array, owners: Array) -> Array:
        """The sums of their terms. NaN is as good as impossible."""
        sums = jnp.zeros(len(self), terms.dtype).at[owners].add(terms, mode="drop")
        return jnp.where(jnp.isfinite(sums), sums, -jnp.inf)


class Roots(NamedTuple):
    """By set of coordinates, start and group."""

    own: AnyArray  # the group's latents, along a further axis
    log_weights: AnyArray  # less the terms; −∞ unless this is the first start to reach a root
    first: AnyArray  # that start, or the number of starts if this one reached no root
    sign: AnyArray  # of the determinant
    present: AnyArray  # the first start to reach the root that the values are at, likewise


def roots(groups: Groups, values: Array, coordinates: Array, starts: Array) -> Roots:
    """All groups are solved side by side, since none has a latent in another's rows."""
    count, k = len(starts), groups.solved.shape[1]

    def at(coordinates: Array) -> Roots:
        # One more solve, from the values themselves, tells which root they are at.
        every = jnp.concatenate([starts, _taken(values, groups.solved)[None]])
        found = jax.vmap(lambda start: _solve(groups, values, coordinates, start))(every)
        gaps = jnp.abs(found.solved[:, None] - found.solved[:count])
        is_same = jnp.all(gaps <= _SAME * _tolerance(groups, found.solved[:count]), axis=-1)
        is_same &= found.sign[:, None] * found.sign[:count] > 0
        first = jnp.where(is_same, np.arange(count)[:, None], count).min(axis=1)
        weights = -found.log_det[:count] - groups.log_density(coordinates)
        is_first = (first[:count] == np.arange(count)[:, None]) & jnp.isfinite(weights)
        free = jnp.broadcast_to(coordinates[:, k:], (count, *groups.free.shape))
        own, weights = joined(found.solved[:count], free), jnp.where(is_first, weights, -jnp.inf)
        return Roots(own, weights, first[:count], found.sign[:count], first[count])

    return jax.vmap(at)(coordinates)


def with_own_terms(groups: Groups, values: Array, found: Roots) -> Array:
    """The roots' log weights, but for the terms that tie groups together."""

    def weigh(own: Array) -> Array:
        terms = groups.terms.terms_fn(groups.with_own(values, own))
        return groups.by_group(terms, groups.sole_owners)

    return found.log_weights + jax.vmap(jax.vmap(weigh))(found.own)


def pick(log_weights: Array, uniforms: Array) -> Array:
    """For each group, an index along the first axis."""
    totals = jnp.cumsum(jnp.exp(log_weights - log_weights.max(axis=0)), axis=0)
    return jnp.sum(totals < uniforms * totals[-1], axis=0)


class _Solved(NamedTuple):
    solved: Array
    log_det: Array
    sign: Array  # zero if there is no root


class _Newton(NamedTuple):
    solved: Array
    step: Array
    misfit: Array
    share: Array  # of the step, to try next
    determinant: Array
    turns: Array


def _solve(groups: Groups, values: Array, coordinates: Array, start: Array) -> _Solved:
    """Newton's method with backtracking. A group's result does not depend on the others'."""
    k, is_real = groups.solved.shape[1], groups.solved < len(values)

    def rows(solved: Array) -> Array:
        own = groups.with_own(values, joined(solved, coordinates[:, k:]))
        residual = _taken(groups.terms.rows_fn(own), groups.rows) - coordinates[:, :k]
        return jnp.where(is_real, residual, solved) / groups.slopes

    def is_done(state: _Newton) -> Array:
        return jnp.all(jnp.abs(state.step) <= _tolerance(groups, state.solved), axis=1)

    def is_open(state: _Newton) -> Array:
        return (state.turns == 0) | (~is_done(state) & (state.share > _LEAST_SHARE))

    def iterate(state: _Newton) -> _Newton:
        length = jnp.max(jnp.abs(state.step) / (groups.units + jnp.abs(state.solved) / 2), axis=1)
        trial = state.solved - (state.share / jnp.maximum(1, length / 2))[:, None] * state.step
        trial = jnp.where(jnp.isfinite(trial), trial, state.solved)
        residual, jacobian = _linearized(rows, trial, groups.is_forward)
        step, determinant = _eliminated(jacobian * groups.units[:, None], residual)
        misfit = jnp.sum(residual**2, axis=1)
        is_better = is_open(state) & (misfit < state.misfit) & jnp.isfinite(step.sum(axis=1))
        return _Newton(
            jnp.where(is_better[:, None], trial, state.solved),
            jnp.where(is_better[:, None], step * groups.units, state.step),
            jnp.where(is_better, misfit, state.misfit),
            jnp.where(is_better, jnp.minimum(1, 2 * state.share), state.share / 3),
            jnp.where(is_better, determinant, state.determinant),
            state.turns + 1,
        )

    ones = jnp.ones(len(groups), values.dtype)
    begin = _Newton(start, jnp.nan * start, jnp.inf * ones, ones, ones, jnp.int32(0))
    end = lax.while_loop(lambda s: is_open(s).any() & (s.turns < _MAX_STEPS), iterate, begin)
    log_det = jnp.log(jnp.abs(end.determinant)) + jnp.log(groups.slopes / groups.units).sum(axis=1)
    solved = jnp.where(is_done(end)[:, None], end.solved - end.step, end.solved)
    return _Solved(solved, log_det, jnp.where(is_done(end), jnp.sign(end.determinant), 0))


def _linearized(rows: Callable, solved: Array, is_forward: bool) -> tuple[Array, Array]:
    """The rows, and each group's block of their Jacobian, in as many passes as a block has rows."""
    k = solved.shape[1]
    directions = jnp.broadcast_to(jnp.eye(k, dtype=solved.dtype)[:, None], (k, *solved.shape))
    if is_forward:
        return jax.vmap(lambda v: jax.jvp(rows, (solved,), (v,)), out_axes=(None, 2))(directions)
    residual, pull_back = jax.vjp(rows, solved)
    return residual, jax.vmap(pull_back, out_axes=1)(directions)[0]


def _eliminated(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """Solutions and determinants by cofactors, which for so few rows fuse into one kernel."""
    k, known = vectors.shape[1], {}
    columns = [*(matrices[..., j] for j in range(k)), vectors]

    def minor(kept: tuple[int, ...]) -> Array | int:
        if kept and kept not in known:
            row = k - len(kept)
            known[kept] = sum(
                (-1) ** at * columns[j][:, row] * minor(kept[:at] + kept[at + 1 :])
                for at, j in enumerate(kept)
            )
        return known.get(kept, 1)

    determinant = jnp.asarray(minor(tuple(range(k))))
    others = (tuple(j for j in range(k + 1) if j != gone) for gone in range(k))
    solution = [(-1) ** (k - 1 - gone) * minor(kept) for gone, kept in enumerate(others)]
    return jnp.stack(solution, axis=1) / determinant[:, None], determinant


def _tolerance(groups: Groups, solved: Array) -> Array:
    """Of the last step, which is still taken, and leaves about its square."""
    eps = float(jnp.finfo(solved.dtype).eps)
    return max(1e-7, 200 * eps) * groups.units + 4 * eps * jnp.abs(solved)


def _taken(vector: Array, indices: AnyArray) -> Array:
    return jnp.pad(vector, (0, 1)).at[indices].get(mode="clip")
