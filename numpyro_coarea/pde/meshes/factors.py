"""Cholesky factors of many matrices that have one pattern, by QDLDL or by LAPACK."""

from collections.abc import Callable
from functools import partial

import numpy as np
import qdldl
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

_DENSER = 3  # how many times the sparse factor's entries a band may have, and still be faster


class SparseFactor:
    """It keeps its ordering, which takes longer to find than the numbers do."""

    def __init__(self, upper: sparse.csc_array) -> None:
        self._upper, self._solver = upper.copy(), qdldl.Solver(upper, upper=True)

    def update(self, entries: np.ndarray) -> None:
        """It does not report a zero pivot."""
        self._upper.data = entries
        self._solver.update(self._upper, upper=True)

    def solve(self, loads: np.ndarray) -> np.ndarray:
        return np.array([self._solver.solve(load) for load in loads])


class BandedFactor:
    """On tetrahedra a factor fills most of its band, where dense arithmetic is far faster."""

    def __init__(self, order: np.ndarray, places: tuple[np.ndarray, np.ndarray]) -> None:
        self._order, self._places = order, places

    def update(self, entries: np.ndarray) -> None:
        band = np.zeros((self._places[0].max() + 1, len(self._order)), order="F")
        band[self._places] = entries
        self._band = linalg.cholesky_banded(band, True, lower=True, check_finite=False)

    def solve(self, loads: np.ndarray) -> np.ndarray:
        solutions, ordered = np.empty_like(loads), loads[:, self._order].T
        solutions[:, self._order] = linalg.cho_solve_banded(
            (self._band, True), ordered, True, False
        ).T
        return solutions


Factor = SparseFactor | BandedFactor


def fastest_kind(upper: sparse.csc_array) -> tuple[Callable[[], Factor], int]:
    """For the pattern of this upper triangle: what makes an empty factor, and its bytes."""
    size, entries = upper.shape[0], upper.tocoo()
    order = reverse_cuthill_mckee(sparse.csr_matrix(upper + upper.T), symmetric_mode=True)
    first, last = np.sort(np.argsort(order)[np.array(entries.coords)], axis=0)
    band = size * int(np.max(last - first) + 1)
    filled = qdldl.Solver(upper, upper=True).factors()[0].nnz + size
    if band <= _DENSER * filled:
        return partial(BandedFactor, order, (last - first, first)), 8 * band
    return partial(SparseFactor, upper), 16 * filled + 256 * size
