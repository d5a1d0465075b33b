import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import run

from numpyro_coarea import ManifoldConstraint, constraint


def model(readings):
    with numpyro.plate("pipe", 4):
        flow = numpyro.sample("flow", dist.LogNormal())
        constraint("meter", flow, obs=readings, noise=0.2)
    with numpyro.plate("pair", 2):
        constraint("balance", flow[:2] - flow[2:])
    numpyro.deterministic("total", flow.sum())
    numpyro.deterministic("spread", flow.std())


@pytest.fixture(scope="module")
def data():
    wrapped = ManifoldConstraint(model, data={"total": 6})
    return az.from_numpyro(run(wrapped, [1, 2, 1, 2], chains=2, draws=300), log_likelihood=True)


def test_posterior_has_its_dims_and_no_constraint_sites(data):
    assert set(data.posterior.data_vars) == {"flow", "spread"}
    assert dict(data.posterior["flow"].sizes) == {"chain": 2, "draw": 300, "pipe": 4}
    assert len(az.summary(data)) == 5


def test_observed_data(data):
    np.testing.assert_array_equal(data.observed_data["meter"], [1, 2, 1, 2])
    assert data.observed_data["balance"].dims == ("pair",)
    assert data.observed_data["total"].item() == 6


def test_sample_statistics(data):
    usual = {"diverging", "energy", "lp", "acceptance_rate", "n_steps", "step_size", "tree_depth"}
    assert usual <= set(data.sample_stats.data_vars)
    assert not data.sample_stats["diverging"].any()


def test_only_a_noisy_site_has_a_log_likelihood(data):
    expected = dist.Normal(data.posterior["flow"].values, 0.2).log_prob(np.array([1, 2, 1, 2]))
    np.testing.assert_allclose(data.log_likelihood["meter"], expected)
    assert np.isnan(data.log_likelihood["balance"]).all()


def test_netcdf_round_trip(data, tmp_path):
    data.to_netcdf(tmp_path / "run.nc")
    loaded = az.from_netcdf(tmp_path / "run.nc")
    for group in ("posterior", "sample_stats", "observed_data"):
        assert loaded[group].equals(data[group])
