"""Random Gaussian priors and linear maps: the conditional is right, however it is written.

Every example of a test has the same shapes, so that one compiled kernel serves them all.
"""

import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import conditional_gaussian, run, standard_error

from numpyro_coarea import CoCoS, ConstraintWarning, constraint

SIZE, ROWS = 5, 3
quickly = settings(max_examples=5, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    sd = 10.0 ** np.array(draw(st.lists(st.floats(-3, 3), min_size=SIZE, max_size=SIZE)))
    root = sd[:, None] * (np.eye(SIZE) + np.tril(rng.normal(size=(SIZE, SIZE)), -1) / 2)
    mean, matrix = 3 * sd * rng.normal(size=SIZE), rng.normal(size=(ROWS, SIZE)) / sd
    return mean, root, matrix, matrix @ (mean + root @ rng.normal(size=SIZE))


def direct(mean, root, matrix, data):
    constraint(
        "c", matrix @ numpyro.sample("x", dist.MultivariateNormal(mean, scale_tril=root)), data
    )


def reparametrised(mean, root, matrix, data):
    """The same prior, reached through positive latents."""
    u = numpyro.sample("u", dist.LogNormal().expand([SIZE]).to_event(1))
    constraint("c", matrix @ numpyro.deterministic("x", mean + root @ jnp.log(u)), data)


def curved(mean, root, matrix, data):
    """The same prior again, through latents in which the surface is far from flat."""
    w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (SIZE,)))
    numpyro.factor("prior", jnp.sum(jnp.log(jnp.cosh(w)) - jnp.sinh(w) ** 2 / 2))
    constraint("c", matrix @ numpyro.deterministic("x", mean + root @ jnp.sinh(w)), data)


def weighted(mean, root, matrix, data, tilt):
    """A row times exp(tilt·x) has the same zeros, and divides the density by that factor."""
    x = numpyro.sample("x", dist.MultivariateNormal(mean, scale_tril=root))
    constraint("c", (matrix @ x - data) * jnp.exp(tilt @ (x - mean) / ROWS))


def check(model, problem, matrix, data, *tilt):
    mean, root, *conditions = problem
    mcmc = run(model, mean, root, matrix, data, *tilt, draws=1500)
    centre, covariance = conditional_gaussian(mean, root @ root.T, *conditions)
    centre -= sum(covariance @ each for each in tilt)
    scores = (mcmc.get_samples(group_by_chain=True)["x"] - centre) / np.sqrt(np.diag(covariance))
    # 4.5 standard errors, since the file makes some 300 comparisons.
    for values in (scores, scores**2 - 1):
        assert np.all(np.abs(values.mean(axis=(0, 1))) < 4.5 * standard_error(values)), (
            "wrong moment"
        )


@pytest.mark.slow
@quickly
@given(problem=problems())
def test_the_conditional_is_right(problem):
    check(direct, problem, *problem[2:])


@pytest.mark.slow
@quickly
@given(
    problem=problems(),
    order=st.permutations(range(ROWS)),
    powers=st.lists(st.integers(-12, 12), min_size=ROWS, max_size=ROWS),
)
def test_scaling_and_permuting_rows_change_nothing(problem, order, powers):
    mixing = np.diag(10.0 ** np.array(powers))[order]
    check(direct, problem, mixing @ problem[2], mixing @ problem[3])


@pytest.mark.slow
@settings(quickly, max_examples=4)
@given(problem=problems(), repeated=st.integers(0, ROWS - 1), factor=st.floats(0.1, 10))
def test_repeating_a_row_changes_nothing(problem, repeated, factor):
    mixing = np.vstack([np.eye(ROWS), factor * np.eye(ROWS)[repeated]])
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        check(direct, problem, mixing @ problem[2], mixing @ problem[3])


@pytest.mark.slow
@quickly
@given(problem=problems())
def test_reparametrising_a_latent_changes_nothing(problem):
    check(reparametrised, problem, *problem[2:])


@pytest.mark.slow
@quickly
@given(problem=problems())
def test_curving_the_surface_changes_nothing(problem):
    check(curved, problem, *problem[2:])


def check_tilt(model, problem, latent):
    """The tilt moves one latent's mean by half its standard deviation."""
    mean, root, *conditions = problem
    covariance = conditional_gaussian(mean, root @ root.T, *conditions)[1]
    tilt = np.linalg.solve(root @ root.T, covariance[latent]) / (
        2 * covariance[latent, latent] ** 0.5
    )
    check(model, problem, *conditions, tilt)


@pytest.mark.slow
@quickly
@given(problem=problems(), latent=st.integers(0, SIZE - 1))
def test_a_row_times_a_function_tilts_the_conditional(problem, latent):
    check_tilt(weighted, problem, latent)


@pytest.mark.slow
def test_the_tilt_is_missed_without_the_log_determinant(monkeypatch):
    monkeypatch.setattr(CoCoS, "_surface", lambda _, it: replace(it.surface, coarea=False))
    problem = np.zeros(SIZE), np.eye(SIZE), np.eye(ROWS, SIZE) + 1, np.ones(ROWS)
    with pytest.raises(AssertionError, match="wrong moment"):
        check_tilt(weighted, problem, SIZE - 1)
