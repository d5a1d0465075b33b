"""No verdict and no law depends on the units of a latent or of a row."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import assert_mean, draws_of, run, slow_but, start

from numpyro_coarea import ConstraintError, constraint, diagnose, inequality

pytestmark = pytest.mark.filterwarnings("ignore:Dropping the redundant rows")


def latents(units, kind="normal", size=3):
    """As multiples of their units."""
    units = units[:size]
    priors = {
        "normal": lambda: dist.Normal(0, units),
        "positive": lambda: dist.Exponential(1 / units),
        "flat": lambda: dist.ImproperUniform(dist.constraints.real, (size,), ()),
    }
    return numpyro.deterministic("x", numpyro.sample("raw", priors[kind]().to_event()) / units)


def rows(units, *values, obs=0.0, noise=None):
    units = units[: len(values)]
    constraint("c", units * jnp.stack(values), units * np.array(obs), noise=noise and noise * units)


def plane(u, r):
    x = latents(u)
    rows(r, x.sum(), x[1] - x[2], obs=[3, 0])


def curve(u, r):
    x = latents(u, size=2)
    rows(r, x[1] * jnp.exp(x[0]), obs=1)


def precise_curve(u, r):
    x = latents(u, size=2)
    rows(r, x[1] * jnp.exp(x[0]), obs=1, noise=1e-5)


def parabola(u, r):
    x = latents(u, size=2)
    rows(r, x[1] - x[0] ** 2)


def sphere(u, r):
    x = latents(u)
    rows(r, (x + jnp.array([1, 0, 0])) @ (x + jnp.array([1, 0, 0])), obs=1)


def repeated(u, r):
    x = latents(u)
    rows(r, x[0] - x[1], x[1] - x[2], x[2] - x[0], obs=[1, 0, -1])


def angle(u, r):
    x = latents(u, size=2)
    rows(r, jnp.sin(x.sum() / 4), jnp.cos(x.sum() / 4), obs=[np.sin(0.25), np.cos(0.25)])


def shares(u, r):
    x = latents(u, "positive")
    rows(r, jnp.log(x.sum()))


def flat_state(u, r):
    x, state = latents(u, size=1), dist.ImproperUniform(dist.constraints.real, (), (2,))
    state = numpyro.sample("state", state) / u[1:]
    rows(r, jnp.exp(x[0]) * state[0] - 1, state[1] - jnp.sinh(state[0] / 9))


def flat_circle(u, r):
    x = latents(u, "flat", 2) - jnp.array([3, 0])
    rows(r, x @ x, obs=1)


def flat_cubic(u, r):
    x = latents(u, "flat", 2)
    numpyro.sample("reading", dist.Normal(x[1]), obs=1.0)
    rows(r, x[0] - x[1] ** 3)


def bounded(u, r):
    x = latents(u)
    rows(r, x[1] - jnp.sinh(x[2]))
    inequality("b", r[1] * jnp.tanh(x[0]), r[1] * np.tanh(0.5), r[1] * np.tanh(1.5))


def tilted_parabola():
    x = np.linspace(-5, 5, 2001)
    return np.average(x**2, weights=np.exp(-(x**2) / 2 - x**4 / 2))


# Each with a function of the latents, and its mean.
LAWS = {
    plane: (lambda x: (x[..., 0] - 1) ** 2, 2 / 3),
    curve: (lambda x: x[..., 0], 0.2014),
    flat_state: (lambda x: x[..., 0], -1),
    precise_curve: (lambda x: x[..., 0], 0.2014),
    parabola: (lambda x: x[..., 1], tilted_parabola()),
    sphere: (lambda x: x[..., 0], 1 / np.tanh(1) - 2),
    repeated: (lambda x: (x[..., 0] - 2 / 3) ** 2, 1 / 3),
    angle: (lambda x: (x[..., 0] - 0.5) ** 2, 0.5),
    shares: (lambda x: x[..., 0] ** 2, 1 / 6),
    flat_circle: (lambda x: x[..., 1] ** 2, 0.5),
    flat_cubic: (lambda x: x[..., 1], 1),
    bounded: (lambda x: x[..., 0], stats.truncnorm(0.5, 1.5).mean()),
}


def units(seed):
    """Of the latents and of the rows. The first two seeds are the extremes."""
    powers = np.random.default_rng(seed).uniform(-12, 12, (2, 3))
    extremes = [[[12, 12, 12], [-12, 0, 12]], [[-12, -12, -12], [12, 0, -12]]]
    return 10.0 ** np.array([*extremes, powers][min(seed, 2)])


@pytest.mark.parametrize("model", slow_but([1], LAWS), ids=lambda model: model.__name__)
def test_the_same_law(model):
    statistic, mean = LAWS[model]
    # Charts take most of the compiling, and are fitted in scaled coordinates like all else.
    proposal = "auto" if model in (curve, flat_state) else "nuts"
    for seed in range(4):
        mcmc = run(model, *units(seed), warmup=300, draws=3000, proposal=proposal)
        assert_mean(statistic(draws_of(mcmc)["x"]), mean, error=1e-4)
        assert (report := diagnose(mcmc, scout=False)).ok, (seed, report)


REFUSALS = {
    "are contradictory": lambda x: [x[0] + x[1] - 1, x[1] - x[2], x[0] + x[2] - 1.001],
    "gradient vanishes": lambda x: [(x.sum() - 1) ** 2],
    "does not pass through": lambda x: [x[0], abs(x[1] - 1)],
    "no feasible point": lambda x: [x[0], x @ x + 1],
    "depends on no latent site": lambda x: [x.sum(), jnp.ones(())],
    "nothing for a chain to explore": lambda x: [x[0] - 1, x[0] + x[1], jnp.sinh(x[2]) - 1],
    "rank deficient": lambda x: [x[0], x[0] * jnp.exp(x[1])],
}


@pytest.mark.parametrize("cause", slow_but([0], REFUSALS))
def test_the_same_refusal(cause):
    for seed in range(6):
        with pytest.raises(ConstraintError, match=cause):
            start(lambda u, r: rows(r, *REFUSALS[cause](latents(u))), *units(seed))


@pytest.mark.slow
def test_a_large_site_whose_entries_have_units_of_their_own():
    def model(units):
        raw = numpyro.sample("raw", dist.ImproperUniform(dist.constraints.real, (), (40,)))
        numpyro.sample("readings", dist.Normal(raw, units), obs=np.zeros(40))
        constraint("c", numpyro.deterministic("x", raw / units).sum(), obs=20.0)

    x = draws_of(run(model, np.logspace(-12, 12, 40), warmup=300, draws=3000))["x"]
    assert_mean((x - 0.5) ** 2, 39 / 40)
