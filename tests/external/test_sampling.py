"""Posteriors through a solver outside JAX, and the calls that they take."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    draws_of,
    driven,
    normal,
    reference,
    run,
    slow_but,
    start,
)

from benchmarks.numpy_darcy import Rod, model
from numpyro_coarea import CoCoS, CoCoSMC, ConstraintError, ConstraintWarning, constraint, diagnose
from numpyro_coarea.external import ExternalModel
from numpyro_coarea.flows import CoCoFlow

DARCY = reference("darcy1d_d8_0")
Y = np.array(DARCY["observed"])


def product(x):
    return x[1] * np.exp(x[0])


def product_gradient(x):
    return np.array([product(x), np.exp(x[0])])


def curve(solver, y=1.0, noise=None):
    """E[x] is 0.2014 at y = 1, and 0.5063 without the co-area factor."""
    constraint("c", solver(jnp.stack([normal("x"), normal("y")])), obs=y, noise=noise)


def curve_solver(forward=product, **options):
    return ExternalModel(forward, (), **{"jacobian": product_gradient, **options})


def line(solver):
    """With x + y = 0, x is N(0, ½)."""
    constraint("c", solver(jnp.stack([normal("x"), normal("y")])))


def is_within_budget(kinds, seed):
    """It must be right in any case."""
    with nullcontext() if kinds else pytest.warns(ConstraintWarning, match="finite differences"):
        solver = Rod().wrapped(*kinds)
    mcmc = driven(CoCoS(model), jax.random.key(seed), solver, Y, draws=5600)
    theta, spent = draws_of(mcmc)["theta"], solver.calls
    ess = effective_sample_size(theta).min()
    quantiles = np.quantile(theta, (np.arange(400) + 0.5) / 400, axis=(0, 1))
    w1 = np.abs(quantiles.T - DARCY["quantiles"]).mean()
    # That of n normal draws is 1.29 sd/√n on average, and varies by a sixth over eight latents.
    floor = 1.29 * np.mean(DARCY["sd"]) / ess**0.5
    print(f"{kinds}: {w1=:.4f} {floor=:.4f} {ess=:.0f} {spent}")
    assert w1 <= 1.6 * floor
    assert_moments(theta, DARCY["mean"], DARCY["sd"])
    is_cheap = not kinds or spent.forward <= 40 * ess
    is_cheap &= spent.jacobian + spent.vjp / 3 + spent.jvp / 8 <= 12 * ess
    report = diagnose(mcmc)
    assert report.ok, report
    assert report.sites["y"].max_residual < 1e-9
    assert report.calls == (solver.calls,)
    assert f"{solver.calls.forward:,} solves" in str(report)
    assert ("finite differences" in str(report)) == (not kinds)
    assert not kinds or solver.calls.forward - spent.forward < 100
    assert f"{solver.calls.forward:,} solves" in mcmc.sampler.get_diagnostics_str(mcmc.last_state)
    return is_cheap and ess >= 2000


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [("jacobian",), ("vjp",), ("jvp",), ()])
def test_darcy_by_each_kind_of_derivative_within_its_budget(kinds):
    """Now and then a wide block begins on the fold and stays. Two good runs then outvote it."""
    assert is_within_budget(kinds, 0) or all(is_within_budget(kinds, seed) for seed in (1, 2))


@pytest.mark.parametrize("seed", slow_but([0], range(3)))
def test_start_up_with_local_moves_is_cheap(seed):
    rod = Rod(64, 128, tuple(np.linspace(0.04, 0.96, 25)))
    solver, y = rod.wrapped("vjp"), rod.forward(np.random.default_rng(seed).normal(size=64))
    start(model, solver, y, 64, proposal="nuts")
    assert solver.calls.forward <= 200
    assert solver.calls.vjp <= 40 * 25


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_wide_solver_is_differentiated_along_its_narrow_side(kind):
    """JAX code expands a few latents to a field, and reads a few values of the solution."""
    solver = ExternalModel(np.exp, 500, **{kind: lambda x, v: np.exp(x) * v})
    modes = np.cos(np.outer(np.linspace(0, 3, 500), np.arange(6))) / 3

    def wide(num_rows):
        constraint("c", solver(modes @ normal("z", 6))[:: 500 // num_rows], obs=1.0, noise=0.01)

    for num_rows in (2, 10):
        start(wide, num_rows, proposal="nuts")
    assert solver.calls.vjp + solver.calls.jvp <= 10 * solver.calls.forward


@pytest.mark.parametrize(
    ("proposal", "method"),
    slow_but(
        [3],
        [
            ("auto", "vectorized"),
            ("auto", "parallel"),
            ("nuts", "vectorized"),
            ("hmc", "sequential"),
        ],
    ),
)
def test_the_coarea_law_under_each_chain_method(proposal, method):
    mcmc = chains_of(
        CoCoS(curve, proposal=proposal), draws=800, warmup=150, chains=2, chain_method=method
    )
    mcmc.run(jax.random.key(0), curve_solver())
    assert_mean(draws_of(mcmc)["x"], 0.2014, unlike=0.5063)
    assert diagnose(pickle.loads(pickle.dumps(mcmc)), scout=method == "parallel").ok


@pytest.mark.slow
def test_side_by_side_chains_ask_no_more_than_chains_in_turn():
    spent = []
    for method in ("sequential", "vectorized"):
        mcmc = chains_of(
            CoCoS(curve, proposal="nuts"), draws=30, warmup=0, chains=6, chain_method=method
        )
        mcmc.run(jax.random.key(0), solver := curve_solver())
        mcmc.get_samples()["x"].block_until_ready()
        spent.append(solver.calls.forward)
    assert spent[1] <= 1.05 * spent[0]


@pytest.mark.slow
def test_no_point_is_solved_twice():
    seen = []
    solver = curve_solver(lambda x: seen.append(x.tobytes()) or product(x))
    diagnose(run(curve, solver, draws=300, chains=2))
    assert len(set(seen)) == len(seen) == solver.calls.forward


@pytest.mark.slow
@pytest.mark.optimised
def test_plain_nuts_particles_and_flows():
    x = np.linspace(-6, 6, 2001)
    density = stats.norm.pdf(x) * stats.norm.pdf(1, 0, np.hypot(np.exp(x), 0.5))
    mcmc = chains_of(NUTS(curve, target_accept_prob=0.9), draws=1500, warmup=200)
    mcmc.run(
        jax.random.key(0),
        curve_solver(jacobian=None, vjp=lambda x, w: w * product_gradient(x)),
        1.0,
        0.5,
    )
    assert_mean(draws_of(mcmc)["x"], np.average(x, weights=density))

    smc = CoCoSMC(curve, num_particles=500, progress_bar=False)
    smc.run(jax.random.key(0), curve_solver())
    evidence = np.trapezoid(stats.norm.pdf(x) * stats.norm.pdf(1, 0, np.exp(x)), x)
    assert smc.log_evidence == pytest.approx(np.log(evidence), abs=4 * smc.log_evidence_se)
    assert smc.log_evidence_se < 0.15
    assert diagnose(smc).calls[0].forward > 500

    flow = CoCoFlow.from_simulations(
        jax.random.key(0), curve, (curve_solver(),), num_simulations=5000, max_steps=500
    )
    draws = flow.sample(jax.random.key(1), 2000, {"c": 1.0})
    assert abs(draws["x"].mean() - 0.2014) < 0.1


@pytest.mark.slow
def test_the_draws_do_not_depend_on_the_executor():
    def draws(executor):
        with executor or nullcontext():
            return draws_of(run(curve, curve_solver(executor=executor), draws=200))["x"]

    alone = draws(None)
    np.testing.assert_array_equal(draws(ThreadPoolExecutor(5)), alone)
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with pool:
        runs = [
            run(model, Rod().wrapped("vjp", executor=e), Y, draws=5, warmup=10)
            for e in (None, pool)
        ]
        np.testing.assert_array_equal(*(draws_of(each)["theta"] for each in runs))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["raise", "nan"])
def test_where_the_solver_fails_is_left_out_and_reported(way):
    def forward(x):
        if x[0] > 0.5 and way == "raise":
            raise RuntimeError("Newton did not converge")
        return np.nan if x[0] > 0.5 else x.sum()

    mcmc = run(line, ExternalModel(forward, (), jacobian=np.ones_like), draws=3000)
    cut = stats.truncnorm(-np.inf, 0.5 / 0.5**0.5, scale=0.5**0.5)
    assert_moments(draws_of(mcmc)["x"], cut.mean(), cut.std())
    finding = diagnose(mcmc).findings[0]
    assert finding.kind == "solver"
    assert "leaves out the region where it fails" in finding.effect
    assert ("Newton did not converge" if way == "raise" else "NaN") in finding.message


@pytest.mark.parametrize(
    ("options", "message"),
    slow_but(
        [0, 3],
        [
            ({"jacobian": lambda x: product_gradient(x)[::-1]}, "differs from a finite difference"),
            ({"jacobian": lambda x: -product_gradient(x)}, "differs from a finite difference"),
            ({"jacobian": lambda x: np.ones(3)}, r"`jacobian` returned shape \(3,\)"),
            ({"forward": lambda x: x.no_such}, "first failed in `forward`: AttributeError"),
            ({"jacobian": lambda x: 1 // 0}, "first failed in `jacobian`: ZeroDivisionError"),
        ],
    ),
)
def test_mistakes_are_refused_at_the_start(options, message):
    solver = curve_solver(**options)
    with pytest.raises(ConstraintError, match=message):
        start(curve, solver)
    assert solver.calls.forward < 2000


@pytest.mark.slow
def test_a_solver_that_is_edited_between_runs_is_asked_again():
    offset = [0.0]
    solver = ExternalModel(lambda x: x.sum() - offset[0], (), jacobian=np.ones_like)
    for offset[0] in (0.0, 3.0):
        draws = draws_of(run(line, solver, draws=50, warmup=50, proposal="hmc"))
        np.testing.assert_allclose(draws["x"] + draws["y"], offset[0], atol=1e-8)


@pytest.mark.slow
def test_new_data_after_warm_up_are_noticed_within_a_block():
    mcmc = run(curve, solver := curve_solver(), draws=10)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(jax.random.key(1), solver, 2.0)
    draws = draws_of(mcmc)
    np.testing.assert_allclose(draws["y"] * np.exp(draws["x"]), 2, atol=1e-7)


@pytest.mark.slow
def test_a_solver_in_a_plate_and_in_a_likelihood():
    solver = ExternalModel(np.sum, (), vjp=lambda x, w: np.full(2, w))

    def plated():
        with numpyro.plate("units", 3):
            x = numpyro.sample("x", dist.Normal().expand([2]).to_event(1))
            constraint("total", jax.vmap(solver)(x), obs=jnp.arange(3.0))
        numpyro.sample("y", dist.Normal(solver(x[0] * np.array([1, 0])), 0.5**0.5), obs=1.0)

    x = draws_of(run(plated, draws=2000))["x"]
    assert_moments(x[..., 0], [0.5, 0.5, 1], np.sqrt([0.25, 0.5, 0.5]))
