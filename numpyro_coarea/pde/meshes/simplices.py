"""The geometry of linear elements. A simplex is a row of the indices of its corners."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

_ON_THE_EDGE = 1e-5  # of a cell's height, which a point rounded to float32 may overstep
_LEVEL = 0.7  # the cosine between two facets of one face


class Facets(NamedTuple):
    """The sides of all cells, each once."""

    nodes: np.ndarray
    cell: np.ndarray  # one that it bounds
    opposite: np.ndarray  # that cell's other corner, by its column
    num_cells: np.ndarray  # 1 on the boundary
    normals: np.ndarray  # summed over its cells: outwards on the boundary, and zero inside

    @classmethod
    def of(cls, points: np.ndarray, cells: np.ndarray) -> "Facets":
        width = cells.shape[1]
        others = [np.delete(np.arange(width), corner) for corner in range(width)]
        sides = np.sort(cells[:, others]).reshape(-1, width - 1)
        nodes, first, which, counts = np.unique(sides, True, True, True, axis=0)
        slopes, normals = _slopes(points, cells).reshape(sides.shape), np.zeros(nodes.shape)
        np.subtract.at(normals, which, slopes / np.linalg.norm(slopes, axis=1, keepdims=True))
        return cls(nodes, first // width, first % width, counts, normals)

    @property
    def is_outer(self) -> np.ndarray:
        return self.num_cells == 1

    def among(self, nodes: np.ndarray) -> np.ndarray:
        """Those of the boundary that have no other corners.

        The nodes of a box's walls also span a triangle in each corner of its lid. That is left out,
        as the rest of its plane is, since facets in other planes account for all its nodes.
        """
        is_in = np.isin(self.nodes, nodes) & self.is_outer[:, None]
        chosen, near = np.flatnonzero(is_in.all(axis=1)), np.flatnonzero(is_in.any(axis=1))
        if not len(chosen):
            return chosen
        places = self.nodes[near].ravel(), np.repeat(near, self.nodes.shape[1])
        around = sparse.csr_array((np.ones(len(places[0])), places))
        corner, other = around[self.nodes[chosen].ravel()].nonzero()
        own = chosen[corner // self.nodes.shape[1]]
        is_level = np.vecdot(self.normals[own], self.normals[other]) > _LEVEL
        is_chosen = is_in.all(axis=1)[other]
        bent, cut = (
            np.bincount(corner, each).reshape(len(chosen), -1)
            for each in (is_chosen & ~is_level, is_level & ~is_chosen)
        )
        return chosen[~(bent.all(axis=1) & cut.any(axis=1))]

    def indices(self, simplices: np.ndarray) -> np.ndarray:
        """−1 for any that is not a facet."""
        near = np.flatnonzero(np.isin(self.nodes, simplices).all(axis=1))
        known = dict(zip(map(tuple, self.nodes[near].tolist()), near, strict=True))
        return np.array([known.get(tuple(each), -1) for each in np.sort(simplices).tolist()], int)


def sizes(points: np.ndarray, simplices: np.ndarray) -> np.ndarray:
    """Lengths, areas or volumes."""
    edges = _edges(points, simplices)
    heights = np.diagonal(np.linalg.qr(edges.mT, mode="r"), axis1=1, axis2=2)
    return np.abs(heights.prod(axis=1)) / math.factorial(edges.shape[1])


def lumped(points: np.ndarray, simplices: np.ndarray) -> np.ndarray:
    """The integral of each node's hat function over these simplices."""
    width = simplices.shape[1]
    shares = np.repeat(sizes(points, simplices) / width, width)
    return np.bincount(simplices.ravel(), shares, len(points))


def stiffnesses(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """∫∇φᵢ·∇φⱼ over each cell, for each pair of its corners."""
    slopes = _slopes(points, cells)
    return sizes(points, cells)[:, None, None] * (slopes @ slopes.mT)


def pairs(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each entry of `stiffnesses`, flat."""
    return np.repeat(cells, cells.shape[1], axis=1).ravel(), np.tile(cells, cells.shape[1]).ravel()


def assembled(size: int, cells: np.ndarray, matrices: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((matrices.ravel(), pairs(cells)), (size, size))


def located(
    points: np.ndarray, cells: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corners of each place's cell, and their weights there. Outside, those are NaN."""
    centres = points[cells].mean(axis=1)
    radii = np.linalg.norm(points[cells] - centres[:, None], axis=2).max(axis=1)
    near = KDTree(places).query_ball_point(centres, 1.001 * radii)
    cell = np.repeat(np.arange(len(cells)), list(map(len, near)))
    place = np.concatenate(near).astype(int)
    offsets = places[place] - points[cells[cell, 0]]
    weights = np.matvec(_slopes(points, cells[cell]), offsets) + np.eye(cells.shape[1])[0]
    depths = weights.min(axis=1)
    order = np.argsort(-depths, stable=True)[: np.sum(depths > -_ON_THE_EDGE)]
    found, deepest = np.unique(place[order], return_index=True)
    corners = np.zeros((len(places), cells.shape[1]), int)
    shares = np.full(corners.shape, np.nan)
    corners[found], shares[found] = cells[cell[order[deepest]]], weights[order[deepest]]
    return corners, shares


def _edges(points: np.ndarray, simplices: np.ndarray) -> np.ndarray:
    return points[simplices[:, 1:]] - points[simplices[:, :1]]


def _slopes(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The gradient of each corner's hat function."""
    others = np.linalg.inv(_edges(points, cells)).mT
    return np.concatenate([-others.sum(axis=1, keepdims=True), others], axis=1)
