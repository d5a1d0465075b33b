"""Dense blocks of the mass matrix leave the law alone, and fit what a diagonal cannot."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from support import (
    assert_mean,
    assert_moments,
    conditional_gaussian,
    curve,
    draws_of,
    normal,
    run,
    start,
)

from numpyro_coarea import ConstraintError, constraint, diagnose

COVARIANCE = 0.999 + 0.001 * np.eye(10)
GAP = np.eye(10)[:1] - np.eye(10)[1]


def correlated():
    x = numpyro.sample("x", dist.MultivariateNormal(0.0, COVARIANCE))
    constraint("gap", x[0] - x[1], obs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"dense_mass": True, "proposal": "nuts"},
        pytest.param({"dense_mass": [("x",)], "chains": 16, "draws": 125}, marks=pytest.mark.slow),
        pytest.param(
            {"dense_mass": True, "inverse_mass_matrix": COVARIANCE, "adapt_mass_matrix": False},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_strong_correlations_cost_a_few_steps(options):
    mcmc = run(correlated, **{"draws": 2000, **options})
    x = draws_of(mcmc)["x"]
    mean, covariance = conditional_gaussian(np.zeros(10), COVARIANCE, GAP, np.array([0.01]))
    assert_moments(x, mean, np.sqrt(np.diag(covariance)))
    across = np.eye(10)[2] - np.eye(10)[3]
    assert_moments(x @ across, 0, np.sqrt(across @ covariance @ across))
    assert np.abs(effective_sample_size(x)).min() > 500
    assert mcmc.get_extra_fields()["num_steps"].mean() < 8
    assert mcmc.last_state.plan.dense == (("x",),)


@pytest.mark.slow
def test_the_coarea_law_does_not_depend_on_the_block():
    matrix = {("y", "x"): np.array([[1.0, -0.8], [-0.8, 2.0]])}
    options = {"dense_mass": [("y", "x")], "inverse_mass_matrix": matrix}
    assert_mean(draws_of(run(curve, **options))["x"], 0.2014, unlike=0.5063)


def line_with_parts():
    """The line's two coefficients are strongly correlated, and each row has latents of its own."""
    line = normal("intercept", scale=30.0) + normal("slope") * jnp.linspace(20, 21, 300)
    constraint("y", line + 0.1 * normal("a", 300) + 0.1 * normal("b", 300), obs=3.0)


@pytest.mark.slow
def test_auto_makes_a_block_of_the_shared_latents():
    mcmc = run(line_with_parts, draws=1000, warmup=300)
    design = np.c_[np.ones(300), np.linspace(20, 21, 300)]
    prior, data = np.diag([900.0, 1.0]), np.full(300, 3.0)
    mean, covariance = conditional_gaussian(np.zeros(2), prior, design, data, 0.02**0.5)
    draws = np.stack([draws_of(mcmc)[name] for name in ("intercept", "slope")], axis=-1)
    assert_moments(draws, mean, np.sqrt(np.diag(covariance)))
    assert diagnose(mcmc).moves.dense == (("intercept", "slope"),)


@pytest.mark.slow
def test_a_block_over_the_rows_of_a_plate_widens_their_pattern():
    def model():
        constraint("total", normal("a", 40) + normal("b", 40, 3).sum(axis=1), obs=2.0)

    mixed = {("a",): 0.5 + 0.5 * np.eye(40)}
    options = {"dense_mass": [("a",)], "inverse_mass_matrix": mixed, "adapt_mass_matrix": False}
    a = draws_of(run(model, draws=1500, warmup=100, **options))["a"]
    assert_moments(a[..., :3], 0.5, 0.75**0.5)


def large():
    constraint("c", normal("x", 3000).sum())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (curve, {"dense_mass": "x"}, "list of tuples"),
        (curve, {"dense_mass": ["x", "y"]}, "list of tuples"),
        (curve, {"dense_mass": [("x", "z")]}, r"names \['z'\]"),
        (curve, {"dense_mass": [("x", "y"), ("x",)]}, r"names \['x'\]"),
        (curve, {"dense_mass": True, "proposal": "atlas"}, "left out with proposal='atlas'"),
        (curve, {"dense_mass": True, "inverse_mass_matrix": [[1, 2], [2, 1]]}, "positive definite"),
        (curve, {"inverse_mass_matrix": {("z",): [1.0]}}, "tuples of the latent sites"),
        (large, {"dense_mass": True}, "block of 3,000 latents"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ConstraintError, match=message):
        start(model, **options)
