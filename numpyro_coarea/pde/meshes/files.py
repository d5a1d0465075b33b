"""Mesh files, through meshio."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_coarea._util.archive import PathLike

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
        members = numbers[members]
        if members.shape[1] <= ndim and (members := members[members.min(axis=1) >= 0]).size:
            groups[name].append(members)
    boundaries = {
        name: np.vstack([each for each in parts if each.shape[1] == ndim])
        if any(each.shape[1] == ndim for each in parts)
        else np.concatenate(parts, axis=None)
        for name, parts in groups.items()
    }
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

    def with_whole_data(*args: Any, cell_data: dict, **rest: Any) -> Any:
        """With Gmsh's "save all elements" only some have a physical tag, which meshio refuses."""
        whole = {name: each for name, each in cell_data.items() if len(each) == len(args[1])}
        return meshio.Mesh(*args, cell_data=whole, **rest)

    lenient = mock.patch("meshio.gmsh._gmsh41.Mesh", with_whole_data)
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
