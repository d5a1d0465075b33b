"""Long series against exact answers, and through all that `MCMC` can ask of a kernel."""

import pickle
from dataclasses import replace
from functools import partial

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import init_to_value
from scipy.special import softmax
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    conditional_gaussian,
    draws_of,
    normal,
    run,
    standard_error,
    start,
    with_bar,
)

from examples import hidden_diffusion
from numpyro_coarea import CoCoS, ConstraintError, ConstraintWarning, constraint, diagnose
from numpyro_coarea.infer.run import run_of

KEY = jax.random.key(0)
slow = pytest.mark.slow


def is_cut(mcmc):
    return run_of(mcmc).prepared.table.is_series


def oscillator_matrix(damping):
    """Position and velocity. Only the velocity takes a shock, and only the position is read."""
    return jnp.array([[1.0, 0.2], [-0.2, 1.0]]) - damping * jnp.array([[0.0, 0.0], [0.0, 1.0]])


def oscillator_priors():
    return numpyro.sample("damping", dist.Uniform(0.1, 0.6)), numpyro.sample(
        "s", dist.Uniform(0, 1)
    )


def oscillator_path(damping, s, shocks):
    def step(x, shock):
        x = oscillator_matrix(damping) @ x + s * jnp.array([0, shock])
        return x, x[0]

    return lax.scan(step, jnp.zeros(2), shocks)[1][2::3]


def oscillator(y, noise):
    positions = oscillator_path(*oscillator_priors(), normal("v", 3 * len(y)))
    with numpyro.handlers.mask(mask=np.isfinite(y)):
        constraint("y", positions, obs=y, noise=noise)


def oscillator_by_states(y, noise):
    """The same law, with the velocities as latents and the readings inside the loop."""
    damping, s = oscillator_priors()

    def step(x, reading):
        mean = oscillator_matrix(damping) @ x
        x = mean.at[1].set(numpyro.sample("velocity", dist.Normal(mean[1], s)))
        with numpyro.handlers.mask(mask=jnp.isfinite(reading)):
            constraint("y", x[0], obs=reading, noise=noise)
        return x, None

    scan(step, jnp.zeros(2), np.insert(np.full((len(y), 2), np.nan), 2, y, axis=1).ravel())


def kalman_log_likelihood(y, noise, damping, s):
    """For arrays of parameters. Entry by entry, since batches of 2 × 2 products are slow."""
    dt, keep = 0.2, 1 - damping
    x = v = xx = xv = vv = total = np.zeros_like(s)
    for reading in y:
        for _ in range(3):
            x, v = x + dt * v, keep * v - dt * x
            xx, xv, vv = (
                xx + 2 * dt * xv + dt**2 * vv,
                (keep - dt**2) * xv + dt * (keep * vv - xx),
                dt**2 * xx + keep * (keep * vv - 2 * dt * xv) + s**2,
            )
        if np.isfinite(reading):
            error, variance = reading - x, xx + noise**2
            total = total - (error**2 / variance + np.log(2 * np.pi * variance)) / 2
            x, v = x + xx / variance * error, v + xv / variance * error
            xx, xv, vv = xx - xx**2 / variance, xv - xx * xv / variance, vv - xv**2 / variance
    return total


@slow
@pytest.mark.parametrize(
    ("model", "noise", "num_readings"),
    [(oscillator, None, 2000), (oscillator_by_states, 0.01, 300), (oscillator, 1.0, 300)],
)
@pytest.mark.optimised
def test_a_linear_model_agrees_with_its_kalman_likelihood(model, noise, num_readings):
    rng = np.random.default_rng(0)
    y = np.array(oscillator_path(0.3, 0.5, rng.normal(size=3 * (num_readings + 23))))
    y += (noise or 0) * rng.normal(size=len(y))
    y[120:140], y[[50, 200, 250]] = np.nan, np.nan
    assert np.isfinite(y).sum() == num_readings
    midpoints = (np.arange(200) + 0.5) / 200
    grid = np.reshape(np.meshgrid(0.1 + 0.5 * midpoints, midpoints), (2, -1))
    weights = softmax(kalman_log_likelihood(y, noise or 0, *grid))

    is_loose = noise == 1
    mcmc = run(model, y, noise, draws=2000 if is_loose else 500, warmup=300 if is_loose else 100)
    draws = draws_of(mcmc)
    for name, values in zip(("damping", "s"), grid, strict=True):
        mean = values @ weights
        assert_moments(draws[name], mean, np.sqrt((values - mean) ** 2 @ weights))
    assert mcmc.last_state.plan.unlifted == ("y",) * is_loose
    assert diagnose(mcmc).ok if is_loose else mcmc.get_extra_fields()["num_steps"].mean() < 8


