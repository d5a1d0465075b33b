"""Groups from a model's terms and a few basins' bottoms, with starts that reach their roots."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse, stats

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.manifold.jacobian.dependence import dependence
from numpyro_coarea.manifold.jacobian.links import Links
from numpyro_coarea.manifold.jacobian.structure import coloured
from numpyro_coarea.manifold.roots import structure
from numpyro_coarea.manifold.roots.groups import Groups, Terms
from numpyro_coarea.manifold.roots.structure import Group
from numpyro_coarea.manifold.roots.trials import LOGISTIC, NUM_BASES, tried

_NUM_PROBES = 4
_MANY_BASINS, _MAX_CHARTED = 8, 512


class Fit(NamedTuple):
    """The first three are those of `Trials`."""

    groups: Groups
    num_roots: np.ndarray
    is_finished: bool
    solves_every_row: bool  # that is hard
    prior: np.ndarray  # each value's centre and spread
    pool: np.ndarray  # values from which to start solves


def fit(
    terms: Terms,
    num_hard: int,
    bottoms: np.ndarray,
    typical: np.ndarray,
    draws: np.ndarray,
    *,
    is_forward: bool,
) -> Fit | None:
    """None unless some group has several roots.

    `bottoms` are the values in each basin, and `typical` ones are on their sides, both from the
    deepest up. `draws` are of the prior.
    """
    pattern = dependence(terms.rows_fn, bottoms[0])
    if pattern is None:
        return None
    low, high = np.quantile(np.nan_to_num(draws), [0.1, 0.9], axis=0)
    # An improper prior's draws say nothing, and the data may lie far from a narrow one.
    reach = np.median(np.abs(typical - (low + high) / 2), axis=0) / 2
    spread = np.max([(high - low) / 2.56, stats.iqr(typical, axis=0, scale="normal"), reach], 0)
    spread = np.where(spread > 0, spread, 1).astype(bottoms.dtype)
    # Bottoms are drawn to folds, where slopes vanish and roots meet, so they cannot stand alone.
    bases = np.vstack([bottoms[:1], typical[len(typical) * np.arange(1, NUM_BASES) // NUM_BASES]])
    rng, met = np.random.default_rng(0), np.vstack([bases, bottoms[1:], typical])
    points = np.vstack([bases, _jittered(rng, bases, spread / 8)])
    rows, slopes = _precise_rows(terms, pattern, num_hard, points, spread, is_forward)
    found = structure.grouped(slopes, num_hard, bottoms.std(axis=0) / spread)
    used = [*range(num_hard), *(rows[row] for each in found for row in each.rows)]
    is_in_row = pattern[np.array(used, int)].sum(axis=0) > 0
    if not (found or len(bottoms) > _MANY_BASINS):
        return None
    if (links := dependence(terms.terms_fn, bottoms[0])) is None:
        return None
    may_follow = ~is_in_row[terms.followers]
    is_split, is_read = _are_split(bottoms, spread), links.sum(axis=0) > 0
    is_own_group = is_split & is_read & ~is_in_row
    is_own_group[terms.followers[links[: len(may_follow)] @ is_in_row]] = False
    found += [Group(free=[j]) for j in np.flatnonzero(is_own_group).tolist()]
    may_follow &= ~is_own_group[terms.followers]
    if len(found) == 1 and len(spread) <= _MAX_CHARTED and _is_cut(found[0], slopes):
        return None
    if not found or not (tables := structure.colouring(found, links, terms.followers, may_follow)):
        return None
    groups = _laid_out(terms, found, rows, num_hard, slopes, met, spread, tables)
    pool = _pool(rng, met, draws, spread)
    groups, num_roots, is_finished = tried(replace(groups, is_forward=is_forward), met, pool)
    num_roots = np.maximum(num_roots, [1 + is_split[each.free].any() for each in found])
    num_roots = np.append(
        num_roots, np.full(np.sum(is_split & ~is_read & ~is_in_row), 2)
    )  # drawn afresh
    if num_roots.max() < 2:
        return None
    is_complete = sum(row < num_hard for each in found for row in each.rows) == num_hard
    prior = np.array([(low + high) / 2, spread])
    return Fit(groups, num_roots, is_finished, is_complete, prior, pool)


def _precise_rows(
    terms: Terms,
    pattern: Links,
    num_hard: int,
    points: np.ndarray,
    spread: np.ndarray,
    is_forward: bool,
) -> tuple[np.ndarray, sparse.csr_array]:
    """The hard rows and precise readings, with their slopes in the latents that are not shared.

    Each is taken at the point where it is steepest.
    """

    def along(directions: np.ndarray) -> np.ndarray:
        measure = quick_jit(_pushed if is_forward else _differenced)
        moves = (directions * spread).astype(spread.dtype)
        found = np.array([measure(terms.rows_fn, points, move) for move in moves], float)
        return np.nan_to_num(found, posinf=0, neginf=0)

    probes = along(np.random.default_rng(0).normal(size=(_NUM_PROBES, len(spread))))
    sizes = np.sqrt(np.mean(probes**2, axis=0))
    # The probes are few, so this only sets aside what is plainly loose.
    is_precise = sizes.max(axis=0) > structure.PRECISE / 4
    rows = np.flatnonzero(is_precise | (np.arange(len(is_precise)) < num_hard))
    if not len(rows):
        return rows, sparse.csr_array((0, len(spread)))
    own = structure.without_shared(pattern[rows])
    colours, (row, column) = coloured(own), own.nonzero()
    passes = along(np.arange(colours.max() + 1)[:, None] == colours)[..., rows]
    steepest = np.abs(passes).max(axis=0).argmax(axis=0)
    entries = passes[colours[column], steepest[row], row]
    return rows, sparse.csr_array((entries, (row, column)), shape=own.shape)


def _is_cut(group: Group, slopes: sparse.csr_array) -> bool:
    """Whether it has left out precise rows or latents, as one in a PDE does. Charts do better."""
    is_precise = abs(slopes[:, group.solved]).sum(axis=1) > structure.PRECISE
    is_precise[group.rows] = True
    num_latents = len(np.unique(slopes[is_precise].indices))
    return is_precise.sum() > len(group.rows) + 1 or num_latents > len(group.solved + group.free)


def _are_split(bottoms: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The latents that many basins' bottoms put in two clusters, if they do so independently."""
    ordered, is_split = np.sort(bottoms, axis=0), np.zeros(len(spread), bool)
    if len(bottoms) <= _MANY_BASINS:
        return is_split
    gaps = np.diff(ordered, axis=0)
    is_split = gaps.max(axis=0) > np.maximum(spread / 4, np.ptp(ordered, axis=0) / 2)
    sides = bottoms > ordered[gaps.argmax(axis=0), np.arange(len(spread))]
    # One stray descent would split every latent, and all in the same way.
    return is_split & (len(np.unique(sides[:, is_split], axis=0)) > _MANY_BASINS)


