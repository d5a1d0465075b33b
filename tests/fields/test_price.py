"""What a field costs, that this is known beforehand, and that set-up is never paid for twice."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from field_cases import MATRIX, amplitude, linear
from numpyro.diagnostics import effective_sample_size
from support import assert_mean, chains_of, draws_of, driven, plane

from benchmarks.aquifer import Aquifer, Flow, reference
from numpyro_coarea import CoCoS, ConstraintError, diagnose, run_with_checkpoints
from numpyro_coarea.external import ExternalModel
from numpyro_coarea.infer.planning import decisions

KEY = jax.random.key(0)


def test_both_aquifer_solvers_meet_the_reference():
    aquifer = Aquifer.named("aquifer_n32_m50")
    log_k, solver = aquifer.log_k(np.sin(np.arange(1024)), 1, 8), Flow(aquifer).wrapped()
    for heads in (solver(log_k), aquifer.in_jax(log_k)):
        np.testing.assert_allclose(heads, reference("aquifer_n32_m50")["heads_at_sines"], 1e-11)
    assert max(solver.check(log_k).values()) < 1e-6


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "kind", "set_up", "solves", "adjoints"),
    [
        ("aquifer_n32_m50", "vjp", 1500, 25, 200),
        ("aquifer_n32_m50_hyper", "jacobian", 2500, 40, 350),
    ],
)
def test_the_aquifer_at_its_price(name, kind, set_up, solves, adjoints):
    aquifer, exact = Aquifer.named(name), reference(name)
    flow, kernel = Flow(aquifer), CoCoS(aquifer.model)
    mcmc = driven(kernel, KEY, flow.wrapped(kind), draws=640, warmup=200)
    found = aquifer.quantities(mcmc.get_samples())[None]
    sd, error = np.array(exact["sd"]), exact["effective_draws"] ** -0.5
    assert_mean(found, exact["mean"], error=sd * error)
    assert_mean(np.mean((found - exact["mean"]) ** 2 / sd**2, axis=-1), 1, error=error)
    budget, spent = kernel.budget, np.array([flow.solves, flow.adjoints])
    before = np.add(budget.spent, budget.warm_up)
    assert 1.2 * before[0] < set_up
    np.testing.assert_allclose(spent - before, 640 * np.array(budget.per_draw), rtol=0.2)
    # The least of so many estimates from so short a run would be mostly noise.
    assert np.all((spent - before) / np.median(effective_sample_size(found)) < (solves, adjoints))
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_the_price_is_shown_once_and_a_short_warm_up_lowers_it(monkeypatch):
    shown, solver = [], linear(MATRIX)
    monkeypatch.setattr("numpyro_coarea.infer.kernel.announce", lambda text, _: shown.append(text))
    spent = []
    for num_warmup in (50, 400):
        kernel = CoCoS(amplitude)
        for seed in range(2):
            kernel.init(jax.random.key(seed), num_warmup, None, (solver,), {})
        spent.append(kernel.budget.spent.solves + kernel.budget.warm_up.solves)
        solver = linear(MATRIX)
    assert len(shown) == 2
    assert "an effective draw" in shown[0]
    assert spent[0] < 0.8 * spent[1]


def test_a_model_in_jax_has_no_budget():
    kernel = CoCoS(plane)
    kernel.init(KEY, 10, None, (), {})
    assert kernel.budget is None


@pytest.mark.parametrize(
    ("cost", "num_sure", "is_forced", "charted"),
    [
        (np.inf, 0, False, [1]),
        (20.0, 0, False, [1, 28]),
        (np.inf, 2, False, [28]),  # only charts can weigh these, however poorly they fit
        (np.inf, 0, True, [28]),
    ],
)
def test_doubtful_basins_get_no_charts_unless_the_heaviest_is_worth_one(
    monkeypatch, cost, num_sure, is_forced, charted
):
    def jumping_through(key, prepared, plan, scale, seeds, is_forced, **means):
        counts.append(len(seeds))
        return SimpleNamespace(cost=cost, num_basins=len(seeds)), None

    counts = []
    monkeypatch.setattr(decisions, "jumping_through", jumping_through)
    mode_search = SimpleNamespace(num_sure_basins=num_sure, field=SimpleNamespace(is_field=True))
    prepared = SimpleNamespace(mode_search=mode_search, table=SimpleNamespace(num_latents=900))
    seeds, means = np.zeros((28, 900)), decisions.Means(1.0)
    choice = decisions._charted(prepared, None, None, seeds, is_forced, means)
    assert counts == charted
    assert choice.num_basins == charted[-1]


def test_a_few_combinations_take_adjoints_and_not_the_whole_jacobian():
    solver = ExternalModel(
        lambda x: MATRIX @ x, 40, vjp=lambda _, w: w @ MATRIX, jacobian=lambda _: MATRIX
    )
    jax.jacrev(lambda x: solver(x)[:5])(np.ones(100))
    assert (solver.calls.vjp, solver.calls.jacobian) == (5, 0)
    jax.jacrev(solver)(np.ones(100))
    assert (solver.calls.vjp, solver.calls.jacobian) == (5, 1)


@pytest.mark.slow
def test_a_checkpoint_saves_set_up_as_it_goes(tmp_path):
    def solver_for(matrix, most=np.inf):
        def forward(x):
            if solver.calls.forward >= most:
                raise ConnectionError("the cluster has gone")
            return matrix @ x

        solver = ExternalModel(forward, 40, jacobian=lambda _: matrix, retries=0)
        return solver

    def ran(name, solver):
        mcmc = chains_of(CoCoS(amplitude), draws=5, warmup=200)
        run_with_checkpoints(mcmc, tmp_path / name, KEY, solver)
        return draws_of(mcmc)["a"], mcmc.sampler.budget.spent.solves

    draws, whole = ran("whole.npz", solver_for(MATRIX))
    with pytest.raises(ConstraintError, match="the cluster has gone"):
        ran("cut.npz", solver_for(MATRIX, most=whole - 20))
    (tmp_path / "other.npz").write_bytes((tmp_path / "cut.npz").read_bytes())
    resumed, rest = ran("cut.npz", solver_for(MATRIX))
    np.testing.assert_array_equal(resumed, draws)
    assert rest < whole / 2
    # What was found for one solver says nothing of another.
    with pytest.raises(ConstraintError, match="is of another run"):
        ran("other.npz", solver_for(1.01 * MATRIX))
