"""The stiffness matrix of a mesh with some nodes fixed, and the flow that leaves through those."""

from functools import lru_cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components

from numpyro_coarea.pde.failure import nan_on_failure
from numpyro_coarea.pde.meshes import elements, simplices
from numpyro_coarea.pde.meshes.mesh import Entries, Mesh, Part
from numpyro_coarea.pde.meshes.sparse_system import SparseSystem


class Dirichlet:
    """k is by cell, and loads and solutions are by node."""

    def __init__(self, mesh: Mesh, fixed: Entries | str) -> None:
        self.mesh, self.part, cells = mesh, mesh._covered("fixed", fixed), mesh.cells
        _require_anchored(mesh, self.part.nodes)
        entries = mesh._entries("fixed", fixed)
        groups = [mesh.boundaries[each] if isinstance(each, str) else [each] for each in entries]
        self.num_entries, self._nodes = len(entries), np.concatenate(groups)
        self._entry = np.repeat(range(len(groups)), list(map(len, groups)))
        self._stiffnesses = simplices.stiffnesses(mesh.points, cells)
        self._rim = np.flatnonzero(np.isin(cells, self.part.nodes).any(axis=1))
        owners = np.repeat(range(len(cells)), cells.shape[1] ** 2)
        terms = *simplices.pairs(cells), owners, self._stiffnesses.ravel()
        change = partial(elements.net_flow, cells, self._stiffnesses)
        free = np.setdiff1d(cells, self.part.nodes)
        self.system = SparseSystem("Diffusion", free, terms, change, is_costly=True)

    def solve(self, k: Array, load: Array, boundary: Array) -> Array:
        if boundary.ndim:
            boundary = boundary[self._entry if len(boundary) == self.num_entries else self._nodes]
        shares = (1 / np.bincount(self._nodes)[self._nodes]).astype(load.dtype)
        given = jnp.zeros_like(load).at[self._nodes].add(shares * boundary)
        u = given + self.system(k, load - self._rim_flow(k, given))
        stand_ins = self.mesh._stand_ins
        return nan_on_failure(u if np.all(stand_ins == range(len(u))) else u[stand_ins])

    def outflow(self, through: Part, k: Array, load: Array, u: Array) -> Array:
        """What the fixed nodes of this part take out of the mesh.

        A node where two parts meet takes for both. So each facet first gets the flow that its
        cell's gradient gives, and only the rest is shared out, by size.
        """
        mesh, facets = self.mesh, self.mesh.facets
        is_outer, is_fixed = facets.num_cells == 1, np.isin(through.nodes, self.part.nodes).all()
        if not len(through.nodes) or not (is_fixed or is_outer[through.facets].any()):
            raise ValueError("`through` must be a part of the boundary, or else be fixed nodes.")
        outer = self.part.facets[is_outer[self.part.facets]]
        is_own = np.isin(outer, through.facets)
        own, whole = (
            simplices.lumped(mesh.points, facets.nodes[f]) for f in (outer[is_own], outer)
        )
        lone = is_fixed * np.isin(range(len(u)), through.nodes).astype(float)
        shares = np.divide(own, whole, lone, where=whole > 0)
        weights = mesh.ndim * (is_own - shares[facets.nodes[outer]].mean(axis=1))
        cell = facets.cell[outer]
        flows = jnp.stack(elements.corner_flows(mesh.cells[cell], self._stiffnesses[cell], u))
        across = k[cell] * flows[facets.opposite[outer], np.arange(len(cell))]
        taken = shares.astype(u.dtype) * (load - self._rim_flow(k, u))
        return taken.sum() + jnp.sum(weights.astype(u.dtype) * across)

    def _rim_flow(self, k: Array, u: Array) -> Array:
        """Through the cells that touch a fixed node."""
        rim = self._rim
        return elements.net_flow(self.mesh.cells[rim], self._stiffnesses[rim], k[rim], u)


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
