"""An inequality as other tools see it, and what is refused."""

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
from scipy import stats
from support import assert_moments, normal, sample, slow_but, start

from numpyro_coarea import (
    ConstraintError,
    ManifoldConstraint,
    baselines,
    constraint,
    inequality,
)
from numpyro_coarea.flows import CoCoFlow

KEY = jax.random.key(0)


def bounded(lower=None, upper=None):
    inequality("g", normal("x", 3), lower, upper)


def recorded():
    with handlers.mask(mask=np.array([True, True, False])):
        numpyro.deterministic("g", 2 * numpyro.sample("x", dist.Normal().expand([3])))


@pytest.mark.parametrize("lower", [0, [0, 0, -np.inf], pd.Series([0, 0, 0]), jnp.zeros(3)])
def test_it_is_a_factor_of_zero_or_minus_infinity(lower):
    def at(*x):
        return log_density(bounded, (lower, 2), {}, {"x": jnp.array(x)})[0]

    assert at(0.0, 1.0, 2.0) == pytest.approx(dist.Normal().log_prob(jnp.arange(3.0)).sum())
    assert at(-0.1, 1.0, 1.0) == at(1.0, 1.0, 2.1) == -np.inf


def test_it_returns_its_value_and_predictive_shows_that():
    assert inequality("g", 3, upper=1) == 3
    draws = Predictive(bounded, num_samples=4)(KEY, 0)
    np.testing.assert_array_equal(draws["g"], draws["x"])


def test_the_handler_keeps_masks():
    model = ManifoldConstraint(recorded, bounds={"g": (0, None)})
    assert np.isfinite(log_density(model, (), {}, {"x": jnp.array([1.0, 1.0, -1.0])})[0])
    assert log_density(model, (), {}, {"x": jnp.array([1.0, -1.0, 1.0])})[0] == -np.inf


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((None, None), "'g' has no bound"),
        (([0, 0, 2], 1), r"'g'\[2\]: `lower` is above `upper`"),
        (([0, np.nan, 0], 1), r"'g'\[1\] has a bound of NaN"),
        ((np.inf, None), "no value between its bounds"),
        ((np.zeros((3, 1)), None), r"`lower` has shape \(3, 1\)"),
        (("low", None), "not an array of real numbers"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(ConstraintError, match=message):
        start(bounded, *bounds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"h": (0, 1)}}, "no such site"),
        ({"bounds": {"g": 0}}, "pairs"),
        ({"bounds": {"x": (0, 1)}}, "takes only deterministic"),
        ({"bounds": {"g": (0, 1)}, "data": {"g": 0.5}}, "both `bounds` and data"),
    ],
)
def test_bad_options_of_the_handler(options, message):
    with pytest.raises(ConstraintError, match=message):
        start(ManifoldConstraint(recorded, **options))


def over_budget():
    v = numpyro.sample("v", dist.Uniform(0, 1).expand([4]))
    constraint("totals", jnp.stack([v[2] + v[3], v[0] + v[1]]), obs=[1.0, 1.5])
    inequality("cap", v[0], upper=0.3)


def apart():
    x = normal("x", 3)
    inequality("inside", x[0] ** 2 + x[1] ** 2, upper=1)
    inequality("beyond", x[0], lower=2)
    inequality("harmless", x[2] ** 2, upper=100)


def apart_among_many():
    x = normal("x", 3)
    inequality("inside", x[0] ** 2 + x[1] ** 2, upper=1)
    inequality("beyond", 1e-5 * (x[0] - 2), lower=0)
    inequality("many", normal("z") ** 2, upper=np.arange(100.0, 1100))


def closing_range():
    """Its ends meet unless z is large, which no run of the model need show."""
    upper = jnp.array([1, 0]) + jnp.maximum(normal("z") - 5, 0)
    constraint("c", numpyro.sample("v", dist.Uniform(0, upper)).sum(), obs=0.5)


def dead_end():
    v = numpyro.sample("v", dist.Gamma(2.0).expand([4]))
    constraint("c", jnp.stack([v[0] - v[1], v[2] + v[3]]))


def rounding():
    constraint("c", jnp.round(normal("x", 5, loc=normal("mu"))), obs=[1, 0, 2, 1, 1])


@pytest.mark.parametrize(
    ("model", "message"),
    slow_but(
        [0, 2, 3, 5],
        [
            (over_budget, r"hold: the rows 'totals'\[1\]; the upper bounds of 'cap', 'v'\[1\]\. "),
            (apart, r"could not all be met.*: 'inside', 'beyond'\. "),
            (closing_range, r"'v'\[1\] has equal bounds.*move its ends apart"),
            (dead_end, r"pin 'v'\[2\], 'v'\[3\] to one, where the prior's density is zero"),
            (rounding, r"inequality\(name, value, lower, upper\)"),
            (lambda: inequality("g", normal("x") > 0, 1), "True or False"),
            (apart_among_many, "could not all be met.*: 'inside', 'beyond'"),
        ],
    ),
)
def test_refusals_name_what_conflicts(model, message):
    with pytest.raises(ConstraintError, match=message):
        start(model)


def test_what_cannot_honour_it_refuses_it_by_name():
    def model(y=0.5):
        bounded(0)
        constraint("c", normal("z"), obs=y, noise=1.0)

    with pytest.raises(ConstraintError, match="'g' is an inequality, which a flow"):
        CoCoFlow.from_simulations(KEY, model)
    with pytest.raises(ConstraintError, match="'g' is an inequality"):
        baselines.guided_langevin(KEY, model, noise=0.1)


@pytest.mark.parametrize(
    ("value", "lower", "upper"),
    [
        (lambda x: jnp.maximum(x, 0), 0, 0.5),
        (lambda x: jnp.maximum(x - 1, 0), 0, None),
        (jnp.round, None, 1),
    ],
)
def test_a_value_that_rests_on_its_bound_is_refused(value, lower, upper):
    with pytest.raises(ConstraintError, match=r"Site 'rain'\[\d\] equals its bound exactly"):
        start(lambda: inequality("rain", value(normal("x", 2)), lower, upper))


@pytest.mark.slow
def test_a_rare_tie_is_refused_and_a_clip_away_from_its_bounds_is_sampled():
    with pytest.raises(ConstraintError, match="Site 'top' equals its bound exactly"):
        start(lambda: inequality("top", jnp.minimum(normal("x"), 2), upper=2), proposal="nuts")
    z = sample(lambda: inequality("rain", jnp.maximum(normal("z"), 0), upper=0.5))["z"]
    below = stats.truncnorm(-np.inf, 0.5)
    assert_moments(z, below.mean(), below.std())
