"""Many data sets at once, and `correct` on one after another."""

import pickle

import equinox as eqx
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flows.cases import BRIEF, DATA, KEY, gaussian_part, linear_pairs, linear_posterior
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_mean, normal

from numpyro_coarea import ConstraintError, ConstraintWarning, constraint, diagnose
from numpyro_coarea.diagnostics import leave_one_out
from numpyro_coarea.flows import CoCoFlow

ROWS = np.array([[0.8, -0.6], [-0.5, 0.2], [0.0, 1.0]])
HOLED = np.array([ROWS[0], [np.nan, 0.0], ROWS[2]])
QUICK = {"num_chains": 8, "num_samples": 300, "progress_bar": False}


def test_a_batch_has_the_law_of_single_calls(flow):
    rows = 0.5 * linear_pairs(100)[1]["y"]
    batch, records = flow.sample(KEY, 256, {"y": rows}, return_record=True)
    assert batch["product"].shape == (100, 256)
    assert [each.status for each in records] == ["completed"] * 100
    keys = jax.random.split(KEY, 100)
    single = np.array(
        [flow.sample(k, 256, {"y": y})["level"] for k, y in zip(keys, rows, strict=True)]
    )
    scores = (batch["level"].mean(axis=1) - single.mean(axis=1)) / single.std() * 128**0.5
    scores *= single.std() / single.std(axis=1)
    assert np.sum(scores**2) == pytest.approx(100, abs=4 * 200**0.5)
    assert abs(np.corrcoef(batch["level"][0], batch["level"][1])[0, 1]) < 4 / 16


def test_one_bad_data_set_leaves_the_others_as_they_were(flow):
    whole = flow.sample(KEY, 20, {"y": ROWS})
    with pytest.warns(ConstraintWarning, match="Data set 1: no answer.*NaN or infinity"):
        some = flow.sample(KEY, 20, {"y": HOLED})
    assert np.isnan(some["rate"][1]).all()
    assert_allclose(some["rate"][::2], whole["rate"][::2], rtol=1e-5)
    _, records = flow.sample(KEY, 20, {"y": HOLED}, return_record=True)
    assert [each.status for each in records] == ["completed", "data-refused", "completed"]
    assert "Site 'y'" in str(records[1])


def test_unusual_data_sets_are_named(flow):
    with pytest.warns(ConstraintWarning, match="Data set 1: .*outside those"):
        flow.sample(KEY, 5, {"y": [[0.0, 0.0], [3.5, -3.5]]})


def test_log_prob_of_a_batch_is_that_of_each_data_set(flow):
    draws = flow.sample(KEY, 6, {"y": ROWS})
    each = [flow.log_prob({k: v[i] for k, v in draws.items()}, {"y": ROWS[i]}) for i in range(3)]
    assert_allclose(flow.log_prob(draws, {"y": ROWS}), each, atol=1e-4)
    shared = {name: values[2] for name, values in draws.items()}
    found, records = flow.log_prob(shared, {"y": HOLED}, return_record=True)
    assert_allclose(found[2], each[2], atol=1e-4)
    assert_array_equal(np.isnan(found).all(axis=1), [not record.ok for record in records])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda f: f.sample(KEY, 5, {"y": np.zeros((0, 2))}), "at least one"),
        (lambda f: f.sample(KEY, 5, {"y": np.zeros((2, 3, 2))}), "shape"),
        (lambda f: f.sample(KEY, 5, {"y": np.nan * ROWS}), "No data set could be answered"),
        (lambda f: f.sample(KEY, 10**8, {"y": ROWS}), "the limit is"),
        (lambda f: f.importance_sample(KEY, 100, {"y": ROWS}), "one data set"),
        (
            lambda f: f.log_prob(dict.fromkeys(["level", "rate"], np.ones((2, 4))), {"y": ROWS}),
            "3 d",
        ),
    ],
)
def test_bad_batches_are_refused(flow, query, message):
    with pytest.raises(ConstraintError, match=message):
        query(flow)


