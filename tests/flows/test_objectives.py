"""Each objective against a Gaussian, whose flow is known in closed form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flows.cases import BRIEF, DATA, KEY, SMALL, linear_pairs, linear_posterior
from numpy.testing import assert_allclose

from numpyro_coarea import ConstraintError, ConstraintWarning
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.flows.fit.centring import Centring
from numpyro_coarea.flows.networks import objectives, transport
from numpyro_coarea.flows.records import Regularity

MEAN, SD = 1.5, 0.3
SAMPLES, READINGS = linear_pairs(100_000)
PAIRS = {"theta": np.column_stack([SAMPLES["level"], np.log(SAMPLES["rate"])])}, READINGS


def spread(t, sd=SD):
    return jnp.hypot(1 - t, t * sd)


def exact_velocity(t, x):
    """The mean of draw − noise, given the point between them."""
    return MEAN + (t * SD**2 - (1 - t)) / spread(t) ** 2 * (x - t * MEAN)


def exact_mean_velocity(times, x, data):
    """The flow keeps each point's standard score. This form has no 0/0 at s = t."""
    t, s = times
    growth = ((s + t) * (1 + SD**2) - 2) / (spread(t) * (spread(t) + spread(s)))
    return MEAN + growth * (x - t * MEAN)


@pytest.mark.parametrize("name", ["original_mean_flow", "improved_mean_flow"])
def test_the_mean_flow_target_averages_to_its_closed_form(name):
    objective = objectives.OBJECTIVES[name](exact_mean_velocity, jnp.ones(1), False)
    t, s, x = 0.2, 0.9, 0.7
    # Every pair of noise and draw whose line passes through x at time t.
    draws = MEAN + t * SD**2 / spread(t) ** 2 * (x - t * MEAN)
    draws += SD * (1 - t) / spread(t) * np.random.default_rng(0).normal(size=20_000)
    lines = (draws - x) / (1 - t)
    targets = jax.vmap(lambda line: objective.prediction_and_target(t, s, x, line, None)[1])(lines)

    end = s * MEAN + spread(s) / spread(t) * (x - t * MEAN)
    tolerance = 4 * targets.std() / len(lines) ** 0.5 + 1e-12
    assert abs(targets.mean() - (end - x) / (s - t)) < tolerance
    assert abs(targets.mean() - exact_velocity(t, x)) > 10 * tolerance


def test_the_lagrangian_identity_holds_for_the_closed_form_alone():
    def pair(network):
        objective = objectives.OBJECTIVES["mean_flow"](network, jnp.ones(1), False)
        return objective.prediction_and_target(0.2, 0.9, 0.7, None, None)

    end = 0.9 * MEAN + spread(0.9) / spread(0.2) * (0.7 - 0.2 * MEAN)
    assert_allclose(pair(exact_mean_velocity), exact_velocity(0.9, end), rtol=1e-12)
    prediction, target = pair(lambda times, x, data: exact_velocity(times[0], x))
    assert abs(prediction - target) > 0.1


def test_a_silent_network_carries_a_standard_normal_along_its_exact_path():
    def silent(times, x, data):
        return 0 * x

    x = jnp.array([1.0, -2.0])
    mean_flow = objectives.MeanFlow(silent, jnp.ones(2), True)
    assert_allclose(mean_flow.jump(0.1, 0.6, x, None), x * spread(0.6, 1) / spread(0.1, 1))
    assert_allclose(transport.jumps(mean_flow, x, None, 3), x)
    diffusion = objectives.Diffusion(silent, jnp.ones(2), True)
    assert_allclose(transport.jumps(diffusion, x, None, 320), x * np.cos(np.pi / 640) ** 320)


@pytest.mark.slow
@pytest.mark.parametrize("objective", sorted(objectives.OBJECTIVES.keys() - {"flow_matching"}))
def test_each_objective_recovers_a_gaussian_posterior_without_centring(objective):
    options = {"objective": objective, "centre": False, "max_steps": 1500, **SMALL}
    flow, exact = CoCoFlow.from_arrays(KEY, *PAIRS, **options), linear_posterior()
    assert not flow.record.is_centred
    for num_steps in [None] if objective == "diffusion" else [None, 3]:
        drawn, record = flow.sample(KEY, 4000, DATA, num_steps=num_steps, return_record=True)
        assert set(record.num_steps) == {num_steps or (320 if objective == "diffusion" else 1)}
        white = np.linalg.solve(exact.scale_tril, (drawn["theta"] - exact.mean[None]).T)
        # 0.1 is for the flow. An untrained one is 1.8 out in the mean, and 4 in the variance.
        assert_allclose(white.mean(axis=1), 0, atol=0.1 + 4 / 4000**0.5)
        assert_allclose(np.cov(white), np.eye(2), atol=0.1 + 4 * (2 / 4000) ** 0.5)
    if objective in ("diffusion", "encode_decode_mean_flow"):
        with pytest.raises(ConstraintError, match="no density"):
            flow.log_prob(drawn, DATA)


@pytest.mark.slow
def test_a_one_step_run_that_diverges_is_no_flow():
    options = {"objective": "mean_flow", "centre": False, "learning_rate": 1e3, **BRIEF}
    with pytest.warns(ConstraintWarning, match="optimizer-failed"):
        flow = CoCoFlow.from_arrays(KEY, *PAIRS, **options)
    with pytest.raises(ConstraintError, match="optimizer-failed"):
        flow.sample(KEY, 1, DATA)


def test_the_centring_is_invertible_with_the_volume_that_it_reports():
    rng = np.random.default_rng(0)
    centring = jax.tree.map(lambda a: a + 0.1 * rng.normal(size=a.shape), Centring.blank(KEY, 2, 2))
    centring = eqx.tree_at(lambda c: c.axes, centring, np.linalg.qr(centring.axes)[0])
    x, data = rng.normal(size=(2, 2))
    centred, log_stretch = jax.jit(Centring.encode)(centring, x, data)
    assert_allclose(jax.jit(Centring.decode)(centring, centred, data), x)
    slopes = jax.jit(jax.jacfwd(Centring.decode, 1))(centring, centred, data)
    assert log_stretch == pytest.approx(np.linalg.slogdet(slopes)[1])


@pytest.mark.slow
def test_held_out_pairs_choose_whether_to_centre():
    noise = np.random.default_rng(0).standard_t(3, size=READINGS["y"].shape)
    heavy = {"theta": READINGS["y"] + 0.1 * noise}, READINGS
    options = {"objective": "mean_flow", **BRIEF}
    assert CoCoFlow.from_arrays(KEY, *PAIRS, **options).record.is_centred
    assert not CoCoFlow.from_arrays(KEY, *heavy, **options).record.is_centred
    assert CoCoFlow.from_arrays(KEY, *heavy, centre=True, **options).record.is_centred


@pytest.mark.parametrize("has_drift", [True, False])
def test_the_bounds_of_a_diffusion_hold_and_are_tight(has_drift):
    class Doubling:
        def __call__(self, times, x, data):
            return 1 - 2 * x

        def bounds(self, data):
            return Regularity(2, 1)

    field, times = objectives.Diffusion(Doubling(), np.ones(1), has_drift), jnp.arange(50) / 50
    bounds, data = field.regularity(np.zeros(0), 50), jnp.zeros(0)
    at_zero, at_one = (
        jax.vmap(field.velocity, (0, None, None))(times, x, data) for x in (0.0, 1.0)
    )
    assert 0.99 < np.abs(at_one - at_zero).max() / bounds.lipschitz < 1 + 1e-9
    assert 0.99 < np.abs(at_zero).max() / bounds.growth < 1 + 1e-9
