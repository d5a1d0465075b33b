"""Models with known posteriors. Most have two latents and two readings, to share compiled code."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_coarea import constraint

KEY = jax.random.key(0)
SMALL = {"width": 32, "depth": 2, "batch_size": 256, "progress_bar": False}
BRIEF = {**SMALL, "max_steps": 8}
VERSION_1 = Path(__file__).with_name("version_1.npz")
MATRIX, NOISE = np.array([[1.0, 0.5], [0.0, 1.0]]), 0.5
DATA = {"y": np.array([0.8, -0.6])}


def linear(y=None, noise=NOISE):
    """Linear and Gaussian in (level, log rate). The file of version 1 was trained on it."""
    level = numpyro.sample("level", dist.Normal())
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("product", level * rate)
    constraint("y", MATRIX.copy() @ jnp.stack([level, jnp.log(rate)]), obs=y, noise=noise)


def linear_posterior(y=DATA["y"]):
    covariance = np.linalg.inv(np.eye(2) + MATRIX.T @ MATRIX / NOISE**2)
    return dist.MultivariateNormal(covariance @ MATRIX.T @ y / NOISE**2, covariance)


def gaussian_part(samples):
    return np.column_stack([samples["level"], np.log(samples["rate"])])


def linear_pairs(count, seed=0):
    theta, noise = np.random.default_rng(seed).normal(size=(2, count, 2))
    samples = {"level": theta[:, 0], "rate": np.exp(theta[:, 1])}
    return samples, {"y": theta @ MATRIX.T + NOISE * noise}