def _laid_out(
    terms: Terms,
    found: list[Group],
    rows: np.ndarray,
    num_hard: int,
    slopes: sparse.csr_array,
    met: np.ndarray,
    spread: np.ndarray,
    tables: structure.Colouring,
) -> Groups:
    size, dtype, none = len(spread), spread.dtype, np.iinfo(np.int32).max

    def table(name: str, filler: int, least: int) -> np.ndarray:
        lists = [getattr(each, name) for each in found]
        width = max(least, *map(len, lists))
        return np.array([each + [filler] * (width - len(each)) for each in lists], np.int32)

    solved, free, own_rows = table("solved", size, 1), table("free", size, 0), table("rows", -1, 1)
    # Under a vague prior the roots tell more of the units.
    units = np.clip(np.abs(met).max(axis=0), 1e-4 * spread, spread)
    sizes = abs(slopes.multiply(units / spread)).max(axis=1).toarray().ravel()
    middle, range_ = np.append(np.median(met, axis=0), 0)[free], np.append(spread, 1)[free]
    is_own = np.isin(np.arange(size), [solved.ravel().tolist() + free.ravel().tolist()])
    return Groups(
        terms=terms,
        solved=solved,
        free=free,
        rows=np.append(rows, none)[own_rows].astype(np.int32),
        is_drawn=np.hstack([own_rows >= num_hard, free < size]),
        centre=np.hstack([np.zeros(solved.shape), middle]).astype(dtype),
        width=LOGISTIC * np.hstack([np.ones(solved.shape), range_]).astype(dtype),
        units=np.append(units, 1)[solved].astype(dtype),
        slopes=np.append(sizes, 1)[own_rows].astype(dtype),
        starts=None,
        **tables._asdict(),
        has_followers=bool(np.any((tables.members < len(found)) & ~is_own)),
    )


def _jittered(rng: np.random.Generator, points: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return (points + lengths * rng.normal(size=points.shape)).astype(points.dtype)


def _pool(
    rng: np.random.Generator, points: np.ndarray, draws: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """Light roots lie further out than the prior's draws, and a vague prior's are far from any."""
    draws = np.where(np.isfinite(draws), draws, points[0])
    centre, lengths = np.median(draws, axis=0), 2 ** rng.uniform(-5, 1, (len(draws), 1))
    near = _jittered(rng, np.resize(points, draws.shape), spread * lengths)
    kinds = draws, near, *(centre + factor * (rng.permutation(draws) - centre) for factor in (2, 3))
    return np.vstack([points[:16], *np.stack(kinds, axis=1)])


def _pushed(rows_fn: jax.tree_util.Partial, points: Array, move: Array) -> Array:
    return lax.map(lambda point: jax.jvp(rows_fn, (point,), (move,))[1], points)


def _differenced(rows_fn: jax.tree_util.Partial, points: Array, move: Array) -> Array:
    step = float(jnp.finfo(move.dtype).eps) ** (1 / 3)
    return lax.map(lambda x: rows_fn(x + step * move) - rows_fn(x - step * move), points) / (
        2 * step
    )
