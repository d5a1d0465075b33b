"""The stiffness matrix of a mesh with some nodes fixed, and the flow that leaves through those."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components

from numpyro_coarea._util.arguments import as_nodal
from numpyro_coarea.pde.failure import nan_on_failure
from numpyro_coarea.pde.meshes import elements, simplices
from numpyro_coarea.pde.meshes.mesh import Entries, Mesh, Part
from numpyro_coarea.pde.meshes.sparse_system import SparseSystem


class Dirichlet:
    """k is by cell, and loads and solutions are by node."""

    def __init__(self, mesh: Mesh, fixed: Entries | str) -> None:
        self.mesh, self.part, cells = mesh, mesh._covered("fixed", fixed), mesh.cells
        _require_anchored(mesh, self.part.nodes)
        self._entries = entries = mesh._entries("fixed", fixed)
        self._groups = [
            mesh.boundaries[e] if isinstance(e, str) else np.array([e]) for e in entries
        ]
        self._nodes = np.concatenate(self._groups)
        self._stiffnesses = simplices.stiffnesses(mesh.points, cells)
        self._rim = np.flatnonzero(np.isin(cells, self.part.nodes).any(axis=1))
        owners = np.repeat(range(len(cells)), cells.shape[1] ** 2)
        terms = *simplices.pairs(cells), owners, self._stiffnesses.ravel()
        change = partial(elements.net_flow, cells, self._stiffnesses)
        free = np.setdiff1d(cells, self.part.nodes)
        self.system = SparseSystem("Diffusion", free, terms, change, is_costly=True)

    def values(self, boundary: Any) -> Array:
        """From any form of `boundary` to a value for each node of each entry."""
        entries, size = self._entries, len(self.mesh.points)
        if isinstance(boundary, Mapping):
            if set(boundary) != set(entries):
                raise ValueError(
                    f"As a dict, boundary needs each name of a list `fixed`, got {list(boundary)}."
                )
            boundary = [boundary[each] for each in entries]
        is_nested = isinstance(boundary, list | tuple) and any(map(np.ndim, boundary))
        if is_nested and len(boundary) == len(entries):
            triples = zip(entries, boundary, self._groups, strict=True)
            parts = (on_nodes(f"boundary[{e!r}]", v, own, size)[own] for e, v, own in triples)
            return jnp.concatenate(list(parts))
        if (boundary := jnp.asarray(boundary)).shape == (len(entries),):
            return boundary[np.repeat(range(len(entries)), list(map(len, self._groups)))]
        if boundary.shape not in {(), (size,)}:
            raise ValueError(
                f"boundary must be one number, {len(entries)} for the entries of `fixed`, or "
                f"{size} for the nodes, but its shape is {boundary.shape}."
            )
        return jnp.broadcast_to(boundary, size)[self._nodes]

    def solve(self, k: Array, load: Array, values: Array) -> Array:
        shares = (1 / np.bincount(self._nodes)[self._nodes]).astype(load.dtype)
        given = jnp.zeros_like(load).at[self._nodes].add(shares * values)
        u = given + self.system(k, load - self._rim_flow(k, given))
        return nan_on_failure(self.mesh._extended(u))

    def outflow(self, through: Part, k: Array, load: Array, values: Array) -> Array:
        """What the fixed nodes of this part take out of the mesh.

        A node where two parts meet takes for both. So each facet first gets the flow that its
        cell's gradient gives, and only the rest is shared out, by size.
        """
        mesh, facets = self.mesh, self.mesh.facets
        is_outer, fixed = facets.is_outer, np.intersect1d(through.nodes, self.part.nodes)
        if not (0 < len(fixed) == len(through.nodes) or is_outer[through.facets].any()):
            raise ValueError("`through` must be a part of the boundary, or else be fixed nodes.")
        outer = self.part.facets[is_outer[self.part.facets]]
        is_own = np.isin(outer, through.facets)
        whole = simplices.lumped(mesh.points, facets.nodes[outer])
        shares = simplices.lumped(mesh.points, facets.nodes[outer[is_own]]) / (whole + (whole == 0))
        weights = mesh.ndim * (is_own - shares[facets.nodes[outer]].mean(axis=1))
        shares[fixed[(whole[fixed] == 0) | ~np.isin(fixed, facets.nodes[through.facets])]] = 1
        # Measured from this part's own level, the small rises beside it keep their digits.
        u = self.solve(k, load, values - values[np.isin(self._nodes, fixed).argmax()])
        cell = facets.cell[outer]
        flows = jnp.stack(elements.corner_flows(mesh.cells[cell], self._stiffnesses[cell], u))
        across = k[cell] * flows[facets.opposite[outer], np.arange(len(cell))]
        taken = shares.astype(u.dtype) * (load - self._rim_flow(k, u))
        return taken.sum() + jnp.sum(weights.astype(u.dtype) * across)

    def _rim_flow(self, k: Array, u: Array) -> Array:
        """Through the cells that touch a fixed node."""
        rim = self._rim
        return elements.net_flow(self.mesh.cells[rim], self._stiffnesses[rim], k[rim], u)


def on_nodes(name: str, values: Any, nodes: np.ndarray, size: int) -> Array:
    """For all nodes, from a number, or from one for each of these or for each of all."""
    if (values := jnp.asarray(values)).shape == nodes.shape:
        return jnp.zeros(size, values.dtype).at[nodes].set(values)
    return jnp.broadcast_to(as_nodal(name, values, (size,)), size)


# A model that constructs its solver must get the same one each time that it is traced.
dirichlet = lru_cache(8)(Dirichlet)


def _require_anchored(mesh: Mesh, fixed: np.ndarray) -> None:
    cells, stand_ins = mesh.cells, mesh._stand_ins
    links = simplices.assembled(len(mesh.points), cells, np.ones(cells.size * cells.shape[1]))
    labels = connected_components(links, directed=False)[1]
    if len(loose := np.flatnonzero(~np.isin(labels[stand_ins], labels[fixed]))):
        node = stand_ins[loose[0]]
        raise ValueError(
            f"The part of the mesh that holds node {node}, at {mesh.points[node].tolist()}, has no "
            f"fixed node among its {np.sum(labels == labels[node])}, so u has no level there. Fix "
            "one, or merge the nodes where that part meets the rest."
        )
