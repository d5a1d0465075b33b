"""How far linear rows and walls let a coordinate go: so far, or without end. NumPy only."""

import numpy as np
from scipy import sparse

from numpyro_coarea.manifold.polytope.interior import Interior, find_interior, solve
from numpyro_coarea.manifold.polytope.span import row_lengths

_DIGITS = 1e6  # the most that one program's constants may exceed its unit
_MAX_DENSE = 2048  # coordinates
# A direction is free only if no rounding could have hidden what confines it.
_NOTHING, _SOMETHING = 1e-13, 1e-8


def reach(
    rows: sparse.csr_array, walls: sparse.csr_array, interior: Interior, wall: int, horizon: float
) -> float:
    """No solution is nearer to this wall than the interior point, by more than the result.

    Only the walls within the horizon count. Both are in the interior's units.
    """
    slopes = sparse.vstack([rows, walls], format="csr")[:, :-1] @ sparse.diags_array(interior.units)
    slopes = sparse.csr_array(sparse.diags_array(1 / row_lengths(slopes)) @ slopes)
    rooms = np.append(np.zeros(rows.shape[0]), distances(walls, interior))
    used, own = np.flatnonzero(rooms < horizon), slopes[[rows.shape[0] + wall]].toarray()[0]
    unit = max(1, rooms[used].max(initial=0) / _DIGITS)
    found = solve(own, slopes[used], rooms[used] / unit, used >= rows.shape[0], (None, None))
    return np.inf if found is None else unit * (1 - own @ found[0])


def distances(walls: sparse.csr_array, interior: Interior) -> np.ndarray:
    """From the interior point to each wall, in its units."""
    assert interior.point is not None
    lengths = row_lengths(walls[:, :-1] @ sparse.diags_array(interior.units))
    return np.maximum(walls @ np.append(interior.point, 1), 0) / lengths


def endless(rows: sparse.csr_array, walls: sparse.csr_array) -> np.ndarray:
    """The coordinates that some ray moves, on which no row changes and no wall comes nearer.

    These are slopes alone. There are none if that cannot be decided.
    """
    is_open = np.ones(rows.shape[1], bool)
    while (
        is_last := (rows != 0) @ is_open.astype(int) == 1
    ).any():  # a row left with one, holds it
        is_open[rows[np.flatnonzero(is_last)].nonzero()[1]] = False
    if not 0 < len(columns := np.flatnonzero(is_open)) <= _MAX_DENSE:
        return columns[:0]
    rows, walls = (_with_zero_constants(each[:, columns]) for each in (rows, walls))
    point, units, pinned, _ = find_interior(rows, walls, float(np.finfo(float).eps))
    active = sparse.vstack([rows, walls[pinned]], format="csr")[:, :-1] @ sparse.diags_array(units)
    unit_rows = active.toarray() / row_lengths(active)[:, None]
    _, values, right = np.linalg.svd(unit_rows, full_matrices=len(unit_rows) < len(columns))
    values = values[values > _NOTHING * values.max(initial=0)]
    weakest = values[-1] / values[0] if len(values) else 1
    if point is None or weakest < _SOMETHING:
        return columns[:0]
    return columns[np.linalg.norm(right[len(values) :], axis=0) > _NOTHING / weakest]


def _with_zero_constants(slopes: sparse.csr_array) -> sparse.csr_array:
    return sparse.hstack([slopes, sparse.csr_array((slopes.shape[0], 1))], format="csr")
