"""Every model under JAX's transformations, in both precisions, and when its solve fails."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numpyro_coarea import pde
from numpyro_coarea._util.jaxprs import equations

TWO_POINTS = [(0.3, 0.45), (0.7, 0.2)]
SMALL = {"num_cells": 8, "locations": TWO_POINTS}
# Each model, its number of coefficients, and a size of coefficient at which its solve fails.
CASES = {
    "darcy1d": (pde.Darcy1D(), 8, 1e4),
    "darcy1d_fft": (pde.Darcy1D(64, num_cells=1024, locations=np.linspace(0, 1, 20)), 64, 1e4),
    "burgers": (pde.Burgers1D(), 8, 1e4),
    "darcy2d": (pde.Darcy2D(9, **SMALL), 9, 1e4),
    "darcy2d_cg": (pde.Darcy2D(9, **SMALL, method="cg"), 9, 1e4),
    "poisson": (pde.PoissonBenchmark(num_cells=8), 64, 1e4),
    "advection": (pde.Advection2D(9, **SMALL), 9, np.inf),
    "allen_cahn": (pde.AllenCahn2D(9, **SMALL), 9, 1e3),
    "navier_stokes": (pde.NavierStokes2D(9, **SMALL, time_step=0.02), 9, 1e4),
}


def draw(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def assert_close(actual, expected, tolerance):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max() + 1e-11


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_finite_differences_and_a_failure_stays_in_its_lane(name):
    forward, size, failing_scale = CASES[name]
    point, direction = draw(size), draw(size, seed=1)
    weights = draw(jax.eval_shape(forward, point).shape, seed=2)

    @jax.jit
    @jax.vmap
    def derivatives(point):
        def scalar(point):
            return forward(point) @ weights

        def tangent(function):
            return lambda point: jax.jvp(function, (point,), (direction,))[1]

        gradient, pull_back = jax.vjp(jax.grad(scalar), point)
        return {
            "value": scalar(point),
            "forward": tangent(scalar)(point),
            "reverse": gradient,
            "forward twice": tangent(tangent(scalar))(point),
            "reverse twice": pull_back(direction)[0],
        }

    step = 1e-5
    points = [point - step * direction, point, point + step * direction, failing_scale * point]
    results = {key: np.asarray(lanes) for key, lanes in derivatives(np.array(points)).items()}
    slope, bend = ((results[key][2] - results[key][0]) / (2 * step) for key in ("value", "reverse"))
    assert_close(results["forward"][1], slope, 1e-6)
    assert_close(results["reverse"][1] @ direction, slope, 1e-6)
    assert_close(results["forward twice"][1], bend @ direction, 1e-5)
    assert_close(results["reverse twice"][1], bend, 1e-5)
    for key in ("value", "forward", "reverse"):
        assert np.isnan(results[key][3]).all()


@pytest.mark.parametrize("name", CASES)
def test_model_survives_pickling_and_is_a_jit_argument_in_either_precision(name):
    forward, size, _ = CASES[name]
    point = draw(size)
    apply = jax.jit(lambda forward, point: forward(point))
    restored = pickle.loads(pickle.dumps(forward))
    assert restored == forward
    with jax.numpy_rank_promotion("raise"):
        double = apply(restored, point)
        with jax.enable_x64(False):
            single = apply(restored, point)
    assert (double.dtype, single.dtype) == (np.float64, np.float32)
    assert_close(single, double, 1e-4)
    assert jax.eval_shape(forward, point.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("name", CASES)
def test_integers_are_accepted_and_wrong_shapes_refused(name):
    forward, size, _ = CASES[name]
    assert jax.eval_shape(forward, [1] * size).dtype == np.float64
    with pytest.raises(ValueError, match=rf"coefficients of shape \({size},\), got \(2, {size}\)"):
        forward(np.zeros((2, size)))
    with pytest.raises(ValueError, match=r"of shape .*, got \(3,\)"):
        forward.solver(np.zeros(3))


def count_primitive(jaxpr, name):
    return sum(each.primitive.name == name for each in equations(jaxpr))


@pytest.mark.parametrize("name", ["darcy2d", "poisson"])
def test_one_factorisation_serves_the_solve_the_adjoints_and_second_derivatives(name):
    forward, size, _ = CASES[name]

    def energy(point):
        readings, pull_back = jax.vjp(forward, point)
        (jacobian,) = jax.vmap(pull_back)(jnp.eye(readings.size)[:2])
        return jnp.linalg.slogdet(jacobian @ jacobian.T)[1] + readings.sum()

    program = jax.jit(jax.value_and_grad(energy)).trace(draw(size))
    assert count_primitive(program.jaxpr.jaxpr, "cholesky") == 1


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_contrast_beyond_the_precision_gives_nan(method):
    solver = pde.Darcy2D(9, **SMALL, method=method).solver
    island = np.pad(np.ones((3, 3)), 3)
    assert np.isfinite(solver(15 * island)).all()
    assert np.isnan(solver(35 * island)).all()


def test_a_state_too_large_for_the_time_step_gives_nan_before_it_overflows():
    allen_cahn = pde.AllenCahn2D(1, num_cells=4, final_time=0.1, time_step=0.1).solver
    assert np.isfinite(allen_cahn(np.full((4, 4), 2))).all()
    assert np.isnan(allen_cahn(np.full((4, 4), 3))).all()

    navier_stokes = CASES["navier_stokes"][0].solver
    shear = 2 * np.pi * np.cos(2 * np.pi * navier_stokes.input_grid.coordinates[0])
    assert np.isfinite(navier_stokes(shear)).all()
    assert np.isnan(navier_stokes(4 * shear)).all()


def test_darcy1d_readings_equal_its_parts_in_turn():
    forward = pde.Darcy1D(source=lambda x: 1 + jnp.sin(9 * x), locations=[0, 0.123, 0.99, 1])
    assert_allclose(forward(draw(8)), forward.sensors(forward.solve(draw(8))), atol=1e-15)


def test_darcy1d_scales_to_4096_modes():
    fine = pde.Darcy1D(4096, num_cells=8192)
    point = np.pad(draw(8), (0, 4088))
    assert_allclose(fine(point), pde.Darcy1D(num_cells=512)(point[:8]), rtol=1e-4)


def test_a_model_can_be_built_while_tracing():
    def readings(point):
        return pde.Darcy1D(source=lambda x: jnp.exp(0 * x))(point)

    assert_array_equal(jax.jit(readings)(draw(8)), jax.jit(pde.Darcy1D())(draw(8)))
