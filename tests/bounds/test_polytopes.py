"""Linear rows within bounds: pinned latents, and paths that reflect."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    draws_of,
    normal,
    run,
    slow_but,
    with_bar,
)

from numpyro_coarea import (
    CoCoS,
    CoCoSMC,
    ConstraintError,
    ConstraintWarning,
    constraint,
    diagnose,
    inequality,
)
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.linear import read_linear
from numpyro_coarea.model.table import SiteTable

pytestmark = pytest.mark.filterwarnings("ignore:Dropping the redundant rows")
UNIFORM = stats.uniform(0, 10)


def dead_end(total=0.0):
    v = numpyro.sample("v", dist.Uniform(0, 10).expand([4]))
    constraint("balance", jnp.stack([v[0] - v[1] + v[2], v[2] + v[3] - total]))


def pinned_run(names, model, *args, **options):
    with pytest.warns(ConstraintWarning, match="each can take no value but its bound"):
        mcmc = run(model, *args, **options)
    report = diagnose(mcmc)
    assert report.ok, report
    assert report.pinned == names
    with pytest.raises(ConstraintError, match="pinned to a bound, where a flow cannot draw"):
        CoCoFlow.from_mcmc(jax.random.key(0), mcmc)
    return draws_of(mcmc)


@pytest.mark.parametrize("proposal", slow_but([0], ["auto", "nuts"]))
def test_a_dead_end_is_pinned_and_named(proposal):
    v = pinned_run(("'v'[2]", "'v'[3]"), dead_end, proposal=proposal)["v"]
    assert np.all(v[..., 2:] == 0)
    np.testing.assert_allclose(v[..., 0], v[..., 1], atol=1e-7)
    assert_moments(v[..., 0], UNIFORM.mean(), UNIFORM.std())


@pytest.mark.slow
def test_pins_at_upper_bounds_that_rounded_data_nearly_miss():
    def model():
        v = numpyro.sample("v", dist.Uniform(0, np.array([0.1, 0.2, 10])))
        constraint("full", v[0] + v[1], obs=0.3)

    v = pinned_run(("'v'[0]", "'v'[1]"), model)["v"]
    assert np.all(v[..., :2] == [0.1, 0.2])
    assert_moments(v[..., 2], UNIFORM.mean(), UNIFORM.std())


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["auto", "nuts"])
def test_pinned_entries_of_an_inequality_become_equations(proposal):
    def model():
        x = normal("x", 3)
        inequality("forward", x, lower=0)
        constraint("dead end", x[0] + x[1])

    x = pinned_run(("'forward'[0]", "'forward'[1]"), model, proposal=proposal)["x"]
    np.testing.assert_allclose(x[..., :2], 0, atol=1e-8)
    assert_moments(x[..., 2], stats.halfnorm.mean(), stats.halfnorm.std())


def shared_rate():
    """Two of three exponentials are pinned, and each multiplies the rate's density by the rate."""
    rate = numpyro.sample("rate", dist.Gamma(3.0))
    v = numpyro.sample("v", dist.Exponential(rate).expand([3]).to_event(1))
    constraint("dead end", v[0] + v[1])
    constraint("curve", normal("y") * jnp.exp(normal("x")), obs=1.0)


@pytest.mark.slow
def test_a_pinned_latent_still_informs_its_prior_beside_a_curved_row():
    draws = pinned_run(("'v'[0]", "'v'[1]"), shared_rate)
    assert_mean(draws["rate"], 5, unlike=3)
    assert_mean(draws["x"], 0.2014, unlike=0.5063)
    smc = CoCoSMC(shared_rate, progress_bar=False)
    with pytest.warns(ConstraintWarning, match="no value but its bound"):
        smc.run(jax.random.key(0))
    error = 5**0.5 / diagnose(smc).ess ** 0.5
    assert smc.get_samples()["rate"].mean() == pytest.approx(5, abs=4 * error)
    assert np.isnan(smc.log_evidence)


@pytest.mark.parametrize("total", slow_but([0], [3e-12, 1.0]))
def test_a_thin_simplex_is_not_pinned(total):
    def model():
        v = numpyro.sample("v", dist.Exponential(1 / total).expand([6]))
        constraint("total", v.sum(), obs=total)

    mcmc, exact = run(model), stats.beta(1, 5)
    assert diagnose(mcmc).moves.local == "billiard"
    assert_moments(draws_of(mcmc)["v"] / total, exact.mean(), exact.std())


