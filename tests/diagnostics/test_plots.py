import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_coarea import ConstraintError, diagnostics, pde

DRAWS = np.random.default_rng(0).normal(size=(2000, 5))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_field_bands_span_the_central_quantiles():
    (axes,) = diagnostics.plot_field(pde.Grid(4), DRAWS).axes
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(np.unique(heights), np.sort(np.quantile(DRAWS, [0.05, 0.95], axis=0), None))


def test_maps_have_x_across():
    grid = pde.Grid(4, ndim=2)
    x = grid.coordinates[0]
    (mesh,) = diagnostics.plot_field(grid, [x, 3 * x]).axes[0].collections
    corners = mesh.get_coordinates()[..., 0]
    assert_allclose(mesh.get_array(), corners[:-1, :-1] + corners[1:, 1:])


def test_sensitivity_sums_the_slopes_of_the_readings():
    forward, theta = pde.Darcy1D(2, num_cells=4), np.array([0.3, -0.5])
    field, steps = np.asarray(forward.field(theta)), 1e-6 * np.eye(4)
    rises = [forward.sensors(forward.solver(field + step)) - forward(theta) for step in steps]
    line = diagnostics.plot_sensitivity(forward, theta).axes[2].lines[0]
    assert_allclose(line.get_ydata(), np.abs(np.array(rises)).sum(axis=1) / 1e-6, rtol=1e-4)


def test_marginals_are_densities_even_when_mass_lies_outside():
    half_outside = np.vstack([DRAWS, DRAWS + 100])
    (axes,) = diagnostics.plot_marginals({"ours": half_outside}, DRAWS, [3]).axes
    assert np.trapezoid(*axes.lines[0].get_data()[::-1]) == pytest.approx(0.5, abs=0.01)


def test_covariances_and_ratios_are_labelled_with_their_errors():
    assert diagnostics.plot_covariances({"a": 2 * DRAWS}, DRAWS).axes[1].get_title() == "a: 300%"
    figure = diagnostics.plot_density_ratio({"a": DRAWS[:, 0]}, DRAWS[:, 0])
    assert figure.axes[0].lines[0].get_label() == "a: slope 0.00"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: diagnostics.plot_field(pde.Grid(8), DRAWS), "grid's shape"),
        (lambda: diagnostics.plot_marginals({"a": DRAWS}, DRAWS, [5]), "coordinates"),
        (lambda: diagnostics.plot_sensitivity(np.sin, DRAWS[0]), "ForwardModel"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(ConstraintError, match=cause):
        call()


def test_importing_loads_no_plotting_or_table_library():
    code = "import sys, numpyro_coarea.baselines; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"arviz", "matplotlib", "pandas"} & set(loaded)
