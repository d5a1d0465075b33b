"""A domain cut into triangles or tetrahedra, with names for parts of its boundary."""

import hashlib
from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array
from jax.tree_util import register_static
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.arguments import as_fixed_array
from numpyro_coarea.pde.meshes import files, simplices
from numpyro_coarea.pde.meshes.simplices import Facets

Entries: TypeAlias = tuple[int | str, ...]  # nodes and names
_FLAT = 1e-12  # a size beside that of a cube about the same points


class Part(NamedTuple):
    """Some nodes, and the indices of the facets that they stand for."""

    nodes: np.ndarray
    facets: np.ndarray


@register_static
class Mesh:
    """Triangles in the plane, or tetrahedra in space. Values on it are one number for each node.

    Cells may have either orientation, and one that is repeated counts once. A coordinate that is
    the same at all corners is dropped. Nodes keep their order, and one that is in no cell takes its
    values from the nearest that is.

    Args:
        points: A row of coordinates for each node.
        cells: A row of three or four nodes for each cell, counted from 0.
        boundaries: Names for parts of the boundary, or for rivers and springs inside. Each is a
            list of nodes, a mask over all nodes, or a row of nodes for each of its facets.

    Attributes:
        points: As above, and read-only.
        cells: The same.
        boundaries: The nodes of each named part, in increasing order.

    Raises:
        ValueError: if a cell has no size or overlaps others, or an index is out of range.

    Examples:
        >>> corners = np.array([[0, 0], [2, 0], [2, 1], [0, 1]])
        >>> mesh = pde.Mesh(corners, [[0, 1, 2], [0, 2, 3]], {"west": corners[:, 0] == 0})
        >>> mesh
        Mesh(4 nodes, 2 triangles, boundaries ['west'])
    """

    def __init__(
        self, points: ArrayLike, cells: ArrayLike, boundaries: Mapping[str, ArrayLike] | None = None
    ) -> None:
        self.points, self.cells = _checked(as_fixed_array("points", points), cells)
        self.facets = facets = Facets.of(self.points, self.cells)
        crowding = facets.num_cells + np.linalg.norm(facets.normals, axis=1)
        if (crowded := facets.nodes[crowding > 2.5]).size:
            raise ValueError(
                f"Cells overlap, beside the nodes {crowded[0].tolist()}. Nodes count from 0."
            )
        given = (boundaries or {}).items()
        self._given = {str(k): self._nodes(f"the boundary {k!r}", v) for k, v in given}
        self._parts = {k: self._part(f"the boundary {k!r}", v) for k, v in self._given.items()}
        self.boundaries = {name: part.nodes for name, part in self._parts.items()}
        digest = hashlib.sha256(repr(list(self._parts)).encode())
        for array in (self.points, self.cells, *(a for p in self._parts.values() for a in p)):
            array.flags.writeable = False
            digest.update(repr(array.shape).encode() + array.tobytes())
        self._digest = digest.digest()

    @classmethod
    def read(cls, path: PathLike) -> "Mesh":
        """Read any file that meshio does, such as Gmsh's. It needs the extra `[mesh]`.

        Named lines, surfaces and points become `boundaries`, and those with only a number are named
        by it, as `"3"`. Nodes that are no cell's corner are dropped, and the rest keep their order.

        Args:
            path: Its suffix tells the format.

        Returns:
            The `Mesh`.

        Raises:
            ValueError: if the file cannot be read, or has cells of another shape.

        Examples:
            >>> list(pde.Mesh.read(pde.VALLEY).boundaries)
            ['upstream', 'lake', 'hills', 'outcrop']
        """
        return cls(*files.read(path))

    @property
    def ndim(self) -> int:
        """2 or 3."""
        return self.points.shape[1]

    @property
    def shape(self) -> tuple[int]:
        """The shape of an array of values."""
        return (len(self.points),)

    @property
    def boundary_nodes(self) -> np.ndarray:
        """All nodes of the boundary, those around holes included, in increasing order."""
        return np.unique(self.facets.nodes[self.facets.is_outer])

    @cached_property
    def _stand_ins(self) -> np.ndarray:
        """Each node itself, or else the nearest that is in a cell."""
        found, used = np.arange(len(self.points)), np.unique(self.cells)
        unused = np.setdiff1d(found, used)
        found[unused] = used[KDTree(self.points[used]).query(self.points[unused])[1]]
        return found

    def _extended(self, values: Array) -> Array:
        """With each node that is in no cell given its stand-in's value."""
        return values if np.all(self._stand_ins == range(len(values))) else values[self._stand_ins]

    def _entries(self, name: str, selection: Any) -> Entries:
        """A single name stands for its nodes, as a mask does."""
        if isinstance(selection, str):
            return tuple(self._named(selection).nodes.tolist())
        if isinstance(selection, Set) or getattr(getattr(selection, "dtype", 0), "kind", "") == "U":
            selection = sorted(selection) if isinstance(selection, set) else list(selection)
        if isinstance(selection, list | tuple) and any(
            isinstance(each, str) or np.ndim(each) for each in selection
        ):
            lists = ([str(e)] if isinstance(e, str) else self._entries(name, e) for e in selection)
            return tuple(entry for each in lists for entry in each)
        return tuple(self._nodes(name, selection).ravel().tolist())

    def _covered(self, name: str, selection: Any) -> Part:
        """A name knows its facets. Nodes can only stand for all those between them."""
        entries = (selection,) if isinstance(selection, str) else self._entries(name, selection)
        parts = [self._named(each) for each in entries if isinstance(each, str)]
        nodes = np.array([each for each in entries if not isinstance(each, str)], int)
        parts.append(Part(nodes, self.facets.among(nodes)))
        return Part(*(np.unique(np.concatenate(each)) for each in zip(*parts, strict=True)))

    def _named(self, name: str) -> Part:
        if name not in self._parts:
            raise ValueError(
                f"The mesh has no boundary {name!r}. It has {list(self._parts)}. To name one, give "
                f"its nodes: Mesh(mesh.points, mesh.cells, {{{name!r}: mask}})."
            )
        return self._parts[name]

    def _nodes(self, name: str, selection: Any) -> np.ndarray:
        values = as_fixed_array(name, selection)
        is_flag = values.shape == self.shape and np.isin(values, (0, 1)).all()
        if np.asarray(selection).dtype != bool and not is_flag:
            return _as_indices(name, values, len(self.points))
        if values.shape != self.shape:
            raise ValueError(f"As a mask, {name} needs shape {self.shape}, got {values.shape}.")
        return np.flatnonzero(values)

    def _part(self, label: str, nodes: np.ndarray) -> Part:
        if not nodes.size:
            raise ValueError(f"There is no node in {label}.")
        if nodes.shape[1:] != (self.ndim,):
            return Part(np.unique(nodes), self.facets.among(nodes))
        if (facets := self.facets.indices(nodes)).min() < 0:
            raise ValueError(f"In {label}, {nodes[facets.argmin()].tolist()} is no cell's side.")
        return Part(np.unique(nodes), np.unique(facets))

    def _stencils(self, places: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """For each place, the nodes around it, and their weights."""
        corners, weights = simplices.located(self.points, self.cells, places)
        if (outside := np.flatnonzero(np.isnan(weights[:, 0]))).size:
            low, high = self.points.min(axis=0).tolist(), self.points.max(axis=0).tolist()
            others = f" So do {len(outside) - 1} more." * (len(outside) > 1)
            raise ValueError(
                f"The {kind} at {places[outside[0]].tolist()}, in row {outside[0]}, lies outside "
                f"the mesh, whose cells lie between {low} and {high}.{others}"
            )
        return corners, weights

    def __reduce__(self) -> tuple:
        """By its arguments alone, so that a pickled run outlives the rest."""
        return Mesh, (self.points, self.cells, self._given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        cells = f"{len(self.cells):,} {'triangles' if self.ndim == 2 else 'tetrahedra'}"
        names = f", boundaries {list(self._parts)}" * bool(self._parts)
        return f"Mesh({len(self.points):,} nodes, {cells}{names})"


def _checked(points: np.ndarray, given: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    cells = as_fixed_array("cells", given)
    if (
        points.shape[1:] not in {(2,), (3,)}
        or cells.shape[1:] not in {(3,), (4,)}
        or not cells.size
    ):
        raise ValueError(
            "points needs a row of 2 or 3 coordinates for each node, and cells a row of 3 or 4 "
            f"nodes for each cell, but their shapes are {points.shape} and {cells.shape}."
        )
    cells = _as_indices("cells", cells, len(points))
    spans = np.ptp(points[np.unique(cells)], axis=0)
    if len(spans) == 3 and spans.min() <= 1e-9 * spans.max():
        points = np.delete(points, 2 - spans[::-1].argmin(), axis=1)
    if cells.shape[1] != points.shape[1] + 1:
        raise ValueError(
            "The cells have four corners in one plane. Split each into two triangles."
            if cells.shape[1] == 4
            else "The triangles do not share an x, a y or a z. Give two coordinates for a plan "
            "view, or fill the surface with tetrahedra."
        )
    cubes = np.ptp(points[cells], axis=1).max(axis=1) ** points.shape[1]
    if (flat := np.flatnonzero(simplices.sizes(points, cells) <= _FLAT * cubes)).size:
        raise ValueError(
            f"Cell {flat[0]} has no size: its nodes {cells[flat[0]].tolist()} are at "
            f"{points[cells[flat[0]]].tolist()}. {len(flat)} cell(s) are as flat. Slivers that a "
            "triangulation left on a straight boundary may simply be dropped."
        )
    return points, cells[np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])]


def not_a_mesh(name: str, value: Any, wanted: str = "a Mesh") -> ValueError:
    """It may be meshio's, whose class has the same name, or the path of a file."""
    kind = f"{type(value).__module__.split('.')[0]}.{type(value).__name__}".removeprefix(
        "builtins."
    )
    return ValueError(f"{name} must be {wanted} of `pde`, got {kind}. pde.Mesh.read opens a file.")


def _as_indices(name: str, values: np.ndarray, count: int) -> np.ndarray:
    values = np.atleast_1d(values)
    if (wrong := np.argwhere((values < 0) | (values >= count) | (values % 1 != 0))).size:
        raise ValueError(
            f"In {name}, row {wrong[0, 0]} has the index {values[*wrong[0]]:.15g}, which is out of "
            f"range: the nodes are the integers from 0 to {count - 1}."
        )
    return values.astype(int)
