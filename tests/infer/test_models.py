"""Models as people write them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, stats
from support import (
    assert_mean,
    assert_moments,
    conditional_gaussian,
    curve,
    draws_of,
    normal,
    reference,
    run,
    sample,
)

from numpyro_coarea import ManifoldConstraint, constraint, diagnose, pde


def moments(density, low, high):
    mass, mean, square = (
        integrate.quad(lambda x, k=k: x**k * density(x), low, high)[0] for k in range(3)
    )
    return mean / mass, np.sqrt(square / mass - (mean / mass) ** 2)


@pytest.mark.slow
def test_likelihoods_factors_scope_and_reparam_beside_a_constraint():
    def model():
        x, y = numpyro.sample("x", dist.Normal(1, 2)), normal("y")
        numpyro.sample("count", dist.Poisson(jnp.exp(x)), obs=3)
        numpyro.factor("tilt", -y)
        constraint("c", y * jnp.exp(x), obs=1)

    def density(x):
        y = np.exp(-x)
        prior = stats.norm.pdf(x, 1, 2) * stats.norm.pdf(y)
        return prior * stats.poisson.pmf(3, np.exp(x)) * np.exp(-y) * y

    wrapped = handlers.scope(handlers.reparam(model, {"x": LocScaleReparam(0)}), "a", ".")
    assert_moments(sample(wrapped)["a.x"], *moments(density, -4, 4))


@pytest.mark.slow
def test_a_simplex_and_a_support_that_depends_on_another_site():
    def model():
        p = numpyro.sample("p", dist.Dirichlet(jnp.array([2.0, 3, 4])))
        constraint("c", numpyro.sample("u", dist.Uniform(0, p[0])), obs=0.1)

    exact = moments(lambda p: stats.beta.pdf(p, 2, 7) / p, 0.1, 1)
    assert_moments(sample(model)["p"][..., 0], *exact)


def test_scan():
    sums = np.array([1.0, -1, 2, 0])

    def model():
        def step(level, total):
            level = numpyro.sample("level", dist.Normal(level, 1))
            constraint("c", level + numpyro.sample("error", dist.Normal()), obs=total)
            numpyro.deterministic("doubled", 2 * level)
            return level, None

        scan(step, 0.0, sums)

    wrapped = ManifoldConstraint(model, data={"doubled": np.zeros(4)}, noise=3.0)
    walk = np.minimum.outer(np.arange(1, 5), np.arange(1, 5))
    matrix, noise = np.vstack([np.eye(4), 2 * np.eye(4)]), np.repeat([1, 3], 4)
    mean, covariance = conditional_gaussian(np.zeros(4), walk, matrix, np.r_[sums, 0 * sums], noise)
    assert_moments(sample(wrapped)["level"], mean, np.sqrt(np.diag(covariance)))


@pytest.mark.slow
def test_masks_leave_out_missing_readings():
    readings = np.array([1.0, np.nan])

    def model():
        x = normal("x", 6)
        with handlers.mask(mask=np.isfinite(readings)):
            constraint("hard", x[:2], obs=readings)
            constraint("noisy", x[2:4], obs=readings, noise=1.0)
            numpyro.deterministic("recorded", x[4:])

    mcmc = run(ManifoldConstraint(model, data={"recorded": readings}))
    x = np.asarray(mcmc.get_samples(group_by_chain=True)["x"])
    np.testing.assert_allclose(x[..., [0, 4]], 1)
    assert_moments(x[..., [1, 2, 3, 5]], np.array([0, 0.5, 0, 0]), [1, 0.5**0.5, 1, 1])
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_noise_as_a_latent_site_with_repeated_readings():
    y = np.array([0.3, 0.9, -0.4, 1.2, 0.5, 0.1])

    def model():
        sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
        constraint("y", normal("mu"), obs=y, noise=sigma)

    def density(sigma):
        marginal = stats.multivariate_normal(cov=1 + sigma**2 * np.eye(len(y)))
        return stats.lognorm.pdf(sigma, 0.5) * marginal.pdf(y)

    assert_moments(sample(model)["sigma"], *moments(density, 0.05, 6))


@pytest.mark.slow
def test_lifting_each_family_of_an_unedited_model():
    def model():
        x = normal("x")
        numpyro.sample("a", dist.Normal(x, 1).expand([2]).to_event(1), obs=np.array([0.5, 1]))
        numpyro.sample("b", dist.LogNormal(x, jnp.exp(x / 2)), obs=2.0)
        numpyro.sample("t", dist.StudentT(3, x, 0.3), obs=-1.0)

    def density(x):
        rest = stats.lognorm.pdf(2, np.exp(x / 2), scale=np.exp(x)) * stats.t.pdf(-1, 3, x, 0.3)
        return stats.norm.pdf([0, 0.5, 1], x).prod() * rest

    mcmc = run(ManifoldConstraint(model, lift=["a", "b", "t"]), draws=8000)
    assert set(mcmc.get_samples()) == {"x"}
    assert_moments(np.asarray(mcmc.get_samples(True)["x"]), *moments(density, -5, 5))
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_a_noisy_site_without_data_conditions_on_nothing():
    def model():
        x = normal("x", 2)
        constraint("c", x.sum(), obs=2)
        constraint("future", x[0], obs=None, noise=1e-6)

    draws = sample(model)
    assert_moments(draws["future"], 1, 0.5**0.5)
    assert_mean(((draws["future"] - draws["x"][..., 0]) / 1e-6) ** 2, 1)


@pytest.mark.slow
def test_latents_and_rows_in_mixed_units():
    mean, sd = np.array([2e9, 3e-7, 0, 0]), np.array([1e8, 1e-8, 1, 1e5])
    matrix = np.array([[1e4, 1e20, 1e12, 0], [0, 1e-4, -1e-12, 0]])
    data = matrix @ (mean + sd)

    def model():
        constraint("c", matrix @ normal("x", 4, loc=mean, scale=sd), obs=data)

    unit = matrix * sd / np.abs(matrix * sd).max(axis=1, keepdims=True)
    centre, covariance = conditional_gaussian(np.zeros(4), np.eye(4), unit, unit.sum(axis=1))
    assert_moments((sample(model)["x"] - mean) / sd, centre, np.sqrt(np.diag(covariance)))


@pytest.mark.slow
def test_a_vague_prior_on_a_scale():
    """Nearly all its draws are below 10⁻⁴⁰. Given the readings, 1 / s² is Gamma(5/2, Σx² / 2)."""
    readings = np.array([1, -1, 2, -2, 0.5])

    def model():
        s = numpyro.sample("s", dist.Gamma(1e-3, 1e-3))
        constraint("c", normal("x", 6, scale=s)[:5], obs=readings)

    assert_mean(sample(model)["s"] ** -2, 5 / (readings @ readings), error=0.001)


@pytest.mark.slow
def test_a_model_that_is_nan_for_most_of_the_prior():
    def model():
        x = normal("x", 3)
        constraint("c", jnp.where(x[0] > 1.9, x[1] + x[2], jnp.nan))

    law = stats.truncnorm(1.9, np.inf)
    mcmc = run(model, draws=8000)
    assert_moments(draws_of(mcmc)["x"][..., 0], law.mean(), law.std())
    assert "the model is not finite" in str(diagnose(mcmc))


@pytest.mark.slow
def test_a_likelihood_whose_gradient_is_nan_where_its_value_is_not():
    def model():
        x = normal("x")
        numpyro.factor("tilt", jnp.where(x > 0, -(jnp.sqrt(x) ** 3), 0))
        constraint("c", x + normal("y"))

    exact = moments(lambda x: np.exp(-(x**2) - max(x, 0) ** 1.5), -6, 6)
    assert_moments(sample(model, draws=8000)["x"], *exact)


@pytest.mark.usefixtures("float32")
class TestSinglePrecision:
    def test_curve(self):
        mcmc = run(curve)
        assert mcmc.get_samples()["x"].dtype == np.float32
        assert_mean(mcmc.get_samples(True)["x"], 0.2014, unlike=0.5063)
        assert diagnose(mcmc).ok

    @pytest.mark.slow
    @pytest.mark.parametrize(("unit", "total"), [(1e9, 3e9), (1e6, 3.0)])
    def test_large_units_about_zero(self, unit, total):
        mcmc = run(lambda: constraint("c", normal("x", 3, scale=unit).sum(), obs=total))
        assert_moments(draws_of(mcmc)["x"] / unit, total / unit / 3, np.sqrt(2 / 3))
        assert diagnose(mcmc).ok

    @pytest.mark.slow
    def test_darcy(self):
        exact, forward = reference("darcy1d_d8_0"), pde.Darcy1D()
        mcmc = run(lambda: constraint("c", forward(normal("x", 8)), exact["observed"]), draws=8000)
        assert_mean(mcmc.get_samples(True)["x"], exact["mean"], error=0.002)
        report = diagnose(mcmc)
        assert report.ok
        assert report.sites["c"].max_residual < 1e-5
