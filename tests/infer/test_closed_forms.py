"""Posteriors known from algebra or quadrature, each from the default start."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    conditional_gaussian,
    curve,
    normal,
    run,
    sample,
    slow_but,
)

from numpyro_coarea import CoCoS, ConstraintWarning, constraint, diagnose
from numpyro_coarea.manifold import integrator


@pytest.fixture(params=slow_but([0], ["auto", "atlas", "nuts"]))
def proposal(request):
    return request.param


def check_curve(proposal):
    assert_mean(sample(curve, proposal=proposal)["x"], 0.2014, unlike=0.5063)


def test_curve(proposal):
    check_curve(proposal)


def test_curve_goes_wrong_without_the_log_determinant(proposal, monkeypatch):
    monkeypatch.setattr(CoCoS, "_surface", lambda _, it: replace(it.surface, coarea=False))
    with pytest.raises(AssertionError, match="wrong mean"):
        check_curve(proposal)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e9, 1e-9])
def test_ellipse_in_any_unit(proposal, unit):
    def model():
        constraint("c", unit * (normal("x") ** 2 / 4 + 4 * normal("y") ** 2), obs=unit)

    assert_mean(sample(model, draws=8000, proposal=proposal)["x"] ** 2, 1.1524, unlike=0.8555)


@pytest.mark.slow
@pytest.mark.parametrize("init_params", [None, {"x": np.zeros(3)}], ids=["default", "origin"])
def test_sphere(proposal, init_params):
    def model():
        constraint("c", jnp.sum(normal("x", 3, loc=jnp.array([0, 0, 2.0])) ** 2), obs=1)

    x = sample(model, init_params=init_params, proposal=proposal)["x"]
    assert_mean(x[..., 2], 0.5373)
    np.testing.assert_allclose((x**2).sum(-1), 1, atol=1e-8)


def torus():
    x = numpyro.sample("x", dist.Uniform(-2, 2).expand([3]).to_event(1))
    radius = numpyro.deterministic("radius", jnp.hypot(x[0], x[1]))
    constraint("c", (radius - 1) ** 2 + x[2] ** 2, obs=0.25)


LARGE_STEPS = [{"proposal": "hmc", "num_steps": 1}, {"proposal": "nuts", "max_tree_depth": 2}]
each_proposal = pytest.mark.parametrize("options", slow_but([0], LARGE_STEPS), ids=["hmc", "nuts"])


def check_torus_at_large_steps(options):
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
    draws = sample(torus, draws=250_000, step_size=1.8, **options, **fixed)
    assert_mean(draws["radius"], 1.125)
    assert_mean((draws["radius"] - 1) ** 2, 0.125)


@pytest.mark.slow
def test_torus(proposal):
    assert_mean(sample(torus, proposal=proposal)["radius"], 1.125)


@pytest.mark.slow
@each_proposal
def test_torus_at_large_steps(options):
    check_torus_at_large_steps(options)


@each_proposal
@pytest.mark.usefixtures("recompiled")
def test_torus_goes_wrong_without_the_reverse_check(options, monkeypatch):
    monkeypatch.setattr(
        integrator, "check_return", lambda surface, origin, position_step, *_, **__: position_step
    )
    with pytest.raises(AssertionError, match="wrong mean"):
        check_torus_at_large_steps(options)


@pytest.mark.slow
def test_sum_of_exponentials(proposal):
    def model():
        with numpyro.plate("terms", 5):
            t = numpyro.sample("t", dist.Exponential(1))
        constraint("c", t.sum() - numpyro.sample("a", dist.Exponential(2)))

    assert_moments(sample(model, proposal=proposal)["a"], 5 / 3, np.sqrt(5) / 3)


def assert_dirichlet(draws, concentration):
    law = stats.dirichlet(concentration)
    assert_moments(draws, law.mean(), np.sqrt(law.var()))


@pytest.mark.slow
def test_normalised_gammas(proposal):
    alpha = np.array([0.5, 2, 5])

    def model():
        constraint("c", numpyro.sample("g", dist.Gamma(alpha, 1)).sum(), obs=1)

    assert_dirichlet(sample(model, draws=8000, proposal=proposal)["g"], alpha)


@pytest.mark.slow
@pytest.mark.parametrize("total", [1, 2.99])
def test_uniforms_with_a_sum(proposal, total):
    def model():
        constraint("c", numpyro.sample("p", dist.Uniform().expand([3])).sum(), obs=total)

    p = sample(model, proposal=proposal)["p"]
    assert_dirichlet(p if total == 1 else (1 - p) / 0.01, np.ones(3))


@pytest.mark.slow
def test_vague_prior(proposal):
    def model():
        constraint("c", normal("y", 5, loc=normal("mu", scale=1e6)).sum(), obs=2)

    assert_moments(sample(model, proposal=proposal)["mu"], 0.4, 0.4472)


@pytest.mark.slow
def test_conditioning_moves_the_hyperprior(proposal):
    def model():
        tau = numpyro.sample("tau", dist.LogNormal(0, 0.5))
        constraint("c", normal("b", 5, scale=tau).sum())

    log_tau = np.log(sample(model, draws=8000, proposal=proposal)["tau"])
    assert_mean(log_tau, -0.25, unlike=0)
    assert_mean((log_tau + 0.25) ** 2, 0.25)


@pytest.mark.slow
def test_orthogonal_matrices_drop_three_rows(proposal):
    def model():
        x = normal("x", 3, 3)
        constraint("gram", x.T @ x, obs=np.eye(3))

    with pytest.warns(ConstraintWarning, match=r"'gram'\[1, 0\], 'gram'\[2, 0\], 'gram'\[2, 1\]:"):
        mcmc = run(model, proposal=proposal, draws=2000, warmup=300)
    assert_mean(np.asarray(mcmc.get_samples(True)["x"]) ** 2, 1 / 3)
    assert diagnose(mcmc).sites["gram"].max_residual < 1e-8


def balance(redundant=False, ratio=False):
    m1, m3 = normal("m1", loc=100, scale=10), normal("m3", loc=300, scale=30)
    m5, t = normal("m5", loc=160, scale=16), normal("t", loc=0.5, scale=0.05)
    m4 = numpyro.sample("m4", dist.ImproperUniform(dist.constraints.real, (), ()))
    constraint("nodes", [m1 + 50 + m4 - m3, m3 - m4 - m5])
    constraint("transfer", m4 / m3 - t if ratio else m4 - t * m3)
    if redundant:
        constraint("overall", m1 + 50 - m5)


@pytest.mark.slow
def test_mass_balance(proposal):
    m3 = sample(balance, draws=20_000, proposal=proposal)["m3"]
    assert_mean(m3, 302.79, unlike=304.45)
    assert_mean((m3 - 302.79) ** 2, 22.46**2)


@pytest.mark.slow
def test_mass_balance_with_a_redundant_row(proposal):
    with pytest.warns(ConstraintWarning, match="redundant rows 'overall':"):
        assert_mean(
            sample(balance, True, draws=20_000, proposal=proposal)["m3"], 302.79, unlike=304.45
        )


@pytest.mark.slow
def test_mass_balance_as_a_ratio_is_another_conditional(proposal):
    assert_mean(
        sample(balance, False, True, draws=20_000, proposal=proposal)["m3"], 304.45, unlike=302.79
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "copies", [1, pytest.param(20, marks=pytest.mark.optimised)], ids=["dense", "blocks"]
)
def test_rows_in_a_plate(proposal, copies):
    def model(z):
        with numpyro.plate("rows", len(z)):
            b = numpyro.sample("b", dist.LogNormal())
            constraint("c", numpyro.sample("a", dist.Normal()) + b, obs=z)

    b = sample(
        model, np.tile([0, 2, 5], copies), proposal=proposal, draws=4000 if copies == 1 else 1000
    )["b"]
    assert_mean(b.reshape(1, -1, copies, 3).mean(axis=2), [0.6654, 1.4296, 4.4249])


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-8])
def test_hierarchy_at_any_noise(proposal, noise):
    y = np.random.default_rng(0).normal(1, 2, 100)

    def model():
        mu, tau = normal("mu", scale=5), numpyro.sample("tau", dist.HalfNormal(2))
        constraint("y", normal("x", 100, loc=mu, scale=tau), obs=y, noise=noise)

    mu, tau = np.meshgrid(np.linspace(-1, 3, 200), np.linspace(0.5, 4, 200))
    log_density = stats.norm.logpdf(y[:, None, None], mu, np.hypot(tau, noise)).sum(axis=0)
    weights = np.exp(log_density - log_density.max() - mu**2 / 50 - tau**2 / 8)
    draws = sample(model, proposal=proposal, draws=2000, warmup=300)
    for name, grid in {"mu": mu, "tau": tau}.items():
        mean = np.average(grid, weights=weights)
        assert_moments(draws[name], mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_hard", "num_noisy"),
    [(2, 0), (0, 3), (1, 2), (0, 40), (2, 40)],
    ids=["hard", "noisy", "mixed", "woodbury", "woodbury and hard"],
)
def test_linear_gaussian(proposal, num_hard, num_noisy):
    rng = np.random.default_rng(1)
    root, mean = np.tril(rng.normal(size=(5, 5)) / 3) + np.eye(5), rng.normal(size=5)
    matrix = rng.normal(size=(num_hard + num_noisy, 5))
    noise = np.r_[np.zeros(num_hard), rng.uniform(0.01, 0.5, num_noisy)]
    data = matrix @ rng.normal(size=5) + noise * rng.normal(size=len(noise))

    def model():
        values = matrix @ numpyro.sample("x", dist.MultivariateNormal(mean, root @ root.T))
        if num_hard:
            constraint("hard", values[:num_hard], obs=data[:num_hard])
        if num_noisy:
            constraint("noisy", values[num_hard:], obs=data[num_hard:], noise=noise[num_hard:])

    centre, covariance = conditional_gaussian(mean, root @ root.T, matrix, data, noise)
    assert_moments(sample(model, proposal=proposal)["x"], centre, np.sqrt(np.diag(covariance)))
