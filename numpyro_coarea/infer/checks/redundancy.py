"""Which hard rows the others imply, from their Jacobians on and off the surface. NumPy only.

If the rows have one rank everywhere, they are a function of that many of them, and its derivative
is constant along the surface. So the rest can go without changing the law, though they must still
hold: the cosine of an angle says which of the two angles with its sine is meant.
"""

from itertools import compress

import numpy as np
from scipy.linalg import qr, svdvals

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.probes import Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray
from numpyro_coarea.model.table import SiteTable

_ROUNDED = 1e-5  # of a row's slope, as in a pose that was stored in float32
_UNLIKE, _TINY = 0.02, np.finfo(float).tiny
EFFECT = "The probability of each part therefore depends on which rows are kept."
KEEP_ONE = "Keep only rows that are independent, or give the site `noise`."


def may_lack_rank(is_dense: bool, start: Start, here: Reading) -> bool:
    eps = np.finfo(here.normal.dtype).eps
    limit = eps ** (-0.35 if is_dense else -0.7)
    is_regular = np.abs(here.normal).max() < limit and here.factor_error < eps**0.25
    return not (np.isfinite(start.potential) and is_regular)


def redundant_rows(
    table: SiteTable, here: Reading, elsewhere: AnyArray, rounding: AnyArray
) -> dict[int, float]:
    """Each with how far from zero it may be. `elsewhere` holds Jacobians off the surface."""
    jacobians = [here.entries[: table.num_hard], *elsewhere]
    usable = np.array([each for each in jacobians if np.isfinite(each).all()], float)
    if len(usable) < 2 or not np.isfinite(jacobians[0]).all():
        return {}  # dependence on the surface alone does not make a row redundant
    eps = np.finfo(here.residual.dtype).eps
    # Near the surface, since at a draw of the prior a slope may be larger by any factor.
    sizes, even = np.abs(usable[:2]).max(axis=(0, 2)), usable * _column_weights(usable, eps)
    dropped = _fixed_combinations(table, even, sizes, here.residual, rounding)
    left = np.delete(np.arange(table.num_hard), dropped)
    dropped += left[_functions_of_others(even[:, left], eps)].tolist()
    dropped = _always_implied(even, dropped, eps)
    return {row: float(30 * rounding[row] + 3 * eps**0.5 * sizes[row]) for row in sorted(dropped)}


def with_misfits(table: SiteTable, here: Reading, dropped: dict[int, float]) -> dict[int, float]:
    """The tolerances, plus what rounded data leave of each row once the kept ones are met."""
    jacobian, residual = (
        np.asarray(a[: table.num_hard], float) for a in (here.entries, here.residual)
    )
    rows, kept = list(dropped), np.delete(np.arange(table.num_hard), list(dropped))
    sizes = np.maximum(np.abs(jacobian[kept]).max(axis=1), np.finfo(float).tiny)
    step = np.linalg.lstsq(jacobian[kept] / sizes[:, None], residual[kept] / sizes)[0]
    misfits, tolerances = np.abs(residual[rows] - jacobian[rows] @ step), [*dropped.values()]
    limits = np.maximum(tolerances, _ROUNDED * np.abs(jacobian[rows]).max(axis=1))
    if len(wrong := np.flatnonzero(misfits > limits)):
        raise ConstraintError(
            f"The data of {table.row_names([rows[wrong[0]]])} and other rows are contradictory: "
            f"it follows from them, but differs by {misfits[wrong[0]]:.3g}. Give the data more "
            "digits, remove a row, or give the site `noise`."
        )
    return dict(zip(rows, (tolerances + 2 * misfits).tolist(), strict=True))


def unequally_implied(all_rows: SiteTable, kept: SiteTable, jacobians: list[np.ndarray]) -> str:
    """Why not, unless the dropped rows follow from the kept ones alike at all these points.

    Otherwise the weights of those parts of the surface would depend on which rows are kept.
    """
    tolerances, places = {row[:2]: row.tolerance for row in kept.dropped}, all_rows.hard_places
    rows = np.flatnonzero([place in tolerances for place in places])
    usable = np.array([each[: len(places)] for each in jacobians if np.isfinite(each).all()], float)
    if len(usable) < 2:
        return ""
    others = np.delete(usable, rows, axis=1)
    others /= np.maximum(np.abs(others[0]).max(axis=1, keepdims=True), _TINY)
    weights = np.linalg.lstsq(others[0].T, usable[0, rows].T)[0].T
    misses = np.abs(usable[:, rows] - weights @ others).max(axis=2)
    # A row may be stationary on the surface, and its tolerance holds its slope nearby.
    nearby = (
        np.array([tolerances[places[row]] for row in rows])
        / np.finfo(jacobians[0].dtype).eps ** 0.5
    )
    is_unlike = misses > _UNLIKE * ((np.abs(weights) @ np.abs(others)).max(axis=2) + nearby / 12)
    if not is_unlike.any():
        return ""
    return (
        f"Row {all_rows.row_names(rows[is_unlike.any(axis=0)])} follows from the other hard rows, "
        "but with another slope on different parts of the surface."
    )


