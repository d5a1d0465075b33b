"""Integrals of linear elements, in JAX.

Each goes corner by corner: XLA differentiates that five times as fast as one gather of whole cells.
"""

from functools import reduce
from operator import add, mul

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.pde.meshes import simplices


def at_corners(cells: np.ndarray, values: Array) -> list[Array]:
    return [values.at[nodes].get(mode="promise_in_bounds") for nodes in _columns(cells)]


def corner_flows(cells: np.ndarray, stiffnesses: np.ndarray, u: Array) -> list[Array]:
    """∫∇φ·∇u in each cell, for each corner's φ. Differences keep the digits of a high head."""
    first, *others = at_corners(cells, u)
    rises = [each - first for each in others]
    entries = np.moveaxis(stiffnesses, 0, -1).astype(u.dtype)
    return [reduce(add, map(mul, rises, row[1:])) for row in entries]


def net_flow(cells: np.ndarray, stiffnesses: np.ndarray, k: Array, u: Array) -> Array:
    """∫k∇φ·∇u over these cells, for each node's φ: what must enter there to sustain u."""
    return _at_nodes(len(u), cells, [k * each for each in corner_flows(cells, stiffnesses, u)])


def load(points: np.ndarray, cells: np.ndarray, density: Array) -> Array:
    """∫φ·density over cells or facets, for each node's φ."""
    if not density.ndim:
        return density * simplices.lumped(points, cells).astype(density.dtype)
    corners, width = at_corners(cells, density), cells.shape[1]
    shares = (simplices.sizes(points, cells) / (width * (width + 1))).astype(density.dtype)
    return _at_nodes(len(points), cells, [shares * (sum(corners) + each) for each in corners])


def _at_nodes(size: int, cells: np.ndarray, corners: list[Array]) -> Array:
    total = jnp.zeros(size, corners[0].dtype)
    for nodes, values in zip(_columns(cells), corners, strict=True):
        total = total.at[nodes].add(values, mode="promise_in_bounds")
    return total


def _columns(cells: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(cells.T, np.int32)
