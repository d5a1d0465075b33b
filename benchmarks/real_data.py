"""Models of public data sets, written for any NumPyro sampler. CoCoS lifts them unedited.

lynx-hare and ar5 are posteriordb's. The soil data come with Au, Graham and Thiery (2023).
"""

import json
from collections.abc import Callable
from pathlib import Path

import diffrax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array, lax


def read_posteriordb(folder: Path) -> tuple[dict, pd.DataFrame]:
    data = json.loads((folder / "data.json").read_text())
    return data, pd.read_csv(folder / "reference_summary.csv")


def _predation(t: Array, z: Array, theta: Array) -> Array:
    return z * jnp.array([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]])


def by_diffrax(theta: Array, z_init: Array, num_years: int) -> Array:
    """With diffrax's default adjoint and step limit, and throwing when it fails."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(_predation),
        diffrax.Tsit5(),
        t0=0,
        t1=num_years,
        dt0=0.1,
        y0=z_init,
        args=theta,
        saveat=diffrax.SaveAt(ts=jnp.arange(num_years + 1.0)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    ).ys


def by_runge_kutta(theta: Array, z_init: Array, num_years: int) -> Array:
    """Four classical steps a year: far quicker to compile, and well within the noise."""

    def step(z: Array, _: None) -> tuple[Array, Array]:
        slopes = [_predation(0, z, theta)]
        for share in (0.5, 0.5, 1):
            slopes.append(_predation(0, z + share * slopes[-1] / 4, theta))
        return z + (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 24, z

    return lax.scan(step, z_init, length=4 * num_years + 1)[1][::4]


def lynx_hare(data: dict, solve: Callable) -> Callable[[], None]:
    pelts = np.array([data["y_init"], *data["y"]], float)

    def model() -> None:
        mean, sd = np.tile([1, 0.05], 2), np.tile([0.5, 0.05], 2)
        theta = numpyro.sample("theta", dist.TruncatedNormal(mean, sd, low=0))
        z_init = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
        log_z = jnp.log(solve(theta, z_init, data["N"]))
        numpyro.sample("y", dist.LogNormal(log_z, sigma, validate_args=False), obs=pelts)

    return model


def ar5(data: dict) -> Callable[[], None]:
    windows = np.lib.stride_tricks.sliding_window_view(np.array(data["y"]), data["K"] + 1)

    def model() -> None:
        alpha = numpyro.sample("alpha", dist.Normal(0, 10))
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([data["K"]]))
        sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
        mean = alpha + windows[:, -2::-1] @ beta
        numpyro.sample("y", dist.Normal(mean, sigma), obs=windows[:, -1])

    return model


def soil(path: Path) -> Callable[[], None]:
    """Two pools of carbon. Six parameters shape a curve with four degrees of freedom."""
    t, released = pd.read_csv(path)[["t", "y_mean"]].to_numpy().T

    def model() -> None:
        k1 = numpyro.sample("k1", dist.HalfNormal(1))
        # Half-normal below k1. The factor undoes the uniform's normalisation.
        k2 = numpyro.sample("k2", dist.Uniform(0, k1))
        numpyro.factor("k2_prior", dist.HalfNormal(1).log_prob(k2) + jnp.log(k1))
        a12, w, g = numpyro.sample("shares", dist.Uniform().expand([3]))
        total = numpyro.sample("total", dist.LogNormal(1, 2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        a21 = w * (1 - a12)
        # The carbon left is a sum of two exponentials, fixed by its value and slope at zero.
        gap = jnp.sqrt((k1 - k2) ** 2 + 4 * a12 * a21 * k1 * k2)
        fast, slow = (k1 + k2 + gap) / 2, (k1 + k2 - gap) / 2
        share = ((1 - a21) * k1 * g + (1 - a12) * k2 * (1 - g) - slow) / gap
        lost = -share * jnp.expm1(-fast * t) - (1 - share) * jnp.expm1(-slow * t)
        numpyro.sample("y", dist.Normal(total * lost, sigma), obs=released)

    return model


def as_columns(samples: dict[str, Array], reference: pd.DataFrame) -> np.ndarray:
    """Draws by (chain, draw, parameter), in the order of posteriordb's table."""
    names = dict.fromkeys(name.split("[")[0] for name in reference["param"])
    return np.concatenate([np.atleast_3d(samples[name]) for name in names], axis=2)