@slow
@pytest.mark.optimised
def test_a_short_nonlinear_path_agrees_with_the_dense_factor():
    voltage, _ = hidden_diffusion.simulate(40)
    cut, dense = (chains_of(CoCoS(hidden_diffusion.model), draws=1500, warmup=200) for _ in "12")
    dense.sampler._options = replace(dense.sampler._options, may_cut=False)
    for mcmc in (cut, dense):
        mcmc.run(KEY, voltage)
    assert is_cut(cut)
    assert not is_cut(dense)
    for name in (*hidden_diffusion.PRIORS, "x0", "recovery"):
        ours, theirs = draws_of(cut)[name], draws_of(dense)[name]
        mean = theirs.mean(axis=(0, 1))
        for a, b in ((ours, theirs), ((ours - mean) ** 2, (theirs - mean) ** 2)):
            assert_mean(a, b.mean(axis=(0, 1)), error=standard_error(b))


@slow
@pytest.mark.optimised
def test_the_example_finds_the_hidden_path(tmp_path):
    recovery, draws = hidden_diffusion.main(tmp_path, num_readings=300)
    low, high = np.quantile(draws["recovery"], [0.05, 0.95], axis=0)
    assert np.mean((low < recovery) & (recovery < high)) == pytest.approx(0.9, abs=0.07)
    for name, value in hidden_diffusion.TRUTH.items():
        assert abs(draws[name].mean() - value) < 4 * draws[name].std()


MONTHS = np.repeat(np.arange(36), [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] * 3)


@slow
@pytest.mark.optimised
def test_a_random_walk_with_exact_totals_is_the_conditional_gaussian():
    summing = (np.arange(36)[:, None] == MONTHS).astype(float)
    totals = summing @ np.random.default_rng(0).normal(size=1095).cumsum()

    def model():
        walk = numpyro.sample("walk", dist.GaussianRandomWalk(1.0, 1095))
        constraint("totals", summing @ walk, obs=totals)

    days = np.arange(1, 1096)
    mean, covariance = conditional_gaussian(0 * days, np.minimum.outer(days, days), summing, totals)
    walk = draws_of(run(model, draws=1000, warmup=100))["walk"]
    assert_moments(walk[..., ::100], mean[::100], np.sqrt(np.diag(covariance))[::100])
    assert np.min(1 / np.abs(1 / effective_sample_size(walk))) > 250


