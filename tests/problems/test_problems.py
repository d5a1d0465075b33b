import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

from numpyro_coarea import ConstraintError, problems

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("quadric", problems.quadric()),
        ("darcy1d_d16_1", problems.darcy1d(16)),
        ("burgers1d_d8_0", problems.burgers1d()),
        ("darcy2d_d64_0", problems.darcy2d()),
    ],
)
def test_exact_problems_are_those_of_the_references(name, problem):
    reference = json.loads((FIXTURES / f"{name}.json").read_text())
    assert (problem.size, problem.noise) == (len(reference["mean"]), None)
    readings = problem.forward(np.array(reference["feasible_point"]))
    assert_allclose(readings, reference["observed"], rtol=1e-10, strict=True)


@pytest.mark.parametrize(
    ("make", "size", "num_readings", "noise"),
    [
        (problems.curve, 2, 1, None),
        (problems.identity, 65**2, 49, 0.1),
        (problems.layered_darcy, 64, 49, 1.0),
        (problems.advection, 64, 64, 0.05),
        (problems.allen_cahn, 64, 64, 0.05),
        (problems.navier_stokes, 64, 64, 0.01),
        (problems.poisson_benchmark, 64, 169, 0.05),
    ],
)
def test_problems_have_their_published_sizes(make, size, num_readings, noise):
    problem = pickle.loads(pickle.dumps(make()))
    theta, y = jax.eval_shape(problem.simulate, jax.random.key(0))
    assert (theta.shape, y.shape, problem.noise) == ((size,), (num_readings,), noise)


def test_simulations_follow_the_prior_and_the_noise():
    problem = problems.InverseProblem(lambda x: x**2, 1, noise=0.3, prior_mean=4, prior_sd=2)
    theta, y = jax.vmap(problem.simulate)(jax.random.split(jax.random.key(0), 2000))
    assert stats.kstest(theta[:, 0], stats.norm(4, 2).cdf).pvalue > 1e-3
    assert stats.kstest((y - theta**2)[:, 0], stats.norm(0, 0.3).cdf).pvalue > 1e-3


def test_exact_simulations_have_no_noise():
    theta, y = problems.curve().simulate(jax.random.key(0))
    assert_allclose(y, [theta[1] - np.sin(2 * theta[0])])


def test_benchmark_prior_is_the_published_density_in_the_coefficients():
    problem = problems.poisson_benchmark(noise=None, num_cells=8)
    logs = np.random.default_rng(0).normal(size=(2, 64))
    ours = [log_density(problem, (), {}, {"theta": x})[0] - x.sum() for x in logs]
    assert_allclose(np.diff(ours), np.diff(-(logs**2).sum(axis=1) / 8))


def test_identity_reads_the_same_points_on_every_grid():
    theta = np.random.default_rng(0).normal(size=20)
    coarse, fine = (problems.identity(20, num_cells=n).forward(theta) for n in (32, 64))
    assert_allclose(coarse, fine, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"forward": 3}, "callable"), ({"size": 0}, "size"), ({"prior_sd": -1}, "prior_sd")],
)
def test_bad_settings_are_refused(changes, cause):
    with pytest.raises(ConstraintError, match=cause):
        problems.InverseProblem(**{"forward": abs, "size": 2, **changes})
