"""Charts of low rank are exact, whatever their shape, their hyperparameters or their jumps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from field_cases import (
    MATRIX,
    SCALES,
    SIZE,
    TURN,
    amplitude,
    amplitude_moments,
    curve_moments,
    curves,
    hidden,
    linear,
    moments,
    on_a_grid,
)
from scipy import stats
from support import assert_mean, assert_moments, conditional_gaussian, draws_of, normal, run

from numpyro_coarea import CoCoS, ManifoldConstraint, constraint, diagnose, diagnostics, load, save
from numpyro_coarea.external import ExternalModel
from numpyro_coarea.infer import kernel as kernel_module
from numpyro_coarea.infer.planning import charting
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.restart import restarted
from numpyro_coarea.infer.run import run_of
from numpyro_coarea.manifold.atlas import charts, fitting, jumps
from numpyro_coarea.model.bound import BoundModel

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


def test_curved_rows_under_a_prior_of_many_scales():
    mcmc, (mean, wrong, log_evidence) = run(curves, 8, 0.3, warmup=100), curve_moments(0.3)
    atlas, x = mcmc.last_state.atlas, hidden(draws_of(mcmc)["z"])
    assert max(np.size(leaf) for leaf in jax.tree.leaves(atlas)) <= SIZE**2 / 4
    assert_mean(x[..., :8].mean(axis=-1), mean, unlike=wrong)
    assert_mean((x[..., 16:] ** 2).mean(axis=-1), 1)
    assert diagnose(mcmc).moves.jumps.efficiency > 0.6
    found = diagnostics.evidence(mcmc, num_proposals=2048)
    assert found.log_evidence == pytest.approx(8 * log_evidence, abs=4 * found.standard_error)


def spoilt_run(monkeypatch):
    """Two charts, off centre and of the wrong widths, and autoregressive jumps between them."""
    first_charts, jumping_through = fitting.first_charts, charting.jumping_through

    def spoilt(*args, **kwargs):
        (chart,), shapes = first_charts(*args, **kwargs)
        rank, pair = len(chart.axes), []
        for shift, width, spread in ((0.3, 0.9, 1.02), (-0.2, 1.15, 0.97)):
            widths = np.r_[np.full(rank, width), np.ones(len(chart.normals))][:, None]
            log_volume = rank * np.log(width) + (chart.dimension - rank) * np.log(spread)
            changed = chart._replace(
                centre=chart.centre + shift * chart.axes[:4].sum(axis=0),
                axes=chart.axes * width,
                reader=chart.reader / widths,
                spread=chart.spread * spread,
                log_volume=chart.log_volume + log_volume,
            )
            pair.append(changed)
        return pair, shapes

    def autoregressive(*args, **kwargs):
        choice, fit = jumping_through(*args, **kwargs)
        return choice._replace(correlation=0.5, batch_size=128, inefficiency=1.0), fit

    monkeypatch.setattr(fitting, "first_charts", spoilt)
    monkeypatch.setattr("numpyro_coarea.infer.planning.decisions.jumping_through", autoregressive)
    mcmc = run(curves, 2, 1.0, draws=8000, warmup=100, proposal="atlas")
    assert diagnose(mcmc, scout=False).moves.jumps.correlation == 0.5
    x = hidden(draws_of(mcmc)["z"])
    assert_mean(x[..., :2].mean(axis=-1), 0.2014, unlike=0.5063)
    assert_mean((x[..., 4:] ** 2).mean(axis=-1), 1)


def test_autoregressive_jumps_through_bad_charts(monkeypatch):
    spoilt_run(monkeypatch)


@pytest.mark.usefixtures("recompiled")
def test_they_go_wrong_if_they_forget_where_the_chain_is(monkeypatch):
    monkeypatch.setattr(jumps, "_normals_behind", lambda atlas, chart, z, *_: 1.5 * z)
    with pytest.raises(AssertionError, match="wrong mean"):
        spoilt_run(monkeypatch)


@pytest.mark.parametrize(("is_outside", "is_centred"), [(True, False), (False, True)])
def test_an_unknown_amplitude(is_outside, is_centred):
    solver = linear(MATRIX) if is_outside else jax.tree_util.Partial(jnp.matmul, MATRIX)
    mcmc = run(amplitude, solver, is_centred, draws=1000, warmup=200)
    mean, sd, log_evidence = amplitude_moments()
    assert_moments(np.log(draws_of(mcmc)["a"]), mean, sd)
    report = diagnose(mcmc)
    assert report.ok, report
    assert report.moves.jumps.accepted > 0.8
    if not is_outside:
        found = diagnostics.evidence(mcmc, num_proposals=2048)
        assert found.log_evidence == pytest.approx(log_evidence, abs=4 * found.standard_error)


def test_local_moves_feel_the_coarea_force_without_second_derivatives(monkeypatch):
    def hmc(draws):
        return run(amplitude, solver, draws=draws, warmup=100, proposal="hmc")

    solver = linear(MATRIX)
    mcmc = hmc(700)
    assert mcmc.last_state.mean_accept_prob > 0.6
    assert_moments(np.log(draws_of(mcmc)["a"]), *amplitude_moments()[:2])
    monkeypatch.setattr(kernel_module, "with_slope", lambda choice, *_: choice)
    assert hmc(30).last_state.mean_accept_prob < 0.3


def test_both_signs_of_an_amplitude_are_found():
    def signed():
        field = normal("a", loc=0.4) * normal("z", 100)
        constraint("y", solver(field), obs=np.ones(8))

    solver, a = linear(MATRIX[:8]), np.linspace(-5, 6, 2000)
    weights, _ = on_a_grid(stats.norm.logpdf(a, 0.4), (a**2, 0 * a), np.ones(8), MATRIX[:8])
    found = draws_of(run(signed, draws=2000, warmup=100))["a"]
    assert_mean(found > 0, weights[a > 0].sum(), unlike=1)


def test_many_readings_with_an_unknown_amplitude_and_noise(tmp_path):
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(120, SIZE)) / (1 + np.arange(SIZE)) ** 1.5
    y = matrix @ rng.normal(size=SIZE) + 0.3 * rng.normal(size=120)

    def model():
        h = normal("h", 2, scale=0.5)
        field = jnp.exp(h[0]) * normal("z", SIZE)
        constraint("y", matrix @ field, obs=y, noise=0.3 * jnp.exp(h[1]))

    mcmc = run(model, draws=2000, warmup=100)
    grid = np.meshgrid(np.linspace(-2, 2, 201), np.linspace(-0.6, 0.6, 121))
    variances = np.exp(2 * grid[0]), 0.09 * np.exp(2 * grid[1])
    weights, _ = on_a_grid(stats.norm.logpdf(grid, 0, 0.5).sum(axis=0), variances, y, matrix)
    assert_moments(draws_of(mcmc)["h"], *np.transpose([moments(each, weights) for each in grid]))
    moves = diagnose(mcmc, scout=False).moves
    assert 0 < moves.num_combinations < 40
    assert "combinations were lifted" in str(moves).replace("\n", " ")

    save(mcmc, tmp_path / "run.npz")
    again = load(tmp_path / "run.npz", model)
    assert again.last_state.plan == mcmc.last_state.plan
    jax.tree.map(np.testing.assert_array_equal, again.last_state.atlas, mcmc.last_state.atlas)


def test_combinations_beside_a_hard_row_keep_the_law_of_student_noise():
    """Only one direction is read, so its posterior is an integral along a line."""
    y = 0.7 + 0.05 * np.random.default_rng(2).standard_t(4, 40)

    def model():
        x = hidden(normal("z", SIZE, scale=SCALES))
        constraint("hard", x[0] + x[1], obs=1.0)
        numpyro.sample("y", dist.StudentT(4, jnp.sinh(x[0]) * np.ones(40), 0.05), obs=y)

    mcmc = run(ManifoldConstraint(model, lift="y"), draws=2000, warmup=100)
    assert len(mcmc.last_state.plan.combinations.matrix) == 1
    x = np.linspace(0.5, 0.8, 3001)
    logs = stats.t.logpdf(y[:, None], 4, np.sinh(x), 0.05).sum(axis=0) - (x - 0.5) ** 2
    weights = np.exp(logs - logs.max())
    assert_moments(hidden(draws_of(mcmc)["z"])[..., 0], *moments(x, weights / weights.sum()))


def test_readings_are_left_out_though_only_combinations_were_lifted():
    rng = np.random.default_rng(3)
    matrix = np.vstack([rng.normal(size=(47, 2)) @ TURN[:2], 3 * TURN[2]])  # the last is alone
    y = matrix @ rng.normal(size=SIZE) + 0.2 * rng.normal(size=48)

    def model():
        constraint("y", matrix @ normal("z", SIZE), obs=y, noise=0.2)

    mcmc = run(model, draws=2000, warmup=100)
    assert len(mcmc.last_state.plan.combinations.matrix) == 3
    precision = np.linalg.inv(matrix @ matrix.T + 0.04 * np.eye(48))
    exact = stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5)
    found = diagnostics.leave_one_out(mcmc, num_proposals=2048)
    assert found.elpd == pytest.approx(exact.sum(), abs=4 * found.standard_error)
    assert found.standard_error < 0.1


def test_a_prior_with_correlations():
    covariance = np.exp(-np.abs(np.subtract.outer(*[np.arange(SIZE)] * 2)) / 10)

    def model():
        x = numpyro.sample("x", dist.MultivariateNormal(np.zeros(SIZE), covariance))
        constraint("c", x[::40], obs=1.0)

    mcmc = run(model, draws=1000, warmup=100)
    mean, spread = conditional_gaussian(0 * SCALES, covariance, np.eye(SIZE)[::40], np.ones(4))
    assert_moments(draws_of(mcmc)["x"][..., 5::20], mean[5::20], np.diag(spread)[5::20] ** 0.5)
    assert diagnose(mcmc, scout=False).moves.jumps.accepted > 0.7


def test_a_prior_that_is_not_gaussian():
    """The chart's widths and centre are then wrong in every coordinate."""

    def model():
        g = numpyro.sample("g", dist.Gamma(60.0).expand([SIZE]).to_event())
        constraint("c", g[:4].sum(), obs=300.0)

    mcmc = run(model, draws=4000, warmup=100, proposal="atlas")
    g = draws_of(mcmc)["g"]
    assert_mean(g[..., 4:].mean(axis=-1), 60, unlike=60.5)
    assert_moments(g[..., 0], 75, 300 * stats.beta(60, 180).std())