def _column_weights(jacobians: np.ndarray, eps: float) -> np.ndarray:
    """Rows may differ only in latents with small slopes. But one of rounding alone stays small."""
    shares = np.abs(jacobians) / np.maximum(
        np.abs(jacobians).max(axis=(0, 2), keepdims=True), _TINY
    )
    return 1 / np.maximum(shares.max(axis=(0, 1)), eps**0.18)


def _always_implied(jacobians: np.ndarray, dropped: list[int], eps: float) -> list[int]:
    """Those that lie in the others' span in each Jacobian, however small they are in that one."""
    is_implied, usual = (
        np.ones(len(dropped), bool),
        np.median(np.abs(jacobians).max(axis=2), axis=0),
    )
    for each in jacobians if dropped else ():
        basis, rows = np.linalg.qr(np.delete(each, dropped, axis=0).T)[0], each[dropped]
        left = np.abs(rows - rows @ basis @ basis.T).max(axis=1)
        is_implied &= left <= eps**0.3 * np.abs(rows).max(axis=1) + eps**0.7 * usual[dropped]
    return list(compress(dropped, is_implied))


def _fixed_combinations(
    table: SiteTable,
    jacobians: np.ndarray,
    sizes: np.ndarray,
    residual: np.ndarray,
    rounding: AnyArray,
) -> list[int]:
    """Rows that are one combination of earlier ones in every Jacobian."""
    size, eps = table.num_hard, np.finfo(residual.dtype).eps
    growths = (np.abs(jacobians).max(axis=2) / np.maximum(sizes, _TINY)).max(axis=1)
    rows = np.hstack(list(jacobians / np.maximum(growths, _TINY)[:, None, None]))
    combinations = dependence(rows, eps**0.7)
    for row, weights in combinations.items():
        terms = np.append(-weights * residual[:size], residual[row])
        noise = rounding[row] + np.abs(weights) @ rounding[:size]
        allowance = 30 * noise + eps**0.5 * np.abs(terms).sum() + 1e-9 * sizes[row]
        if abs(terms.sum()) > allowance:
            raise ConstraintError(
                f"Rows {table.row_names([*np.flatnonzero(weights), row])} are contradictory: "
                f"the last is a combination of the others, but its data differ by "
                f"{abs(terms.sum()):.3g}. Correct the data, remove a row, or give the site `noise`."
            )
    return list(combinations)


def _functions_of_others(jacobians: np.ndarray, eps: float) -> np.ndarray:
    """Rows beyond a rank that is clear, and the same on the surface as off it."""
    none, lengths = np.zeros(0, int), np.linalg.norm(jacobians, axis=2)
    # By its usual length, so that a row which is stationary on the surface counts as weak there.
    scaled = jacobians / np.maximum(np.median(lengths, axis=0), np.finfo(float).tiny)[:, None]
    if not scaled.size or not np.isfinite(scaled).all():
        return none
    spectra = np.array([svdvals(each) for each in scaled])
    spectra /= np.maximum(spectra[:, :1], np.finfo(float).tiny)
    rank = np.sum(spectra > eps**0.75, axis=1).max()
    # Rows that only come near to dependence, as a smooth process's do, have no such gap.
    if not 0 < rank < jacobians.shape[1] or spectra[0, rank - 1] < eps**0.3:
        return none
    return qr(scaled[0].T, mode="r", pivoting=True)[1][rank:]


def dependence(rows: np.ndarray, tolerance: float) -> dict[int, np.ndarray]:
    """Each row that is a combination of earlier ones, with its weights on all the rows."""
    lengths = np.linalg.norm(rows, axis=1)
    lengths[lengths == 0] = 1
    basis, recipes = np.zeros_like(rows), np.zeros((len(rows), len(rows)))
    rank, found = 0, {}
    for index, row in enumerate(rows / lengths[:, None]):
        overlap = basis[:rank] @ row
        overlap += basis[:rank] @ (row - overlap @ basis[:rank])
        left, weights = row - overlap @ basis[:rank], overlap @ recipes[:rank]
        if (length := np.linalg.norm(left)) <= tolerance:
            found[index] = (
                np.where(np.abs(weights) > tolerance, weights, 0) * lengths[index] / lengths
            )
        else:
            basis[rank], recipes[rank] = left / length, -weights / length
            recipes[rank, index] = 1 / length
            rank += 1
    return found
