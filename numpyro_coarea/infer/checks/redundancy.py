"""Which hard rows the others imply, from their Jacobians on and off the surface. NumPy only.

If the rows have one rank everywhere, they are a function of that many of them, and its derivative
is constant along the surface. So the rest can go without changing the law, though they must still
hold: the cosine of an angle says which of the two angles with its sine is meant.
"""

import numpy as np
from scipy.linalg import qr, svdvals

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.probes import Reading
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray
from numpyro_coarea.model.table import SiteTable

_ROUNDED = 1e-5  # of a row's slope, as in a pose that was stored in float32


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
    dropped = _fixed_combinations(table, usable, here.residual, rounding)
    left = np.delete(np.arange(table.num_hard), dropped)
    dropped += left[_functions_of_others(usable[:, left], eps)].tolist()
    sizes = np.median(np.abs(usable).max(axis=2), axis=0)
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


def _fixed_combinations(
    table: SiteTable, jacobians: np.ndarray, residual: np.ndarray, rounding: AnyArray
) -> list[int]:
    """Rows that are one combination of earlier ones in every Jacobian."""
    size, eps = table.num_hard, np.finfo(residual.dtype).eps
    rows = np.hstack([each / max(np.abs(each).max(), np.finfo(float).tiny) for each in jacobians])
    combinations = dependence(rows, eps**0.7)
    for row, weights in combinations.items():
        terms = np.append(-weights * residual[:size], residual[row])
        noise = rounding[row] + np.abs(weights) @ rounding[:size]
        slack = 30 * noise + eps**0.5 * np.abs(terms).sum() + 1e-9 * np.abs(jacobians[0, row]).max()
        if abs(terms.sum()) > slack:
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