def test_two_basins_behind_a_solver():
    def model():
        x = normal("z", SIZE, loc=0.5 * TURN[:, 0])
        constraint("c", solver(x) ** 2 @ np.array([1, -1]), obs=1.0)

    solver = linear(TURN[:, :2].T)
    mcmc = run(model, draws=2000, warmup=100)
    assert_mean(draws_of(mcmc)["z"] @ TURN[:, 0] > 0, 0.7620, unlike=1)
    assert diagnose(mcmc).moves.jumps.num_charts == 2


def test_a_narrow_second_mode_of_a_hyperparameter_is_noticed():
    times = np.linspace(0.2, 1, 20)

    def model():
        heights = 0.02 * normal("z", 40)[:20] + normal("a") ** 2 * times
        constraint("y", solver(heights), obs=np.exp(times))

    solver = ExternalModel(np.exp, 20, jacobian=lambda x: np.diag(np.exp(x)))
    mode_search = prepare(Request(BoundModel.of(model).as_sampled())).mode_search
    assert len(mode_search.field.derivatives.fixed) == 1
    assert not any(mode_search._single_mode(np.uint32([1, seed])) for seed in range(5))


def test_a_start_that_no_chart_reaches_gets_a_whole_warm_up():
    kernel, solver = CoCoS(amplitude), linear(MATRIX)

    def plan_from(z):
        return kernel.init(jax.random.key(0), 100, {"a": 0.3, "z": z}, (solver,), {}).plan

    assert plan_from(np.zeros(100)).is_low_budget
    assert not plan_from(np.full(100, 3.0)).is_low_budget


