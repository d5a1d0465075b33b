"""Structure is found without the user's help, and the posterior stays exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_moments, conditional_gaussian, draws_of, normal, run, start

from numpyro_coarea import ConstraintWarning, constraint


def check(rows, size, factor, summaries, noise=None):
    """Linear `rows` of a standard normal, judged on a few linear summaries."""
    matrix = np.stack([rows(column) for column in np.eye(size)], axis=1)
    data = matrix @ np.random.default_rng(0).normal(size=size)
    mcmc = run(lambda: constraint("c", rows(normal("x", size)), data, noise=noise), draws=1500)
    assert type(mcmc.last_state.point.factor).__name__ == factor
    mean, covariance = conditional_gaussian(np.zeros(size), np.eye(size), matrix, data, noise or 0)
    x = draws_of(mcmc)["x"]
    assert_moments(x[..., summaries], mean[summaries], np.sqrt(np.diag(covariance))[summaries])


def test_a_plate_with_a_shared_parameter():
    check(lambda x: x[:60] + 2 * x[60:120] + x[120], 121, "SharedColumns", [0, 70, 120])


@pytest.mark.slow
def test_a_noisy_grid():
    check(lambda x: jnp.diff(x, 2), 200, "Banded", [0, 100, 199], noise=1e-3)


@pytest.mark.slow
def test_a_redundant_row_among_structured_ones():
    def rows(x):
        pairs = x[:50] - x[50:]
        return jnp.append(pairs, pairs.sum())

    with pytest.warns(ConstraintWarning, match=r"'c'\[50\]"):
        check(rows, 100, "Blocks", [0, 99])


@pytest.mark.slow
def test_rows_far_past_the_dense_limit():
    state = start(lambda: constraint("c", normal("a", 8000) + jnp.exp(normal("b", 8000)), obs=2))
    np.testing.assert_allclose(state.z["a"] + np.exp(state.z["b"]), 2, atol=1e-9)
