"""Which latents and rows form groups, and which groups may move side by side. NumPy on patterns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_coarea.manifold.jacobian.links import Links
from numpyro_coarea.manifold.jacobian.structure import coloured

MAX_ROWS, _MAX_FREE = 4, 3  # of a group
PRECISE = 2.5  # a reading's change over the prior's spread, in units of its noise
_WIDE = 8  # latents in a reading that more likely ties groups than makes one
_SINGULAR = 1e-6
_MAX_ENTRIES = 20_000_000  # colours times terms


@dataclass(eq=False)
class Group:
    rows: list[int] = field(default_factory=list)
    solved: list[int] = field(default_factory=list)
    free: list[int] = field(default_factory=list)
    reduced: list[dict[int, float]] = field(default_factory=list)  # its rows, made triangular
    is_whole: bool = True  # False if a hard row could not join it


class Colouring(NamedTuple):
    """As `Groups` has them."""

    members: np.ndarray
    owners: np.ndarray
    sole_owners: np.ndarray


def without_shared(pattern: Links) -> Links:
    """A latent in more kinds of row than a group can have is shared by groups, and is fixed."""
    kinds = {row.tobytes(): i for i, row in enumerate(_entries(pattern.sorted_indices()))}
    is_own = pattern[list(kinds.values())].sum(axis=0) <= MAX_ROWS
    own = Links(pattern.multiply(is_own))
    own.eliminate_zeros()
    return own


def grouped(slopes: sparse.csr_array, num_hard: int, unrest: np.ndarray) -> list[Group]:
    """By Gaussian elimination, the most precise rows first, on `slopes` in units of the prior.

    `unrest` says how much each latent differs between basins. The calmest free ones are fixed.
    """
    rows = [
        dict(zip(at.tolist(), each.tolist(), strict=True))
        for at, each in zip(
            _entries(slopes), np.split(slopes.data, slopes.indptr[1:-1]), strict=True
        )
    ]
    sizes = [max(map(abs, row.values()), default=0) for row in rows]
    readings = sorted(range(num_hard, len(rows)), key=lambda i: (len(rows[i]) > _WIDE, -sizes[i]))
    group_of: dict[int, Group] = {}
    for index in [*range(num_hard), *readings]:
        row, is_hard = dict(rows[index]), index < num_hard
        parts = list(dict.fromkeys(group_of[j] for j in row if j in group_of))
        new = Group()
        for part in parts:
            new.rows, new.reduced = new.rows + part.rows, new.reduced + part.reduced
            new.solved, new.free = new.solved + part.solved, new.free + part.free
        new.is_whole = all(part.is_whole for part in parts) and len(new.rows) < MAX_ROWS
        latents = [*new.solved, *new.free, *(j for j in row if j not in group_of)]
        for pivot, other in zip(new.solved, new.reduced, strict=True) if new.is_whole else ():
            share = row.get(pivot, 0) / other[pivot]
            row |= {j: row.get(j, 0) - share * slope for j, slope in other.items()}
        pivot = max(row.keys() - new.solved, key=lambda j: abs(row[j]), default=-1)
        new.is_whole &= abs(row.get(pivot, 0)) > (_SINGULAR * sizes[index] if is_hard else PRECISE)
        if new.is_whole:
            new.rows, new.solved = [*new.rows, index], [*new.solved, pivot]
            new.reduced.append(row)
        if new.is_whole or is_hard:
            new.free = [j for j in latents if j not in new.solved]
            group_of |= dict.fromkeys(latents, new)
    groups = [each for each in dict.fromkeys(group_of.values()) if each.is_whole]
    for group in groups:
        group.free = sorted(group.free, key=lambda j: -unrest[j])[:_MAX_FREE]
    return groups


def colouring(
    groups: list[Group], terms: Links, followers: np.ndarray, may_follow: np.ndarray
) -> Colouring | None:
    """None if so many groups are tied to each other that a sweep would take too long.

    The first `terms` are the priors of the `followers`, of which only some `may_follow`.
    """
    size, width = len(groups), terms.shape[1]
    places = np.array([(j, g) for g, each in enumerate(groups) for j in each.solved + each.free]).T
    own = Links((np.ones(places.shape[1], bool), tuple(places)), shape=(width, size))
    (kept,) = np.nonzero(may_follow)
    parents = (
        Links((may_follow[kept], (followers[kept], kept)), shape=(width, terms.shape[0])) @ terms
    )
    moved = own
    while (further := moved + parents @ moved).nnz > moved.nnz:
        moved = further
    touched, sole = terms @ moved, terms @ own
    colours = coloured(touched)
    if (count := colours.max() + 1) * max(terms.shape) > _MAX_ENTRIES:
        return None

    def by_colour(links: Links) -> np.ndarray:
        table, (index, group) = np.full((count, links.shape[0]), size, np.int32), links.nonzero()
        table[colours[group], index] = group
        return table

    sole_owners = np.where(sole.sum(axis=1) == 1, sole @ np.arange(size), size).astype(np.int32)
    return Colouring(by_colour(moved), by_colour(touched), sole_owners)


def _entries(pattern: sparse.csr_array) -> list[np.ndarray]:
    return np.split(pattern.indices, pattern.indptr[1:-1])