def test_a_few_parameters_of_a_solver_with_rough_readings():
    """No row is lifted, and proposals must weigh two modes."""

    def model():
        constraint("y", solver(normal("x", 2, loc=0.3)), obs=2.0, noise=0.5)

    solver = ExternalModel(lambda x: x[0] ** 2, (), vjp=lambda x, w: w * np.array([2 * x[0], 0]))
    mcmc, x = run(model, draws=3000, warmup=200), np.linspace(-5, 5, 2001)
    assert mcmc.last_state.plan.unlifted == ("y",)
    weights = stats.norm.pdf(x, 0.3) * stats.norm.pdf(x**2, 2, 0.5)
    assert_mean(draws_of(mcmc)["x"][..., 0], np.average(x, weights=weights))
    chains = restarted(run_of(mcmc), np.array([[-1.0, 0]]), 50, 100)
    assert len(np.unique(chains.samples["x"][..., 0])) > 50


@pytest.mark.parametrize("batch", [(), (1,), (1, 3)])
@pytest.mark.parametrize(("num_charts", "num_rows"), [(1, 2), (1, 4), (2, 2)])
def test_the_determinant_of_a_large_chart_in_float32(num_charts, num_rows, batch):
    """JAX 0.10.2 miscompiles a large sum of products that has a leading axis of length one."""
    rng, size = np.random.default_rng(0), 5000
    shared = rng.normal(size=(num_rows, size))
    normals, duals = (
        np.float32((shared + 0.3 * rng.normal(size=(*lead, num_rows, size))) / size**0.5)
        for lead in [(num_charts,), batch]
    )
    fn = partial(charts.log_overlaps, normals=jnp.asarray(normals))
    for _ in batch:
        fn = jax.vmap(fn)
    exact = np.linalg.slogdet(duals[..., None, :, :].astype(float) @ normals.mT)[1]
    np.testing.assert_allclose(jax.jit(fn)(duals), exact, atol=1e-4)
