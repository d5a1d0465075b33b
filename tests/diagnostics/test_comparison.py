"""The evidence and leave-one-out, against algebra, quadrature and CoCoSMC."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import integrate, stats
from support import assert_mean, curve, draws_of, normal, plane, reference, run

from numpyro_coarea import (
    CoCoS,
    CoCoSMC,
    ConstraintError,
    ConstraintWarning,
    ManifoldConstraint,
    constraint,
    inequality,
    problems,
)
from numpyro_coarea._util.weights import pareto_smoothed
from numpyro_coarea.diagnostics import evidence, leave_one_out
from numpyro_coarea.manifold.atlas.integral import bridge

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
COSINES = np.cos(np.pi * np.outer(np.linspace(0, 1, 6), np.arange(10))) / np.arange(1, 11)
READINGS = np.array([0.9, 0.4, -0.1, -0.3, 0.2, 0.6])


def assert_estimate(value, error, expected, *, within=0.03, unsure=0.0):
    assert 4 * error < within
    assert value == pytest.approx(expected, abs=4 * np.hypot(error, unsure) + 1e-4)


def assert_evidence(mcmc, expected, **options):
    found = evidence(mcmc)
    assert_estimate(found.log_evidence, found.standard_error, expected, **options)


def gaussian_loo(covariance, data):
    precision = np.linalg.inv(covariance)
    return stats.norm(0, np.diag(precision) ** -0.5).logpdf(precision @ data / np.diag(precision))


@cache
def curve_run():
    return run(curve, draws=500, warmup=200)


def test_the_evidence_of_a_curve():
    assert_evidence(curve_run(), -1.9610)


def test_stated_errors_match_the_spread():
    found = [evidence(curve_run(), key=jax.random.key(i), num_proposals=2048) for i in range(20)]
    scores = [(each.log_evidence + 1.9610) / each.standard_error for each in found]
    assert 0.001 < stats.chi2(20).cdf(np.sum(np.square(scores))) < 0.999


def test_the_bridge_counts_what_no_proposal_reaches():
    """The target is N(0, 1) times three, and the proposals are its part below one."""
    rng, share = np.random.default_rng(0), stats.norm.cdf(1)
    offered = np.full((32, 480), np.log(3 * share))
    held = np.where(rng.normal(size=(32, 400)) < 1, np.log(3 * share), np.inf)
    assert_estimate(*bridge(offered, held), np.log(3))


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_is_the_tail_index(k):
    log_weights = -k * np.log(np.random.default_rng(0).random(40_000))
    weights, found = pareto_smoothed(log_weights)
    assert found == pytest.approx(k, abs=4 * (1 + k) / 600**0.5)
    assert weights.sum() == pytest.approx(1)
    assert pareto_smoothed(np.zeros(100))[1] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evidence(MCMC(NUTS(plane), num_warmup=1, num_samples=1)), "kernel is CoCoS"),
        (lambda: leave_one_out(MCMC(CoCoS(plane), num_warmup=1, num_samples=1)), "no draws"),
        (lambda: evidence(curve_run(), num_proposals=10), "num_proposals"),
        (lambda: evidence(curve_run(), key=0), "random key"),
        (lambda: leave_one_out(curve_run(), sites=["x"]), r"sites with readings are \['c'\]"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ConstraintError, match=message):
        call()


@slow
def test_a_chain_on_one_branch_gets_the_evidence_of_both():
    def hyperbola():
        constraint("c", normal("x", loc=0.5) ** 2 - normal("y") ** 2, obs=1.0)

    mcmc = run(hyperbola, draws=500, proposal="hmc", init_params={"x": 1.0, "y": 0.0})
    assert np.all(mcmc.get_samples()["x"] > 0)
    assert_evidence(mcmc, -1.8755)


@slow
def test_branches_that_nearly_touch_are_both_sampled_and_counted():
    def model():
        constraint("y", normal("x", 2)[0] ** 2, obs=1e-3)

    mcmc = run(model, draws=1000)
    assert_mean(draws_of(mcmc)["x"][..., 0] > 0, 0.5, unlike=1)
    assert_evidence(mcmc, stats.chi2(1).logpdf(1e-3))


@slow
@pytest.mark.each_stack
@pytest.mark.optimised
def test_precise_readings_are_fitted_again_and_arviz_compares_the_result():
    import arviz as az

    def cosines():
        constraint("y", COSINES @ normal("w", 10), obs=READINGS, noise=1e-3)

    mcmc = run(cosines, draws=500)
    assert_evidence(mcmc, -4.596)
    found, other = (leave_one_out(mcmc, key=jax.random.key(seed)) for seed in range(2))
    assert_estimate(found.elpd, found.standard_error, -2.984, within=0.1, unsure=5e-4)
    exact = gaussian_loo(COSINES @ COSINES.T + 1e-6 * np.eye(6), READINGS)
    assert_allclose(found.pointwise["y"], exact, atol=4 * found.standard_error)
    table = az.compare({"found": found, "other": other})
    assert table.index[0] == ("found" if found.elpd > other.elpd else "other")
    assert abs(table["elpd_diff"].iloc[1]) < 0.1


@slow
def test_hard_lifted_masked_and_ordinary_readings_in_one_model():
    """The lifted site is log-normal, with one precise and one loose reading."""
    noise, is_read = np.array([1e-4, 3.0, 1.0]), np.array([True, True, False])

    def model():
        values = COSINES @ normal("w", 10)
        constraint("hard", values[:2], obs=READINGS[:2])
        with numpyro.handlers.mask(mask=is_read):
            numpyro.sample("lifted", dist.LogNormal(values[2:5], noise), obs=np.exp(READINGS[2:5]))
        numpyro.sample("ordinary", dist.Normal(values[5], 2.0), obs=READINGS[5])

    mcmc = run(ManifoldConstraint(model, lift="lifted"), draws=4000)
    used = [0, 1, 2, 3, 5]
    covariance = COSINES[used] @ COSINES[used].T + np.diag([0, 0, 1e-8, 9, 4])
    stretch = np.array([0, 0, 1, 1, 0]) * READINGS[used]
    exact = stats.multivariate_normal(cov=covariance).logpdf(READINGS[used]) - stretch.sum()
    assert_evidence(mcmc, exact)
    found, exact = leave_one_out(mcmc), gaussian_loo(covariance, READINGS[used]) - stretch
    assert_estimate(found.elpd, found.standard_error, exact.sum(), within=0.1)
    pointwise = np.hstack([*found.pointwise.values()])
    assert_allclose(pointwise, np.insert(exact, 4, np.nan), atol=4 * found.standard_error)


@slow
@pytest.mark.parametrize("is_hard", [True, False], ids=["hard", "loose"])
def test_leaving_a_reading_out_may_open_another_branch(is_hard):
    """x² = 1 + y/20 has two branches, and the second reading rules one out."""

    def model():
        x, y, z = normal("x"), normal("y"), normal("z")
        constraint("square", x**2 - y / 20, obs=1.0)
        constraint("sign", x + is_hard * z / 5, obs=1.0, noise=None if is_hard else 0.2)

    def square(x):
        return stats.norm.pdf(x) * stats.norm.pdf(x**2 - 1, scale=0.05)

    both = integrate.quad(lambda x: square(x) * stats.norm.pdf(x - 1, scale=0.2), 0.5, 1.5)[0]
    found = leave_one_out(run(model, draws=500), sites="sign")
    exact = np.log(both / integrate.quad(square, 0.5, 1.5)[0] / 2)
    assert_estimate(found.elpd, found.standard_error, exact, within=0.05)


@slow
def test_many_readings_keep_their_weights_and_a_precise_ordinary_one_warns():
    design = np.column_stack([np.ones(300), np.linspace(-1, 1, 300)])
    data = design @ [0.5, -1.0] + 0.01 * np.random.default_rng(0).normal(size=300)

    def model():
        constraint("y", design @ normal("w", 2), obs=data, noise=0.01)
        numpyro.sample("other", dist.Normal(normal("x", 1), 0.05).to_event(), obs=np.full(1, 0.3))
        numpyro.sample("none", dist.Normal(), obs=np.zeros(0))

    mcmc, covariance = run(model, draws=4000), design @ design.T + 1e-4 * np.eye(300)
    other = stats.norm(0, np.hypot(1, 0.05)).logpdf(0.3)
    assert_evidence(mcmc, stats.multivariate_normal(cov=covariance).logpdf(data) + other)
    found = leave_one_out(mcmc, sites=["y"])
    exact = gaussian_loo(covariance, data).sum()
    assert_estimate(found.elpd, found.standard_error, exact, within=0.3)
    with pytest.warns(ConstraintWarning, match=r"\['other'\].*too influential"):
        assert leave_one_out(mcmc).warning


@slow
def test_intervals_and_bounded_latents_count_by_their_probability():
    def model():
        readings = np.array([1, 0, 2, 1, 1])
        x = numpyro.sample("x", dist.Normal(normal("mu")).expand([5]))
        inequality("rounded", x, readings - 0.5, readings + 0.5)
        constraint("sum", numpyro.sample("g", dist.Gamma(2.0, 1e-3).expand([3])).sum(), obs=5e3)

    exact = -6.992 + stats.gamma(6, scale=1e3).logpdf(5e3)
    assert_evidence(run(model, draws=1000), exact, within=0.1, unsure=5e-4)


@slow
@pytest.mark.optimised
def test_darcy_agrees_with_particles():
    model, y = problems.darcy1d(), np.array(reference("darcy1d_d8_0")["observed"])
    mcmc, smc = run(model, y, draws=1000), CoCoSMC(model, progress_bar=False)
    smc.run(jax.random.key(0), y)
    theirs = evidence(smc)
    assert theirs.standard_error < 0.1
    assert_evidence(mcmc, theirs.log_evidence, within=0.06, unsure=theirs.standard_error)


@slow
def test_an_improper_prior_has_no_evidence_but_can_be_cross_validated():
    def model():
        level = numpyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        constraint("y", level + normal("x", 2), obs=READINGS[:2])
        free = numpyro.sample("free", dist.ImproperUniform(dist.constraints.real, (), ()))
        constraint("only", free + normal("z"))

    mcmc = run(model, draws=500)
    with pytest.raises(ConstraintError, match=r"improper.*CoCoSMC"):
        evidence(mcmc)
    found = leave_one_out(mcmc, sites="y")
    assert_estimate(found.elpd, found.standard_error, 2 * stats.norm(0, 2**0.5).logpdf(0.5))
    with pytest.raises(ConstraintError, match=r"Without 'only'.*is unreliable"):
        leave_one_out(mcmc, sites="only")


@slow
def test_heavy_weights_are_refused():
    def bananas():
        x = normal("x", 60)
        constraint("total", numpyro.sample("y", dist.Normal(x**2, 0.5)).sum() / 60, obs=1.0)

    with pytest.raises(ConstraintError, match=r"is unreliable.*Use CoCoSMC"):
        evidence(run(bananas, draws=300, proposal="hmc"))


@slow
def test_countless_branches_are_refused():
    def waves():
        constraint("c", jnp.sin(40 * normal("x")) + normal("y") / 20)

    with pytest.raises(ConstraintError, match="CoCoSMC"):
        evidence(run(waves, draws=300, proposal="hmc"))


@slow
def test_the_example_finds_each_rods_prior():
    from compare_priors import PRIORS, log_evidences

    rod = PRIORS["middling"] * (-1.0) ** np.arange(12)  # a random one may be likelier under another
    assert log_evidences(6, rod[None])[0].argmax() == 1
