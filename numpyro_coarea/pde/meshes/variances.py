"""The diagonal of a sparse matrix's inverse, by nested dissection and Takahashi's recurrence.

It costs about as much as a few factorisations, where solving for each column would cost thousands.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_LEAF = 48  # nodes


class Front(NamedTuple):
    """Nodes that separate a region's halves, and then the nodes that border that region."""

    own: np.ndarray
    rows: np.ndarray  # theirs of the matrix, at the columns of the whole front
    halves: list[tuple["Front", tuple]]  # each with its border's place in this front


class _Eliminated(NamedTuple):
    inverse: np.ndarray  # of the Schur complement on the front's own nodes
    response: np.ndarray  # of those to the border
    halves: list["_Eliminated"]


def dissected(matrix: sparse.csr_array, points: np.ndarray) -> Front:
    """Of a symmetric matrix, by halving the points along their longest axis."""

    def bordering(nodes: np.ndarray) -> np.ndarray:
        return np.setdiff1d(matrix[nodes].indices, nodes)

    def front_of(nodes: np.ndarray, border: np.ndarray) -> Front:
        own, regions = nodes, []
        if len(nodes) > _LEAF:
            along = points[nodes, np.ptp(points[nodes], axis=0).argmax()]
            low, high = np.array_split(nodes[np.argsort(along, stable=True)], 2)
            own = np.intersect1d(low, bordering(high))
            regions = [each for each in (np.setdiff1d(low, own), high) if len(each)]
        whole, halves = np.concatenate([own, border]), []
        order = np.argsort(whole)
        for region in regions:
            around = bordering(region)
            places = order[np.searchsorted(whole, around, sorter=order)]
            halves.append((front_of(region, around), np.ix_(places, places)))
        return Front(own, matrix[own][:, whole].toarray(), halves)

    return front_of(np.arange(len(points)), np.zeros(0, int))


def inverse_diagonal(root: Front, shift: np.ndarray) -> np.ndarray:
    """Of the matrix with `shift` added to its diagonal, which may be complex."""
    diagonal = np.empty_like(shift)

    def eliminate(front: Front) -> tuple[_Eliminated, np.ndarray]:
        count, size = front.rows.shape
        block, halves = np.zeros((size, size), shift.dtype), []
        block[:count] = front.rows
        block[range(count), range(count)] += shift[front.own]
        for half, places in front.halves:
            eliminated, update = eliminate(half)
            block[places] += update
            halves.append(eliminated)
        inverse, coupling = np.linalg.inv(block[:count, :count]), block[:count, count:]
        response = -inverse @ coupling
        return _Eliminated(inverse, response, halves), block[count:, count:] + coupling.T @ response

    def descend(front: Front, eliminated: _Eliminated, on_border: np.ndarray) -> None:
        across = eliminated.response @ on_border
        within = eliminated.inverse + across @ eliminated.response.T
        diagonal[front.own] = within.diagonal()
        whole = np.block([[within, across], [across.T, on_border]]) if front.halves else within
        for (half, places), each in zip(front.halves, eliminated.halves, strict=True):
            descend(half, each, whole[places])

    descend(root, eliminate(root)[0], np.zeros((0, 0)))
    return diagonal
