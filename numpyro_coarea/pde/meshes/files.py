"""Mesh files, through meshio."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea.errors import warn

VALLEY = Path(__file__).with_name("valley.msh")
_SIMPLICES = ("vertex", "line", "triangle", "tetra")  # by dimension; a higher order adds digits
_TAGS = ("gmsh:physical", "medit:ref", "su2:tag", "CellEntityIds")


def read(path: PathLike) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The arguments of a `Mesh`."""
    found = _opened(Path(path))
    ndim = max((block.dim for block in found.cells), default=0)
    kinds = {block.type for block in found.cells if block.dim == ndim}
    if ndim < 2 or {kind.rstrip("0123456789") for kind in kinds} != {_SIMPLICES[ndim]}:
        raise ValueError(
            f"{path} has cells of the kinds {sorted(kinds)}, but a mesh needs triangles or "
            "tetrahedra alone. In Gmsh, do not recombine, and give the domain a physical group too."
        )
    blocks = [block.data[:, : block.dim + 1] for block in found.cells]
    cells = np.vstack([each for each in blocks if each.shape[1] == ndim + 1])
    used, numbers = np.unique(cells), np.full(len(found.points), -1)
    if used[0] < 0 or used[-1] >= len(numbers):
        raise ValueError(f"A cell of {path} has an index out of range, of {len(numbers)} nodes.")
    numbers[used], groups = np.arange(len(used)), defaultdict(list)
    for name, members in _groups(found, blocks, ndim):
        if members.shape[1] <= ndim and members.size:
            groups[name].append(numbers[members])
    boundaries = {}
    for name, parts in groups.items():
        facets = [each for each in parts if each.shape[1] == ndim]
        members = np.vstack(facets or [each.reshape(-1, 1) for each in parts])
        if (is_kept := members.min(axis=1) >= 0).any():
            boundaries[name] = members[is_kept]
            if not is_kept.all():
                warn(f"{path}: a part of {name!r} lies on no cell, and is left out. Embed it.")
    return found.points[used], numbers[cells], boundaries


def write(
    path: PathLike, points: np.ndarray, cells: list[np.ndarray], values: Mapping[str, np.ndarray]
) -> None:
    """With values at the points. VTK's formats need three coordinates."""
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    blocks = [(_SIMPLICES[each.shape[1] - 1], each) for each in cells]
    _meshio().write_points_cells(path, points, blocks, dict(values), file_format="vtu")


def _meshio() -> Any:
    try:
        import meshio
    except ImportError as error:
        raise ImportError(
            "Mesh files need meshio: pip install meshio, or install this package with [mesh]."
        ) from error
    return meshio


def _opened(path: Path) -> Any:
    """meshio prints why it cannot read a file, and then exits."""
    from unittest import mock

    meshio, said = _meshio(), io.StringIO()
    path.stat()

    def read_elements(file: Any, points: Any, groups: Any, *rest: Any) -> Any:
        """Of Gmsh's format 4.1, meshio needs a group for every entity, and reads only named ones.

        It also takes a reversed entity for one of another group.
        """
        names = rest[-1]
        if groups:
            groups = [{e: list(map(abs, own)) or [0] for e, own in each.items()} for each in groups]
            dim, known = 1 + bool(groups[3]), {tuple(each) for each in names.values()}
            tags = sorted({tag for own in groups[dim].values() for tag in own} - {0})
            names |= {str(tag): np.array([tag, dim]) for tag in tags if (tag, dim) not in known}
        return theirs(file, points, groups, *rest)

    theirs = meshio.gmsh._gmsh41._read_elements
    lenient = mock.patch.object(meshio.gmsh._gmsh41, "_read_elements", read_elements)
    try:
        with lenient, redirect_stdout(said), redirect_stderr(said):
            return meshio.read(path)
    except (Exception, SystemExit) as error:
        cause = said.getvalue() if isinstance(error, SystemExit) else repr(error)
        raise ValueError(f"meshio cannot read {path}: {' '.join(cause.split())}") from error


def _groups(found: Any, blocks: list[np.ndarray], ndim: int) -> Iterator[tuple[str, np.ndarray]]:
    """Names, each with some of its simplices. A format has sets, or else tags and their names."""
    sets = {name: each for name, each in found.cell_sets.items() if not name.startswith("gmsh:")}
    for name, chosen in sets.items():
        for block, rows in zip(blocks, chosen, strict=False):
            yield name, block[np.array([] if rows is None else rows, int)]
    names = {tuple(np.ravel(key).tolist()): name for name, key in found.field_data.items()}
    for tags in filter(None, map(found.cell_data.get, _TAGS)):
        for block, own in zip(blocks, map(np.ravel, tags), strict=True):
            for tag in np.unique(own[own > 0]).tolist():
                dim = block.shape[1] - 1
                if (tag, dim) in names or dim == ndim - 1:
                    yield names.get((tag, dim), str(tag)), block[own == tag]
    for name, nodes in found.point_sets.items():
        yield name, np.reshape(nodes, (-1, 1)).astype(int)
