import matplotlib.pyplot as plt
import meshio
import numpy as np
import pytest
from mesh_cases import box

from numpyro_coarea import ConstraintError, diagnostics, pde


def planes(mesh):
    """Draws of a + x, and some sensors."""
    levels = np.random.default_rng(0).normal(size=(50, 1))
    return levels + mesh.points[:, 0], pde.PointSensors(
        mesh, np.full((2, mesh.ndim), [[0.3], [0.6]])
    )


@pytest.mark.parametrize("mesh", [box(4), box(2, 3)])
def test_the_maps_show_the_mean_the_sd_some_draws_and_the_wells(mesh):
    draws, sensors = planes(mesh)
    figure = diagnostics.plot_field(mesh, draws, sensors=sensors.locations)
    shown = {axes.get_title(): axes.collections for axes in figure.axes if axes.get_title()}
    assert list(shown) == ["mean", "standard deviation", "draw 1", "draw 2", "draw 3"]
    mean, sd, last = (shown[title][0].get_array() for title in list(shown)[:3])
    np.testing.assert_allclose([mean.min(), mean.max()], draws[:, 0].mean() + np.r_[0, 1])
    np.testing.assert_allclose(sd, draws[:, 0].std())
    np.testing.assert_allclose(last.min(), draws[-1, 0])
    np.testing.assert_allclose(shown["draw 3"][1].get_offsets(), [[0.3, 0.3], [0.6, 0.6]])
    plt.close(figure)


@pytest.mark.parametrize("mesh", [box(4), box(2, 3)])
def test_a_vtu_file_holds_the_same(mesh, tmp_path):
    draws, sensors = planes(mesh)
    diagnostics.write_field(
        path := tmp_path / "a.vtu", mesh, draws, truth=draws[7], sensors=sensors
    )
    assert np.array_equal(pde.Mesh.read(path).cells, mesh.cells)
    found = meshio.read(path)
    expected = {"truth": draws[7, 0], "mean": draws[:, 0].mean(), "draw 3": draws[0, 0]}
    for name, level in expected.items():
        np.testing.assert_allclose(found.point_data[name], level + found.points[:, 0])
    np.testing.assert_allclose(found.point_data["standard deviation"], draws[:, 0].std())
    wells = found.points[found.cells_dict["vertex"].ravel()]
    np.testing.assert_array_equal(wells, found.points[found.point_data["sensor"] == 1])
    np.testing.assert_array_equal(wells[:, : mesh.ndim], sensors.locations)


def test_wrong_draws_and_names_are_refused(tmp_path):
    with pytest.raises(ConstraintError, match=r"mesh's shape \(25,\)"):
        diagnostics.plot_field(box(4), np.zeros((9, 24)))
    with pytest.raises(ConstraintError, match="a single field"):
        diagnostics.plot_field(box(4), np.zeros(25))
    with pytest.raises(ConstraintError, match=r"\.vtu"):
        diagnostics.write_field(tmp_path / "mesh.msh", box(4), np.zeros((9, 25)))
    assert not list(tmp_path.iterdir())


def test_another_kind_of_mesh_is_named():
    theirs = meshio.Mesh(box(2).points, {"triangle": box(2).cells})
    with pytest.raises(ValueError, match=r"got meshio\.Mesh\. pde\.Mesh\.read"):
        pde.Diffusion(theirs, fixed=[0])
    with pytest.raises(ValueError, match=r"got str\. pde\.Mesh\.read"):
        pde.MaternField("valley.msh")
    with pytest.raises(ConstraintError, match="another mesh"):
        pde.PointSensors(box(2), [[0.5, 0.5]])(np.zeros(25))
