"""CoCoS behaves under `MCMC` as NUTS does."""

import pickle
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import init_to_value
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    curve,
    draws_of,
    normal,
    plane,
    run,
    slow_but,
    start,
    with_bar,
)

from numpyro_coarea import CoCoS, ConstraintError, ConstraintWarning, constraint, diagnose
from numpyro_coarea.infer.search import chain_starts
from numpyro_coarea.manifold.adaptation import Adaptation, Schedule
from numpyro_coarea.manifold.transitions import Info

KEY = jax.random.key(0)


def assert_on_plane(mcmc, total):
    x = draws_of(mcmc)["x"]
    np.testing.assert_allclose(x.sum(axis=-1), total, atol=1e-8)
    assert_moments(x, total / 3, np.sqrt(2 / 3))


@pytest.mark.parametrize(
    "method", slow_but([1], ["sequential", "vectorized", "parallel", jax.vmap])
)
def test_chain_methods(method):
    mcmc = chains_of(CoCoS(curve), chains=2, draws=2000, chain_method=method)
    mcmc.run(jax.random.PRNGKey(0))
    x = draws_of(mcmc)["x"]
    assert x.shape == (2, 2000)
    assert not np.array_equal(x[0], x[1])
    assert_mean(x, 0.2014, unlike=0.5063)
    assert diagnose(mcmc).ok


def test_parallel_chains_are_refused_by_name():
    mcmc = chains_of(CoCoS(plane), chains=2, chain_method="parallel")
    with pytest.raises(ConstraintError, match="'total': `obs` holds nan"):
        mcmc.run(KEY, np.nan)


@pytest.mark.slow
def test_many_chains_pool_their_adaptation_and_keep_step():
    mcmc = run(curve, chains=64, draws=200, warmup=150, proposal="hmc")
    fields = mcmc.get_extra_fields(group_by_chain=True)
    assert np.ptp(fields["adapt_state.step_size"]) == 0
    steps = np.asarray(fields["num_steps"])
    assert np.mean(steps == steps.max(axis=0)) > 0.9  # the rest failed on the way
    assert_mean(draws_of(mcmc)["x"], 0.2014, unlike=0.5063)


@pytest.mark.slow
def test_bar_summary_extra_fields_and_thinning(capsys):
    mcmc = with_bar(CoCoS(curve), thinning=4)
    mcmc.run(KEY, extra_fields=("failure", "mean_accept_prob", "adapt_state.inverse_mass_matrix"))
    mcmc.print_summary()
    printed = capsys.readouterr()
    assert "steps of size" in printed.err
    assert "Number of divergences" in printed.out
    fields = mcmc.get_extra_fields()
    assert fields["failure"].shape == (250,)
    assert fields["adapt_state.inverse_mass_matrix"].shape == (250, 2)
    assert mcmc.last_state.failure_counts.sum() == 1000


def test_an_iteration_holds_no_python():
    kernel = CoCoS(curve)
    state = kernel.init(KEY, 10, None, (), {})
    assert "callback" not in str(jax.make_jaxpr(lambda s: kernel.sample(s, (), {}))(state))


def test_warmup_then_run_then_resume_after_pickling():
    mcmc = with_bar(CoCoS(plane))
    mcmc.warmup(KEY, 3.0)
    with pytest.raises(ConstraintError, match="no draws"):
        diagnose(mcmc)
    step_size = mcmc.post_warmup_state.adapt_state.step_size
    mcmc.run(jax.random.key(1), 3.0)
    assert_on_plane(mcmc, 3)

    mcmc = pickle.loads(pickle.dumps(mcmc))
    assert diagnose(mcmc).ok
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.post_warmup_state.rng_key, 3.0)
    assert_on_plane(mcmc, 3)
    assert mcmc.last_state.i == 2150
    assert mcmc.last_state.adapt_state.step_size == step_size


@pytest.mark.slow
def test_no_warmup():
    assert_on_plane(run(plane, warmup=0), 3)


@pytest.mark.parametrize("jit_model_args", slow_but([1], [False, True]))
def test_new_data_on_a_used_object(jit_model_args):
    mcmc = with_bar(CoCoS(plane), jit_model_args=jit_model_args)
    for total in (3.0, -6.0):
        mcmc.run(KEY, jnp.array(total))
        assert_on_plane(mcmc, total)
    mcmc.warmup(KEY, jnp.array(0.0))
    mcmc.run(KEY, jnp.array(30.0))
    assert_on_plane(mcmc, 30)


