"""CoCoS as a block of NumPyro's `Gibbs`, beside discrete latents."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy import stats
from support import assert_mean, chains_of, draws_of, normal, slow_but, with_bar

from numpyro_coarea import CoCoS, CoCoSMC, ConstraintError, constraint, diagnose, inequality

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


def with_switches(model, names, is_first=True, seed=0, init_params=None, **options):
    blocks = [(CoCoS(model), None), (DiscreteGibbs(model), names)]
    mcmc = chains_of(Gibbs(blocks[:: 1 if is_first else -1]), warmup=300, draws=3000, **options)
    mcmc.run(jax.random.key(seed), init_params=init_params)
    return mcmc


def one_of_two(noise=0.01):
    j = numpyro.sample("j", dist.Bernoulli(logits=normal("x")))
    constraint("c", j + numpyro.sample("k", dist.Bernoulli(0.5)), obs=1.0, noise=noise)


def made_up_for():
    constraint("c", normal("x") + coin(), obs=0.5, noise=0.01)


def two_windows():
    inequality("c", normal("x", scale=2.0) + 2 * coin(), 0.9, 1.1)


def either_sign():
    inequality("c", (2 * coin() - 1) * normal("x"), lower=0.5)


def a_subset_sum():
    k = numpyro.sample("k", dist.Bernoulli(0.5).expand([8]))
    constraint("c", k @ np.arange(3.0, 11) + 1e-3 * normal("x"), obs=24.0, noise=0.05)


def magnetised():
    """Every spin takes both values, but their sum cannot pass through zero."""
    spins = 2 * numpyro.sample("k", dist.Bernoulli(0.5).expand([6])) - 1
    inequality("c", (spins.sum() + 0.1 * normal("x")) ** 2, lower=1)


def among_determined_labels():
    labels = numpyro.sample("k", dist.Bernoulli(0.5).expand([40]))
    constraint("labels", 10.0 * labels, obs=10.0 * (np.arange(40) % 2), noise=0.5)
    constraint("c", normal("x") + numpyro.sample("j", dist.Bernoulli(0.5)), obs=0.5, noise=0.01)


TRAPS = one_of_two, made_up_for, two_windows, either_sign, a_subset_sum, magnetised


@pytest.mark.parametrize("model", slow_but([0], [*TRAPS, among_determined_labels]))
def test_discrete_latents_that_no_single_change_can_move_are_refused(model):
    names = ["j", "k"] if model in (one_of_two, among_determined_labels) else ["k"]
    with pytest.raises(ConstraintError, match=r"'[jk]'.* is a discrete latent that Gibbs cannot"):
        with_switches(model, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "sites", "exact"),
    [
        (one_of_two, [{"j": 1, "k": 0}, {"j": 0, "k": 1}], 0.5),
        (in_a_hard_row, [{"k": 1}, {"k": 0}], 1 / (1 + 7 / 3 * np.exp(-3 / 4))),
    ],
)
def test_the_advice_to_weigh_the_values_by_their_evidence(model, sites, exact):
    runs = [CoCoSMC(numpyro.handlers.condition(model, each), progress_bar=False) for each in sites]
    for smc in runs:
        smc.run(jax.random.key(0))
    odds, error = runs[0].log_evidence - runs[1].log_evidence, max(s.log_evidence_se for s in runs)
    assert odds == pytest.approx(np.log(exact / (1 - exact)), abs=4 * 2**0.5 * error)


def needs_switches(count=1):
    k = numpyro.sample("k", dist.Bernoulli(0.05).expand([count]))
    inequality("c", numpyro.sample("x", dist.Uniform()) + 2 * k.sum(), lower=2 * count + 0.5)


@pytest.mark.parametrize(
    ("count", "is_first", "chains"), slow_but([0], [(1, True, 1), (6, False, 1), (2, True, 2)])
)
def test_the_search_for_a_start_moves_the_discrete_latents(count, is_first, chains):
    model = partial(needs_switches, count)
    mcmc = with_switches(model, ["k"], is_first, chains=chains, chain_method="parallel")
    assert np.all(draws_of(mcmc)["k"] == 1)
    assert_mean(draws_of(mcmc)["x"], 0.75)
    assert (report := diagnose(mcmc)).ok, report
    assert report.sites["c"].margin > 0


@pytest.mark.slow
def test_readings_that_determine_their_labels_are_no_trap():
    def model():
        k, means = numpyro.sample("k", dist.Bernoulli(0.5).expand([40])), np.array([-5.0, 5.0])
        constraint("c", (means + normal("x", 2) / 4)[k], obs=np.repeat(means, 20), noise=0.25)

    mcmc = with_switches(model, ["k"])
    assert np.all(draws_of(mcmc)["k"] == np.repeat([0, 1], 20))
    assert_mean(draws_of(mcmc)["x"] ** 2, 1 / 21)


@pytest.mark.slow
def test_a_bound_that_another_block_moves_to_a_huge_number():
    def model():
        inequality(
            "c", normal("x"), jnp.where(numpyro.sample("k", dist.Bernoulli(0.9)), 0, -1e20), 1
        )

    mcmc = with_switches(model, ["k"])
    assert_mean(draws_of(mcmc)["k"], 0.785, unlike=0.9)
    assert (report := diagnose(mcmc)).ok, report


def test_values_that_discrete_gibbs_would_leave_out_are_refused():
    def model():
        constraint("c", normal("x") + numpyro.sample("k", dist.DiscreteUniform(1, 3)), 3.0, noise=1)

    with pytest.raises(ConstraintError, match="values of 'k' do not begin at 0"):
        with_switches(model, ["k"])


def test_traps_cannot_be_sought_under_an_outer_jit():
    def model(y):
        constraint("c", normal("x") + coin(), obs=y, noise=1.0)

    blocks = Gibbs([(CoCoS(model), ["x"]), (DiscreteGibbs(model), ["k"])])
    with pytest.raises(ConstraintError, match=r"\['k'\] enter rows.*outer `jit`"):
        jax.jit(lambda y: blocks.init(jax.random.key(0), 10, None, (y,), {}).z)(1.0)


@pytest.mark.slow
def test_diagnose_finds_a_discrete_latent_that_its_prior_traps():
    def model():
        x = normal("x", 2, loc=jnp.array([10.0, -10.0]) * coin())
        constraint("sum", x.sum(), obs=0.0)

    assert [each.kind for each in diagnose(with_switches(model, ["k"])).findings] == ["discrete"]


@pytest.mark.slow
def test_diagnose_finds_another_block_that_a_precise_row_holds_back():
    def model():
        constraint("c", normal("x") + normal("y"), obs=1.0, noise=1e-3)

    mcmc = chains_of(Gibbs([(CoCoS(model), ["x"]), (NUTS(model), ["y"])]), draws=500, warmup=100)
    mcmc.run(jax.random.key(0))
    assert "ess" in [each.kind for each in diagnose(mcmc).findings]
