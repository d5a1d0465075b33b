"""The examples with bounds, against references that share nothing with the samplers."""

import failure_probability
import jax
import monotone_curve
import numpy as np
import pytest
from support import assert_mean, draws_of, standard_error

from numpyro_coarea import ConstraintWarning, diagnose

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


def test_the_curves_are_positive_and_rise_through_their_points(tmp_path):
    curves = monotone_curve.main(tmp_path)
    assert np.all(np.diff(curves, prepend=0) >= 0)
    at = np.searchsorted(monotone_curve.GRID, monotone_curve.PLACES - 1e-9)
    np.testing.assert_allclose(curves[:, at] - monotone_curve.VALUES, 0, atol=1e-7)
    assert standard_error(curves[None, :, -1]) < 0.1 * curves[:, -1].std()


@pytest.mark.optimised
def test_a_failure_in_a_heavy_tail_has_the_probability_of_importance_sampling(tmp_path):
    smc, centre = failure_probability.main(tmp_path), np.array([0, -4, 0, -1, 0, 0, 0, 0])
    theta = centre + np.random.default_rng(0).normal(size=(500_000, 8))
    fails = jax.lax.map(failure_probability.FORWARD, theta, batch_size=1000)[:, 0] > 1
    weights = fails * np.exp(centre @ centre / 2 - theta @ centre)
    count = weights.sum() ** 2 / np.sum(weights**2)
    error = np.hypot(smc.log_evidence_se, count**-0.5)
    assert error < 0.1
    assert smc.log_evidence == pytest.approx(np.log(weights.mean()), abs=4 * error)
    draws = np.asarray(smc.get_samples()["theta"])
    spread = draws.std(axis=0) * np.sqrt(1 / count + 1 / diagnose(smc).ess)
    assert np.all(np.abs(draws.mean(axis=0) - np.average(theta, 0, weights)) < 4 * spread)


def test_the_core_model_as_shipped_has_hopsys_means(tmp_path):
    hopsy, example = pytest.importorskip("hopsy"), pytest.importorskip("flux_sampling")
    with pytest.warns(ConstraintWarning):
        mcmc = example.main(tmp_path)
    report, ours = diagnose(mcmc), draws_of(mcmc)["flux"]
    assert report.ok, report
    assert len(report.pinned) == 8

    stoichiometry, lower, upper = example.arrays_of(example.shipped_network())
    problem = hopsy.Problem(np.vstack([np.eye(95), -np.eye(95)]), np.r_[upper, -lower])
    problem = hopsy.round(hopsy.add_equality_constraints(problem, stoichiometry, np.zeros(72)))
    proposal, centre = (
        hopsy.UniformCoordinateHitAndRunProposal,
        hopsy.compute_chebyshev_center(problem),
    )
    chain = hopsy.MarkovChain(problem, proposal, starting_point=centre)
    theirs = hopsy.sample(chain, hopsy.RandomNumberGenerator(0), 20_000, 200)[1][:, 100:]
    is_free = theirs.std(axis=(0, 1)) > 1e-6
    assert not ours[..., ~is_free].any()
    theirs = theirs[..., is_free]
    assert_mean(ours[..., is_free], theirs.mean(axis=(0, 1)), error=standard_error(theirs))
