"""Whether linear rows leave room within linear bounds, by a few linear programs. NumPy only.

Rows and walls are affine maps with the constant in the last column. A row is zero, and a wall is
at least zero. A solver sees only so many digits, so each program is posed around the latest point,
at the size of what is still undecided. A verdict rests on the dual solution alone, which weighs the
maps so that their slopes cancel: what is left of the constants is the room that they share.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.manifold.polytope.units import Balanced, groups_of

_EPS = float(np.finfo(float).eps)
# In units of a program's size: what it cannot see, the room that it asks for, and its horizon.
_UNSEEN, _ROOM, _HORIZON = 1e-9, 1e-4, 1e4
_BLUR = 1e3 * _EPS  # of the dual's weights
_MAX_LEVELS, _MAX_REPAIRS = 16, 8
_ROUNDED_DATA = 1e-5  # of rows that repeat each other


class Interior(NamedTuple):
    point: np.ndarray | None  # inside the walls, but on the pinned ones. None if none was found
    units: np.ndarray  # in which the coordinates are of one size
    pinned: np.ndarray  # walls that every solution lies on
    conflict: tuple[np.ndarray, np.ndarray] | None = None  # rows and walls that cannot all hold


def find_interior(
    rows: sparse.csr_array, walls: sparse.csr_array, eps: float, spreads: np.ndarray | None = None
) -> Interior:
    """`eps` is the constants' precision. `spreads` are the coordinates' sizes, or NaN."""
    search = _Search(rows, walls, eps, spreads)
    with set_up_bar("finding pinned latents") as bar:
        for _ in range(_MAX_LEVELS):
            if not search.repair():
                break
            if not (is_tight := search.tight_walls()).any():
                return search.result(search.point)
            search.open(is_tight)
            search.sizes *= _ROOM
            bar.update()
    return search.result(None)


def solve(
    costs: np.ndarray, slopes: Any, values: np.ndarray, is_wall: np.ndarray, bounds: Any
) -> tuple[np.ndarray, np.ndarray] | None:
    """The cheapest x at which the maps slopes·x + values hold, and their weights in the dual."""
    walls, rows = (-sparse.csr_array(slopes)[np.flatnonzero(each)] for each in (is_wall, ~is_wall))
    options = dict.fromkeys(("primal_feasibility_tolerance", "dual_feasibility_tolerance"), _UNSEEN)
    result = linprog(costs, walls, values[is_wall], rows, values[~is_wall], bounds, options=options)
    if not result.success:
        return None
    weights = np.zeros(len(values))
    weights[is_wall], weights[~is_wall] = -result.ineqlin.marginals, -result.eqlin.marginals
    return result.x, weights


class _Search:
    """A point, and a size for each group of maps, which shrinks while any wall is undecided."""

    def __init__(
        self, rows: sparse.csr_array, walls: sparse.csr_array, eps: float, spreads: Any
    ) -> None:
        spreads = np.full(rows.shape[1] - 1, np.nan) if spreads is None else spreads
        self.maps = maps = Balanced.of(sparse.vstack([rows, walls], format="csr"), spreads)
        self.eps, self.num_rows = eps, rows.shape[0]
        self.is_wall = np.arange(len(maps.constants)) >= self.num_rows
        self.is_pinned = np.zeros_like(self.is_wall)
        self.point, self.constants = np.zeros(len(spreads)), maps.constants.copy()
        self.conflict: np.ndarray | None = None
        misses = maps.by_group(np.fmax, self._misses(maps.constants), np.array(np.nan))
        nearest = np.nan_to_num(maps.by_group(np.fmin, maps.constants, spreads), nan=1)
        self.sizes = np.where(misses > 0, misses, nearest)
        self.units = maps.units * self.sizes[maps.column_groups]

    def result(self, point: np.ndarray | None) -> Interior:
        units, pinned = self.units, np.flatnonzero(self.is_pinned[self.num_rows :])
        if self.conflict is not None:
            rows, walls = map(np.flatnonzero, np.split(self.conflict, [self.num_rows]))
            return Interior(None, units, pinned, (rows, walls))
        return Interior(None if point is None else self.maps.units * point, units, pinned)

    def repair(self) -> bool:
        """Move to where every map holds, but for its rounding. False if that cannot be done."""
        for _ in range(_MAX_REPAIRS):
            misses = self._misses(values := self._values())
            misses[np.abs(misses) < _UNSEEN * self.sizes[self.maps.groups]] = 0
            if not misses.any():
                return True
            sizes = self.maps.by_group(np.fmax, misses, np.array(np.nan))
            # A solver goes to a corner, so it may first have only half of each wall's room.
            for given in (np.where(self.is_wall & (values > 0), values / 2, values), values):
                if (found := self._program(given, sizes, np.sign(misses), 1, None)) is None:
                    return False
                move, left, weights = found
                if not left.any():
                    break
            self.point += move
            if left.any() and not self._forgive(np.sign(misses) * left, weights):
                return False
        return False

    def tight_walls(self) -> np.ndarray:
        is_tight = self._values() < _ROOM / 4 * self.sizes[self.maps.groups]
        return is_tight & self.is_wall & ~self.is_pinned

    def open(self, is_tight: np.ndarray) -> None:
        """Ask for a little room at all these walls at once. Pin those that can have none."""
        values, groups = self._values(), self.maps.groups
        sizes = np.where(np.isin(np.arange(len(self.sizes)), groups[is_tight]), self.sizes, np.nan)
        found = self._program(values - self._misses(values), sizes, 1.0 * is_tight, -1, _ROOM)
        if found is None:
            return
        move, rooms, weights = found
        is_shut = is_tight & (rooms < _ROOM / 2 * sizes[groups]) & (weights > 0)
        self.is_pinned |= is_shut & (np.abs(self._shared_rooms(weights)[0]) <= 1)
        # Half-way at most, so that no wall loses all the room that it had.
        change, is_far = self.maps.slopes @ move, self.is_wall & (values > _HORIZON * sizes[groups])
        overshoots = self.maps.by_group(
            np.fmax, np.minimum(change, 0) / np.where(is_far, values, np.inf), np.array(np.nan)
        )
        self.point += move / (2 * np.fmax(1, overshoots[self.maps.column_groups]))

    def _program(
        self, values: np.ndarray, sizes: np.ndarray, signs: np.ndarray, cost: int, most: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """A move, amounts up to `most` that come off the signed maps at a cost, and the dual.

        Groups whose size is NaN stay as they are, and walls beyond the horizon are left out.
        """
        units, count = sizes[self.maps.groups], len(self.point)
        used = np.flatnonzero(np.isfinite(units) & ~(self.is_wall & (values > _HORIZON * units)))
        signed = np.flatnonzero(signs)
        slopes = sparse.hstack([self.maps.slopes, -sparse.diags_array(signs).tocsc()[:, signed]])
        bounds = [(None, None)] * count + [(0, most)] * len(signed)
        costs = np.repeat([0.0, cost], [count, len(signed)])
        found = solve(
            costs, slopes.tocsr()[used], (values / units)[used], self.is_wall[used], bounds
        )
        if found is None:
            return None
        amounts, weights = np.zeros((2, len(values)))
        amounts[signed], weights[used] = np.maximum(found[0][count:], 0) * units[signed], found[1]
        weights[np.abs(weights) < _BLUR * np.abs(weights).max(initial=0)] = 0
        return np.nan_to_num(found[0][:count] * sizes[self.maps.column_groups]), amounts, weights

    def _forgive(self, misses: np.ndarray, weights: np.ndarray) -> bool:
        """Take misses that no move can remove off the constants, if they are only rounding."""
        rooms, labels = self._shared_rooms(weights)
        has_wall = np.isin(labels, labels[self.is_wall & (weights > 0)])
        if (is_conflict := (rooms < -1) & has_wall).any():
            self.conflict = (labels == labels[is_conflict][0]) & (weights != 0)
            return False
        if np.any(rooms < -max(1, _ROUNDED_DATA / self.eps)):
            return False  # the rows contradict each other
        self.constants -= np.where(rooms < 0, misses, 0)
        return True

    def _shared_rooms(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each map, the room of all that the dual ties to it, over its rounding; and a label.

        It is NaN if their slopes do not cancel, as when the solver has overlooked a small one.
        """
        terms = sparse.csr_array(sparse.diags_array(weights) @ self.maps.slopes)
        labels, column_labels = groups_of(terms)
        values = weights * self._values()
        rounding = 32 * np.abs(weights) * (self.eps * np.abs(self.constants) + self._noise())
        rounding += _BLUR * np.abs(values) + np.finfo(float).tiny
        rooms = np.bincount(labels, values)[labels] / np.bincount(labels, rounding)[labels]
        is_left = np.abs(terms.sum(axis=0)) > 1e-6 * abs(terms).sum(axis=0)
        return np.where(np.isin(labels, column_labels[is_left]), np.nan, rooms), labels

    def _values(self) -> np.ndarray:
        values = self.maps.slopes @ self.point + self.constants
        return np.where(np.abs(values) > 4 * self._noise(), values, 0)

    def _noise(self) -> np.ndarray:
        return _EPS * (abs(self.maps.slopes) @ np.abs(self.point))

    def _misses(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_wall, np.minimum(values, 0), values)
