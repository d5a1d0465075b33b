"""Each method against the law that it should sample, on y·eˣ = 1 with standard normal priors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_coarea import ConstraintError, baselines, constraint
from numpyro_coarea.diagnostics import Summary

NOISE, DAMPING = 0.5, 4.0
X = np.linspace(-3, 6, 1801)
GRAM = 1 + np.exp(2 * X)
CURVE = np.column_stack([X, np.exp(-X)])
EXACT = np.exp(-(CURVE**2).sum(axis=1) / 2 - X)
PLANE = np.stack(np.meshgrid(X[::3], np.linspace(-4, 6, 4001)), axis=-1).reshape(-1, 2)
MISFIT = (PLANE[:, 1] * np.exp(PLANE[:, 0]) - 1) / NOISE
SOFT = np.exp(-((PLANE**2).sum(axis=1) + MISFIT**2) / 2)


def model():
    x, y = numpyro.sample("x", dist.Normal()), numpyro.sample("y", dist.Normal())
    numpyro.deterministic("sum", x + y)
    constraint("product", y * jnp.exp(x), obs=1.0)


def summary(points, weights):
    levels = (np.arange(400) + 0.5) / 400
    table = [np.quantile(x, levels, weights=weights, method="inverted_cdf") for x in points.T]
    covariance = np.atleast_2d(np.cov(points.T, aweights=weights))
    return Summary(np.average(points, 0, weights), covariance, table)


@pytest.fixture(scope="module")
def table():
    return baselines.compare(
        jax.random.key(0),
        model,
        reference=summary(CURVE, EXACT),
        band=0.02,
        noise=NOISE,
        damping=DAMPING,
        num_samples=20_000,
        progress_bar=False,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "points", "weights"),
    [
        ("CoCoS", CURVE, EXACT),
        ("rejection", CURVE, EXACT),
        ("Hausdorff", CURVE, EXACT * np.sqrt(GRAM)),
        ("Tikhonov", CURVE, EXACT * np.sqrt(GRAM / (GRAM + DAMPING))),
        ("soft penalty", PLANE, SOFT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_method_has_the_bias_of_its_law(table, method, points, weights):
    law, row = summary(points, weights), table.loc[method]
    bias = np.linalg.norm(law.mean - summary(CURVE, EXACT).mean)
    tolerance = 4 * np.sqrt(np.trace(law.covariance) / row["effective_size"])
    assert tolerance < 0.06  # the laws are further apart than this
    assert row["mean_error"] == pytest.approx(bias, abs=tolerance)


@pytest.mark.slow
def test_only_the_exact_methods_are_near_the_floor(table):
    assert set(table.index[table["w1_over_floor"] < 4]) == {"CoCoS", "rejection"}
    assert len(table) == 8


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda key: baselines.Hausdorff(model, adapt_mass_matrix=True), "mass matrix"),
        (lambda key: baselines.Tikhonov(model, damping=1, inverse_mass_matrix=[1, 2]), "mass"),
        (lambda key: baselines.Tikhonov(model, damping=0), "damping"),
        (lambda key: baselines.soft_penalty(model, noise=0.0), "noise"),
        (lambda key: baselines.compare(key, model, band=-1), "band"),
        (lambda key: baselines.compare(key, model, np.ones(3)), "tuple"),
        (lambda key: baselines.compare(key, model, reference={"x": X}), "latent sites"),
        (
            lambda key: baselines.compare(key, model, reference=summary(X[:, None], EXACT)),
            "1 coord",
        ),
    ],
)
def test_bad_settings_are_refused_before_any_sampling(call, cause):
    with pytest.raises(ConstraintError, match=cause):
        call(jax.random.key(0))
