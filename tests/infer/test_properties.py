"""Random Gaussian priors and linear maps: the conditional is right, however it is written.

Every example of a test has the same shapes, so that one compiled kernel serves them all.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chains_of, conditional_gaussian, standard_error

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


@pytest.fixture(scope="module")
def samplers():
    made = {
        m: chains_of(CoCoS(m), draws=1500, jit_model_args=True) for m in (direct, reparametrised)
    }
    for mcmc in made.values():
        mcmc.progress_bar = True  # only then does MCMC keep its compiled loop
    return made


def check(mcmc, problem, matrix, data):
    mean, root, *conditions = problem
    mcmc.run(jax.random.key(0), mean, root, matrix, data)
    centre, covariance = conditional_gaussian(mean, root @ root.T, *conditions)
    scores = (mcmc.get_samples(group_by_chain=True)["x"] - centre) / np.sqrt(np.diag(covariance))
    # 4.5 standard errors, since the file makes some 200 comparisons.
    for values in (scores, scores**2 - 1):
        assert np.all(np.abs(values.mean(axis=(0, 1))) < 4.5 * standard_error(values))


@quickly
@given(problem=problems())
def test_the_conditional_is_right(samplers, problem):
    check(samplers[direct], problem, *problem[2:])


@quickly
@given(
    problem=problems(),
    order=st.permutations(range(ROWS)),
    powers=st.lists(st.integers(-12, 12), min_size=ROWS, max_size=ROWS),
)
def test_scaling_and_permuting_rows_change_nothing(samplers, problem, order, powers):
    mixing = np.diag(10.0 ** np.array(powers))[order]
    check(samplers[direct], problem, mixing @ problem[2], mixing @ problem[3])


@settings(quickly, max_examples=4)
@given(problem=problems(), repeated=st.integers(0, ROWS - 1), factor=st.floats(0.1, 10))
def test_repeating_a_row_changes_nothing(samplers, problem, repeated, factor):
    mixing = np.vstack([np.eye(ROWS), factor * np.eye(ROWS)[repeated]])
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        check(samplers[direct], problem, mixing @ problem[2], mixing @ problem[3])


@quickly
@given(problem=problems())
def test_reparametrising_a_latent_changes_nothing(samplers, problem):
    check(samplers[reparametrised], problem, *problem[2:])
