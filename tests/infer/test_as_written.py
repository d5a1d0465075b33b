"""As people write it: a tiny noise for exact, a huge bound for none, ends that can meet."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    conditional_gaussian,
    draws_of,
    normal,
    run,
    slow_but,
    start,
)

from numpyro_coarea import (
    CoCoSMC,
    ConstraintError,
    ManifoldConstraint,
    constraint,
    diagnose,
    inequality,
)

pytestmark = pytest.mark.filterwarnings("ignore:Dropping the redundant rows")
READ = np.array([2501.2, 2499.4, 2500.3, 2498.9])


def sound(model, *args, **options):
    mcmc = run(model, *args, warmup=300, draws=3000, **options)
    assert (report := diagnose(mcmc)).ok, report
    assert report.failures["divergence"] == 0
    return draws_of(mcmc)


def totals(first=9999.8, noise=1e-12):
    x = normal("x", 8, loc=2500.0, scale=2.0)
    readings = np.r_[READ, first, 10003.1]
    constraint("y", jnp.append(x[:4], x.reshape(2, 4).sum(axis=1)), readings, noise=noise)


@pytest.mark.parametrize("noise", slow_but([0], [1e-12, 1e-10, 1e-30]))
def test_redundant_readings_with_a_noise_below_the_rounding(noise):
    x = sound(totals, 9999.8, noise)["x"]
    assert_moments(x[..., 4], 2500.775, 3**0.5)
    np.testing.assert_allclose(x[0, :, :4] - READ, 0, atol=1e-7)


def test_those_that_conflict_are_named():
    with pytest.raises(ConstraintError, match=r"are exact.*'y'\[3\], 'y'\[4\] are contradictory"):
        start(totals, 9999.9)


@pytest.mark.slow
def test_a_real_noise_in_the_same_site_stays():
    x = sound(totals, 9999.8, np.r_[np.full(5, 1e-12), 4.0])["x"]
    assert_moments(x[..., 4:].sum(axis=-1), 10001.55, 8**0.5)


@pytest.mark.slow
def test_a_real_noise_beside_a_latent_with_a_large_offset_stays():
    def model():
        normal("epoch", loc=1.7e9)
        x, readings = normal("x", 3), np.array([1, np.nan, 1])
        with numpyro.handlers.mask(mask=np.isfinite(readings)):
            constraint("exact", jnp.full(3, x[:2].sum()), readings, noise=1e-15)
        constraint("real", x[2], obs=0.3, noise=0.005)

    assert_moments(sound(model)["x"][..., 2], 0.3, 0.005)


@pytest.mark.slow
def test_an_observed_site_that_repeats_a_hard_one():
    def model():
        x = numpyro.sample("x", dist.LogNormal().expand([2]))
        constraint("known", x.prod(), obs=3.0)
        numpyro.sample("y", dist.LogNormal(jnp.log(x).sum(), 1e-17), obs=np.full(2, 3.0))

    x = sound(ManifoldConstraint(model, lift="y"))["x"]
    assert_moments(np.log(x[..., 0]), np.log(3) / 2, 0.5**0.5)


@pytest.mark.parametrize(
    ("lower", "upper", "unit"), slow_but([0], [(-1e20, 1, 1), (-1, 1e30, 1), (-1e8, 1e-12, 1e-12)])
)
def test_a_huge_bound_means_none(lower, upper, unit):
    x = sound(lambda: inequality("b", unit * normal("x") ** 3, lower, upper))["x"]
    assert_mean(x, np.sign(lower + upper) * 0.2876, error=1e-4, unlike=0)


@pytest.mark.slow
def test_huge_bounds_among_real_ones():
    lower, upper = np.array([-1e20, 0, -1e20]), np.array([1e20, 1, 0])
    x = sound(lambda: inequality("b", jnp.sinh(normal("x", 3)), lower, upper))["x"]
    exact = stats.truncnorm(np.arcsinh(lower), np.arcsinh(upper))
    assert_moments(x, exact.mean(), exact.std())


@pytest.mark.parametrize("proposal", slow_but([0], ["auto", "nuts"]))
def test_a_range_that_can_close(proposal):
    def model():
        inequality("b", normal("x"), 0, normal("a") ** 3)

    assert_mean(sound(model, proposal=proposal)["a"], 1.345, error=5e-4)


def backwards(length, every):
    """A stable loop that runs from the last step to the first, and its shocks' exact means."""
    scales, steps = np.linspace(0.5, 2, length), np.arange(length)
    matrix = np.triu(0.7 ** (steps - steps[:, None]))[::every]
    readings = np.cos(steps[::every])

    def step(state, scale):
        state = 0.7 * state + numpyro.sample("shock", dist.Normal(0, scale))
        return state, state

    def model():
        constraint("y", scan(step, 0.0, jnp.array(scales), reverse=True)[1][::every], readings)

    prior = np.diag(scales**2)
    evidence = stats.multivariate_normal(cov=matrix @ prior @ matrix.T).logpdf(readings)
    return model, conditional_gaussian(0 * scales, prior, matrix, readings)[0], evidence


@pytest.mark.parametrize(("length", "every"), slow_but([0], [(6, 3), (160, 4)]))
def test_a_reversed_loop_is_not_called_chaotic(length, every):
    model, mean, _ = backwards(length, every)
    report = diagnose(mcmc := run(model, warmup=300, draws=1000), scout=False)
    assert report.ok, report
    assert not report.is_sensitive
    assert_mean(draws_of(mcmc)["shock"][..., :6], mean[:6])


@pytest.mark.slow
def test_particles_begin_from_a_reversed_loops_own_prior():
    model, _, evidence = backwards(6, 3)
    smc = CoCoSMC(model, progress_bar=False)
    smc.run(jax.random.key(0))
    assert smc.log_evidence == pytest.approx(evidence, abs=4 * smc.log_evidence_se)
    assert diagnose(smc).ok
