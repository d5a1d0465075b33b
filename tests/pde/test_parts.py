"""Sensors, parts of the user's own, and refusals."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_coarea import pde


@pytest.mark.parametrize("points", ["nodes", "midpoints", "periodic"])
def test_sensors_between_points_are_exact_for_bilinear_functions(points):
    def bilinear(x, y):
        return 1 + 2 * x - 3 * y + 5 * x * y

    grid = pde.Grid(7, 2, points)
    locations = np.array([(0.123, 0.77), (3 / 7, 0.5), grid.axis[[0, -1]], grid.axis[[-1, 0]]])
    readings = pde.PointSensors(grid, locations)(bilinear(*grid.coordinates))
    assert_allclose(readings, bilinear(*locations.T), atol=1e-14)


def test_periodic_sensors_wrap_around():
    sensors = pde.PointSensors(pde.Grid(4, points="periodic"), [0.875, 1])
    assert_allclose(sensors([10, 0, 0, 20]), [15, 10])


def uniform_field(level):
    return jnp.full(48, level)


def test_plain_functions_serve_as_parts():
    forward = pde.ForwardModel(uniform_field, pde.Darcy1D().solver, jnp.max)
    restored = pickle.loads(pickle.dumps(forward))
    assert_allclose(jax.jit(lambda forward: forward(np.log(2)))(restored), 1 / 16)


def test_darcy1d_uses_a_replaced_part():
    forward = pde.Darcy1D()
    swapped = eqx.tree_at(lambda model: model.sensors, forward, jnp.max)
    assert_allclose(swapped(np.zeros(8)), 1 / 8)


def test_time_steps_default_to_the_published_settings():
    models = pde.Advection2D(), pde.AllenCahn2D(), pde.NavierStokes2D()
    assert [model.solver.num_steps for model in models] == [128, 132, 200]
    assert [model.field.num_modes for model in models] == [64] * 3
    assert [len(model.sensors.locations) for model in models] == [64] * 3


LINE, RING, DARCY = pde.Grid(8), pde.Grid(48, points="periodic"), pde.Darcy1D()
REFUSALS = {
    "time_step=0.014 is unstable": lambda: pde.Advection2D(time_step=0.014),
    "time_step=0.06 is unstable": lambda: pde.AllenCahn2D(time_step=0.06),
    "time_step=0.01 is unstable": lambda: pde.NavierStokes2D(time_step=0.01),
    "time_step=0.001 is unstable": lambda: pde.NavierStokes2D(time_step=1e-3, max_speed=5),
    "time_step must be positive": lambda: pde.AllenCahn2D(time_step=0),
    "final_time must be finite": lambda: pde.Advection2D(final_time=np.inf),
    "velocity must have two components": lambda: pde.Advection2D(velocity=1.0),
    "viscosity must be positive": lambda: pde.Burgers1D(viscosity=-1),
    "viscosity must be one fixed number": lambda: jax.jit(lambda v: pde.Burgers1D(viscosity=v))(1),
    "48 cells cannot resolve 48 modes": lambda: pde.Darcy1D(48),
    "8 cells cannot resolve 64 modes": lambda: pde.Darcy2D(num_cells=8),
    "8 cells cannot resolve 10 modes": lambda: pde.GaussianField(LINE, 10).coefficients([0] * 9),
    "num_modes must be an integer": lambda: pde.Darcy1D(8.5),
    "num_modes must be at least 1": lambda: pde.GaussianField(LINE, 0),
    "num_modes must be a square": lambda: pde.Darcy2D(50),
    "num_cells must be a multiple of 8": lambda: pde.PoissonBenchmark(num_cells=20),
    "method must be one of": lambda: pde.Darcy2D(method="lu"),
    "source must be one number or have shape": lambda: pde.Darcy2D(source=np.ones(18)),
    "source must be finite": lambda: pde.Darcy1D(source=np.nan),
    "source must be fixed real numbers": lambda: pde.Darcy1D(source=None),
    "lies outside the grid": lambda: pde.Darcy1D(locations=[12, 24]),
    "locations must have shape": lambda: pde.Darcy2D(locations=[0.5, 0.5]),
    "at least one sensor": lambda: pde.Darcy1D(locations=[]),
    "Expected real coefficients": lambda: DARCY(np.ones(8, complex)),
    "ndim must be 1 or 2": lambda: pde.Grid(8, 3),
    "points must be one of": lambda: pde.Grid(8, points="cells"),
    "grid must be a Grid": lambda: pde.GaussianField(64),
    "Expected a Grid with ndim=1": lambda: pde.GaussianField(LINE).on(pde.Grid(8, 2)),
    "boundary must be one of": lambda: pde.GaussianField(LINE, boundary="robin"),
    "periodic grid needs boundary='periodic'": lambda: pde.GaussianField(LINE).on(RING),
    "infinite variance": lambda: pde.GaussianField(LINE, kappa=0),
    "must not be negative": lambda: pde.GaussianField(LINE, alpha=-2),
    "sensors must be callable": lambda: pde.ForwardModel(DARCY.field, DARCY.solver, [0.5]),
    "field on solver.input_grid": lambda: pde.ForwardModel(
        pde.GaussianField(RING), DARCY.solver, DARCY.sensors
    ),
    "sensors on solver.output_grid": lambda: pde.ForwardModel(
        DARCY.field, DARCY.solver, pde.PointSensors(LINE, [0.5])
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