def lorenz(p, x, shock):
    drift = [p[0] * (x[1] - x[0]), x[0] * (p[1] - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]
    return (x + 0.01 * jnp.array(drift) + 0.1 * shock,) * 2


@slow
@pytest.mark.optimised
def test_a_chaotic_path_is_found_and_its_draws_pass_through_the_readings():
    first, truth = jnp.array([1.0, 2.0, 20.0]), np.array([10.0, 28.0])
    shocks = np.random.default_rng(0).normal(size=(4000, 3))
    y = lax.scan(partial(lorenz, truth), first, shocks)[1][9::10, 0]

    def model():
        p = numpyro.sample("p", dist.LogNormal(jnp.array([2.0, 3.0]), 0.5))
        path = lax.scan(partial(lorenz, p), first, normal("v", 4000, 3))[1]
        constraint("y", numpyro.deterministic("read", path[9::10, 0]), obs=y)

    mcmc = run(model, draws=50, warmup=100)
    draws = mcmc.get_samples()
    assert np.abs(draws["read"] - y).max() < 1e-6
    assert np.all(np.abs(draws["p"].mean(axis=0) - truth) < 4 * draws["p"].std(axis=0))
    assert np.all(draws["p"].std(axis=0) < 0.03 * truth)
    report = diagnose(mcmc)
    assert report.is_sensitive
    assert not {finding.kind for finding in report.findings} - {"ess", "r_hat"}


@slow
def test_a_path_that_blows_up_is_a_counted_rejection():
    """Over a long gap in the readings, the square root sometimes meets a negative state."""

    def model():
        def step(x, shock):
            x = x + 0.1 * (1 - x) + 0.35 * jnp.sqrt(x) * shock
            return x, x

        path = numpyro.deterministic("path", lax.scan(step, 1.0, normal("v", 400))[1])
        constraint("y", path[np.r_[1:160:2, 241:400:2]], obs=1.0)

    mcmc = run(model, draws=300, warmup=100)
    assert is_cut(mcmc)
    assert np.min(mcmc.get_samples()["path"]) > 0
    assert 0.02 < diagnose(mcmc).failures["non_finite"] < 0.98


@slow
def test_a_second_branch_of_the_parameters_is_reported():
    y = np.array(oscillator_path(0.3, 0.5, np.random.default_rng(0).normal(size=300)))

    def model():
        constraint("y", oscillator_path(0.3, normal("s"), normal("v", 300)), obs=y)

    mcmc = run(model, draws=1000, warmup=100)
    assert [finding.kind for finding in diagnose(mcmc).findings] == ["branches"]


def bridges(y):
    """Between readings three steps apart, the first shock is N(rise / 3, √(2/3))."""
    path = numpyro.deterministic("path", jnp.cumsum(normal("v", 3 * len(y))))
    constraint("y", path[2::3], obs=y)


RISES = np.sin(np.arange(60.0))


def assert_bridges(mcmc, rises=RISES):
    draws = draws_of(mcmc)
    assert set(draws) == {"v", "path"}
    assert np.abs(draws["path"][..., 2::3] - np.cumsum(rises)).max() < 1e-7
    errors = draws["v"][..., ::3] - rises / 3
    assert_mean(errors.mean(axis=-1), 0)
    assert_mean((errors**2).mean(axis=-1), 2 / 3)


@slow
def test_users_see_their_own_latents_and_can_store_and_resume_a_run():
    mcmc = with_bar(CoCoS(bridges), draws=1000, warmup=50)
    mcmc.run(KEY, np.cumsum(RISES))
    assert is_cut(mcmc)
    assert_bridges(mcmc)
    assert set(mcmc.last_state.z) == {"v"}
    assert set(az.from_numpyro(mcmc).posterior.data_vars) == {"v", "path"}
    stored = pickle.loads(pickle.dumps(mcmc))
    report = diagnose(stored)
    assert report.ok
    assert set(report.sites) == {"y"}
    assert not report.is_sensitive
    stored.post_warmup_state = stored.last_state
    stored.run(jax.random.key(1), np.cumsum(RISES))
    assert_bridges(stored)


@slow
@pytest.mark.parametrize(
    ("options", "kernel_options", "init_params"),
    [
        ({"chains": 2, "chain_method": "parallel"}, {}, None),
        ({"chains": 2}, {"proposal": "hmc"}, {"v": np.zeros((2, 180))}),
        ({}, {"init_strategy": init_to_value(values={"v": np.ones(180)})}, None),
    ],
)
def test_chain_methods_and_chosen_starts(options, kernel_options, init_params):
    mcmc = chains_of(CoCoS(bridges, **kernel_options), draws=800, warmup=50, **options)
    mcmc.run(KEY, np.cumsum(RISES), init_params=init_params)
    assert is_cut(mcmc)
    assert_bridges(mcmc)


@slow
def test_one_compiled_loop_serves_other_readings():
    mcmc = with_bar(CoCoS(bridges), draws=800, warmup=50, jit_model_args=True)
    for rises in (RISES, 2 - RISES):
        mcmc.run(KEY, jnp.cumsum(rises))
        assert_bridges(mcmc, rises)


@slow
def test_a_reading_of_the_known_first_state_is_dropped():
    def model():
        path = jnp.cumsum(jnp.pad(normal("v", 180), (1, 0)))
        constraint("y", path[::3], obs=np.r_[0, np.cumsum(RISES)])

    with pytest.warns(ConstraintWarning, match=r"redundant rows 'y'\[0\]"):
        assert start(model).z.states.size


@slow
def test_readings_that_no_path_can_reach_are_refused():
    def model():
        path = jnp.cumsum(jnp.exp(normal("v", 180)))
        constraint("y", path[2::3], obs=np.r_[1:31, 29:59])

    with pytest.raises(ConstraintError, match="Site 'y': no feasible point"):
        start(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dropping the redundant rows")
def test_a_running_total_with_dry_periods():
    totals = np.random.default_rng(0).gamma(3.0, size=60)
    totals[[5, 20]] = 0

    def model():
        rain = numpyro.sample("rain", dist.Exponential().expand([180]))
        constraint("gauge", jnp.cumsum(rain)[2::3], obs=np.cumsum(totals))

    with pytest.warns(ConstraintWarning, match="each can take no value but its bound"):
        rain = draws_of(run(model, draws=400, warmup=150))["rain"].reshape(1, -1, 60, 3)
    assert np.all(rain[:, :, totals == 0] == 0)
    shares = rain[:, :, totals > 0, 0] / totals[totals > 0]
    assert_mean(np.mean(shares**2, axis=-1), 1 / 6)  # of a flat Dirichlet
