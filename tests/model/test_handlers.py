import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from support import normal, plane

from numpyro_coarea import ConstraintError, ManifoldConstraint, constraint


def trace_of(model, *args):
    return handlers.trace(handlers.seed(model, 0)).get_trace(*args)


def unedited():
    total = numpyro.deterministic("total", normal("x", 3).sum())
    numpyro.sample("count", dist.Poisson(1.0), obs=2)
    return total


def test_importing_changes_no_setting_and_loads_no_plotting():
    script = (
        "import sys, jax, numpyro_coarea; assert not jax.config.jax_enable_x64; "
        "import numpyro; numpyro.set_host_device_count(3); assert jax.device_count() == 3; "
        "assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("obs", [0.0, None])
@pytest.mark.parametrize("noise", [None, 0.1])
def test_constraint_returns_its_value_outside_any_handler(obs, noise):
    np.testing.assert_array_equal(constraint("c", [1, 2], obs, noise=noise), [1, 2])


@pytest.mark.parametrize(
    "obs",
    [[1, 2], (1.0, 2.0), np.array([1, 2]), jnp.array([1, 2]), pd.Series([1, 2], index=[7, 3]),
     pd.Series([1, 2], dtype="Int64"), np.float32([1, 2])],
    ids=["list", "tuple", "integers", "jax", "series", "nullable", "float32"],
)  # fmt: skip
def test_data_as_people_hold_them(obs):
    site = trace_of(lambda: constraint("c", normal("x", 2), obs=obs, noise=obs))["c"]
    for array in (site["value"], site["fn"].scale):
        assert array.dtype == np.float64
        np.testing.assert_array_equal(array, [1, 2])


@pytest.mark.parametrize("noise", [None, 0, 0.0, np.zeros(()), jnp.zeros(())])
def test_zero_noise_is_hard(noise):
    assert np.isnan(log_density(plane, (3.0, noise), {}, {"x": jnp.ones(3)})[0])


def test_a_noisy_site_is_a_normal_likelihood():
    joint, _ = log_density(plane, (2.0, 0.5), {}, {"x": jnp.ones(3)})
    assert joint == pytest.approx(3 * dist.Normal().log_prob(1) + dist.Normal(3, 0.5).log_prob(2))


@pytest.mark.parametrize("noise", [None, 2.0])
def test_predictive_simulates_data(noise):
    draws = Predictive(plane, num_samples=4000)(jax.random.key(0), None, noise)
    error = draws["total"] - draws["x"].sum(axis=1)
    assert error.std() == pytest.approx(noise or 0, rel=4 / np.sqrt(8000), abs=1e-12)


def test_predictive_returns_given_readings():
    draws = Predictive(plane, num_samples=2)(jax.random.key(0), 3.0, 0.1)
    np.testing.assert_array_equal(draws["total"], 3)


def test_render_model_draws_the_site():
    assert "x -> total" in numpyro.render_model(plane, render_distributions=True).source


def as_block():
    with ManifoldConstraint(data={"total": 2}):
        return unedited()


@pytest.mark.parametrize(
    "model",
    [ManifoldConstraint(unedited, {"total": 2}), ManifoldConstraint(data={"total": 2})(unedited),
     as_block],
    ids=["wrapper", "decorator", "block"],
)  # fmt: skip
def test_the_trace_holds_the_data_and_the_model_keeps_its_value(model):
    with handlers.trace() as trace:
        returned = handlers.seed(handlers.scope(model, "a"), 0)()
    assert trace["a/total"]["is_observed"]
    assert trace["a/total"]["value"] == 2
    assert returned == trace["a/x"]["value"].sum()


@pytest.mark.parametrize(("noise", "expected"), [(None, 0.5), (2, 2), ({"total": 3}, 3)])
def test_data_replace_those_of_a_constraint_site(noise, expected):
    site = trace_of(ManifoldConstraint(plane, {"total": 7}, noise=noise), None, 0.5)["total"]
    assert (site["value"], site["fn"].scale) == (7, expected)


def test_handlers_nest():
    def model():
        x = normal("x", 3)
        numpyro.deterministic("a", x[0]), numpyro.deterministic("b", x[1])

    trace = trace_of(ManifoldConstraint(ManifoldConstraint(model, {"a": 1}), {"b": 2}))
    assert (trace["a"]["value"], trace["b"]["value"]) == (1, 2)


def test_the_handler_keeps_its_own_copy_of_the_data():
    readings = np.array(2.0)
    model = ManifoldConstraint(unedited, {"total": readings})
    readings[...] = 5
    assert trace_of(model)["total"]["value"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"totl": 1}}, r"\['totl'\].*no such site.*'total'"),
        ({"lift": ["cont"]}, r"\['cont'\].*no such site"),
        ({"lift": "count"}, "'count' is Poisson"),
        ({"lift": "total"}, "'total' is deterministic"),
        ({"data": {"x": 1}}, "'x' is a sample site"),
        ({"data": {"total": None}}, "'total': `data` holds None"),
        ({"data": {"total": 1}, "noise": {"other": 1}}, r"`noise` names \['other'\]"),
        ({"lift": "count", "noise": 1}, "remove `noise`"),
        ({"data": [1]}, "must be a dict"),
    ],
)
def test_bad_handler(options, message):
    with pytest.raises(ConstraintError, match=message):
        trace_of(ManifoldConstraint(unedited, **options))
