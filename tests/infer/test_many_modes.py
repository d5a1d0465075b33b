"""Posteriors with very many modes are right under the defaults, or are flagged.

`python -m benchmarks.modes` runs the cases at full length, on twenty seeds.
"""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import init_to_value
from scipy import stats
from support import assert_mean, draws_of, driven, normal, run, with_bar

from benchmarks.modes import cases
from benchmarks.modes.cases import CASES, DATES, GRID, Case, squared
from examples import sediment_core
from numpyro_coarea import (
    CoCoS,
    ConstraintError,
    constraint,
    diagnose,
    diagnostics,
    inequality,
    load,
    save,
)
from numpyro_coarea.diagnostics.comparison import by_groups
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.search.basins import weighed
from numpyro_coarea.infer.search.starts import StartSearch
from numpyro_coarea.manifold.roots.trials import tried
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.terms import Roles


def sampled(case, draws=1000, **options):
    mcmc = run(case.model, draws=draws, warmup=200, init_strategy=case.init_strategy, **options)
    assert_mean(case.statistic(draws_of(mcmc)), case.exact)
    return mcmc


def assert_evidence(mcmc, exact):
    found = diagnostics.evidence(mcmc, num_proposals=2048)  # which refuses a run with a finding
    assert found.standard_error < 0.08
    assert found.log_evidence == pytest.approx(exact, abs=4 * found.standard_error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide followers", "skewed followers", "observed ages"])
def test_one_default_chain_is_right_and_so_is_its_evidence(name):
    assert_evidence(sampled(CASES[name]), CASES[name].log_evidence)


def test_a_chosen_start_leaves_the_search_on():
    report = diagnose(sampled(CASES["chosen start"]))
    assert report.ok
    assert report.is_scouted
    assert "a Gibbs step among the roots of 1 group" in str(report).replace("\n", " ")


@pytest.mark.slow
def test_twenty_signs_and_each_reading_given_the_others(tmp_path):
    """A wrong sign is all but absent from the draws, and is half of a loose reading's score."""
    case = CASES["20 signs"]
    mcmc = sampled(case)
    assert_evidence(mcmc, case.log_evidence)
    found, whole = diagnostics.leave_one_out(mcmc, num_proposals=2048), case.log_evidence / 20
    exact = {
        "c": whole - stats.norm.logpdf(2, 0, 5**0.5),
        "y": whole - squared(stats.norm.pdf(GRID, 0, 2), 4, 0.2)[2],
    }
    assert found.standard_error < 0.3
    assert found.elpd == pytest.approx(20 * sum(exact.values()), abs=4 * found.standard_error)
    for name, value in exact.items():
        np.testing.assert_allclose(
            found.pointwise[name], value, atol=4 * found.standard_error / 20**0.5
        )

    save(mcmc, tmp_path / "run.npz")
    assert diagnose(load(tmp_path / "run.npz", case.model), scout=False).moves.num_groups == 20


@pytest.mark.slow
def test_signs_that_an_inequality_ties(monkeypatch):
    case = CASES["tied signs"]
    mcmc = sampled(case)
    assert_evidence(mcmc, case.log_evidence)
    found = diagnostics.leave_one_out(mcmc, num_proposals=2048)
    assert found.elpd == pytest.approx(case.log_evidence, abs=4 * found.standard_error)

    def with_one_start(*arguments):
        found = tried(*arguments)
        return found._replace(groups=replace(found.groups, num_known=1))

    monkeypatch.setattr(by_groups, "tried", with_one_start)  # so that the draws must add theirs
    assert_evidence(mcmc, case.log_evidence)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_sediment_core(tmp_path):
    mcmc, years = sediment_core.main(tmp_path, 1500), np.linspace(2000, 3200, 48_001)
    assert_mean(
        draws_of(mcmc)["age"], np.trapezoid(sediment_core.exact_densities(years) * years, years)
    )
    assert (tmp_path / "sediment_core.png").exists()


def ordered_support():
    t = numpyro.sample("t", dist.ImproperUniform(dist.constraints.ordered_vector, (), (8,)))
    inequality("span", t[np.array([0, -1])], lower=0, upper=60)
    constraint("y", t + 3 * jnp.sin(t), obs=DATES, noise=0.3)


def hyperbolas():
    """Holding y would leave one x, so the fresh coordinates must cross."""
    constraint("c", normal("x", 6, loc=0.4) * normal("y", 6), obs=np.ones(6))


def beacons():
    """Two ranges to each of six places, with a shared offset that is held."""
    places, offset = normal("p", 6, 2, loc=np.array([0, 0.3])), normal("offset", scale=1e-3)
    ranges = jnp.linalg.norm(places[:, None] - np.array([[-1, 0], [1, 0]]), axis=-1)
    constraint("c", ranges + offset, obs=np.full((6, 2), 1.6))


def agreeing_signs():
    """No derivative shows the tie."""
    x = normal("x", 6, loc=0.1)
    constraint("c", x**2 + 0.01 * normal("e", 6), obs=np.ones(6))
    numpyro.factor("agreement", jnp.sum(x[1:] * x[:-1] > 0))


def read_followers():
    with numpyro.plate("groups", 5):
        u, v = numpyro.sample("u", dist.Normal()), numpyro.sample("v", dist.Normal())
        constraint("c", u**2 + 0.01 * v, obs=np.ones(5))
        with numpyro.plate("followers", 12):
            b = numpyro.sample("b", dist.Normal(0, jnp.exp(u)))
        numpyro.sample("y", dist.Normal(b[0], 3), obs=2.0)


def locked_signs():
    """No sign can turn alone, so charts must join the two modes that have mass."""
    x = normal("x", 5, loc=0.05)
    constraint("c", x**2 + 0.01 * normal("e", 5), obs=np.ones(5))
    numpyro.sample("gaps", dist.Normal(jnp.diff(x), 0.3), obs=np.zeros(4))


def two_peaked_priors():
    """One is in no row, one is in a row with a single root, and no data depend on the third."""
    peaks = dist.Normal(np.array([-3.0, 3]), 0.3)
    prior = dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), peaks).expand([4])
    x, y, z = (numpyro.sample(name, prior) for name in "xyz")
    numpyro.deterministic("all", jnp.concatenate([x, y, z]))
    numpyro.sample("loose", dist.Normal(x, 30), obs=0.0)
    constraint("c", y + normal("e", 4, scale=30), obs=np.zeros(4))


