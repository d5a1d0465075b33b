import jax
import numpy as np
import pytest
from flows.cases import BRIEF, DATA, KEY, SMALL, linear_pairs
from numpy.testing import assert_allclose, assert_array_equal

from numpyro_coarea import ConstraintError, ConstraintWarning
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.flows.fit import stopping, training
from numpyro_coarea.flows.networks.normalisers import DataNormaliser, LatentNormaliser

PAIRS = linear_pairs(1000)


def test_a_short_budget_is_exhausted():
    record = CoCoFlow.from_arrays(KEY, *PAIRS, **BRIEF).record
    assert (record.status, record.num_steps) == ("budget-exhausted", 8)
    assert record.statistic > record.tolerance


def test_overfitting_stops_training_and_the_best_weights_are_kept():
    record = CoCoFlow.from_arrays(KEY, *linear_pairs(100), max_steps=2000, **SMALL).record
    assert record.status == "criterion-met"
    assert record.num_steps < 2000
    assert record.statistic <= record.tolerance
    assert record.validation_loss < record.history[-1][2]


def test_only_a_loss_that_is_surely_no_better_stops_training():
    def rounds(last):
        losses = [[2.0] * 4, [1.0] * 4, *[last] * 10]
        return [stopping.Round(step, 1.0, each) for step, each in enumerate(losses)]

    noisy, worse = rounds([0.9, 1.1, 0.95, 1.09]), rounds([1.01, 1.02, 1.01, 1.02])
    assert stopping.progress(worse) < 0 < stopping.progress(noisy)
    assert (stopping.kept(worse).step, stopping.kept(noisy).step) == (1, 11)


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_run_that_diverges_has_no_field(rate, tmp_path):
    with pytest.warns(ConstraintWarning, match="optimizer-failed"):
        flow = CoCoFlow.from_arrays(KEY, *PAIRS, learning_rate=rate, **BRIEF)
    assert flow.record.status == "optimizer-failed"
    for use in (lambda: flow.sample(KEY, 1, DATA), lambda: flow.save(tmp_path / "flow")):
        with pytest.raises(ConstraintError, match="no field"):
            use()


def test_an_interrupted_run_resumes_to_the_same_flow(tmp_path, monkeypatch):
    whole = CoCoFlow.from_arrays(KEY, *PAIRS, **BRIEF)
    options, one_round, starts = {**BRIEF, "checkpoint": tmp_path / "run"}, training._round, []

    def interrupted(*arguments):
        starts.append(arguments[-2].start)
        if len(starts) == 5:
            raise KeyboardInterrupt
        return one_round(*arguments)

    monkeypatch.setattr(training, "_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        CoCoFlow.from_arrays(KEY, *PAIRS, **options)
    resumed = CoCoFlow.from_arrays(KEY, *PAIRS, **options)
    assert starts == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    assert resumed.record == whole.record
    jax.tree.map(assert_array_equal, resumed._fitted, whole._fitted)
    with pytest.raises(ConstraintError, match="another key, other data"):
        CoCoFlow.from_arrays(KEY, *linear_pairs(1000, seed=1), **options)


def test_weights_are_applied_and_their_worth_is_reported():
    weights = 1.0 * (PAIRS[0]["level"] > 0)
    flow = CoCoFlow.from_arrays(KEY, *PAIRS, weights=weights, **BRIEF)
    assert flow.record.source.effective_size == weights.sum()
    kept = PAIRS[0]["level"][weights > 0]
    assert flow._fitted.latents.centre[0] == pytest.approx(
        kept.mean(), abs=4 * (0.25 / 1000) ** 0.5
    )


def test_heavy_tails_are_tamed_by_an_invertible_map():
    rng = np.random.default_rng(0)
    latents = np.column_stack([rng.standard_cauchy(5000), 1e6 + rng.normal(size=5000)])
    normaliser = LatentNormaliser.fit(latents)
    x = normaliser.encode(latents)
    assert np.abs(x).max() < 15
    assert_allclose(normaliser.decode(x), latents, rtol=1e-9, atol=1e-9)
    _, log_det = np.linalg.slogdet(jax.jacfwd(normaliser.decode)(x[0]))
    assert normaliser.log_stretch(x[0]) == pytest.approx(log_det)


def test_skewed_discrete_and_constant_readings_are_whitened():
    rng = np.random.default_rng(0)
    data = np.column_stack([rng.lognormal(0, 3, 5000), rng.poisson(1, 5000), np.full(5000, 7.0)])
    normaliser = DataNormaliser.fit(data)
    encoded = np.asarray(normaliser.encode(data))
    assert_allclose(np.sort(encoded.var(axis=0)), [0, 1, 1], atol=1e-9)
    assert np.abs(encoded).max() < 7
    assert np.abs(normaliser.encode(np.array([1, 1, 7.1]))).max() > 100


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (PAIRS, {"steps": 10}, "no option"),
        (PAIRS, {"max_steps": 0}, "max_steps"),
        (PAIRS, {"learning_rate": -1.0}, "learning_rate"),
        (PAIRS, {"weights": -np.ones(1000)}, "weights"),
        (PAIRS, {"weights": np.exp(20 * PAIRS[0]["level"])}, "collapsed"),
        (PAIRS, {"checkpoint": "no/such/folder/run"}, "Cannot write"),
        (linear_pairs(20), {}, "100 draws"),
        ((PAIRS[0], linear_pairs(999)[1]), {}, "leading axis"),
        ((np.zeros((1000, 2)),), {}, "must be a dict"),
        ((PAIRS[0], PAIRS[0]), {}, "none in both"),
    ],
)
def test_bad_training_calls_are_refused(arguments, options, message):
    with pytest.raises(ConstraintError, match=message):
        CoCoFlow.from_arrays(KEY, *arguments, **BRIEF | options)
