"""`data_worth` meets the closed form of a linear model, and promises nothing for noise."""

import itertools

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import conditional_gaussian, normal, run

from numpyro_coarea import ConstraintError, ConstraintWarning, constraint, pde
from numpyro_coarea.diagnostics import data_worth

PLACES = np.linspace(0, 1, 40)
COVARIANCE = np.exp(-np.abs(PLACES[:, None] - PLACES) / 0.4)
TOTAL = np.where(PLACES > 0.3, 1.0, 0.0)


def exact_share(covariance, chosen, noise):
    rows = np.eye(len(covariance))[list(chosen)]
    noise = np.broadcast_to(noise, len(covariance))[list(chosen)]
    after = conditional_gaussian(0 * PLACES, covariance, rows, np.zeros(len(rows)), noise)[1]
    return 1 - TOTAL @ after @ TOTAL / (TOTAL @ covariance @ TOTAL)


def field_draws(count=8000):
    return np.random.default_rng(0).multivariate_normal(0 * PLACES, COVARIANCE, count)


@pytest.mark.parametrize("noise", [0.0, 0.7, np.linspace(2, 0.1, 40)], ids=["0", "0.7", "each"])
def test_the_closed_form_of_a_linear_model(noise):
    draws = field_draws()
    worth = data_worth(draws, draws @ TOTAL, noise)
    singles = [exact_share(COVARIANCE, [index], noise) for index in range(40)]
    np.testing.assert_allclose(worth.share, singles, atol=0.03)
    chosen = worth.best(4).tolist()
    for count in range(4):
        gains = [exact_share(COVARIANCE, [*chosen[:count], each], noise) for each in range(40)]
        others = np.delete(gains, chosen[:count])
        assert gains[chosen[count]] > others.max() - 0.01
    for each in (chosen, [20, 21, 22], [25, 25]):
        assert worth.share_of(each) == pytest.approx(exact_share(COVARIANCE, each, noise), abs=0.03)
    assert worth.share_of([]) == 0


@pytest.mark.slow
def test_from_a_run_where_an_exact_reading_is_worth_nothing():
    root, read = np.linalg.cholesky(COVARIANCE), np.array([16, 30])

    def model():  # the sinh leaves the solver's tolerance in the draws
        constraint("read", jnp.sinh((root @ normal("z", 40))[read]), obs=np.array([0.0, 1.0]))

    draws = run(model, draws=8000, warmup=200).get_samples()["z"] @ root.T
    after = conditional_gaussian(0 * PLACES, COVARIANCE, np.eye(40)[read], np.zeros(2))[1]
    worth = data_worth(draws, draws @ TOTAL)
    unread = np.delete(np.arange(40), read)
    exact = [exact_share(after, [index], 0.0) for index in unread]
    np.testing.assert_allclose(worth.share[unread], exact, atol=0.03)
    assert worth.share[read].tolist() == [0, 0]


def unrelated(kind, rng):
    values = rng.normal(size=(400, 301))
    if kind == "autocorrelated":
        return lfilter([1], [1, -0.9], values, axis=0)
    if kind == "repeated":  # as a chain's draws are
        return values.repeat(rng.geometric(0.3, 400), axis=0)[:400]
    if kind == "antithetic":
        return lfilter([1], [1, 0.9], values, axis=0)
    if kind == "drifting":  # the forecast only a little
        return values * (np.arange(301) == 0) + 0.1 * lfilter([1], [1, -0.95], values[::-1], axis=0)
    return np.exp(1.5 * values) if kind == "skewed" else values


@pytest.mark.filterwarnings("ignore:.*too autocorrelated")
@pytest.mark.parametrize(
    "kind", ["independent", "autocorrelated", "repeated", "antithetic", "drifting", "skewed"]
)
def test_unrelated_candidates_get_no_share(kind):
    rng = np.random.default_rng(0)
    sets = [unrelated(kind, rng) for _ in range(100)]
    largest = np.array([data_worth(each[:, 1:], each[:, 0]).share.max() for each in sets])
    assert np.sum(largest > 0) <= 5  # one is expected
    assert np.mean([np.corrcoef(each.T)[0, 1:].max() ** 2 for each in sets]) > 0.02


def test_chains_that_have_not_mixed_show_no_share():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(4000, 301)) + rng.normal(0, 2, (4, 301)).repeat(1000, axis=0)
    with pytest.warns(ConstraintWarning, match="too autocorrelated"):
        assert not data_worth(draws[:, 1:], draws[:, 0]).share.any()


def test_a_long_tail_does_not_hide_a_close_relation():
    rng = np.random.default_rng(0)
    draws = np.exp(2 * rng.normal(size=(2000, 50)))
    worth = data_worth(draws, draws[:, 3] * np.exp(0.1 * rng.normal(size=2000)))
    assert worth.share[3] == pytest.approx(0.99, abs=0.03)  # exp(-0.01), nearly
    assert np.flatnonzero(worth.share).tolist() == [3]


