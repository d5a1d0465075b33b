"""Models with many modes, and their exact answers by quadrature."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import init_to_median, init_to_uniform
from scipy import stats

from numpyro_coarea import constraint, inequality

GRID = np.linspace(-4, 4, 160_001)
DATES = np.arange(4.0, 54.0, 7.0)
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]


class Case(NamedTuple):
    model: Callable
    statistic: Callable  # of the draws by chain
    exact: Any  # its mean
    log_evidence: float
    init_strategy: Callable = init_to_uniform


def normal(name: str, *shape: int, loc: Any = 0.0, scale: Any = 1.0) -> Array:
    return numpyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event())


def squared(prior: np.ndarray, level: float, noise: float) -> tuple[float, float, float]:
    """P(x > 0), E[x] and the log evidence, where x has this density on the grid and x² is read."""
    density = prior * stats.norm.pdf(GRID**2, level, noise)
    weights = density / density.sum()
    return weights @ (GRID > 0), weights @ GRID, np.log(np.trapezoid(density, GRID))


def wide_followers() -> None:
    u = normal("u")
    constraint("c", u**2 + 0.1 * normal("v"), obs=1)
    normal("b", 10, scale=10 * jnp.exp(1.5 * u))


def skewed_followers(size: int = 600) -> None:
    u = normal("u")
    constraint("c", u**2 + 0.02 * normal("v"), obs=1)
    numpyro.sample("g", dist.Gamma(2 * jnp.exp(0.7 * u), 1).expand([size]))


def tilted_sign() -> None:
    constraint("c", normal("u", loc=0.5) ** 2 + 0.02 * normal("v"), obs=1)


def signs(size: int) -> None:
    with numpyro.plate("rows", size):
        x, e = numpyro.sample("x", dist.Normal(0, 2)), numpyro.sample("e", dist.Normal())
        constraint("c", x**2 + 0.2 * e, obs=np.full(size, 4.0))
        numpyro.sample("y", dist.Normal(x, 1), obs=2.0)


def tied_signs() -> None:
    x = normal("x", 10, loc=0.3)
    constraint("y", x**2, obs=np.full(10, 1.5), noise=0.2)
    inequality("total", x.sum(), lower=-20)


def ages(is_observed: bool) -> None:
    t = numpyro.sample("t", dist.Uniform(0, 60).expand([8]))
    inequality("order", jnp.diff(t), lower=0)
    if is_observed:
        numpyro.sample("y", dist.Normal(t + 3 * jnp.sin(t), 0.3), obs=DATES)
    else:
        constraint("y", t + 3 * jnp.sin(t), obs=DATES, noise=0.3)


def mixed_signs() -> None:
    """Its 256 modes are no product of groups, since every row has every latent."""
    constraint("y", (TURN @ normal("x", 8, loc=0.3)) ** 2, obs=np.full(8, 1.5), noise=0.1)


def exact_ages(is_read: Any = True) -> tuple[np.ndarray, float]:
    """The means and the log evidence, by sums forwards and backwards along the order."""
    step = 0.0005
    t = np.arange(step / 2, 60, step)
    likelihoods = stats.norm.pdf(t + 3 * np.sin(t), DATES[:, None], 0.3)
    own = np.where(np.reshape(is_read, (-1, 1)), likelihoods, 1) * step / 60
    before, after = np.ones_like(own), np.ones_like(own)
    for i in range(1, len(own)):
        last, following = own[i - 1] * before[i - 1], own[-i] * after[-i]
        before[i] = last.cumsum() - last / 2
        after[-i - 1] = following[::-1].cumsum()[::-1] - following / 2
    joint = before * own * after
    return joint @ t / joint.sum(axis=1), np.log(joint[0].sum())


def signs_case(size: int) -> Case:
    _, mean, log_evidence = squared(stats.norm.pdf(GRID, 0, 2) * stats.norm.pdf(2, GRID), 4, 0.2)
    # One wrong sign, were it in every draw, would be off by thousands of errors.
    return Case(partial(signs, size), lambda d: d["x"].mean(axis=-1), mean, size * log_evidence)


def mixed_case() -> Case:
    """The turned latents are independent."""
    each = [squared(stats.norm.pdf(GRID, 0.3 * row.sum()), 1.5, 0.1) for row in TURN]
    _, means, log_evidences = np.transpose(each)
    return Case(mixed_signs, lambda draws: draws["x"], TURN.T @ means, log_evidences.sum())


def _one_sign(model: Callable, loc: float, noise: float) -> Case:
    share, _, log_evidence = squared(stats.norm.pdf(GRID, loc), 1, noise)
    return Case(model, lambda draws: draws["u"] > 0, share, log_evidence)


_, _TIED_MEAN, _TIED_EVIDENCE = squared(stats.norm.pdf(GRID, 0.3), 1.5, 0.2)
CASES = {
    "wide followers": _one_sign(wide_followers, 0, 0.1),
    "skewed followers": _one_sign(skewed_followers, 0, 0.02),
    "20 signs": signs_case(20),
    "tied signs": Case(tied_signs, lambda draws: draws["x"], _TIED_MEAN, 10 * _TIED_EVIDENCE),
    "ages": Case(partial(ages, False), lambda draws: draws["t"], *exact_ages()),
    "observed ages": Case(partial(ages, True), lambda draws: draws["t"], *exact_ages()),
    "chosen start": _one_sign(tilted_sign, 0.5, 0.02)._replace(init_strategy=init_to_median),
    "200 signs": signs_case(200),
}
