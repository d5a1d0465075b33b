"""Affine maps in units that their own entries suggest, and so alike in any units. NumPy only."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg

# A constant may be a far bound, so it counts for little beside a slope. But without the constants
# the units would grow geometrically along a recursion.
_ANCHOR = 0.01
_MAX_EXPONENT = 300


class Balanced(NamedTuple):
    """The maps slopes·x + constants, of coordinates that are x·units.

    Attributes:
        groups: a label for each map, and `column_groups` for each coordinate. No map links two.
    """

    slopes: sparse.csr_array
    constants: np.ndarray
    units: np.ndarray
    groups: np.ndarray
    column_groups: np.ndarray

    @classmethod
    def of(cls, maps: sparse.csr_array, spreads: np.ndarray) -> "Balanced":
        """By least squares on the entries' logarithms (Curtis and Reid), whose residuals no change
        of units alters. `spreads` are the coordinates' sizes, or NaN.
        """
        slopes, constants = sparse.csr_array(maps[:, :-1]), maps[:, [-1]].toarray().ravel()
        slopes.eliminate_zeros()
        logs, links = slopes.copy(), _links(slopes)
        logs.data = np.log2(np.abs(logs.data))
        anchors = np.abs(np.append(constants, spreads))
        weights = _ANCHOR * (anchors > 0)
        pulls = np.append(logs.sum(axis=1), -logs.sum(axis=0))
        pulls += weights * np.log2(np.where(anchors > 0, anchors, 1))
        degrees = np.maximum(links.sum(axis=1) + weights, _ANCHOR)
        laplacian, jacobi = sparse.diags_array(degrees) - links, sparse.diags_array(1 / degrees)
        exponents = np.round(cg(laplacian, pulls, rtol=1e-9, M=jacobi)[0])
        sizes = 2 ** np.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT)
        sizes, units = np.split(sizes, [len(constants)])
        slopes = sparse.diags_array(1 / sizes) @ slopes @ sparse.diags_array(units)
        return cls(sparse.csr_array(slopes), constants / sizes, units, *groups_of(slopes))

    def by_group(self, pick: np.ufunc, values: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """The largest or least size in each group, or NaN. Zeros and NaN do not count."""
        labels = np.append(self.groups, self.column_groups)
        sizes = np.abs(np.append(values, np.broadcast_to(spreads, len(self.units)) / self.units))
        found = np.full(labels.max() + 1, np.nan)
        pick.at(found, labels, np.where(sizes > 0, sizes, np.nan))
        return found


def groups_of(slopes: sparse.csr_array) -> list[np.ndarray]:
    """Labels of the rows, and of the columns, that entries connect."""
    return np.split(connected_components(_links(slopes), directed=False)[1], [slopes.shape[0]])


def _links(slopes: sparse.csr_array) -> sparse.csr_array:
    pattern = (slopes != 0).astype(float)
    return sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
