"""The directions that linear rows leave free, and the rows that others imply. NumPy only."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

_TELLING = 1e-3  # a row's share in a dependence, below which the rest would be nearly dependent


class Span(NamedTuple):
    """Of rows whose columns are in units of one size.

    Attributes:
        tangents: orthonormal columns, along which no row changes.
        dependences: columns of weights under which the rows cancel.
        inverse: from changes of the rows to the shortest move that makes them.
    """

    tangents: np.ndarray
    dependences: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, rows: sparse.csr_array, tolerance: float) -> "Span":
        lengths = row_lengths(rows)
        left, values, right = linalg.svd(rows.toarray() / lengths[:, None])
        rank = int(np.sum(values > tolerance * values.max(initial=0)))
        inverse = right[:rank].T / values[:rank] @ left[:, :rank].T / lengths
        return cls(right[rank:].T, left[:, rank:] / lengths[:, None], inverse)

    def implied(self, rows: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """The latest rows that the rest imply, and for each the weights that cancel it alone."""
        left, found = self.dependences * row_lengths(rows)[:, None], []
        for row in np.flatnonzero(np.linalg.norm(left, axis=1) > _TELLING)[::-1]:
            if (length := np.linalg.norm(left[row])) > _TELLING:
                left = left - np.outer(left @ left[row], left[row] / length**2)
                found.append(row)
        places = np.array(found[::-1], int)
        return places, np.linalg.solve(self.dependences[places].T, self.dependences.T)


def row_lengths(rows: sparse.csr_array) -> np.ndarray:
    """One for a row of zeros, so that it can be divided by."""
    lengths = np.sqrt(rows.multiply(rows).sum(axis=1))
    return np.where(lengths > 0, lengths, 1)
