"""`laplace` is exact on Gaussians, close on mild fields, and says so where it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from field_cases import MATRIX, amplitude, amplitude_moments, curve_moments, curves, hidden, linear
from scipy import stats
from support import assert_moments, conditional_gaussian, normal, plane, slow_but

from benchmarks.aquifer import Aquifer, Flow, reference
from numpyro_coarea import ConstraintError, constraint, inequality, laplace

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("size", "rows", "noise"), slow_but([0], [(5, 3, 0.3), (200, 40, 0.1), (3, 1500, 2.0)])
)
def test_a_linear_model_is_exact(size, rows, noise):
    rng = np.random.default_rng(0)
    matrix, scale = rng.normal(size=(rows, size)), np.geomspace(0.1, 30, size)
    y, noises = rng.normal(size=rows), np.r_[0, np.full(rows - 1, noise)]

    def model(y):
        values = matrix @ jnp.log(numpyro.sample("x", dist.LogNormal(1, scale).to_event()))
        constraint("hard", values[0], obs=y[0])
        constraint("noisy", values[1:], obs=y[1:], noise=noise)

    fit, prior = laplace(KEY, model, y=y), np.diag(scale**2)
    mean, covariance = conditional_gaussian(np.ones(size), prior, matrix, y, noises)
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((np.log(fit.mode["x"]) - mean) / sd, 0, atol=1e-3)
    marginal = matrix.sum(axis=1), matrix @ prior @ matrix.T + np.diag(noises**2)
    exact = stats.multivariate_normal.logpdf(y, *marginal)
    assert fit.log_evidence == pytest.approx(exact, abs=1e-3)
    assert_moments(np.log(fit.sample(KEY, 2000)["x"])[None, :, :20], mean[:20], sd[:20])
    check = fit.check(KEY, 100)
    assert check.ok, check
    assert check.efficiency > 0.9
    assert check.log_evidence == pytest.approx(exact, abs=0.15)


@pytest.mark.slow
def test_it_allows_for_the_coarea_factor():
    fit, (mean, wrong, log_evidence) = laplace(KEY, curves, 8, 0.2), curve_moments(0.2)
    found = hidden(fit.sample(KEY, 8000)["z"])[:, :8].mean()
    assert abs(found - mean) < 0.03 < abs(wrong - mean) / 4
    assert fit.log_evidence == pytest.approx(8 * log_evidence, abs=0.1)


@pytest.mark.slow
def test_an_amplitude_is_integrated_over():
    fit, (mean, sd, log_evidence) = laplace(KEY, amplitude, linear(MATRIX)), amplitude_moments()
    found = np.log(fit.sample(KEY, 4000)["a"])
    assert found.mean() == pytest.approx(mean, abs=0.2 * sd)
    assert found.std() == pytest.approx(sd, rel=0.1)
    assert fit.log_evidence == pytest.approx(log_evidence, abs=0.1)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_aquifer_for_300_solves():
    aquifer, exact = Aquifer.named("aquifer_n32_m50"), reference("aquifer_n32_m50")
    flow = Flow(aquifer)
    fit = laplace(KEY, aquifer.model, flow.wrapped())
    spent = flow.solves
    found = aquifer.quantities(fit.sample(KEY, 4000))
    assert flow.solves == spent <= 300
    assert np.mean(((found.mean(axis=0) - exact["mean"]) / exact["sd"]) ** 2) < 0.2**2
    assert np.median(found.std(axis=0) / exact["sd"]) == pytest.approx(1, abs=0.1)
    heads = flow.forward(aquifer.log_k(fit.mode["z"], 1, 8))
    np.testing.assert_allclose(heads, aquifer.observed, atol=1e-9)
    check = fit.check(KEY, 100)
    assert check.ok, check


def two_branches():
    constraint("c", normal("x", loc=0.2) ** 2 + 0.01 * normal("y"), obs=1.0)


def two_branches_outside():
    constraint("c", linear(np.array([[1, 0.01]]))(normal("x", 2, loc=0.2)) ** 2, obs=1.0)


def parabola():
    constraint("c", normal("y") - normal("x") ** 2, obs=0.0)


def ring():
    constraint("c", jnp.sum(normal("x", 2, loc=0.2) ** 2), obs=1.0)


def heavy_tail():
    numpyro.sample("w", dist.Cauchy())
    plane()


def heavy_among_many():
    numpyro.sample("w", dist.StudentT(3))
    constraint("c", normal("x", 20).sum(), obs=1.0)


def skewed():
    numpyro.sample("g", dist.Gamma(0.5))
    plane()


@pytest.mark.parametrize(
    ("model", "words"),
    slow_but(
        [0],
        [
            (two_branches, "other modes"),
            (two_branches_outside, "other initial values"),
            (parabola, "sd of 'y'"),
            (ring, "cannot be projected"),
            (heavy_tail, "'w'"),
            (heavy_among_many, "heavier tail in 'w'"),
            (skewed, "'g'"),
        ],
    ),
)
def test_the_check_flags_a_posterior_that_the_fit_misses(model, words):
    check = laplace(KEY, model).check(KEY, 100)
    assert not check.ok
    assert words in " ".join(check.findings), check
    assert "run CoCoS" in str(check)


@pytest.mark.slow
def test_pins_and_bounds():
    def model():
        v = numpyro.sample("v", dist.Uniform(0, np.array([10.0, 10, 0])).to_event())
        constraint("balance", v[0] - v[1] - v[2])
        inequality("room", v[0], upper=8.0)

    fit = laplace(KEY, model)
    assert fit.mode["v"][0] == pytest.approx(fit.mode["v"][1])
    assert np.all(fit.sample(KEY, 10)["v"][:, 2] == 0)


def test_refusals():
    def improper():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        constraint("c", x + normal("y"), obs=1.0)

    fit = laplace(KEY, improper)
    assert fit.mode["x"] == pytest.approx(1)
    with pytest.raises(ConstraintError, match="improper"):
        _ = fit.log_evidence
    with pytest.raises(ConstraintError, match="at least 16"):
        fit.check(KEY, 3)
    with pytest.raises(ConstraintError, match="key"):
        laplace(improper, KEY)
    with pytest.raises(ConstraintError, match="outside any `jit`"):
        jax.jit(lambda total: laplace(KEY, plane, total).log_evidence)(3.0)
