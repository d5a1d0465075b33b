"""What a flow makes of a model: its inputs, its simulations and its refusals."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flows.cases import BRIEF, DATA, KEY, linear
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_coarea import ConstraintError, ConstraintWarning, ManifoldConstraint, constraint
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.flows.data.simulation import simulate
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.supports import Support


def pair():
    return numpyro.sample("x", dist.Normal().expand([2]).to_event(1))


def train(model, **options):
    return CoCoFlow.from_simulations(KEY, model, num_simulations=1000, **BRIEF | options)


def test_every_observed_site_is_simulated_and_read():
    def model():
        x = pair()
        constraint("balance", x[0] - x[1])
        numpyro.sample("repeats", dist.Normal(x[0], 2.0), obs=np.zeros(2))
        with handlers.mask(mask=np.array([False, True])):
            constraint("wells", 3 * x, obs=np.array([np.nan, 1.0]))

    bridge = Bridge(model, observed=None)
    x, data = simulate(KEY, bridge, 1000, False)
    assert bridge.schema.input_names == ["balance", "repeats", "wells"]
    assert_allclose(data[:, [0, 3]], np.column_stack([x[:, 0] - x[:, 1], 3 * x[:, 1]]))
    noise = (data[:, 1:3] - x[:, :1]) / 2
    assert_allclose(np.cov(noise.T), np.eye(2), atol=4 * (2 / 1000) ** 0.5)
    given = {"balance": 0.0, "repeats": [1.0, 2.0], "wells": [np.nan, 3.0]}
    assert list(bridge.schema.read_data(given)) == [0, 1, 2, 3]


def test_sites_inside_scan_take_new_data():
    def model():
        x = pair()
        scan(lambda level, _: (constraint("y", level * x[1], obs=None), None), x[0], None, length=2)

    bridge = Bridge(model, observed=None)
    residual = bridge.densities(np.array([2.0, 3.0]), np.array([1.0, 8.0])).residual
    assert_allclose(residual, [6 - 1, 18 - 8])


def test_a_handler_s_data_are_replaced_by_the_query_s():
    def model():
        numpyro.deterministic("y", 2 * pair())

    bridge = Bridge(ManifoldConstraint(model, {"y": [5.0, 5.0]}, noise=0.5), observed=None)
    log_likelihood = bridge.densities(np.ones(2), np.array([2.0, 3.0])).log_likelihood
    assert log_likelihood == pytest.approx(dist.Normal(2, 0.5).log_prob(np.array([2, 3])).sum())


def test_failed_simulations_are_counted():
    def model():
        constraint("y", jnp.sqrt(pair()), obs=None)

    with pytest.warns(ConstraintWarning, match="of 1000 draws are NaN"):
        flow = train(model)
    assert flow.record.source.num_failed == pytest.approx(750, abs=4 * (1000 * 3 / 16) ** 0.5)
    with pytest.raises(ConstraintError, match="is hard"):
        flow.importance_sample(KEY, 100, {"y": [1.0, 1.0]})


@pytest.mark.parametrize(
    "solver",
    [lambda x: jnp.log(-(x**2) - 1), lambda x: eqx.error_if(x, x[0] > 1, "no convergence")],
    ids=["NaN", "throws"],
)
def test_a_solver_that_cannot_simulate_ends_as_sampling_failed(solver):
    with pytest.warns(ConstraintWarning, match="sampling-failed"):
        record = train(lambda: constraint("y", solver(pair()), obs=None)).record
    assert (record.status, record.source.num_failed) == ("sampling-failed", 1000)


def test_a_support_that_depends_on_another_site_needs_the_model(tmp_path):
    def model():
        top = numpyro.sample("top", dist.Exponential())
        part = numpyro.sample("part", dist.Uniform(0, top))
        numpyro.sample("y", dist.Normal(jnp.stack([top, part])))

    train(model, observed="y").save(tmp_path / "flow")
    samples = CoCoFlow.load(tmp_path / "flow", model).sample(KEY, 200, DATA)
    assert np.all((samples["part"] > 0) & (samples["part"] < samples["top"]))
    with pytest.raises(ConstraintError, match=r"\['part'\].*needs its model"):
        CoCoFlow.load(tmp_path / "flow").sample(KEY, 200, DATA)


@pytest.mark.parametrize(
    "support",
    [
        constraints.real_vector,
        constraints.positive,
        constraints.softplus_positive,
        constraints.unit_interval,
        constraints.interval(np.array([-1.0, 0.0, 1.0]), 2.5),
        constraints.less_than(0.1),
        constraints.simplex,
        constraints.corr_cholesky,
        constraints.positive_ordered_vector,
        constraints.zero_sum(1),
    ],
    ids=str,
)
def test_a_stored_support_has_the_model_s_transform(support):
    x = np.array([0.3, -1.2, 0.7])
    assert_allclose(Support.of(support).transform()(x), biject_to(support)(x))


def with_site(statement):
    return lambda: (linear(DATA["y"]), statement())


def observed_in_scan():
    def step(last, y):
        return numpyro.sample("steps", dist.Normal(last), obs=y), None

    scan(step, 0.0, np.ones(3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (with_site(lambda: numpyro.factor("tilt", 1.0)), {}, "'tilt' is a factor"),
        (with_site(handlers.scale(pair, 2.0)), {}, "'x' has an improper"),
        (with_site(handlers.mask(pair, False)), {}, "'x' has an improper"),
        (
            with_site(
                lambda: numpyro.sample("flat", dist.ImproperUniform(constraints.real, (), ()))
            ),
            {},
            "'flat' has an improper",
        ),
        (
            with_site(lambda: numpyro.sample("coin", dist.Bernoulli(0.5))),
            {},
            "'coin' is a discrete",
        ),
        (with_site(observed_in_scan), {}, "'steps' is observed inside"),
        (lambda: linear(noise=None), {}, "cannot tell which"),
        (linear, {"observed": ["z"]}, "no site"),
        (linear, {"model_args": DATA["y"]}, "tuple"),
    ],
)
def test_what_a_simulation_cannot_know_is_refused(model, options, message):
    with pytest.raises(ConstraintError, match=message):
        train(model, **options)
