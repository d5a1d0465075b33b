"""The reference problems at default settings."""

import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from support import draws_of, normal, reference, run

from numpyro_coarea import constraint, diagnose, pde

DARCY = [f"darcy1d_d{size}_{seed}" for size in (8, 16) for seed in range(3)]
DRAWS = {"nuts": 60_000, "hmc": 60_000, "random_walk": 400_000}


def quadric(theta):
    return (theta[3] + theta[0] ** 2 + theta[1] ** 2 / 2 - theta[1] * theta[2] / 2)[None]


def forward_of(name, size):
    if name == "quadric":
        return quadric
    return pde.Darcy1D(size) if name.startswith("darcy") else pde.Burgers1D(size)


def sample_reference(name, **options):
    exact = reference(name)
    size = len(exact["mean"])
    forward = forward_of(name, size)

    def model():
        constraint("readings", forward(normal("theta", size)), obs=exact["observed"])

    return run(model, chains=2, **options), exact


@pytest.mark.parametrize(
    ("name", "proposal"),
    [(name, "nuts") for name in ["quadric", *DARCY]]
    + [(name, other) for name in ("quadric", DARCY[0]) for other in ("hmc", "random_walk")],
)
def test_reference_posterior(name, proposal):
    mcmc, exact = sample_reference(name, proposal=proposal, draws=DRAWS[proposal])
    theta = draws_of(mcmc)["theta"]
    quantiles = np.quantile(theta, (np.arange(400) + 0.5) / 400, axis=(0, 1))
    w1 = np.abs(quantiles.T - exact["quantiles"]).mean()
    ess, r_hat = effective_sample_size(theta).min(), split_gelman_rubin(theta).max()
    report = diagnose(mcmc)
    residual = report.sites["readings"].max_residual
    print(f"{name} {proposal}: {w1=:.4f} {ess=:.0f} {r_hat=:.4f} {residual=:.1e}")
    assert ess >= 20_000
    assert w1 <= 0.015
    assert r_hat < 1.01
    assert residual < 1e-8
    assert report.ok, report


@pytest.mark.parametrize("name", ["burgers1d_d8_0", "burgers1d_d16_0", DARCY[0]])
def test_an_ordinary_run_raises_no_alarm(name):
    report = diagnose(sample_reference(name, draws=1000)[0])
    assert report.ok, report
