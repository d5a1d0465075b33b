import pickle
from dataclasses import replace

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats
from support import conditional_gaussian, normal, plane

from benchmarks import evidence
from benchmarks.modes import cases
from examples import aliased_oscillator
from numpyro_coarea import CoCoSMC, ConstraintError, ConstraintWarning, constraint, diagnose

KEY = jax.random.key(0)


def run(model, *args, **options):
    smc = CoCoSMC(model, progress_bar=False, **options)
    smc.run(KEY, *args)
    return smc


def assert_evidence(smc, expected):
    assert smc.log_evidence_se < 0.1
    assert smc.log_evidence == pytest.approx(expected, abs=4 * smc.log_evidence_se)


def assert_case(smc, case):
    report, weights = diagnose(smc), case.summary
    assert report.ok, report
    assert all(site.max_residual < 1e-8 for site in report.sites.values())
    assert_evidence(smc, case.log_evidence)
    # Particles with a common ancestor may share a branch, so count the ancestors.
    tolerance = 4 * np.sqrt(weights * (1 - weights) / report.ess)
    assert np.all(tolerance < 0.15)
    assert np.all(np.abs(case.summarise(smc.get_samples()) - weights) < tolerance)


@pytest.fixture(scope="module")
def branches():
    return run(evidence.hyperbola().model)


def test_two_branches(branches):
    assert_case(branches, evidence.hyperbola())


@pytest.mark.slow
def test_isolated_points():
    case = evidence.three_points()
    assert_case(run(case.model), case)


@pytest.mark.slow
@pytest.mark.optimised
def test_aliases_of_an_oscillator_match_quadrature(tmp_path):
    for name, smc in aliased_oscillator.main(tmp_path).items():
        assert_case(smc, evidence.aliases(name == "damped"))
    assert (tmp_path / "aliased_oscillator.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, 0.05])
def test_linear_gaussian_with_a_likelihood_a_mask_and_a_positive_latent(noise):
    matrix = np.array([[1.0, 1, 0, 0], [0, 200, 100, 0], [1, 0, 0, -1]])
    data, noises = np.array([1.0, -150, 0.5]), np.array([noise or 0, noise or 0, 0.3])

    def model():
        x = jax.numpy.log(numpyro.sample("scale", dist.LogNormal().expand([4]).to_event(1)))
        values = matrix @ numpyro.deterministic("x", x)
        with handlers.mask(mask=np.array([True, True, False])):
            constraint("c", values, obs=[*data[:2], np.nan], noise=noise)
        numpyro.sample("ordinary", dist.Normal(values[2], 0.3), obs=data[2])

    smc = run(model)
    marginal = stats.multivariate_normal(cov=matrix @ matrix.T + np.diag(noises**2))
    assert_evidence(smc, marginal.logpdf(data))
    mean, covariance = conditional_gaussian(np.zeros(4), np.eye(4), matrix, data, noises)
    scores = (np.asarray(smc.get_samples()["x"]) - mean) / np.sqrt(np.diag(covariance))
    error = 1 / np.sqrt(diagnose(smc).ess)
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=4 * error)
    np.testing.assert_allclose(scores.var(axis=0), 1, atol=4 * np.sqrt(2) * error)


@pytest.mark.slow
def test_the_evidence_leaves_out_redundant_rows_and_follows_new_data():
    def model(total):
        x = normal("x", 3).sum()
        constraint("c", [x, 10 * x], obs=total * np.array([1, 10]))

    smc = CoCoSMC(model, num_particles=2000, progress_bar=False)
    for total in (3.0, 0.0):
        with pytest.warns(ConstraintWarning, match=r"redundant rows 'c'\[1\]"):
            smc.run(KEY, np.array(total))
        assert_evidence(smc, stats.norm.logpdf(total, scale=np.sqrt(3)))


def test_arviz_and_pickle(branches):
    data = branches.to_arviz()
    assert data.posterior["x"].shape == (1, 4000)
    assert data.observed_data["c"].item() == 1
    assert len(az.summary(data, kind="stats")) == 2
    bare = CoCoSMC(plane)
    bare._samples, bare._record = branches._samples, branches._record
    assert pickle.loads(pickle.dumps(bare)).log_evidence == branches.log_evidence


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("weights", {"smallest_ess_share": 0.01}),
        ("ancestors", {"effective_ancestors": 3}),
        ("projection", {"lost_share": 0.2}),
    ],
)
def test_diagnose_reads_the_record(branches, monkeypatch, kind, damage):
    monkeypatch.setattr(branches, "_record", replace(branches._record, **damage))
    assert [finding.kind for finding in diagnose(branches).findings] == [kind]


@pytest.mark.slow
def test_too_few_particles_for_distant_data_are_flagged():
    report = diagnose(run(plane, 20.0, num_particles=50))
    assert "ancestors" in [finding.kind for finding in report.findings]


@pytest.mark.slow
def test_the_evidence_of_many_modes_is_refused_when_few_ancestors_are_left():
    smc = run(cases.signs_case(5).model, num_particles=50)
    for name in ("log_evidence", "log_evidence_se"):
        with pytest.raises(ConstraintError, match=r"prior draws.*num_particles.*CoCoS"):
            getattr(smc, name)
    assert smc.get_samples()["x"].shape == (50, 5)
    assert "ancestors" in [finding.kind for finding in diagnose(smc).findings]


def test_the_evidence_needs_ten_ancestors_unless_there_is_none(branches, monkeypatch):
    def read(**changes):
        monkeypatch.setattr(branches, "_record", replace(branches._record, **changes))
        return branches.log_evidence

    assert np.isfinite(read(effective_ancestors=10))
    with pytest.raises(ConstraintError, match=r"4000 particles .* 9\.90 prior draws"):
        read(effective_ancestors=9.9)
    assert np.isnan(read(log_evidence=np.nan))


def test_refusals():
    def flat():
        constraint("c", numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ())))

    with pytest.raises(ConstraintError, match=r"'x' has an improper prior.*CoCoS"):
        run(flat)
    with pytest.raises(ConstraintError, match="num_particles"):
        CoCoSMC(plane, num_particles=1)
    with pytest.raises(ConstraintError, match="Call `run`"):
        CoCoSMC(plane).get_samples()
