"""The routes to training data under a hard constraint, and a learned prior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flows.cases import BRIEF, DATA, KEY, SMALL, linear, linear_posterior
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from support import assert_mean, run

from benchmarks.reproduce import instances
from numpyro_coarea import CoCoS, CoCoSMC, ConstraintError, constraint
from numpyro_coarea.diagnostics import w1, w1_floor
from numpyro_coarea.flows import CoCoFlow, projection_student
from numpyro_coarea.flows.data.projections import projected_set
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.infer.run import Run, Settings, as_mcmc

QUADRIC = instances.quadric()
OPTIONS = {**SMALL, "max_steps": 1500}


def error(flow):
    return w1(flow.sample(KEY, 20_000, {"y": QUADRIC.y}), QUADRIC.reference)


def finished_run(y, model=linear, count=100):
    """Exact draws, as if from NUTS: real runs by the dozen would be slow."""
    rng, exact = np.random.default_rng(0), linear_posterior(y)
    level, log_rate = rng.multivariate_normal(exact.mean, exact.covariance_matrix, count).T
    samples = {"level": level[None], "rate": np.exp(log_rate)[None]}
    return as_mcmc(Run(NUTS(model), Settings(0, count), {"z": samples}, (), (y,)))


@pytest.mark.slow
def test_simulations_recover_the_quadric_and_correction_reaches_its_surface():
    flow = CoCoFlow.from_simulations(KEY, QUADRIC.model, num_simulations=200_000, **OPTIONS)
    assert error(flow) <= 0.02
    sizes = {"num_chains": 4, "num_samples": 600, "progress_bar": False}
    result = flow.correct(KEY, {"y": QUADRIC.y}, **sizes)
    assert result.max_residual < 1e-7
    assert_allclose(QUADRIC.model.forward(result.samples["theta"].T), QUADRIC.y[0], atol=1e-7)
    floor = w1_floor(QUADRIC.reference, result.effective_size)
    assert w1(result.samples, QUADRIC.reference) < 2 * floor


@pytest.mark.slow
def test_a_run_recovers_the_quadric_and_answers_no_other_data():
    mcmc = run(QUADRIC.model, QUADRIC.y, draws=30_000, proposal="hmc")
    flow = CoCoFlow.from_mcmc(KEY, mcmc, **OPTIONS)
    assert error(flow) <= 0.02
    assert flow.sample(KEY, 5)["theta"].shape == (5, 4)
    with pytest.raises(ConstraintError, match="knows nothing of any other"):
        flow.sample(KEY, 5, {"y": QUADRIC.y + 0.01})
    with pytest.raises(ConstraintError, match="answers only"):
        flow.calibrate(KEY)


@pytest.mark.slow
def test_particles_teach_a_flow_the_weights_of_separate_branches():
    def model():
        x = numpyro.sample("x", dist.Normal(np.array([0.5, 0.0])).to_event(1))
        constraint("square", x[0] ** 2, obs=1.0)

    smc = CoCoSMC(model, progress_bar=False)
    smc.run(KEY)
    drawn = np.asarray(CoCoFlow.from_mcmc(KEY, smc, **OPTIONS).sample(KEY, 4000)["x"])
    taught = float(np.mean(smc.get_samples()["x"][:, 0] > 0))
    # The branches are at ±1, where the prior's densities are as e to 1.
    assert taught == pytest.approx(np.e / (1 + np.e), abs=0.05)
    assert np.mean(drawn[:, 0] > 0) == pytest.approx(taught, abs=0.02 + 4 * (0.2 / 4000) ** 0.5)
    assert np.quantile(np.abs(np.abs(drawn[:, 0]) - 1), 0.9) < 0.1


@pytest.mark.slow
def test_weighted_projections_recover_the_quadric_and_plain_ones_do_not():
    inputs = KEY, QUADRIC.model, (QUADRIC.y,)
    flow = CoCoFlow.from_projections(*inputs, num_projections=30_000, **OPTIONS)
    student = projection_student(*inputs, num_projections=20_000, **OPTIONS)
    assert error(flow) <= 0.02 < error(student)
    assert "BIASED" in student.record.ledger["kernel"].note


def test_the_weights_are_exact_beyond_the_reach_of_the_surface():
    """Much of the prior lies past this ellipse's focal points, or nearer to its other side."""

    def model():
        x = numpyro.sample("x", dist.Normal().expand([2]).to_event(1))
        constraint("ellipse", x[0] ** 2 / 4 + 4 * x[1] ** 2, obs=1.0)

    pairs = projected_set(KEY, Bridge(model), 30_000, False)
    squares = pairs.latents[:, 0] ** 2
    tolerance = 4 * squares.std() / pairs.source.effective_size**0.5
    assert squares.mean() == pytest.approx(1.1524, abs=tolerance)
    assert tolerance < (1.1524 - 0.8555) / 3  # the second is the answer without the co-area factor


