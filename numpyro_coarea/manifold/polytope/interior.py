"""Whether linear rows leave room within linear bounds, by linear programs. NumPy only.

Rows and walls are affine maps with the constant in the last column. A row is zero, and a wall is
at least zero. A verdict rests on the dual solution, whose terms cancel or not in any units.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from numpyro_coarea._util.progress import set_up_bar

_CLEARLY_INSIDE = 1e-6
_NO_WEIGHT = 1e-10
_EQUILIBRATIONS = 24


class Interior(NamedTuple):
    point: np.ndarray | None  # as far inside the walls as was asked, but on the pinned ones
    units: np.ndarray  # in which the coordinates are of one size
    pinned: np.ndarray  # walls that every solution lies on
    conflict: tuple[np.ndarray, np.ndarray] | None = None  # rows and walls that cannot all hold


def find_interior(rows: sparse.csr_array, walls: sparse.csr_array, eps: float) -> Interior:
    """Push away from all the walls at once. Those that push back are pinned, or in conflict."""
    both, units = _equilibrated(sparse.vstack([rows, walls], format="csr"))
    slopes, constants = both[:, :-1], both[:, [-1]].toarray().ravel()
    num_rows = rows.shape[0]
    is_wall = np.arange(len(constants)) >= num_rows
    is_open = is_wall.copy()
    with set_up_bar("finding pinned latents") as bar:
        while True:
            pinned = np.flatnonzero((is_wall & ~is_open)[num_rows:])
            if (solution := _push(slopes, constants, is_open)) is None:
                return Interior(None, units, pinned)  # the rows contradict each other
            point, room, weights = solution
            terms = weights * constants
            rounding = 32 * eps * np.abs(terms).sum()
            is_pushing = is_open & (weights > 0)
            if room > _CLEARLY_INSIDE or terms.sum() > rounding or not is_pushing.any():
                return Interior(units * point, units, pinned)
            if terms.sum() < -rounding:
                at_fault = map(np.flatnonzero, np.split(weights, [num_rows]))
                return Interior(None, units, pinned, tuple(at_fault))  # type: ignore[arg-type]
            is_open &= ~is_pushing
            bar.update(int(is_pushing.sum()))


def _push(
    slopes: sparse.csr_array, constants: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """The point, its least room up to one, and the weights under which the slopes cancel."""
    size = slopes.shape[1]
    program = sparse.hstack([-slopes, is_open[:, None].astype(float)], format="csr")
    result = linprog(
        np.append(np.zeros(size), -1),
        program[np.flatnonzero(is_open)],
        constants[is_open],
        program[np.flatnonzero(~is_open)],
        constants[~is_open],
        bounds=[(None, None)] * size + [(None, 1)],
    )
    if not result.success:
        return None
    weights = np.zeros(len(constants))
    weights[is_open], weights[~is_open] = -result.ineqlin.marginals, -result.eqlin.marginals
    return result.x[:-1], result.x[-1], np.where(np.abs(weights) > _NO_WEIGHT, weights, 0)


def _equilibrated(matrix: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """With each row's and column's largest entry near one (Ruiz), and the coordinates' units."""
    columns = np.ones(matrix.shape[1])
    for _ in range(_EQUILIBRATIONS):
        by_column, by_row = (abs(matrix).max(axis).toarray() for axis in (0, 1))
        by_column, by_row = (np.where(a > 0, a, 1) ** -0.5 for a in (by_column, by_row))
        matrix = sparse.diags_array(by_row) @ matrix @ sparse.diags_array(by_column)
        columns *= by_column
    return sparse.csr_array(matrix), columns[:-1] / columns[-1]
