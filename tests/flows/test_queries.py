import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flows.cases import DATA, KEY, gaussian_part, linear_pairs, linear_posterior
from numpy.testing import assert_allclose, assert_array_equal

from numpyro_coarea import ConstraintError, ConstraintWarning
from numpyro_coarea.flows import to_arviz

# The flow's own error is allowed this many posterior standard deviations, beside Monte Carlo's.
FLOW_ERROR = 0.05


def shifted(flow, amount):
    return eqx.tree_at(lambda f: f._fitted.latents.centre, flow, replace_fn=lambda c: c + amount)


def test_draws_follow_the_posterior_and_respect_their_supports(flow):
    samples, exact = flow.sample(KEY, 4000, DATA), linear_posterior()
    assert np.all(samples["rate"] > 0)
    assert_allclose(samples["product"], samples["level"] * samples["rate"])
    white = np.linalg.solve(exact.scale_tril, (gaussian_part(samples) - exact.mean[None]).T)
    assert_allclose(white.mean(axis=1), 0, atol=FLOW_ERROR + 4 / 4000**0.5)
    assert_allclose(np.cov(white), np.eye(2), atol=FLOW_ERROR + 4 * (2 / 4000) ** 0.5)


def test_a_draw_does_not_depend_on_how_many_are_asked_for(flow):
    assert_array_equal(flow.sample(KEY, 3, DATA)["rate"], flow.sample(KEY, 300, DATA)["rate"][:3])


def test_log_prob_is_a_normalised_density_near_the_posterior(flow):
    level, log_rate = np.meshgrid(*[np.linspace(-3, 3, 22) + at for at in (0.8, -0.4)])
    grid = {"level": level.ravel(), "rate": np.exp(log_rate.ravel())}
    log_q = flow.log_prob(grid, DATA) + log_rate.ravel()
    mass = np.exp(log_q) * (6 / 21) ** 2
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    assert abs(mass @ (log_q - linear_posterior().log_prob(gaussian_part(grid)))) < 0.01


def test_log_prob_is_minus_infinity_outside_the_support(flow):
    log_prob = flow.log_prob({"level": [0.0, 0.0], "rate": [-1.0, 1.0]}, DATA)
    assert log_prob[0] == -np.inf
    assert np.isfinite(log_prob[1])


def test_importance_weights_remove_a_bias(flow):
    result, exact = shifted(flow, 0.2).importance_sample(KEY, 2000, DATA), linear_posterior()
    theta, sd = gaussian_part(result.samples), np.sqrt(exact.variance)
    tolerance = 4 * sd / result.effective_size**0.5
    assert result.pareto_k < 0.7
    assert np.all(np.abs(result.weights @ theta - exact.mean) < tolerance)
    assert np.all(np.abs(theta.mean(axis=0) - exact.mean) > 2 * tolerance)


def test_importance_weights_warn_of_a_flow_that_is_far_off(flow):
    with pytest.warns(ConstraintWarning, match="Pareto k"):
        assert shifted(flow, 2.0).importance_sample(KEY, 2000, DATA).pareto_k > 0.7


@pytest.mark.slow
def test_correction_is_exact_and_measures_the_error(flow):
    result = shifted(flow, 0.3).correct(
        KEY, DATA, num_chains=4, num_samples=600, progress_bar=False
    )
    exact, sd = linear_posterior(), np.sqrt(linear_posterior().variance)
    error = gaussian_part(result.samples).mean(axis=0) - exact.mean
    assert np.all(np.abs(error) < 4 * sd / result.effective_size**0.5)
    slack = FLOW_ERROR * sd[0] + 3 * result.shift_floor["level"]
    assert result.shift["level"] == pytest.approx(0.3, abs=slack)
    assert result.max_residual is None
    assert result.ledger["burn-in"].status == "unquantified"


def test_calibration_passes_the_flow_and_fails_a_biased_one(flow):
    result = flow.calibrate(KEY, 1000, num_samples=19)
    assert result.ok
    assert result.coverage(0.9) == pytest.approx(0.9, abs=3 * (0.09 / 1000) ** 0.5)
    assert len(result.plot().axes) == 2
    biased = shifted(flow, 0.3).calibrate(KEY, num_samples=19, pairs=linear_pairs(300))
    assert not biased.ok
    assert "NOT uniform" in str(biased)


def test_coverage_of_uniform_ranks_is_nominal_at_every_level(flow):
    result = flow.calibrate(KEY, num_samples=9, pairs=linear_pairs(10))
    uniform = dataclasses.replace(result, ranks={"x": np.arange(10)})
    assert_allclose([uniform.coverage(p) for p in (0.05, 0.5, 0.87)], [0.05, 0.5, 0.87])


def test_unusual_data_are_flagged_and_typical_data_seldom(flow):
    with pytest.warns(ConstraintWarning, match="outside those"):
        _, record = flow.sample(KEY, 10, {"y": [3.5, -3.5]}, return_record=True)
    assert not record.is_in_domain
    assert sum(not flow._fitted.has_seen(y) for y in linear_pairs(500)[1]["y"]) <= 6


