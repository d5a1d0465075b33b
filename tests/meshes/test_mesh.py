"""Meshes as people have them, and readings on them.

The files are Gmsh 4.15's, of a 2 × 1 plate with a hole. Its centre is a node of no cell, and the
plate is in two physical groups, for which the older format writes every triangle twice.
"""

import pickle
import sys
from pathlib import Path

import jax
import meshio
import numpy as np
import pytest
from mesh_cases import box, valley

from numpyro_coarea import ConstraintWarning, pde

FILES = Path(__file__).with_name("files")
SQUARE, HALVES = np.array([[0, 0], [1, 0], [1, 1], [0, 1.0]]), [[0, 1, 2], [0, 2, 3]]
FORMS = ["msh22.msh", "binary.msh", "all_elements.msh", "second_order.msh", "abaqus.inp"]


def across(mesh, fixed=("left", "right")):
    return pde.Diffusion(mesh, fixed).outflow(fixed[1], 0.0, boundary=[1, 0])


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_is_the_same_mesh(name):
    mesh, usual = pde.Mesh.read(str(FILES / name)), pde.Mesh.read(FILES / "msh41.msh")
    assert mesh.ndim == 2
    assert (mesh.shape, mesh.cells.shape) == (usual.shape, usual.cells.shape)
    assert np.all(mesh.points[mesh.boundaries["left"], 0] == 0)
    radii = np.linalg.norm(mesh.points - [0.7, 0.5], axis=1)
    np.testing.assert_array_equal(mesh.boundaries["hole"], np.flatnonzero(radii < 0.151))
    rim = np.union1d(mesh.boundaries["outer"], mesh.boundaries["hole"])
    np.testing.assert_array_equal(rim, mesh.boundary_nodes)
    np.testing.assert_allclose(across(mesh), across(usual), rtol=1e-9)


def test_the_names_of_a_file():
    mesh = pde.Mesh.read(FILES / "msh22.msh")
    assert set(mesh.boundaries) == {"left", "right", "hole", "outer", "well", "9"}
    np.testing.assert_array_equal(mesh.points[mesh.boundaries["well"]], [[1.5, 0.5]])
    assert np.all(mesh.points[mesh.boundaries["9"], 1] == 0)
    bare = pde.Mesh.read(FILES / "no_groups.msh")
    assert (bare.shape, bare.boundaries) == (mesh.shape, {})
    with pytest.raises(ValueError, match=r"no boundary 'Left'.*'left'"):
        pde.Diffusion(mesh, "Left")


def test_groups_that_overlap_or_reverse_a_curve_are_whole():
    with pytest.warns(ConstraintWarning, match="a part of 'river' lies on no cell"):
        mesh = pde.Mesh.read(FILES / "groups.msh")
    x, y = mesh.points.T
    masks = {"signed": (y == 0) | (x == 1), "1": (y == 1) | (x == 0), "2": (x == 0) | (y == 0)}
    for name, mask in masks.items():
        np.testing.assert_array_equal(mesh.boundaries[name], np.flatnonzero(mask))


def test_a_file_of_tetrahedra():
    mesh = pde.Mesh.read(FILES / "block.msh")
    assert set(mesh.boundaries) == {"left", "right", "edge"}
    np.testing.assert_allclose(across(mesh), 0.5)


def test_files_that_cannot_serve(tmp_path, capsys):
    with pytest.raises(FileNotFoundError):
        pde.Mesh.read(tmp_path / "none.msh")
    cut = (FILES / "msh41.msh").read_text()[:2000]
    for name, text in {"a.msh": "no mesh", "b.msh": "", "c.msh": cut, "d.txt": "1 2"}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=name):
            pde.Mesh.read(tmp_path / name)
    assert capsys.readouterr() == ("", "")
    points = np.pad(np.vstack([SQUARE, [[2, 0]]]), ((0, 0), (0, 1)))
    mixed = {"quad": [[0, 1, 2, 3]], "triangle": [[1, 4, 2]]}
    for kind, cells in {"quad": mixed, "line": {"line": [[0, 1]]}}.items():
        meshio.write_points_cells(tmp_path / "e.vtu", points, cells)
        with pytest.raises(ValueError, match=f"kinds.*{kind}"):
            pde.Mesh.read(tmp_path / "e.vtu")


