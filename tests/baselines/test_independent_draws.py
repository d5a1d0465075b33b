"""Rejection, projection and guidance, where their laws are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

from numpyro_coarea import ConstraintError, ConstraintWarning, baselines, constraint, problems

KEY = jax.random.key(0)
ROWS = np.array([[1.0, 1, 0], [0, 2, 1], [1, 0, -1]])
DATA = np.array([1.0, -1, 0.5])


def linear():
    """A hard site with a masked entry, a noisy site and a likelihood, on a transformed latent."""
    x = jnp.log(numpyro.sample("scale", dist.LogNormal().expand([3]).to_event(1)))
    hard, noisy, soft = ROWS @ numpyro.deterministic("x", x)
    with numpyro.plate("readings", 2), handlers.mask(mask=np.array([True, False])):
        constraint("hard", jnp.stack([hard, noisy]), obs=np.array([DATA[0], np.nan]))
    constraint("noisy", noisy, obs=DATA[1], noise=0.8)
    numpyro.sample("soft", dist.Normal(soft, 1.5), obs=DATA[2])


def assert_conditional_normal(run, hard_noise=0.0, step_bias=0.0):
    gain = ROWS.T @ np.linalg.inv(ROWS @ ROWS.T + np.diag([hard_noise, 0.8, 1.5]) ** 2)
    sd, error = np.sqrt(np.diag(np.eye(3) - gain @ ROWS)), 4 / np.sqrt(run.effective_size)
    assert error < 0.1
    assert_allclose((run.samples["x"].mean(axis=0) - gain @ DATA) / sd, 0, atol=error)
    assert_allclose(run.samples["x"].std(axis=0), sd, rtol=error / np.sqrt(2) + step_bias)


def test_rejection_samples_the_posterior():
    run = baselines.rejection(KEY, linear, band=0.2, num_samples=4000, progress_bar=False)
    assert_conditional_normal(run)
    assert run.effective_size < len(run.samples["x"]) == 4000


def test_guidance_tends_to_the_soft_posterior():
    options = {"noise": 0.5, "num_samples": 4096, "step_size": 0.005, "progress_bar": False}
    # Unadjusted steps inflate a standard deviation by h·curvature/4, and the curvature is below 16.
    assert_conditional_normal(baselines.guided_langevin(KEY, linear, **options), 0.5, 0.02)


def test_projection_is_exact_for_linear_rows_and_a_standard_prior():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([3]).to_event(1))
        constraint("hard", ROWS[0] @ x, obs=DATA[0])
        constraint("noisy", ROWS[1:] @ x, obs=DATA[1:], noise=np.array([0.8, 1.5]))

    run = baselines.projection(KEY, model, num_samples=4000, progress_bar=False)
    assert_conditional_normal(run)
    assert_allclose(run.samples["x"] @ ROWS[0], DATA[0])


def test_weighted_projection_divides_by_the_gradient():
    # Each draw falls straight onto x = ±1, where the slopes are 1 and 4.
    model = problems.InverseProblem(lambda v: jnp.maximum(v[0] - 1, -4 * (v[0] + 1)), 2)
    run = baselines.projection(KEY, model, (0.0,), num_samples=4000, weighted=True)
    right = stats.norm.sf(-0.6)
    share = right / (right + (1 - right) / 4)
    error = np.sqrt(share * (1 - share) / run.effective_size)
    assert np.mean(run.samples["theta"][:, 0] > 0) == pytest.approx(share, abs=4 * error)


def test_band_convergence_on_a_normal():
    model = problems.InverseProblem(lambda theta: theta[0], 1)
    table = baselines.band_convergence(KEY, model, (0.0,), bands=[0.1, 0.2], num_samples=4000)
    assert list(table.index) == [0.2, 0.1]
    assert_allclose(table["acceptance"], 2 * stats.norm.cdf([0.2, 0.1]) - 1, rtol=4 / 4000**0.5)
    # Both laws are nearly uniform, so their quantiles differ by half of 0.1 on average.
    assert table["w1_to_next"][0.2] == pytest.approx(0.05, abs=table["floor"][0.2])


def test_a_hopeless_band_says_how_near_it_came():
    with pytest.raises(ConstraintError, match=r"'y': 0 of 2,048 proposals.*nearest"):
        baselines.rejection(KEY, problems.curve(), ([50.0],), band=0.1, max_proposals=2000)


def test_uneven_weights_give_a_warning():
    def model():
        x = numpyro.sample("x", dist.Normal())
        constraint("wide", x)
        numpyro.sample("sharp", dist.Normal(x, 1e-3), obs=0.0)

    with pytest.warns(ConstraintWarning, match="degenerate"):
        baselines.rejection(KEY, model, band=5.0)


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (dist.ImproperUniform(dist.constraints.real, (), ()), "'x' is improper"),
        (dist.Normal().mask(False), "'x' is masked"),
    ],
)
def test_priors_that_cannot_be_drawn_are_refused(prior, cause):
    with pytest.raises(ConstraintError, match=cause):
        baselines.rejection(KEY, lambda: constraint("c", numpyro.sample("x", prior)), band=0.1)
