"""CoCoS as a block of NumPyro's `Gibbs`, beside discrete latents."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy import stats
from support import assert_mean, chains_of, draws_of, normal, with_bar

from numpyro_coarea import CoCoS, ConstraintError, constraint, inequality

pytest.importorskip("numpyro.infer.gibbs", reason="NumPyro has Gibbs from 0.22")
Gibbs, DiscreteGibbs = numpyro.infer.Gibbs, numpyro.infer.DiscreteGibbs


def gibbs(model, *args, others=(), chains=1, method="sequential", draws=6000, **options):
    blocks = [(DiscreteGibbs(model), ["k"]), (CoCoS(model, **options), None), *others]
    mcmc = chains_of(Gibbs(blocks), draws=draws, chains=chains, chain_method=method)
    mcmc.run(jax.random.key(0), *args)
    return draws_of(mcmc)


def coin():
    return numpyro.sample("k", dist.Bernoulli(0.3))


def shifted():
    constraint("sum", normal("x", 2, loc=jnp.array([2.0, 0.0]) * coin()).sum(), obs=2.0)


def test_a_discrete_latent_in_the_prior():
    draws = gibbs(shifted)
    assert_mean(draws["k"], 0.538, error=5e-4, unlike=0.3)
    np.testing.assert_allclose(draws["x"].sum(-1), 2, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_several_chains_in_either_order_of_the_blocks(method):
    blocks = Gibbs([(CoCoS(shifted), ["x"]), (DiscreteGibbs(shifted), ["k"])])
    mcmc = chains_of(blocks, draws=3000, chains=2, chain_method=method)
    mcmc.run(jax.random.key(0))
    assert_mean(draws_of(mcmc)["k"], 0.538, error=5e-4, unlike=0.3)


@pytest.mark.slow
def test_a_discrete_latent_in_a_noisy_row_and_in_a_bound():
    def model():
        k, x, scale = coin(), normal("x"), numpyro.sample("scale", dist.LogNormal())
        constraint("curve", normal("y") * jnp.exp(x), obs=1.0)
        constraint("reading", x + k, obs=1.0, noise=0.7)
        inequality("floor", x, lower=-k / 2)
        numpyro.deterministic("twice", 2 * scale)

    x, k = np.linspace(-1, 6, 14_001), np.array([[0], [1]])
    density = stats.norm.pdf(x) * stats.norm.pdf(1, 0, np.exp(x)) * stats.norm.pdf(x + k, 1, 0.7)
    density *= (x > -k / 2) * np.where(k, 0.3, 0.7)
    density /= density.sum()
    draws = gibbs(model, others=[(NUTS(model), ["scale"])], draws=12_000)
    assert_mean(draws["k"], density[1].sum(), unlike=0.3)
    assert_mean(draws["x"], (density * x).sum())
    assert_mean(np.log(draws["twice"] / 2), 0)


@pytest.mark.slow
def test_labels_that_choose_which_latent_a_row_reads():
    """The Jacobian's pattern changes with the labels, so it cannot be kept."""

    def model():
        k = numpyro.sample("k", dist.Bernoulli(0.5).expand([24]))
        x = normal("x", 24, 2)
        constraint("reading", x[np.arange(24), k], obs=1.0, noise=1.0)

    assert_mean(gibbs(model, draws=1500)["x"].mean(axis=2), 0.25)


def in_a_hard_row():
    constraint("sum", normal("x", 2).sum() + coin(), obs=2.0)


def in_a_support():
    constraint("sum", numpyro.sample("x", dist.Uniform(0, 1 + coin()).expand([2])).sum(), obs=1.0)


@pytest.mark.parametrize(
    ("model", "part"),
    [(in_a_hard_row, "the hard site 'sum'"), (in_a_support, "the support of 'x'")],
)
def test_another_block_may_not_move_the_surface(model, part):
    with pytest.raises(ConstraintError, match=f"'k' belongs to another block.*enters {part}"):
        gibbs(model)


def test_nuts_in_place_of_cocos_is_still_refused():
    blocks = Gibbs([(DiscreteGibbs(shifted), ["k"]), (NUTS(shifted), None)])
    with pytest.raises(ConstraintError, match="'sum' is a hard constraint"):
        chains_of(blocks).run(jax.random.key(0))


def test_a_bound_that_another_block_switches_off_by_a_tie_is_refused():
    def model():
        inequality("if on", numpyro.sample("k", dist.Bernoulli(0.9)) * normal("x"), lower=0)

    with pytest.raises(ConstraintError, match="Site 'if on' equals its bound exactly"):
        gibbs(model)


@pytest.mark.slow
def test_data_that_are_changed_in_place_are_noticed():
    def model(y):
        constraint("sum", normal("x", 2, loc=coin()).sum(), obs=y[0])

    blocks = Gibbs([(CoCoS(model), ["x"]), (DiscreteGibbs(model), ["k"])])
    mcmc, y = with_bar(blocks, draws=20, warmup=20), np.zeros(1)
    for y[0] in (2, 5):
        mcmc.run(jax.random.key(0), y)
        np.testing.assert_allclose(draws_of(mcmc)["x"].sum(-1), y[0], atol=1e-8)