def test_without_meshio(monkeypatch):
    monkeypatch.setitem(sys.modules, "meshio", None)
    with pytest.raises(ImportError, match="pip install meshio"):
        valley()


@pytest.mark.parametrize("flat", [1, 2])
def test_arrays_keep_their_numbering(flat):
    plain = box(3)
    points = np.insert(np.vstack([[1.01, 0], plain.points]), flat, 7.0, axis=1)
    cells = np.vstack([plain.cells[:5, ::-1], plain.cells[3:]]) + 1.0
    mesh = pde.Mesh(points, cells, {k: v + 1 for k, v in plain.boundaries.items()})
    z, options = np.random.default_rng(0).normal(size=17), {"source": 1.0, "boundary": [0, 1]}
    found, expected = (
        pde.Diffusion(each, ["x0", "x1"])(pde.MaternField(each)(own, length=0.5), **options)
        for each, own in ((mesh, z), (plain, z[1:]))
    )
    np.testing.assert_allclose(found, np.r_[1, expected], atol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SQUARE, [*HALVES, [1, 1, 2]]), r"Cell 2 has no size: its nodes \[1, 1, 2\]"),
        (([*SQUARE, [0.3, 0.3]], [*HALVES, [0, 4, 2]]), "Cell 2 has no size"),
        ((SQUARE, np.add(HALVES, 1)), "row 1 has the index 4, which is out of range"),
        ((SQUARE, [[0, 1, -1]]), "index -1"),
        ((SQUARE, [[0, 1, 2.5]]), "index 2.5"),
        ((SQUARE.T, HALVES), r"shapes are \(2, 4\)"),
        ((SQUARE, [[0, 1, 2, 3]]), "four corners in one plane"),
        ((np.c_[SQUARE, [0, 0, 1, 2]], HALVES), "do not share"),
        (([*SQUARE[:3], [np.nan, 1]], HALVES), "points must be finite"),
        (([*SQUARE, [2, 0]], [*HALVES, [0, 2, 4]]), r"overlap.*\[0, 2\]"),
        (([*SQUARE[:3], [2, 1]], HALVES), r"overlap.*\[0, 2\]"),
        ((SQUARE, HALVES, {"a": [[1, 3]]}), r"'a', \[1, 3\] is no cell's side"),
        ((SQUARE, HALVES, {"a": SQUARE[:, 0] > 5}), "no node in the boundary 'a'"),
        ((SQUARE, HALVES, {"a": [True, False]}), "As a mask"),
    ],
)
def test_a_bad_mesh_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pde.Mesh(*arguments)


def test_a_mesh_is_a_value():
    points = SQUARE.copy()
    mesh, points[2] = pde.Mesh(points, HALVES), 2
    assert mesh == pickle.loads(pickle.dumps(mesh)) == pde.Mesh(SQUARE, HALVES)
    assert pickle.loads(pickle.dumps(valley())) == valley()
    assert mesh != pde.Mesh(points, HALVES)
    assert jax.jit(lambda mesh: mesh.points.sum())(mesh) == 4


@pytest.mark.parametrize("mesh", [box(9, grading=3.0), box(3, 3)])
def test_sensors_read_a_plane_anywhere(mesh):
    places = np.random.default_rng(0).random((200, mesh.ndim)) ** 3
    places, slope = np.vstack([places, mesh.points]), np.arange(1.0, mesh.ndim + 1)
    sensors = pde.PointSensors(mesh, places)
    np.testing.assert_allclose(sensors(mesh.points @ slope), places @ slope, atol=1e-12)
    values = np.random.default_rng(1).normal(size=mesh.shape)
    np.testing.assert_allclose(sensors(values)[200:], values, atol=1e-9)


def test_a_sensor_in_a_hole_is_outside():
    with pytest.raises(ValueError, match=r"sensor at \[2100.0, 1200.0\], in row 1, lies outside"):
        pde.PointSensors(valley(), [[500, 1000], [2100, 1200]])
    with pytest.raises(ValueError, match=r"well at \[-1.0, 900.0\]"):
        pde.Diffusion(valley(), "lake", wells=[[-1, 900]])