@pytest.mark.slow
def test_correct_compiles_once_and_answers_each_data_set_exactly(flow, caplog):
    flow.correct(KEY, DATA, **QUICK)
    with jax.log_compiles(), pytest.warns(ConstraintWarning, match="Data set 1: no answer"):
        batch = flow.correct(KEY, {"y": HOLED}, **QUICK)
    assert [line for line in caplog.messages if "Compiling" in line and "advance" in line] == []
    assert batch.ok.tolist() == [True, False, True]
    assert batch.samples["rate"].shape == (3, 2400)
    assert np.isnan(batch.r_hat[1])
    assert "NaN or infinity" in str(batch)
    for result, y in zip(batch[::2], ROWS[::2], strict=True):
        draws = gaussian_part(result.samples).reshape(8, -1, 2)
        assert_mean(draws, linear_posterior(y).mean, unlike=linear_posterior(ROWS[1]).mean)
        assert not result.poor_sites
    assert diagnose(pickle.loads(pickle.dumps(batch[2].mcmc))).ok


@pytest.mark.slow
def test_a_flow_that_misses_a_branch_is_corrected_and_called_poor():
    def hyperbola(c=None):
        constraint("c", normal("x", loc=0.5) ** 2 - normal("y") ** 2, obs=c)

    flow = CoCoFlow.from_simulations(KEY, hyperbola, num_simulations=2000, **BRIEF)
    where = lambda f: (f._fitted.latents.centre, f._fitted.latents.scale)  # noqa: E731
    flow = eqx.tree_at(where, flow, (np.array([1.2, 0.0]), np.array([0.1, 0.1])))
    assert np.all(flow.sample(KEY, 1000, {"c": 1.0})["x"] > 0)
    result = flow.correct(KEY, {"c": 1.0}, **QUICK)
    assert result.ok
    assert_mean(result.samples["x"].reshape(8, -1) > 0, 0.7620, unlike=1)
    assert "The flow is poor" in str(result)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dropping the redundant rows")
def test_near_branches_in_many_dimensions_and_a_redundant_row(caplog):
    def model():
        x = normal("x", 40, loc=0.3)
        constraint("y", jax.numpy.array([1.0, 1.0, 2.0]) * x[np.array([0, 1, 1])] ** 2, obs=None)

    flow = CoCoFlow.from_simulations(KEY, model, num_simulations=2000, **BRIEF)
    flow.correct(KEY, {"y": [1.0, 0.5, 1.0]}, **QUICK)
    with jax.log_compiles():
        result = flow.correct(KEY, {"y": [0.04, 1.0, 2.0]}, **QUICK)
    assert [line for line in caplog.messages if "Compiling" in line and "advance" in line] == []
    is_positive = result.samples["x"][:, :2].reshape(8, -1, 2) > 0
    assert_mean(is_positive, 1 / (1 + np.exp(-0.6 * np.array([0.2, 1.0]))), unlike=1)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, 0.01])
def test_a_solver_that_calls_lapack_is_corrected_and_scored(noise):
    """JAX 0.10 loses such calls in some nested loops. This one only returns x."""

    def model():
        x = normal("x", 3)
        matrix = np.eye(3) + jax.numpy.outer(x, x)
        solved = jax.scipy.linalg.solve(matrix, matrix @ x, assume_a="pos")
        constraint("y", solved[:2] + solved[2], obs=None, noise=noise)

    flow = CoCoFlow.from_simulations(KEY, model, num_simulations=2000, **BRIEF)
    result = flow.correct(KEY, {"y": [1.0, 2.0]}, **QUICK)
    assert_mean(result.samples["x"].reshape(8, -1, 3), [0, 1, 1])
    found = leave_one_out(result.mcmc)
    exact = dist.Normal(np.array([1.0, 0.5]), 1.5**0.5).log_prob(np.array([1.0, 2.0])).sum()
    assert abs(found.elpd - exact) < 4 * found.standard_error + 1e-3


@pytest.mark.slow
def test_a_model_with_no_constraint_is_corrected_by_nuts():
    def model():
        scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("y", dist.Normal(jax.numpy.log(scale), 1))

    flow = CoCoFlow.from_simulations(KEY, model, observed="y", num_simulations=2000, **BRIEF)
    batch = flow.correct(KEY, {"y": [1.0, -2.0]}, **QUICK)
    draws = np.log(batch.samples["scale"]).T.reshape(8, -1, 2)
    assert_mean(draws, [0.5, -1.0], unlike=0)
    assert isinstance(batch[0].mcmc.sampler, numpyro.infer.NUTS)