_X = GRID[GRID != 0] * 2
_HYPERBOLA = stats.norm.pdf(_X, 0.4) * stats.norm.pdf(1 / _X) / np.abs(_X)
_SIGNS = np.array(list(itertools.product([-1, 1], repeat=6)))
_AGREE = _SIGNS[:, 1:] == _SIGNS[:, :-1]
_ISING = np.exp(0.1 * _SIGNS.sum(axis=1) + _AGREE.sum(axis=1))
_READ = stats.norm.pdf(2, 0, np.hypot(3, np.exp([-1, 1])))
KINDS = {
    "ordered support": CASES["ages"]._replace(model=ordered_support),
    "hyperbolas": Case(hyperbolas, lambda d: d["x"], np.average(_X, weights=_HYPERBOLA), np.nan),
    "beacons": Case(
        beacons, lambda d: d["p"][..., 1] > 0, 1 / (1 + np.exp(-0.6 * 1.56**0.5)), np.nan
    ),
    "agreeing signs": Case(
        agreeing_signs,
        lambda d: d["x"][..., 1:] * d["x"][..., :-1] > 0,
        np.average(_AGREE, 0, _ISING),
        np.nan,
    ),
    "read followers": Case(read_followers, lambda d: d["u"] > 0, _READ[1] / _READ.sum(), np.nan),
    "two-peaked priors": Case(two_peaked_priors, lambda d: d["all"] > 0, 0.7, np.nan),
    "locked signs": Case(locked_signs, lambda d: d["x"] > 0, 1 / (1 + np.exp(-0.5)), np.nan),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_groups_of_other_kinds(name):
    assert sampled(KINDS[name]).last_state.plan.among_roots


@pytest.mark.slow
def test_single_precision():
    case = CASES["20 signs"]
    with jax.enable_x64(False):
        assert_evidence(sampled(case), case.log_evidence)


@pytest.mark.slow
def test_attempts_that_stall_among_many_wiggles_reach_the_surface_another_way():
    def model():
        t = numpyro.sample("t", dist.Uniform(0, 300).expand([40]))
        inequality("order", jnp.diff(t), lower=0)
        constraint("y", t + 3 * jnp.sin(t), obs=4 + 7.0 * np.arange(40), noise=0.3)

    prepared = prepare(Request(BoundModel.of(model).as_sampled()))
    assert np.isfinite(prepared.search.attempts(prepared.surface, 0).potential).sum() > 4


@pytest.mark.slow
def test_a_search_that_has_not_finished_says_so_and_gives_no_evidence():
    mcmc = run(cases.mixed_signs, draws=500, warmup=200)
    (finding,) = diagnose(mcmc).findings
    assert "search for modes has not finished" in finding.message
    assert "CoCoSMC" in finding.next_step
    with pytest.raises(ConstraintError, match="has not finished"):
        diagnostics.evidence(mcmc)


@pytest.mark.slow
def test_local_moves_alone_on_a_product_are_flagged_and_give_no_evidence():
    mcmc = run(cases.signs, 20, draws=300, warmup=150, proposal="nuts")
    assert "proposal='auto'" in diagnose(mcmc).findings[0].next_step
    with pytest.raises(ConstraintError, match="finds more modes"):
        diagnostics.evidence(mcmc)


@pytest.mark.slow
def test_no_basin_is_discarded_for_its_laplace_estimate():
    """Those of the two signs differ by 36 nats, and their masses not at all."""
    basins = prepare(Request(BoundModel.of(cases.skewed_followers).as_sampled())).mode_search.basins
    basins = sorted(basins, key=lambda basin: -basin.num_met)[:2]
    assert sorted(np.sign(basin.bottom.position[600]) for basin in basins) == [-1, 1]
    assert weighed(basins).shortfalls.max() == 0


@pytest.mark.slow
def test_a_basin_with_the_higher_peak_and_no_mass_is_discarded():
    def model():
        u = normal("u", loc=15)
        constraint("c", u**2 + 0.02 * normal("v"), obs=1)
        numpyro.sample("g", dist.LogNormal(0, jnp.exp(u)).expand([60]))

    basins = prepare(Request(BoundModel.of(model).as_sampled())).mode_search.basins
    light, heavy = sorted(basins, key=lambda basin: basin.bottom.position[60])
    assert light.bottom.potential < heavy.bottom.potential - 50
    weights = weighed([light, heavy])
    assert np.log(weights.shares[0]) == pytest.approx(-30, abs=2)
    assert weights.shortfalls[0] > 20


def test_diagnose_searches_with_keys_of_its_own_and_says_whether_it_did(monkeypatch):
    keys, attempts = [], StartSearch.attempts

    def noting(self, *arguments, **options):
        keys.append(tuple(options.get("key", (0, 0))))
        return attempts(self, *arguments, **options)

    monkeypatch.setattr(StartSearch, "attempts", noting)
    kernel = CoCoS(cases.tilted_sign)
    runs = [driven(kernel, jax.random.key(seed), draws=1000, warmup=200) for seed in range(2)]
    assert not diagnose(runs[0], scout=False).is_scouted
    assert set(keys) == {(0, 0)}
    assert all(diagnose(mcmc).is_scouted for mcmc in runs)
    assert len(set(keys)) == 3


@pytest.mark.slow
def test_a_start_that_was_chosen_for_a_loop_is_not_searched_from_unless_asked(monkeypatch):
    def model():
        _, square = jax.lax.while_loop(
            lambda c: c[0] < 1, lambda c: (1, c[1] ** 2), (0, normal("u"))
        )
        constraint("c", square + 0.02 * normal("v"), obs=1)

    start = init_to_value(values={"u": 1.0, "v": 0.0})
    with monkeypatch.context() as patch:
        patch.setattr(StartSearch, "attempts", lambda *_, **__: pytest.fail("it searched"))
        report = diagnose(mcmc := run(model, draws=400, warmup=100, init_strategy=start))
    assert not report.is_scouted
    assert "scout=True" in str(report)
    assert [finding.kind for finding in diagnose(mcmc, scout=True).findings] == ["branches"]


@pytest.mark.slow
def test_traced_arguments_get_the_roots_of_their_own_data():
    def model(level):
        constraint("c", normal("x", 5, loc=0.3) ** 2, obs=level, noise=0.1)

    mcmc = with_bar(CoCoS(model), draws=600, chains=2, jit_model_args=True)
    for level in (1.0, 4.0):
        mcmc.run(jax.random.key(0), jnp.full(5, level))
        assert_mean(draws_of(mcmc)["x"] > 0, squared(stats.norm.pdf(GRID, 0.3), level, 0.1)[0])


class Shifted(dist.Distribution):
    """Its parameter is no leaf of its tree."""

    support = dist.constraints.real

    def __init__(self, shift):
        self.shift = shift
        super().__init__()

    def log_prob(self, value):
        return -((value - self.shift) ** 2)


def every_kind_of_site():
    a = numpyro.sample("a", dist.Gamma(2.0).expand([3]))
    with handlers.scale(scale=3):
        scaled = numpyro.sample("scaled", dist.Exponential())
    with handlers.mask(mask=np.array([True, False, True])):
        masked = numpyro.sample("masked", dist.HalfNormal().expand([3]))
        constraint("noisy", a**2, obs=np.array([1, np.nan, 2]), noise=scaled)
    shares = numpyro.sample("shares", dist.Dirichlet(a))
    follower = numpyro.sample("follower", dist.LogNormal(a, 1))
    numpyro.sample("unread", dist.Normal(normal("parent", loc=a[0])))
    numpyro.sample("custom", Shifted(normal("shift")), obs=1.0)
    numpyro.sample("wide", dist.Normal(follower), obs=np.ones((2, 1)))
    inequality("bound", masked + shares, upper=50)
    constraint("hard", a.sum(), obs=3)


def test_the_terms_add_up_to_the_density_that_is_sampled():
    model = BoundModel.of(every_kind_of_site).as_sampled()
    table = SiteTable.of(trace := model.first_trace())
    roles, whole = Roles.of(model, table, trace), trace_program(model, table).whole
    assert (set(roles.unread), roles.followers, roles.by_value) == (
        {"unread", "parent"},
        ("follower",),
        (),
    )
    terms = roles.terms(model).terms_fn
    for latents in np.random.default_rng(0).normal(size=(2, table.num_latents)):
        rows, at = whole(latents, np.zeros(table.num_lifted)), table.unflatten(latents)
        noise = np.where(table.is_slack, 1, rows.noise)
        eta = np.where(table.is_slack, 0, -rows.residual[1:] / noise)
        unread = stats.norm.logpdf([at["unread"] - at["parent"], at["parent"] - np.exp(at["a"][0])])
        expected = -whole(latents, eta).potential - np.log(noise).sum() - unread.sum()
        assert terms(latents).sum() == pytest.approx(expected)