def test_the_lipschitz_bound_holds(flow):
    _, record = flow.sample(KEY, 1, DATA, return_record=True)
    field, data = flow._fitted.field, flow._fitted.context(DATA["y"])
    rng = np.random.default_rng(0)
    t, x = rng.random(2000, np.float32), 4 * rng.standard_normal((2000, 2), np.float32)

    @jax.jit
    @jax.vmap
    def probe(t, x):
        return jax.jacfwd(field.velocity, 1)(t, x, data), field.velocity(t, 0 * x, data)

    slopes, origins = probe(t, x)
    assert np.linalg.norm(slopes, 2, axis=(1, 2)).max() <= record.regularity.lipschitz < np.inf
    assert np.linalg.norm(origins, axis=1).max() <= record.regularity.growth < np.inf


def test_a_completed_query_marks_what_it_does_not_know(flow):
    _, record = flow.sample(KEY, 100, DATA, return_record=True)
    assert record.status == "completed"
    assert list(record.draw_status) == ["success"] * 100
    values = {term.name: term.value for term in record.ledger.terms if term.value is not None}
    assert values == {"monte-carlo": 0.1}
    assert record.ledger["ode-solver"].status == record.ledger["optimizer"].status == "unquantified"


def test_one_failed_draw_does_not_stop_the_rest(flow):
    whole, budget = flow.sample(KEY, 200, DATA, return_record=True, tolerance=1e-5)
    limits = {"tolerance": 1e-5, "max_steps": int(budget.num_steps.max()) - 1}
    some, record = flow.sample(KEY, 200, DATA, return_record=True, **limits)
    assert record.status == "solver-failed"
    assert set(record.draw_status) == {"success", "max-steps-reached"}
    assert_allclose(some["level"], whole["level"][record.draw_status == "success"], atol=1e-5)
    with pytest.warns(ConstraintWarning, match="solver-failed"):
        flow.sample(KEY, 200, DATA, **limits)


def test_a_draw_that_overflows_in_the_model_is_recorded(flow):
    samples, record = shifted(flow, np.array([0, 710.0])).sample(KEY, 200, DATA, return_record=True)
    assert record.status == "sampling-failed"
    assert set(record.draw_status) == {"success", "model-failed"}
    assert np.isfinite(samples["rate"]).all()


def test_a_path_that_overflows_is_recorded(flow):
    huge = eqx.tree_at(
        lambda f: f._fitted.field.network.head.weight, flow, replace_fn=lambda w: 1e37 * w
    )
    _, record = huge.sample(KEY, 10, DATA, return_record=True)
    assert record.status == "solver-failed"
    assert "success" not in record.draw_status


def test_an_irregular_field_gives_no_draws(flow):
    broken = eqx.tree_at(
        lambda f: f._fitted.field.network.head.bias, flow, jnp.full(2, jnp.inf, jnp.float32)
    )
    samples, record = broken.sample(KEY, 10, DATA, return_record=True)
    assert (samples, record.status, record.training) == ({}, "field-regularity-failed", flow.record)
    with pytest.raises(ConstraintError, match="field-regularity-failed"):
        broken.sample(KEY, 10, DATA)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_draws_convert_to_arviz(flow):
    import arviz as az

    samples = flow.sample(KEY, 200, DATA)
    summary = az.summary(to_arviz(samples), kind="stats", round_to=6)
    assert float(summary.loc["rate", "mean"]) == pytest.approx(
        np.mean(samples["rate"]).item(), 1e-4
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda f: f.sample(KEY, 10), "lacks"),
        (lambda f: f.sample(KEY, 10, DATA["y"]), "must be a dict"),
        (lambda f: f.sample(KEY, 10, {**DATA, "level": 1.0}), "reads only"),
        (lambda f: f.sample(KEY, 10, {"y": np.zeros((2, 1))}), "shape"),
        (lambda f: f.sample(KEY, 10, {"y": 0.5}), "shape"),
        (lambda f: f.sample(KEY, 10, {"y": [0.0, np.nan]}), "NaN"),
        (lambda f: f.sample(KEY, 0, DATA), "num_samples"),
        (lambda f: f.sample(KEY, 10, DATA, num_steps=0), "num_steps"),
        (lambda f: f.sample(KEY, 10, DATA, resolution=32), "applies to fields"),
        (lambda f: f.sample(0, 10, DATA), "random key"),
        (lambda f: jax.jit(lambda key: f.sample(key, 10, DATA))(KEY), "under jit"),
        (lambda f: f.log_prob({"level": [0.0], "rate": [1.0, 2.0]}, DATA), "leading axis"),
        (lambda f: f.calibrate(KEY, pairs=DATA), "pairs"),
    ],
)
def test_bad_queries_are_refused(flow, query, message):
    with pytest.raises(ConstraintError, match=message):
        query(flow)