@pytest.mark.parametrize("unit", slow_but([0], [1e10, 1e-10]))
def test_a_small_slope_on_large_latents_pins_nothing(unit):
    def model():
        x = numpyro.sample("x", dist.Uniform())
        y = numpyro.sample("y", dist.HalfNormal(unit).expand([2]))
        constraint("c", x + (y[0] - y[1]) / unit, obs=1.0)

    x = np.linspace(0, 1, 2001)
    density = stats.norm.pdf(gap := (1 - x) / 2**0.5) * stats.norm.sf(gap)
    mcmc = run(model)
    assert diagnose(mcmc).pinned == ()
    assert_mean(draws_of(mcmc)["x"], np.average(x, weights=density), unlike=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_law_does_not_depend_on_the_units(seed):
    """A dead end, a row that two others imply, three shares, and a normal cut at its mean."""
    units, by_row = 10 ** np.random.default_rng(seed).uniform(-12, 12, (2, 7))
    rows = np.array([[1, 1, 0, 0, 0], [0, 1, 1, 1, 1], [1, 2, 1, 1, 1]])

    def model():
        v = numpyro.sample("v", dist.Uniform(0, 2 * units[:5])) / units[:5]
        z = numpyro.sample("z", dist.Normal(0, units[5:])) / units[5:]
        constraint("c", by_row[:3] * (rows @ v), obs=by_row[:3] * [0, 1, 1])
        constraint("same", by_row[3] * (z[0] - z[1]))
        inequality("above", by_row[4] * (z[0] + v[0]), lower=0)

    draws = pinned_run(("'v'[0]", "'v'[1]"), model)
    share, half = stats.beta(1, 2), stats.halfnorm(0, 0.5**0.5)
    assert_moments(draws["v"][..., 2:] / units[2:5], share.mean(), share.std())
    assert_moments(draws["z"] / units[5:], half.mean(), half.std())


@pytest.mark.slow
def test_a_row_that_is_linear_only_in_pieces_pins_nothing():
    def model():
        v = numpyro.sample("v", dist.Uniform(0, 10).expand([2]))
        constraint("c", v[0] + jnp.where(v[1] < 9.5, v[1], 19 - v[1] - 30 * (v[1] - 9.5)))

    report = diagnose(run(model, draws=500, init_params={"v": jnp.array([-2.0, 4.5])}))
    assert report.pinned == ()
    assert report.sites["c"].max_residual < 1e-6


@pytest.mark.slow
def test_reflections_keep_a_correlated_normal_with_a_precise_reading():
    """The cone x₀ < x₁ < x₂ is blind to the sum, which is all that is read."""

    def model():
        x = normal("x", 3)
        inequality("rises", jnp.diff(x), lower=0)
        constraint("sum", x.sum(), obs=3.0, noise=1e-4)

    mcmc, end = run(model, chains=2, draws=5000), 1.5 / np.pi**0.5
    assert diagnose(mcmc).moves.local == "billiard"
    x = draws_of(mcmc)["x"]
    assert_mean(x, [1 - end, 1, 1 + end])
    assert_moments(x.sum(-1), 3, 1e-4)
    assert_mean(((x - 1) ** 2).sum(-1), 2)


@pytest.mark.slow
def test_a_prior_that_is_not_quadratic_stays_on_the_surface():
    def model():
        constraint("total", numpyro.sample("v", dist.Gamma(0.5).expand([4])).sum(), obs=1.0)

    mcmc, exact = run(model), stats.beta(0.5, 1.5)
    assert diagnose(mcmc).moves.local != "billiard"
    assert_moments(draws_of(mcmc)["v"], exact.mean(), exact.std())


@pytest.mark.slow
def test_one_compiled_loop_serves_data_that_pin_and_data_that_do_not():
    mcmc = chains_of(CoCoS(dead_end), draws=2000, jit_model_args=True)
    mcmc.progress_bar = True
    for total in (4.0, 0.0, 2.0):
        with pytest.warns(ConstraintWarning) if total == 0 else np.errstate():
            mcmc.run(jax.random.key(0), jnp.asarray(total))
        v = draws_of(mcmc)["v"]
        np.testing.assert_allclose(v[..., 2] + v[..., 3], total, atol=1e-7)
        # v₂ has the density 10 − v₂ up to the total.
        assert_mean(v[..., 0], 5 - total * (5 - total / 3) / (20 - total))


@pytest.mark.slow
def test_in_single_precision():
    with jax.enable_x64(False):
        v = pinned_run(("'v'[2]", "'v'[3]"), dead_end)["v"]
    assert_moments(v[..., 0], UNIFORM.mean(), UNIFORM.std())


@pytest.mark.slow
def test_a_slow_run_on_linear_rows_is_not_blamed_on_a_crossing():
    def corner():
        x = numpyro.sample("x", dist.Uniform().expand([3]))
        constraint("sum", x.sum(), obs=1.0)
        numpyro.factor("bonus", jnp.where(x[0] > 0.95, 5.0, 0.0))

    # √det G falls near each corner, but only because the coordinates are logits.
    report = diagnose(run(corner, draws=20_000))
    kinds = {finding.kind for finding in report.findings}
    assert report.moves.local == "billiard"
    assert "stuck" in kinds
    assert "singular" not in kinds


@pytest.mark.slow
def test_a_run_does_not_resume_with_the_pins_of_other_data():
    def capped(cap):
        v = numpyro.sample("v", dist.Uniform(0, 10).expand([4]))
        constraint("first", v[0] + v[1], obs=10.0)
        inequality("cap", v[2] + v[3], upper=cap)

    mcmc = with_bar(CoCoS(capped), jit_model_args=True)
    with pytest.warns(ConstraintWarning, match="each can take no value but its bound"):
        mcmc.warmup(jax.random.key(0), jnp.asarray(0.0))
    with pytest.raises(ConstraintError, match="other bounds"):
        mcmc.run(jax.random.key(1), jnp.asarray(15.0))


@pytest.mark.slow
def test_a_run_resumes_where_other_data_pin_other_latents():
    def model(totals):
        constraint("c", numpyro.sample("v", dist.Uniform().expand([2, 3])).sum(1), obs=totals)

    mcmc = chains_of(CoCoS(model), draws=2000)
    with pytest.warns(ConstraintWarning, match="each can take no value but its bound"):
        mcmc.warmup(jax.random.key(0), np.array([0.0, 1.0]))
    with pytest.warns(ConstraintWarning, match="each can take no value but its bound"):
        mcmc.run(jax.random.key(1), np.array([1.0, 0.0]))
    assert_moments(draws_of(mcmc)["v"][..., 0, :], 1 / 3, 18**-0.5)


@pytest.mark.slow
def test_a_run_resumes_on_the_polytope_of_other_traced_data():
    def model(weights):
        constraint("c", weights @ numpyro.sample("v", dist.Uniform().expand([3])), obs=1.0)

    mcmc = with_bar(CoCoS(model), draws=2000, jit_model_args=True)
    mcmc.warmup(jax.random.key(0), jnp.ones(3))
    mcmc.run(jax.random.key(1), weights := jnp.array([1.0, 2, 3]))
    assert_moments(draws_of(mcmc)["v"] * weights, 1 / 3, 18**-0.5)


@pytest.mark.slow
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.optimised
def test_a_pinned_entry_keeps_its_latent_end(side):
    def model():
        cap, v = normal("cap", 3, loc=0.5), normal("v", 3)
        inequality("range", side * v, *((0, cap) if side > 0 else (-cap, 0)))
        constraint("dead end", v[0] + v[1])

    cap = pinned_run(("'range'[0]", "'range'[1]"), model)["cap"][..., :2]
    above_zero = stats.truncnorm(-0.5, np.inf, 0.5)
    assert cap.min() > 0
    assert_moments(cap, above_zero.mean(), above_zero.std())


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np, numpyro, numpyro.distributions as dist
from numpyro_coarea import CoCoS, constraint
numpyro.enable_x64()
def model(rows, upper):
    constraint("c", rows @ numpyro.sample("v", dist.Uniform(-upper, upper)))
mcmc = numpyro.infer.MCMC(CoCoS(model), num_warmup=50, num_samples=5)
mcmc.run(jax.random.key(0), np.random.default_rng(0).normal(size=(10, 30)), np.ones(30))
print(mcmc.last_state.plan.local)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")
def test_reflections_compile_on_one_core():
    """There XLA has failed to find LAPACK for some forms of this step."""
    done = subprocess.run([sys.executable, "-c", ON_ONE_CORE], capture_output=True, text=True)
    assert done.stdout.strip() == "billiard", done.stderr


def limit_that_drops(step=lambda t: jnp.where(t > 23, 0.0, 1.0)):
    x, t = normal("x"), numpyro.sample("t", dist.Normal(20, 5))
    inequality("limit", x, upper=step(t))


@pytest.mark.parametrize(
    "step",
    [
        lambda t: jnp.where((t > 23) & (t < 24), 0.0, 1.0),
        lambda t: jnp.floor(t**2 / 1e9),
        lambda t: jnp.array([1.0, 0.0])[(jnp.exp(-((t - 23) ** 2)) * 2).astype(int)],
        lambda t: lax.cond(abs(t - 23) < 1, lambda: 0.0, lambda: 1.0),
        lambda t: lax.scan(lambda top, at: (top - (abs(t - at) < 1), ()), 1.0, np.r_[22.0, 23])[0],
    ],
)
def test_a_step_is_not_linear_wherever_it_lies(step):
    model = BoundModel.of(limit_that_drops, (step,))
    trace = model.first_trace()
    assert read_linear(model, SiteTable.of(trace), trace) is None


@pytest.mark.slow
def test_a_chain_crosses_a_step_in_a_bound():
    is_hot = draws_of(run(limit_that_drops, draws=8000))["t"] > 23
    hot, cold = stats.norm.sf(0.6) / 2, stats.norm.cdf(0.6) * stats.norm.cdf(1)
    assert_mean(is_hot * 1.0, hot / (hot + cold), unlike=0)


@pytest.mark.slow
def test_a_matrix_that_is_changed_in_place_is_noticed_at_a_start_of_zero():
    def model(matrix):
        constraint("steady", matrix @ numpyro.sample("v", dist.Uniform(-10, 10).expand([3])))

    matrix, mcmc = np.array([[1.0, -1, 0]]), chains_of(CoCoS(model), draws=2000)
    mcmc.run(jax.random.key(0), matrix)
    matrix[0] = [1, 0, -1]
    mcmc.run(jax.random.key(0), matrix)
    v = draws_of(mcmc)["v"]
    np.testing.assert_allclose(v[..., 0], v[..., 2], atol=1e-8)
    assert_moments(v, 0, 20 / 12**0.5)
