import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.linalg import null_space
from support import assert_conditioned_normal

from examples import field_2d, own_pde, residual_form
from numpyro_coarea import diagnostics

pytestmark = pytest.mark.optimised


def test_own_solver_is_second_order_accurate():
    x = own_pde.GRID.axis
    exact = (1 - np.cosh(5 * (x - 0.5)) / np.cosh(2.5)) / 25
    assert_allclose(own_pde.solve(np.zeros_like(x)), exact, atol=x[1] ** 2 / 12)


@pytest.mark.slow
def test_own_pde_fits_its_thermometers(tmp_path):
    truth, draws = own_pde.main(tmp_path, num_samples=25_000)
    readings = jax.vmap(lambda each: own_pde.SENSORS(own_pde.solve(each)))(draws["log_heat"])
    assert_allclose(readings - truth["temperature"][None], 0, atol=1e-8)
    assert np.all(np.abs(draws["z"].mean(axis=0) - truth["z"]) < 4 * draws["z"].std(axis=0))
    forward = lambda z: own_pde.SENSORS(own_pde.solve(3 * own_pde.FIELD(z)))  # noqa: E731
    assert_conditioned_normal(forward, np.asarray(draws["z"])[None])
    assert (tmp_path / "own_pde.png").exists()


@pytest.mark.slow
def test_field_2d_fits_its_wells(tmp_path):
    truth, theta = field_2d.main(num_samples=3000, output=tmp_path)
    assert_allclose(jax.vmap(field_2d.FORWARD)(theta) - field_2d.FORWARD(truth)[None], 0, atol=1e-8)
    assert np.all(np.abs(theta.mean(axis=0) - truth) < 4 * theta.std(axis=0))
    assert_conditioned_normal(field_2d.FORWARD, np.asarray(theta)[None])
    assert (tmp_path / "field_2d.png").exists()


@pytest.mark.slow
def test_residual_form_has_the_density_of_the_solver_form():
    """Both as densities on the solver form's surface, at points that need not share their data."""
    model, forward = residual_form.residual_form, residual_form.SOLVER_FORM.forward
    theta = np.random.default_rng(0).normal(size=(6, 8))
    draws = {"theta": theta, "u": jax.vmap(forward.solve)(theta)[:, 1:-1]}
    inputs = (forward(theta[0]),)

    def log_stretch(theta):
        """Of an element of the surface, when u is added to its coordinates."""
        rises = jax.jacfwd(forward.solve)(theta) @ null_space(jax.jacrev(forward)(theta))
        return np.linalg.slogdet(np.eye(5) + rises.T @ rises)[1] / 2

    def log_ratio(draw):
        densities = [
            log_density(handlers.block(each, hide=["pde", "y"]), inputs, {}, draw)[0]
            for each in (model, residual_form.SOLVER_FORM)
        ]
        return densities[0] - densities[1]

    gap = jax.vmap(log_ratio)(draws) + np.array([log_stretch(each) for each in theta])
    gap -= diagnostics.log_sensitivity(model, draws, inputs)
    gap += diagnostics.log_sensitivity(residual_form.SOLVER_FORM, draws, inputs)
    assert np.ptp(gap) < 1e-8
    assert_allclose(
        residual_form.residual(forward.field(theta[0]), forward.solve(theta[0])), 0, atol=1e-9
    )
