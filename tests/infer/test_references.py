"""The reference problems at default settings."""

import jax
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from support import assert_conditioned_normal, draws_of, driven, reference, slow_but

from numpyro_coarea import CoCoS, diagnose, problems

DARCY = [f"darcy1d_d{size}_{seed}" for size in (8, 16) for seed in range(3)]
BURGERS = ["burgers1d_d8_0", "burgers1d_d16_0"]


def sampled(family, size, proposal, data):
    model = problems.quadric() if family == "quadric" else getattr(problems, family)(size)
    draws = 800 if family == "burgers1d" else 2500  # which give 20,000 effective ones or more
    draws = min(draws, 1500) if proposal in ("auto", "atlas") else draws
    thinning = 10 if proposal == "random_walk" else 1
    options = {"draws": draws * thinning, "thinning": thinning, "warmup": 300, "chains": 32}
    return driven(CoCoS(model, proposal=proposal), jax.random.key(0), data, **options)


@pytest.mark.parametrize(
    ("name", "proposal"),
    slow_but(
        [1],
        [(name, way) for way in ("auto", "nuts") for name in ["quadric", *DARCY, *BURGERS]]
        + [
            (name, other)
            for name in ("quadric", DARCY[0])
            for other in ("atlas", "hmc", "random_walk")
        ],
    ),
)
@pytest.mark.optimised
def test_reference_posterior(name, proposal):
    exact = reference(name)
    mcmc = sampled(name.split("_")[0], len(exact["mean"]), proposal, np.array(exact["observed"]))
    theta = draws_of(mcmc)["theta"]
    quantiles = np.quantile(theta, (np.arange(400) + 0.5) / 400, axis=(0, 1))
    w1 = np.abs(quantiles.T - exact["quantiles"]).mean()
    ess, r_hat = effective_sample_size(theta).min(), split_gelman_rubin(theta).max()
    report = diagnose(mcmc)
    residual = report.sites["y"].max_residual
    print(f"{name} {proposal}: {w1=:.4f} {ess=:.0f} {r_hat=:.4f} {residual=:.1e}")
    assert ess >= 20_000
    assert proposal != "auto" or ess >= theta[..., 0].size / 2
    assert w1 <= 0.015
    assert r_hat < 1.01
    assert residual < 1e-8
    assert report.ok, report
    if name in BURGERS:  # where the co-area factor moves W1 by less than its bound
        assert_conditioned_normal(mcmc.sampler.model.forward, theta)
