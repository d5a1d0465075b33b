"""What the sampler's tests share."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint
from numpyro_coarea.infer.driver import run_chains
from numpyro_coarea.infer.run import Run, Settings, as_mcmc

ROOT = Path(__file__).parents[1]


def slow_but(quick, cases):
    """Parameters of which `make test` runs only those at the indices `quick`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    marks = [() if index in quick else pytest.mark.slow for index in range(len(rows))]
    return [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=True)]


def public_data(name):
    path = Path(os.environ.get("COAREA_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not in the folder that COAREA_DATA names")
    return path


def reference(name):
    return json.loads((ROOT / "tests" / "fixtures" / f"{name}.json").read_text())


def chains_of(kernel, *, draws=4000, warmup=500, chains=1, **options):
    options = {"chain_method": "vectorized", "progress_bar": False, **options}
    return MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=chains, **options)


def driven(kernel, key, *args, draws=4000, warmup=500, chains=1, thinning=1, init_params=None):
    """A finished `MCMC`, by the package's own loop. NumPyro's would compile for every run."""
    settings, quiet = Settings(warmup, draws, chains, thinning), {"progress_bar": False}
    return as_mcmc(run_chains(Run(kernel, settings, {}, None, args, {}, quiet), key, init_params))


def run(model, *args, draws=4000, warmup=500, chains=1, init_params=None, **kernel_options):
    sizes = {"draws": draws, "warmup": warmup, "chains": chains, "init_params": init_params}
    return driven(CoCoS(model, **kernel_options), jax.random.key(0), *args, **sizes)


def with_bar(kernel, **options):
    """With the bar `MCMC` keeps its compiled loop, which is when old data could survive."""
    mcmc = chains_of(kernel, **{"draws": 1000, "warmup": 150, **options})
    mcmc.progress_bar = True  # the environment may have turned it off
    return mcmc


def each_seed(model, *args, seeds=10, draws=1000, warmup=500, **kernel_options):
    """One chain for each seed, with one set-up."""
    kernel = CoCoS(model, **kernel_options)
    for seed in range(seeds):
        yield driven(kernel, jax.random.key(seed), *args, draws=draws, warmup=warmup)


def draws_of(mcmc):
    return {k: np.asarray(v, float) for k, v in mcmc.get_samples(group_by_chain=True).items()}


def sample(model, *args, **options):
    return draws_of(run(model, *args, **options))


def start(model, *args, **kernel_options):
    """Everything up to the first iteration, which is where models are refused."""
    return CoCoS(model, **kernel_options).init(jax.random.key(0), 10, None, args, {})


def standard_error(values):
    values = np.asarray(values, float)
    ess = np.minimum(effective_sample_size(values), values.shape[0] * values.shape[1])
    assert np.all(ess > 100), "too few effective draws to estimate the error"
    return values.std(axis=(0, 1)) / np.sqrt(ess)


def assert_mean(values, expected, *, error=0.0, unlike=None):
    """Draws by (chain, draw, ...) have this mean, to four standard errors.

    `error` is that of `expected`. `unlike` is a wrong answer that the test must be able to reject.
    """
    tolerance = 4 * np.hypot(standard_error(values), error)
    mean = np.asarray(values, float).mean(axis=(0, 1))
    assert np.all(np.abs(mean - expected) <= tolerance), (
        f"wrong mean {mean}, give or take {tolerance}"
    )
    if unlike is not None:
        assert np.all(1.5 * tolerance < np.abs(np.subtract(expected, unlike))), (
            f"{tolerance} is too wide to reject {unlike}"
        )


def assert_moments(values, mean, sd):
    assert_mean(values, mean)
    assert_mean((values - mean) ** 2, np.square(sd))


def assert_conditioned_normal(forward, draws):
    """Draws by (chain, draw, latent) follow a standard normal, conditioned on `forward`.

    That law gives div v − x·v a mean of zero for every field v along the level sets. It needs no
    reference, and without the co-area factor the mean is that of −v·∇log √det G instead.
    """

    def tangent(x, vector):
        normals, _ = jnp.linalg.qr(jax.jacrev(forward)(x).T)
        return vector - normals @ (vector @ normals)

    def half_log_det(x):
        return jnp.log(jnp.abs(jnp.diag(jnp.linalg.qr(jax.jacrev(forward)(x).T)[1]))).sum()

    def over_draws(fn):
        values = jax.lax.map(fn, np.concatenate(draws))
        return np.asarray(values).reshape(*draws.shape[:2], -1)

    pull = over_draws(lambda x: tangent(x, jax.grad(half_log_det)(x))).mean(axis=(0, 1))

    def scores(x):
        def fields(x):  # the first tells a shift, and the second a wrong spread
            return jnp.stack([tangent(x, pull), tangent(x, x)])

        return jnp.trace(jax.jacfwd(fields)(x), axis1=1, axis2=2) - fields(x) @ x

    shift, spread = np.moveaxis(over_draws(scores), -1, 0)
    assert_mean(shift, 0, unlike=-pull @ pull)
    assert_mean(spread, 0)


def normal(name, *shape, loc=0.0, scale=1.0):
    return numpyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event())


def curve(y=1.0):
    """E[x] is 0.2014 at y = 1, and 0.5063 without the co-area factor."""
    constraint("c", normal("y") * jax.numpy.exp(normal("x")), obs=y)


def plane(total=3.0, noise=None):
    """With no noise, x is N(total / 3, √(2/3))."""
    constraint("total", normal("x", 3).sum(), obs=total, noise=noise)


def conditional_gaussian(mean, covariance, matrix, data, noise=0.0):
    gram = matrix @ covariance @ matrix.T + np.diag(np.broadcast_to(noise, len(data)) ** 2)
    gain = np.linalg.lstsq(gram, matrix @ covariance)[0].T
    return mean + gain @ (data - matrix @ mean), covariance - gain @ matrix @ covariance
