"""What "auto" and "atlas" choose, and that the law does not depend on it."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy import stats
from support import (
    ROOT,
    assert_mean,
    assert_moments,
    chains_of,
    conditional_gaussian,
    curve,
    draws_of,
    normal,
    plane,
    reference,
    run,
    slow_but,
    with_bar,
)

from numpyro_coarea import (
    CoCoS,
    ConstraintError,
    ManifoldConstraint,
    baselines,
    constraint,
    diagnose,
    problems,
)
from numpyro_coarea.diagnostics import findings
from numpyro_coarea.infer.plan import Reason
from numpyro_coarea.infer.planning import decisions
from numpyro_coarea.infer.run import run_of
from numpyro_coarea.manifold import Failure
from numpyro_coarea.manifold.atlas import fitting

KEY = jax.random.key(0)


def first_state(model, *args, warmup=100, **options):
    return CoCoS(model, **options).init(KEY, warmup, None, args, {})


def test_the_report_says_what_was_chosen_and_one_key_gives_the_same_draws():
    first, second = (run(curve, draws=1000) for _ in range(2))
    np.testing.assert_array_equal(first.get_samples()["x"], second.get_samples()["x"])
    assert effective_sample_size(draws_of(first)["x"]) > 500
    report = diagnose(first)
    assert report.moves.local == "hmc"
    assert report.moves.jumps.out_of_reach < 0.05
    assert report.moves.longest_stay < 20
    text = str(report).replace("\n", " ")
    for words in ("fewer model", "Pareto k", "never proposed", "at one point", "never found"):
        assert words in text


@pytest.mark.parametrize(("noise", "unlifted"), slow_but([0], [(0.1, ("y",)), (1e-5, ())]))
def test_only_small_noise_is_lifted(noise, unlifted):
    data = np.array(reference("darcy1d_d8_0")["observed"])
    assert first_state(problems.darcy1d(noise=noise), data).plan.unlifted == unlifted


@pytest.mark.slow
@pytest.mark.parametrize("has_jumps", [True, False])
def test_sites_are_lifted_one_by_one(has_jumps, monkeypatch):
    matrix, data = np.random.default_rng(0).normal(size=(9, 6)), np.arange(9) / 4
    noise = np.r_[0, np.full(7, 3.0), 1e-6]
    if not has_jumps:
        monkeypatch.setattr(decisions, "fits_charts", lambda *_: False)

    def model():
        values = matrix @ normal("x", 6)
        constraint("hard", values[0], obs=data[0])
        constraint("rough", values[1:8], obs=data[1:8], noise=3.0)
        constraint("fine", values[8], obs=data[8], noise=1e-6)

    mcmc = run(model)
    assert mcmc.last_state.plan.unlifted == ("rough",)
    assert (mcmc.last_state.jumps is not None) == has_jumps
    mean, covariance = conditional_gaussian(np.zeros(6), np.eye(6), matrix, data, noise)
    assert_moments(draws_of(mcmc)["x"], mean, np.sqrt(np.diag(covariance)))
    assert "as the noise is large: 'rough'" in str(diagnose(mcmc)).replace("\n", " ")


@pytest.mark.parametrize("has_jumps", slow_but([1], [True, False]))
def test_an_unlifted_site_keeps_its_law_its_mask_and_its_inferred_noise(has_jumps, monkeypatch):
    y, mask = np.random.default_rng(0).standard_t(3, 14) + 1, np.arange(14) != 3
    if not has_jumps:
        monkeypatch.setattr(decisions, "fits_charts", lambda *_: False)

    def model():
        law = dist.StudentT(3, normal("mu"), jnp.exp(normal("s")))
        with numpyro.plate("readings", 14), numpyro.handlers.mask(mask=mask):
            numpyro.sample("y", law, obs=y)

    mcmc = run(ManifoldConstraint(model, lift="y"))
    assert mcmc.last_state.plan.unlifted == ("y",)
    mu, s = np.meshgrid(np.linspace(-3, 4, 300), np.linspace(-3, 3, 300))
    log_density = stats.t.logpdf(y[mask, None, None], 3, mu, np.exp(s)).sum(axis=0)
    weights = np.exp(log_density - (mu**2 + s**2) / 2)
    for name, grid in {"mu": mu, "s": s}.items():
        mean = np.average(grid, weights=weights)
        sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
        assert_moments(draws_of(mcmc)[name], mean, sd)


def plate(size):
    with numpyro.plate("rows", size):
        constraint("c", normal("a") + numpyro.sample("b", dist.LogNormal()), obs=2)


def skewed():
    """No few Gaussians come near a hundred independent, strongly skewed coordinates."""
    plane()
    numpyro.sample("g", dist.Gamma(0.2).expand([100]))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    slow_but(
        [0, 1, 2],
        [
            (lambda: plate(40), {}, "with so many rows"),
            (plane, {"warmup": 20}, "fewer than 50 iterations"),
            (plane, {"adapt_step_size": False}, "adaptation is switched off"),
            (skewed, {}, "local moves take"),
        ],
    ),
)
def test_where_there_are_no_jumps(model, options, reason):
    state = first_state(model, **options)
    assert (state.jumps, state.plan.local) == (None, "nuts")
    assert reason in Reason(int(state.origin.reason)).text


def test_jumps_that_cannot_be_made_are_refused_by_name():
    with pytest.raises(ConstraintError, match=r"'c'.*300 rows.*proposal='auto'"):
        first_state(plate, 300, proposal="atlas")
    with pytest.raises(ConstraintError, match="local moves only"):
        baselines.Hausdorff(plane, proposal="atlas")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_coarea.ConstraintWarning")
def test_a_solver_that_raises_at_proposals_gets_no_jumps():
    def model():
        x = normal("x", 2)
        constraint("c", eqx.error_if(x, x[0] > 3.5, "no solution").sum(), obs=0)

    assert "throws" in Reason(int(first_state(model).origin.reason)).text
    with pytest.raises(ConstraintError, match=r"no solution.*throw=False"):
        first_state(model, proposal="atlas")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel", jax.vmap])
def test_jumps_under_every_chain_method(method):
    mcmc = chains_of(CoCoS(curve, proposal="atlas"), chains=2, draws=2000, chain_method=method)
    mcmc.run(KEY)
    assert_mean(draws_of(mcmc)["x"], 0.2014, unlike=0.5063)
    assert diagnose(mcmc).moves.jumps.accepted > 0.7


@pytest.mark.slow
def test_charts_are_fitted_under_an_outer_jit():
    def model(loc):
        constraint("c", normal("x", loc=loc) ** 2 - normal("y") ** 2, obs=1)

    @jax.jit
    def sample(loc):
        mcmc = chains_of(CoCoS(model, proposal="atlas"))
        mcmc.run(KEY, loc)
        return mcmc.get_samples(group_by_chain=True)["x"]

    assert_mean(sample(0.5) > 0, 0.7620)
    assert_mean(sample(-0.5) < 0, 0.7620)


@pytest.mark.slow
def test_no_draw_of_an_old_block_outlives_its_data():
    mcmc = with_bar(CoCoS(plane), draws=3, jit_model_args=True)
    mcmc.run(KEY, jnp.array(3.0))
    mcmc.post_warmup_state, mcmc.num_samples = mcmc.last_state, 2000
    mcmc.run(KEY, jnp.array(3.01))
    np.testing.assert_allclose(mcmc.get_samples()["x"].sum(axis=1), 3.01, atol=1e-8)
    assert_moments(draws_of(mcmc)["x"], 3.01 / 3, np.sqrt(2 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("narrowing", [2.5, 20])
def test_heavy_weights_neither_stall_nor_bias_a_run(narrowing, monkeypatch):
    fit = fitting.Fitter.fit

    def too_narrow(*args, **kwargs):
        found = fit(*args, **kwargs)
        factors = np.array([narrowing, narrowing, 1])[:, None]
        axes, reader = found.atlas.axes / narrowing, found.atlas.reader * factors
        return found._replace(atlas=found.atlas._replace(axes=axes, reader=reader))

    monkeypatch.setattr(fitting.Fitter, "fit", too_narrow)
    mcmc = run(plane)
    assert_moments(draws_of(mcmc)["x"], 1, np.sqrt(2 / 3))
    report = diagnose(mcmc)
    assert report.moves.longest_stay < 20
    assert report.moves.jumps.out_of_reach > 0.05
    assert report.ess > 1000

    # The same charts would be a finding, had they been left to carry the chain.
    jumps = replace(report.moves.jumps, out_of_reach=0.3)
    moves = replace(report.moves, num_local=500, longest_stay=40, jumps=jumps)
    draws = SimpleNamespace(table=run_of(mcmc).prepared.table)
    assert "30% of the posterior is never" in findings.heavy_weights(draws, moves)[0].message


@pytest.mark.slow
@pytest.mark.parametrize(("df", "chains"), [(1, 144), (3, 48)], ids=["1", "3"])
@pytest.mark.optimised
def test_a_tail_that_no_chart_reaches_keeps_its_mass(df, chains):
    def model():
        numpyro.sample("w", dist.StudentT(df))
        plane()

    # An excursion is too rare for a chain to know its own error, so the chains' spread gives it.
    # One past `far` can outlast the run, as under any NUTS, and then that spread has no bound.
    w, far = np.abs(draws_of(run(model, draws=2000, chains=chains))["w"]), 100
    for tail in (0.05, 0.02):
        shares = np.mean((w > stats.t.isf(tail / 2, df)) & (w < far), axis=1)
        share = tail - 2 * stats.t.sf(far, df)
        assert 4 * stats.sem(shares) < share / 1.5
        assert shares.mean() == pytest.approx(share, abs=4 * stats.sem(shares))


@pytest.mark.slow
def test_jumps_on_a_model_that_calls_lapack():
    """No diagonal metric fits these correlations, and a chart does."""

    def model():
        law = dist.MultivariateNormal(np.zeros(10), 0.999 + 0.001 * np.eye(10))
        x = numpyro.sample("x", law)
        constraint("c", x[0] - x[1], obs=0.01)

    x = draws_of(run(model, draws=1000, warmup=100))["x"][..., 5]
    assert effective_sample_size(x) > 500
    assert_moments(x, 0, 1)


def two_roots(level, square, slope):
    x = normal("x", 2)
    constraint("c", square * x[0] ** 2 + slope * x[0] + 0.05 * x[1], obs=level)


@pytest.mark.slow
def test_a_branch_that_new_data_open_after_warmup_is_flagged():
    mcmc = chains_of(CoCoS(two_roots), draws=1000)
    mcmc.warmup(KEY, 1.0, 0.0, 1.0)
    mcmc.run(KEY, 1.0, 1.0, 0.0)
    assert diagnose(mcmc).findings[0].kind == "branches"


def test_a_solver_without_reverse_mode_stays_lifted():
    def model():
        x = normal("x", 2).sum()
        _, halved = jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (0, x))
        constraint("y", halved, obs=0.5, noise=0.3)

    assert first_state(model).plan.unlifted == ()


@pytest.mark.slow
def test_thinning_does_not_hide_divergences():
    def funnel():
        normal("z", 3, scale=jnp.exp(normal("v", scale=2.0)))
        plane()

    mcmc = chains_of(CoCoS(funnel, proposal="atlas"), thinning=2)
    mcmc.run(KEY)
    count = mcmc.last_state.failure_counts[Failure.DIVERGENCE]
    assert mcmc.get_extra_fields()["diverging"].sum() >= count / 4 > 0


@pytest.mark.slow
def test_jumps_among_tiny_latents_at_unit_mass():
    def model():
        x = normal("x", 2, scale=1e-6) / 1e-6
        constraint("c", x[1] * jnp.exp(x[0]), obs=1)

    options = {"proposal": "atlas", "adapt_mass_matrix": False}
    assert_mean(draws_of(run(model, **options))["x"][..., 0] / 1e-6, 0.2014, unlike=0.5063)


_COUNT_COMPILATIONS = """
import jax, sys
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
from support import curve, run
run(curve, draws=10, warmup=50)
print(sum(name.endswith("cache_misses") for name in events))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing_with_the_persistent_cache(tmp_path):
    command = [sys.executable, "-c", _COUNT_COMPILATIONS, tmp_path]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    first, second = (int(subprocess.check_output(command, env=os.environ | paths)) for _ in "12")
    assert first > 5
    assert second == 0
