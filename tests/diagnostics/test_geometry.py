import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal

from numpyro_coarea import ConstraintError, ConstraintWarning, constraint, diagnostics, problems

ROWS = np.random.default_rng(0).normal(size=(12, 16))


def test_log_sensitivity_is_in_unconstrained_coordinates():
    def model():
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.LogNormal())
        constraint("sum", a + b, obs=2.0)

    b = np.linspace(0.1, 3, 300)
    logs = diagnostics.log_sensitivity(model, {"a": 2 - b, "b": b})
    assert_allclose(logs, np.log(1 + b**2) / 2)


def test_informed_subspace_weighs_rows_by_their_noise():
    noise = np.linspace(0.1, 1, 12)
    model = problems.InverseProblem(lambda theta: ROWS @ theta, 16, noise=noise)
    found = diagnostics.informed_subspace(model, {"theta": ROWS}, (np.zeros(12),), rank=3)
    _, singular_values, directions = np.linalg.svd(ROWS / noise[:, None])
    assert_allclose(found.eigenvalues, singular_values[:3] ** 2)
    assert_allclose(np.abs(directions[:3] @ found.directions), np.eye(3), atol=1e-10)


def test_hutchinson_has_the_right_mean_and_standard_error():
    model = problems.InverseProblem(lambda theta: ROWS @ jnp.sinh(theta), 16)
    theta = np.linspace(-1, 1, 16)
    inputs = {"theta": theta}, (model.forward(theta),)
    estimate = diagnostics.hutchinson_log_det(jax.random.key(0), model, *inputs, num_probes=400)
    log_gram = linalg.logm(ROWS * np.cosh(theta) ** 2 @ ROWS.T)
    error = np.sqrt(2 * np.sum((log_gram - np.diag(np.diag(log_gram))) ** 2) / 400)
    assert estimate.value == pytest.approx(np.trace(log_gram), abs=4 * error)
    assert estimate.standard_error == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize("slope", [0, 1])
def test_density_ratio_recovers_an_exponential_tilt(slope):
    reference, draws = np.random.default_rng(1).normal(size=(2, 100_000))
    # Tilting a standard normal by exp(slope·x) shifts it by the slope.
    found = diagnostics.density_ratio(draws + slope, reference, num_bins=40)
    assert found.slope == pytest.approx(slope, abs=0.02)


def test_effective_size_predicts_the_w1_of_correlated_chains():
    rng = np.random.default_rng(2)
    noise = rng.normal(size=(4, 2100, 100)) * np.sqrt(1 - 0.8**2)
    chains = signal.lfilter([1], [1, -0.8], noise, axis=1)[:, 100:]
    reference = rng.normal(size=(20_000, 100))
    floor = diagnostics.w1_floor(reference, diagnostics.effective_size({"x": chains}))
    # One coordinate's W1 varies by less than half its mean, and a hundred are averaged.
    assert diagnostics.w1(np.concatenate(chains), reference) == pytest.approx(floor, rel=0.2)


def test_chains_that_disagree_give_a_warning():
    chains = np.random.default_rng(3).normal(loc=[[0], [3]], size=(2, 100))
    with pytest.warns(ConstraintWarning, match="R-hat"):
        diagnostics.effective_size(chains)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: diagnostics.effective_size(np.ones((100, 3))), "group_by_chain"),
        (lambda: diagnostics.density_ratio(np.ones(50), np.ones(50)), "does not vary"),
        (lambda: diagnostics.informed_subspace(problems.curve(), {}, (0.0,), rank=3), "rank"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(ConstraintError, match=cause):
        call()