@pytest.mark.slow
def test_an_array_changed_in_place():
    total, mcmc = np.array(3.0), with_bar(CoCoS(plane))
    mcmc.run(KEY, total)
    total[...] = 9
    mcmc.run(KEY, total)
    assert_on_plane(mcmc, 9)


@pytest.mark.slow
def test_a_change_in_place_is_noticed_if_the_model_may_raise():
    def model(total):
        x = normal("x", 3)
        constraint("total", eqx.error_if(x, jnp.abs(x).max() > 1e3, "too far").sum(), obs=total)

    total, mcmc = np.array(3.0), with_bar(CoCoS(model), draws=20, warmup=0)
    mcmc.run(KEY, total)
    total[...] = 9
    mcmc.run(KEY, total)
    np.testing.assert_allclose(mcmc.get_samples()["x"].sum(axis=1), 9)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Readings:
    """Hashed by identity, so `MCMC` finds its old loop however the contents change."""

    total: float

    def __getitem__(self, _):
        return self.total

    def __setitem__(self, _, total):
        self.total = total


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lambda x: [x], lambda x: {0: x}, Readings])
def test_a_container_changed_in_place(kind):
    data, mcmc = kind(3.0), with_bar(CoCoS(lambda data: plane(data[0])), draws=20, warmup=0)

    def total(data):
        mcmc.run(KEY, data)
        return mcmc.get_samples()["x"].sum(axis=1)

    np.testing.assert_allclose(total(data), 3)
    data[0] = 6.0
    np.testing.assert_allclose(total(data), 6)
    if kind is Readings:
        total(kind(1.0))
        data[0] = 9.0
        np.testing.assert_allclose(total(data), 9)


@pytest.mark.slow
def test_closed_over_data_that_change():
    settings = {"total": 3.0}
    mcmc = with_bar(CoCoS(lambda: plane(settings["total"])))
    mcmc.warmup(KEY)
    settings["total"] = 6.0
    mcmc.run(KEY)
    assert_on_plane(mcmc, 6)


@pytest.mark.slow
def test_a_new_hard_mask_under_jit_model_args():
    def model(mask):
        x = normal("x", 3)
        with numpyro.handlers.mask(mask=mask):
            constraint("c", x[:2], obs=5)

    mcmc = with_bar(CoCoS(model), draws=50, warmup=20, jit_model_args=True)
    for mask in (np.array([True, False]), np.array([False, True])):
        mcmc.run(KEY, mask)
        is_pinned = np.isclose(mcmc.get_samples()["x"][:, :2], 5).all(axis=0)
        np.testing.assert_array_equal(is_pinned, mask)


def test_resuming_with_other_rows_is_refused():
    def model(y):
        constraint("c", normal("x", 4)[: len(y)], obs=y)

    mcmc = chains_of(CoCoS(model), draws=5, warmup=5)
    mcmc.post_warmup_state = start(model, np.zeros(2))
    with pytest.raises(ConstraintError, match=r"other rows.*post_warmup_state"):
        mcmc.run(KEY, np.zeros(3))


@pytest.mark.slow
@pytest.mark.parametrize("closed_over", [False, True])
def test_an_outer_jit(closed_over):
    @jax.jit
    def sample(key, total):
        mcmc = chains_of(CoCoS((lambda _: plane(total)) if closed_over else plane), draws=1000)
        mcmc.run(key, None if closed_over else total)
        return mcmc.get_samples(group_by_chain=True)["x"]

    for total in (3.0, -3.0):
        assert_moments(np.asarray(sample(KEY, total)), total / 3, np.sqrt(2 / 3))
    with pytest.raises(Exception, match=r"'total'.*NaN"):
        jax.block_until_ready(sample(KEY, jnp.nan))


def test_a_chosen_start_is_only_projected():
    chosen = np.array([10.0, -10.0, 0.0])
    by_strategy = start(plane, init_strategy=init_to_value(values={"x": chosen.tolist()}))
    by_params = CoCoS(plane).init(KEY, 10, {"x": chosen}, (), {})
    np.testing.assert_allclose(by_strategy.z["x"], chosen + 1)
    np.testing.assert_allclose(by_params.z["x"], chosen + 1)


