"""Posteriors and evidences under inequalities, against algebra and quadrature."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_value
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    draws_of,
    normal,
    run,
    sample,
    slow_but,
    start,
)

from numpyro_coarea import CoCoS, CoCoSMC, ManifoldConstraint, constraint, diagnose, inequality

READINGS = np.array([1.0, 0, 2, 1, 1])


def rounded():
    inequality("rounded", normal("x", 5, loc=normal("mu")), READINGS - 0.5, READINGS + 0.5)


def curve_and_bowl():
    x, y, z = normal("x"), normal("y"), normal("z")
    constraint("curve", x * jnp.exp(y / 2), obs=1.0)
    inequality("bowl", z, lower=y**2)


def rare_sum():
    inequality("sum", normal("x", 25).sum() / 5, lower=6)


def outside_a_disc(unit=1.0):
    inequality("radius", unit * jnp.linalg.norm(normal("x", 2)), lower=2 * unit)


def particles(model, *args, count=4000):
    smc = CoCoSMC(model, num_particles=count, progress_bar=False)
    smc.run(jax.random.key(0), *args)
    return smc


@pytest.mark.parametrize("proposal", slow_but([0], ["auto", "nuts", "atlas"]))
def test_rounded_readings_are_intervals(proposal):
    mcmc = run(rounded, proposal=proposal)
    draws = draws_of(mcmc)
    assert draws.keys() == {"mu", "x"}
    assert np.all(np.round(draws["x"]) == READINGS)
    assert_moments(draws["mu"], 0.822, 0.422)
    report = diagnose(mcmc)
    assert report.ok, report
    assert report.sites["rounded"].num_rows == 5
    assert 0 < report.sites["rounded"].margin < 1e-3
    assert az.from_numpyro(mcmc).posterior["x"].shape == (1, 4000, 5)


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["auto", "nuts", "hmc", "random_walk"])
def test_beside_a_hard_row(proposal):
    mcmc = run(curve_and_bowl, proposal=proposal, draws=20_000)
    draws = draws_of(mcmc)
    assert np.all(draws["z"] >= draws["y"] ** 2)
    assert_mean(np.stack([draws[name] for name in "xyz"], -1), [1.024, 0.014, 0.969], error=5e-4)
    assert diagnose(mcmc).ok


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["auto", "nuts"])
def test_a_chain_in_a_far_tail(proposal):
    assert_mean(sample(rare_sum, proposal=proposal)["x"].sum(-1) / 5, 6.158, error=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-12, 1e9])
def test_a_set_that_is_not_convex_in_any_units(unit):
    mcmc = run(outside_a_disc, unit)
    x = draws_of(mcmc)["x"]
    assert_mean((x**2).sum(-1), 6)
    assert_mean(x, 0)
    assert diagnose(mcmc).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "log_evidence", "statistic", "mean", "sd"),
    [
        (rounded, -6.992, lambda d: d["mu"], 0.822, 0.422),
        (rare_sum, -20.737, lambda d: d["x"].sum(-1) / 5, 6.158, 0.155),
        (outside_a_disc, -2.0, lambda d: (d["x"] ** 2).sum(-1), 6, 2),
    ],
)
@pytest.mark.optimised
def test_the_evidence_is_the_probability(model, log_evidence, statistic, mean, sd):
    smc = particles(model)
    assert smc.log_evidence_se < 0.075
    assert smc.log_evidence == pytest.approx(log_evidence, abs=min(0.15, 4 * smc.log_evidence_se))
    report = diagnose(smc)
    assert report.ok, report
    assert statistic(smc.get_samples()).mean() == pytest.approx(mean, abs=4 * sd / report.ess**0.5)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_evidence_beside_a_hard_row_and_a_noisy_one():
    def model():
        curve_and_bowl()
        constraint("reading", normal("w"), obs=0.5, noise=1e-3)

    y = np.linspace(-6, 6, 4001)
    density = stats.norm.pdf(y) * stats.norm.pdf(1, 0, np.exp(y / 2)) * stats.norm.sf(y**2)
    exact, smc = np.log(np.trapezoid(density, y) * stats.norm.pdf(0.5)), particles(model)
    assert smc.log_evidence == pytest.approx(exact, abs=4 * smc.log_evidence_se)
    assert smc.log_evidence_se < 0.1


LOWER = np.array([0.5, -np.inf, -np.inf, -1.0, np.nan, 2.0])
UPPER = np.array([np.inf, -0.5, np.inf, 0.2, 0.0, 2.001])


def in_a_plate(lower, upper):
    with numpyro.plate("units", 6):
        x = numpyro.sample("x", dist.Normal())
        with handlers.mask(mask=~np.isnan(LOWER)):
            inequality("range", x, lower, upper)


@pytest.mark.parametrize("proposal", ["auto", "nuts"])
@pytest.mark.slow
def test_arrays_of_bounds_with_infinities_and_a_mask(proposal):
    exact = stats.truncnorm(
        np.where(np.isnan(LOWER), -np.inf, LOWER), np.where(np.isnan(LOWER), np.inf, UPPER)
    )
    x = sample(in_a_plate, LOWER, UPPER, proposal=proposal)["x"]
    assert_moments(x, exact.mean(), exact.std())


@pytest.mark.slow
def test_the_same_under_an_outer_jit():
    lower, upper = np.nan_to_num(LOWER, nan=-np.inf, neginf=-np.inf), UPPER.copy()
    upper[4] = np.inf
    exact = stats.truncnorm(lower, upper)

    @jax.jit
    def sample(*ends):
        mcmc = chains_of(CoCoS(in_a_plate))
        mcmc.run(jax.random.key(0), *ends)
        return mcmc.get_samples(group_by_chain=True)["x"]

    assert_moments(np.asarray(sample(lower, upper)), exact.mean(), exact.std())


@pytest.mark.slow
@pytest.mark.optimised
def test_the_evidence_of_many_bounds_on_two_latents():
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)

    def polygon():
        x = normal("x", 2)
        with handlers.mask(mask=angles > 0):
            inequality("inside", x[0] * np.cos(angles) + x[1] * np.sin(angles), upper=0.2)

    x = np.random.default_rng(0).normal(size=(2, 1_000_000))
    holds = np.all([x[0] * np.cos(a) + x[1] * np.sin(a) < 0.2 for a in angles[1:]], axis=0)
    smc = particles(polygon, count=1000)
    assert smc.log_evidence == pytest.approx(np.log(holds.mean()), abs=4 * smc.log_evidence_se)
    assert smc.log_evidence_se < 0.15


def between_latents():
    """One of six orders, so these are the order statistics of three normals."""
    inequality("order", normal("b"), normal("a"), normal("c"))


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["auto", "nuts"])
def test_latent_bounds_that_may_cross(proposal):
    draws = sample(between_latents, proposal=proposal)
    end = 1.5 / np.pi**0.5
    assert_mean(np.stack([draws[name] for name in "abc"], -1), [-end, 0, end])


@pytest.mark.slow
def test_the_evidence_of_latent_bounds():
    smc = particles(between_latents)
    assert smc.log_evidence == pytest.approx(-np.log(6), abs=4 * smc.log_evidence_se)


@pytest.mark.slow
def test_bounds_on_a_model_that_is_left_unedited():
    def theirs():
        numpyro.deterministic("size", jnp.exp(normal("x")))

    mcmc = run(ManifoldConstraint(theirs, bounds={"size": (None, 1.0)}))
    draws = draws_of(mcmc)
    assert_moments(draws["x"], -stats.halfnorm.mean(), stats.halfnorm.std())
    np.testing.assert_allclose(draws["size"], np.exp(draws["x"]))
    assert diagnose(mcmc).ok
    assert "size" in az.from_numpyro(mcmc).posterior


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1.0, 1e-5])
def test_beside_a_noisy_site_whether_it_is_lifted_or_not(noise):
    def model():
        x, y = normal("x"), normal("y")
        inequality("positive", x + x**3, lower=0)
        constraint("sum", x + y, obs=-1.0, noise=noise)

    variance = 1 - 1 / (2 + noise**2)
    loc, scale = variance - 1, variance**0.5
    exact = stats.truncnorm(-loc / scale, np.inf, loc, scale)
    assert_moments(sample(model)["x"], exact.mean(), exact.std())


def censored(count):
    mu = normal("mu")
    with numpyro.plate("units", count):
        inequality("above", jnp.exp(numpyro.sample("x", dist.Normal()) + mu), lower=1)
    constraint("known", mu + normal("other"), obs=0.0, noise=1.0)


@pytest.mark.slow
@pytest.mark.optimised
def test_thousands_in_a_plate_take_linear_memory():
    options = {"proposal": "nuts", "init_strategy": init_to_value(values={"mu": 3.0})}
    sizes = [
        sum(leaf.size for leaf in jax.tree.leaves(start(censored, n, **options).point))
        for n in (400, 4000)
    ]
    assert sizes[1] < 11 * sizes[0]


@pytest.mark.slow
@pytest.mark.optimised
def test_a_plate_with_a_shared_parameter():
    mu = np.linspace(-2, 8, 4001)
    density = stats.norm.pdf(mu) * stats.norm.cdf(mu) ** 200 * stats.norm.pdf(mu, 0, 2**0.5)
    assert_mean(sample(censored, 200, draws=3000)["mu"], np.average(mu, weights=density))


@pytest.mark.slow
@pytest.mark.optimised
def test_thousands_on_a_few_latents():
    angles = np.linspace(0, 2 * np.pi, 3000, endpoint=False)

    def polygon():
        x = normal("x", 2)
        inequality("inside", jnp.exp(x[0] * np.cos(angles) + x[1] * np.sin(angles)), upper=np.e)

    squares = sample(polygon, draws=1000, warmup=200)["x"] ** 2
    assert_mean(squares.sum(-1), stats.truncexpon(0.5, scale=2).mean())


@pytest.mark.slow
@pytest.mark.optimised
def test_inside_a_long_loop():
    """A walk that is read at every other step, and is positive between the readings."""

    def model():
        def step(level, row):
            level += numpyro.sample("shock", dist.Normal())
            with handlers.mask(mask=row):
                constraint("read", level, obs=0.0, noise=1e-6)
            with handlers.mask(mask=~row):
                inequality("positive", level, lower=0)
            return level, None

        scan(step, 0.0, np.arange(200) % 2 == 1)

    mcmc = run(model, draws=400, warmup=100)
    between = draws_of(mcmc)["shock"][..., ::2]
    assert between.min() > -1e-4
    assert_mean(between.mean(-1), stats.halfnorm(scale=0.5**0.5).mean())
    assert diagnose(mcmc).ok


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["auto", "nuts"])
def test_a_stored_run_resumes_on_other_bounds(proposal):
    mcmc = pickle.loads(pickle.dumps(run(floored, 0.0, proposal=proposal, chains=2, draws=2000)))
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(jax.random.key(1), 1.0)
    exact = stats.truncnorm(1, np.inf)
    assert_moments(draws_of(mcmc)["x"], exact.mean(), exact.std())
    assert diagnose(mcmc).ok
    mcmc._args = (1.5,)
    assert diagnose(mcmc).findings[0].kind == "off_surface"


def floored(lower):
    inequality("floor", normal("x", 2), lower)