def test_nearly_as_many_readings_as_draws_explain_nothing():
    rng = np.random.default_rng(0)
    sets = rng.normal(size=(20, 60, 59))
    found = [data_worth(each[:, 1:], each[:, 0]).share_of(np.arange(58)) for each in sets]
    assert np.count_nonzero(found) <= 2


def test_a_choice_by_noise_is_named_and_adds_nothing():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(200, 500))
    worth = data_worth(draws, draws[:, 7] + rng.normal(size=200))
    assert worth.best(1).tolist() == [7]
    with pytest.warns(ConstraintWarning, match="first 1 of these 20"):
        chosen = worth.best(20)
    assert len(set(chosen)) == 20
    assert worth.share_of(chosen) == pytest.approx(worth.share[7])
    assert worth.share[7] == pytest.approx(0.5, abs=0.15)


def test_the_best_pair_is_not_the_two_best_singles():
    a, b, jitter = np.random.default_rng(0).normal(size=(3, 2000))
    worth = data_worth(np.column_stack([a, a + 1e-9 * jitter, b, 0 * a + 5]), 2 * a + b)
    assert worth.best(2)[1] == 2
    assert worth.share_of([0, 1, 2, 3]) == pytest.approx(1)
    assert worth.share[3] == 0


def test_a_share_is_a_lower_bound_where_the_relation_is_curved():
    x = np.random.default_rng(0).normal(size=8000)
    assert data_worth(x, x**2).share.tolist() == [0]
    assert data_worth(x, x + x**2).share[0] == pytest.approx(1 / 3, abs=0.04)


def test_units_types_and_shapes_do_not_matter():
    draws = field_draws(1000)
    forecast, units = draws @ TOTAL, 10.0 ** np.linspace(-14, 9, 40)
    plain = data_worth(draws, forecast, 0.5).share
    others = [
        data_worth((draws + 1000) * units, 1e-12 * forecast + 1e-9, 0.5 * units),
        data_worth(pd.DataFrame(draws), pd.Series(forecast), [0.5] * 40),
        data_worth(jnp.float32(draws.reshape(-1, 5, 8)), forecast[:, None], 0.5),
    ]
    assert others[-1].share.shape == (5, 8)
    for other in others:
        np.testing.assert_allclose(other.share.ravel(), plain, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, f: (x.T, f), "must be .draws, candidates."),
        (lambda x, f: (x, "flow"), "not names"),
        (lambda x, f: (x, x), "one forecast at a time"),
        (lambda x, f: (x[:10], f[:10]), "at least 20 draws"),
        (lambda x, f: (np.where(x > 2, np.nan, x), f), "candidates must be finite"),
        (lambda x, f: (x, 0 * f + 3), "same in every draw"),
        (lambda x, f: (x, f, -1.0), "noise must be"),
        (lambda x, f: (x, f, np.ones(3)), "noise must be"),
    ],
)
def test_bad_input_is_named(change, message):
    draws = field_draws(100)
    with pytest.raises(ConstraintError, match=message):
        data_worth(*change(draws, draws @ TOTAL))


def test_bad_choices_are_named():
    worth = data_worth(draws := field_draws(100), draws @ TOTAL)
    with pytest.raises(ConstraintError, match="only 40 candidates"):
        worth.best(41)
    with pytest.raises(ConstraintError, match="integers below 40"):
        worth.share_of([40])
    with pytest.raises(ConstraintError, match="integers below 40"):
        worth.plot(pde.Grid(39), chosen=[0.5])
    with pytest.raises(ConstraintError, match="40 candidates for 17 places"):
        worth.plot(pde.Grid(16))


@pytest.mark.parametrize(("ndim", "is_everywhere"), [*itertools.product([1, 2, "mesh"], [0, 1])])
def test_the_map_numbers_the_best_place(ndim, is_everywhere):
    domain = pde.Mesh.read(pde.VALLEY) if ndim == "mesh" else pde.Grid(8, ndim)
    points = domain.points if ndim == "mesh" else np.reshape(domain.coordinates, (ndim, -1)).T
    places = points if is_everywhere else points[1:8]
    draws = np.random.default_rng(0).normal(size=(200, len(places)))
    worth = data_worth(draws, draws[:, 5])
    locations = None if is_everywhere else pde.PointSensors(domain, places)
    figure = worth.plot(domain, locations=locations, sensors=points[:1], chosen=worth.best(1))
    (label,) = figure.axes[0].texts
    np.testing.assert_allclose(label.get_position(), np.r_[places[5], 1][:2])
    plt.close(figure)