def test_chains_start_apart():
    state = CoCoS(plane).init(jax.random.split(KEY, 8), 10, None, (), {})
    np.testing.assert_allclose(state.z["x"].sum(axis=1), 3)
    assert np.all(state.z["x"].std(axis=0) > 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("fails_by", ["NaN", "throwing"])
@pytest.mark.filterwarnings("ignore::numpyro_coarea.ConstraintWarning")
def test_searching_side_by_side_finds_the_same_starts(fails_by, monkeypatch):
    def model():
        x = normal("x", 2)
        if fails_by == "NaN":  # so often that some chains need a second round
            x = jnp.where(x[0] < 2.4, jnp.nan, x)
        else:
            x = eqx.error_if(x, x[0] < -1, "no solution")
        constraint("c", x.sum(), obs=6)

    kernel, keys = CoCoS(model), jax.random.split(KEY, 12)
    alone = kernel.init(keys, 10, None, (), {}).z["x"]
    monkeypatch.setattr(chain_starts, "_min_side_by_side", lambda: 12)
    np.testing.assert_allclose(kernel.init(keys, 10, None, (), {}).z["x"], alone, atol=1e-6)
    assert len(np.unique(alone[:, 0])) == 12


@pytest.mark.slow
def test_a_given_mass_matrix_is_kept():
    mcmc = run(plane, inverse_mass_matrix=np.array([4.0, 1, 0.25]), adapt_mass_matrix=False)
    np.testing.assert_allclose(mcmc.last_state.adapt_state.inverse_mass_matrix, [4, 1, 0.25])
    assert_on_plane(mcmc, 3)


@pytest.mark.slow
def test_a_frozen_chain_warns_and_is_diagnosed():
    def circle():
        constraint("c", jnp.sum(normal("x", 3) ** 2), obs=1)

    mcmc = with_bar(CoCoS(circle, step_size=1e3, adapt_step_size=False), draws=150, warmup=0)
    with pytest.warns(ConstraintWarning, match="has not moved"):
        mcmc.run(KEY)
    assert "stuck" in [finding.kind for finding in diagnose(mcmc).findings]


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [5, 10])
def test_a_fixed_number_of_steps_does_not_keep_returning_to_its_start(num_steps):
    def model():
        constraint("c", normal("x", 10).sum(), obs=1)

    x = draws_of(run(model, chains=12, draws=1000, proposal="hmc", num_steps=num_steps))["x"]
    assert min(effective_sample_size(chain[None] ** 2).min() for chain in x) > 100
    assert_moments(x, 0.1, 0.9**0.5)


@pytest.mark.slow
def test_trees_stop_early_only_by_default():
    def longest(**options):
        mcmc = run(plane, draws=200, step_size=0.15, adapt_step_size=False, **options)
        return mcmc.get_extra_fields()["num_steps"].max()

    assert longest() <= 15 < longest(max_tree_depth=10)


@pytest.mark.parametrize(("every", "is_round"), [(30, True), (8, False)])
def test_some_long_trajectories_keep_trees_from_stopping_early(every, is_round):
    adaptation, schedule = Adaptation(0.8), Schedule.of(60)
    state = adaptation.init(jnp.array(0.5), jnp.ones(2), schedule)
    update = jax.jit(adaptation._update_length)
    for i in range(1, 61):  # the mean is well under a turn either way
        info = Info(*[0] * 7)._replace(num_steps=3 if i % every else 31)
        state = update(state, i, info)
    assert np.isfinite(state.long_enough) == is_round


@pytest.mark.slow
def test_a_chain_that_new_data_leave_far_behind_starts_again():
    def model(level):  # no path downhill leads from the first root to the second
        x = normal("x", 2)
        constraint("c", x[0] ** 3 - 3 * x[0], obs=level)

    mcmc = with_bar(CoCoS(model), draws=20)
    mcmc.warmup(KEY, -8.125, init_params={"x": np.array([-2.5, 0])})
    mcmc.run(KEY, 8.125)
    np.testing.assert_allclose(mcmc.get_samples()["x"][:, 0], 2.5)
