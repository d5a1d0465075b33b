"""Structure is found without the user's help, and the posterior stays exact."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_moments, conditional_gaussian, draws_of, normal, run, start

from numpyro_coarea import ConstraintWarning, constraint

pytestmark = pytest.mark.optimised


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


def by_solve(a, b):
    matrix = jnp.array([[1, 0], [-0.1 * b**2, 1]])
    return a + jnp.linalg.solve(matrix, jnp.array([b, b]))[1]


def cubic(a, b):
    return a + b + 0.1 * b**3


GRID = np.linspace(-8, 8, 33)
ORDINARY_JAX = {
    "checkpoint": jax.checkpoint(cubic),
    "convolve": lambda a, b: a + jnp.convolve(b, np.array([0.2, 1, 0.2]), mode="same"),
    "interp": lambda a, b: a + jnp.interp(b, GRID, np.sin(GRID)),
    "error_if": lambda a, b: cubic(eqx.error_if(a, jnp.any(a > 1e6), "too large"), b),
    "device_put": lambda a, b: cubic(jax.device_put(a), b),
    "map": lambda a, b: jax.lax.map(lambda pair: cubic(*pair), (a, b)),
    "solve": jax.vmap(by_solve),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY_JAX)
def test_structure_survives(name):
    rows = ORDINARY_JAX[name]
    state = start(lambda: constraint("c", rows(normal("a", 4000), normal("b", 4000)), obs=1))
    assert type(state.point.factor).__name__ == ("Banded" if name == "convolve" else "Blocks")
    np.testing.assert_allclose(rows(state.z["a"], state.z["b"]), 1, atol=1e-8)