@pytest.mark.slow
def test_weights_that_collapse_are_refused():
    def model():
        x = numpyro.sample("x", dist.Normal().expand([2]).to_event(1))
        constraint("line", x[0])
        numpyro.sample("sharp", dist.Normal(x[1], 1e-3), obs=0.0)

    with pytest.raises(ConstraintError, match="collapsed"):
        CoCoFlow.from_projections(KEY, model, num_projections=2000, **BRIEF)


@pytest.mark.slow
def test_runs_over_many_data_sets_answer_a_new_one():
    data_sets = 1.2 * np.random.default_rng(0).normal(size=(40, 2))
    flow = CoCoFlow.from_mcmc(KEY, [finished_run(y, count=1000) for y in data_sets], **OPTIONS)
    exact, level = linear_posterior(), flow.sample(KEY, 4000, DATA)["level"]
    # The prior's mean is 1.8 of these standard deviations away.
    assert abs(level.mean() - exact.mean[0]) < 0.2 * exact.variance[0] ** 0.5


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "empty"),
        ({"level": np.zeros(100)}, "from_arrays"),
        (MCMC(CoCoS(linear), num_warmup=1, num_samples=1), "no draws"),
        (
            [finished_run(DATA["y"]), finished_run(DATA["y"], lambda y: linear(y, noise=0.6))],
            "differs from the first",
        ),
    ],
)
def test_unusable_runs_are_refused(runs, message):
    with pytest.raises(ConstraintError, match=message):
        CoCoFlow.from_mcmc(KEY, runs, **BRIEF)


@pytest.mark.slow
def test_cocos_conditions_a_learned_prior_exactly(flow):
    """Against the flow's own conditional, from quadrature of its density along the curve."""

    def model(prior):
        x = prior.as_prior("z", DATA, num_steps=3)
        numpyro.deterministic("level", x["level"])
        constraint("curve", x["rate"] * jnp.exp(2 * x["level"]), obs=3.0)

    level = np.linspace(-1.5, 3, 200)
    rate = 3 * np.exp(-2 * level)
    density = np.exp(flow.log_prob({"level": level, "rate": rate}, DATA))
    drawn = run(model, flow, draws=1500, warmup=100).get_samples(group_by_chain=True)["level"]
    # The row's slope in the rate is 3/rate.
    exact, without_slope = (np.average(level, weights=density * each) for each in (rate, 1))
    assert_mean(drawn, exact, unlike=without_slope)


@pytest.mark.slow
def test_a_learned_prior_follows_plates(flow):
    def model():
        with numpyro.plate("units", 3):
            return flow.as_prior("z", DATA)

    base = np.array([[0.0, 0.0], [1.0, -1.0], [0.0, 0.0]])
    level = handlers.substitute(model, {"z": base})()["level"]
    # The lanes of a batched product may round differently.
    np.testing.assert_allclose(level[0], level[2], rtol=1e-12)
    assert abs(level[0] - level[1]) > 1e-3
