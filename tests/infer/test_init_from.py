"""An earlier fit is only a guess: it spares solves, and never changes the posterior."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from field_cases import MATRIX, amplitude, amplitude_moments, curve_moments, curves, hidden, linear
from numpyro.infer import NUTS
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    conditional_gaussian,
    curve,
    draws_of,
    driven,
    normal,
    plane,
    run,
)

from benchmarks.aquifer import Aquifer, Flow, reference
from numpyro_coarea import (
    CoCoS,
    CoCoSMC,
    ConstraintError,
    constraint,
    diagnose,
    laplace,
    load,
    run_with_checkpoints,
    save,
)
from numpyro_coarea.external import ExternalModel

KEY = jax.random.key(1)


def scaled_plane(total, scale=1.0):
    constraint("total", normal("x", 3, scale=scale).sum(), obs=total)


@pytest.fixture(scope="module")
def earlier():
    return run(scaled_plane, 2.7, 1.1, draws=500, warmup=200, proposal="nuts")


def test_a_like_run_makes_up_for_warm_up(earlier):
    mcmc = run(scaled_plane, 3.0, 1.0, draws=2000, warmup=0, proposal="nuts", init_from=earlier)
    assert_moments(draws_of(mcmc)["x"], 1, (2 / 3) ** 0.5)
    for name in ("step_size", "inverse_mass_matrix"):
        old, new = (getattr(each.last_state.adapt_state, name) for each in (earlier, mcmc))
        np.testing.assert_allclose(new, old)


def test_the_tuning_of_an_unlike_run_is_dropped():
    narrow = run(scaled_plane, 3e-5, 1e-5, draws=100, warmup=200, proposal="nuts")
    mcmc = run(scaled_plane, 3.0, 1.0, draws=2000, warmup=60, proposal="nuts", init_from=narrow)
    assert_moments(draws_of(mcmc)["x"], 1, (2 / 3) ** 0.5)


def test_scales_that_a_narrower_prior_has_outdated_are_dropped(earlier):
    mcmc = run(scaled_plane, 2.7, 0.2, draws=2000, warmup=0, proposal="nuts", init_from=earlier)
    assert_moments(draws_of(mcmc)["x"], 0.9, 0.2 * (2 / 3) ** 0.5)
    assert not mcmc.get_extra_fields()["diverging"].any()


def test_sites_that_do_not_match_are_named(earlier):
    def other():
        constraint("total", normal("x", 4).sum() + normal("shift"), obs=1.0)

    with pytest.raises(ConstraintError, match=r"'shift' is not in that fit; 'x' had shape \(3,\)"):
        run(other, init_from=earlier)
    with pytest.raises(ConstraintError, match="'x' is not in this model"):
        run(lambda: constraint("c", normal("w", 2).sum(), obs=1.0), init_from=earlier)


@pytest.mark.slow
def test_a_simulated_reading_may_be_taken_and_a_warm_up_has_shapes_too():
    def model(reading, size=3):
        x = normal("x", size)
        constraint("total", x.sum(), obs=3.0)
        constraint("next", x[0], obs=reading, noise=1.0)

    (before := chains_of(CoCoS(model, proposal="nuts"), warmup=50)).warmup(KEY, None)
    after = run(model, 3.5, draws=2000, warmup=100, proposal="nuts", init_from=before)
    assert_moments(draws_of(after)["x"][..., 0], 2, 0.4**0.5)
    again = run(model, None, draws=2000, warmup=100, proposal="nuts", init_from=after)
    assert_moments(draws_of(again)["x"], 1, (2 / 3) ** 0.5)
    with pytest.raises(ConstraintError, match=r"'x' had shape \(3,\), and now has \(4,\)"):
        run(model, 3.5, 4, init_from=before)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ("run.npz", "not str. Open a file with `load`"),
        ({"x": np.zeros(3)}, "not dict"),
        (chains_of(CoCoS(plane)), "Call `mcmc.run` first"),
        (CoCoSMC(plane), "run"),
    ],
)
def test_what_is_no_fit_is_refused(fit, message):
    with pytest.raises(ConstraintError, match=message):
        CoCoS(plane, init_from=fit)


def square(total, tilt):
    """With a strong tilt one root has all the mass. Without it they have a half each."""
    x = normal("x", 2)
    numpyro.factor("tilt", tilt * x[0])
    constraint("c", x[0] ** 2 + 0.1 * x[1], obs=total)


@pytest.mark.slow
@pytest.mark.parametrize("warmup", [0, 200])
def test_a_mode_that_opens_is_found_and_one_that_closes_is_left(warmup):
    right = run(square, 4.0, 20.0, draws=300, warmup=200)
    assert np.all(right.get_samples()["x"][:, 0] > 0)
    both = run(square, 4.0, 0.0, warmup=warmup, init_from=right)
    assert_mean(draws_of(both)["x"][..., 0] > 0, 0.5, unlike=1)
    left = run(square, 4.0, -20.0, draws=300, warmup=warmup, init_from=right)
    assert np.all(left.get_samples()["x"][:, 0] < 0)


def wrapped_square(power):
    """At a power of 1 the row has one root, and at 2 it has a mirror image."""
    return ExternalModel(
        lambda z: z[:1] ** power + 0.1 * z[1:2],
        1,
        vjp=lambda z, w: w * np.r_[power * z[0] ** (power - 1), 0.1, 0 * z[2:]],
    )


@pytest.mark.slow
def test_a_mode_that_a_costly_field_opens_is_found():
    def model(solver):
        constraint("c", solver(normal("z", 140)), obs=1.0)

    # That this run kept to its initial values says nothing of the next.
    one = run(model, wrapped_square(1), draws=100, warmup=100, init_params={"z": np.ones(140)})
    two = run(model, wrapped_square(2), draws=1000, warmup=100, init_from=one)
    assert_mean(draws_of(two)["z"][..., 0] > 0, 0.5, unlike=1)


@pytest.mark.slow
def test_a_second_root_just_beneath_an_old_chart_gets_its_own():
    def model(bend):
        def row(z):
            return (1 - bend) * z[:1] / 10 + bend * z[:1] ** 2 * np.exp(0.1 * z[1])

        def vjp(z, w):
            growth = bend * z[0] * np.exp(0.1 * z[1])
            return w * np.r_[(1 - bend) / 10 + 2 * growth, 0.1 * z[0] * growth]

        solver = ExternalModel(row, 1, vjp=vjp)
        return lambda: constraint("c", solver(normal("z", 2)), obs=0.01)

    one = run(model(0), draws=100, warmup=100)
    two = run(model(1), draws=600, warmup=100, init_from=one)
    assert_mean(draws_of(two)["z"][..., 0] > 0, 0.5, unlike=1)


def wide(solver, readings, scale=1.0):
    constraint("y", solver(normal("z", 200, scale=scale)), obs=readings)


@pytest.mark.slow
def test_chains_that_skip_warm_up_begin_apart_and_notice_other_data():
    solver, readings = linear(matrix := MATRIX[:16].reshape(8, 200)), np.ones(8)
    old = run(wide, solver, readings, draws=100, warmup=100)
    mcmc = chains_of(CoCoS(wide, init_from=old), draws=400, warmup=100, chains=2)
    mcmc.warmup(KEY, solver, readings, 0.3)
    assert mcmc.sampler.budget.warm_up.solves == 0
    starts = mcmc.post_warmup_state.z["z"]
    assert np.std(starts[0] - starts[1]) == pytest.approx(0.3 * 2**0.5, rel=0.3)
    for data in (readings, 3 * readings):
        mcmc.run(KEY, solver, data, 0.3)
        mean, covariance = conditional_gaussian(np.zeros(200), 0.09 * np.eye(200), matrix, data)
        assert_moments(draws_of(mcmc)["z"][..., :3], mean[:3], np.diag(covariance)[:3] ** 0.5)
        assert not mcmc.get_extra_fields()["diverging"].any()


def needle(y):
    """The model is finite only far from where any search begins."""
    x = normal("x", 2, scale=1.0)
    constraint("c", jnp.sqrt(x[0] - 500) + x[1], obs=y)


@pytest.mark.slow
def test_a_start_that_only_the_user_knew_is_passed_on(tmp_path):
    with pytest.raises(ConstraintError):
        run(needle, 1.0)
    first = run(needle, 1.0, draws=100, init_params={"x": np.array([501.0, 0.0])})
    mcmc = run(needle, 1.1, draws=100, init_from=first)
    x = mcmc.get_samples()["x"]
    np.testing.assert_allclose(np.sqrt(x[:, 0] - 500) + x[:, 1], 1.1, atol=1e-5)
    save(mcmc, tmp_path / "run.npz")
    assert diagnose(load(tmp_path / "run.npz", needle, 1.1), scout=False).sites


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laplace", "particles", "NUTS", "loaded", "warm-up alone"])
def test_each_kind_of_fit_serves(kind, tmp_path):
    def soft():
        numpyro.sample("c", dist.Normal(normal("y") * jnp.exp(normal("x")), 0.3), obs=1.0)

    if kind == "laplace":
        fit = laplace(KEY, curve, 1.0)
    elif kind == "particles":
        (fit := CoCoSMC(curve, num_particles=100, progress_bar=False)).run(KEY, 1.2)
    elif kind == "NUTS":
        (fit := chains_of(NUTS(soft), draws=50, warmup=50)).run(KEY)
    elif kind == "loaded":
        save(run(curve, 1.2, draws=200, chains=2), tmp_path / "run.npz")
        fit = load(tmp_path / "run.npz", curve, 1.2)
    else:
        (fit := chains_of(CoCoS(curve, proposal="nuts"), warmup=50)).warmup(KEY, 1.2)
    kernel = pickle.loads(pickle.dumps(CoCoS(curve, init_from=fit)))
    assert_mean(draws_of(driven(kernel, KEY, 1.0, warmup=100))["x"], 0.2014, unlike=0.5063)


@pytest.mark.slow
def test_a_prior_may_change_its_support(earlier):
    def positive():
        x = numpyro.sample("x", dist.Exponential().expand([3]).to_event(1))
        constraint("total", x.sum(), obs=3.0)

    assert_moments(draws_of(run(positive, init_from=earlier))["x"], 1, 0.5**0.5)


@pytest.mark.slow
def test_a_field_from_a_misleading_run():
    flat = run(curves, 2, -0.1, draws=200, warmup=100)
    mcmc = run(curves, 2, 0.6, draws=2000, warmup=100, init_from=flat)
    mean, wrong, _ = curve_moments(0.6)
    assert_mean(hidden(draws_of(mcmc)["z"])[..., :2].mean(axis=-1), mean, unlike=wrong)


@pytest.mark.slow
def test_an_unknown_amplitude_after_a_change_of_solver(tmp_path):
    old = run(amplitude, linear(1.1 * MATRIX), draws=300, warmup=200)
    solver, kernel = linear(MATRIX), CoCoS(amplitude, init_from=old)
    mcmc = chains_of(kernel, draws=1000, warmup=200, chains=2, chain_method="sequential")
    run_with_checkpoints(mcmc, tmp_path / "run.npz", KEY, solver)
    assert_moments(np.log(draws_of(mcmc)["a"]), *amplitude_moments()[:2])
    assert kernel.budget.warm_up.solves == 0
    # The pilot proposals are spared. With a hyperparameter the curvature is measured again.
    assert kernel.budget.spent.solves < old.sampler.budget.spent.solves - 60
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_what_laplace_paid_for_is_not_paid_again():
    costs = []
    for is_warm in (False, True):
        solver = linear(MATRIX)
        fit = laplace(KEY, amplitude, solver) if is_warm else None
        before = solver.calls.forward
        CoCoS(amplitude, init_from=fit).init(KEY, 50, None, (solver,), {})
        costs.append(solver.calls.forward - before)
    assert costs[1] < costs[0] - 80


@pytest.mark.slow
@pytest.mark.optimised
def test_five_more_wells_take_a_third_of_the_solves():
    aquifer, exact = Aquifer.named(name := "aquifer_n32_m50"), reference(name)
    fewer = replace(aquifer, wells=aquifer.wells[:45], observed=aquifer.observed[:45])
    old = run(fewer.model, Flow(fewer).wrapped(), draws=60, warmup=200)
    mcmc = run(aquifer.model, Flow(aquifer).wrapped(), draws=380, warmup=200, init_from=old)
    cold, warm = (each.sampler.budget for each in (old, mcmc))
    assert warm.spent.solves + warm.warm_up.solves < (cold.spent.solves + cold.warm_up.solves) / 3
    found = aquifer.quantities(mcmc.get_samples())[None]
    sd, error = np.array(exact["sd"]), exact["effective_draws"] ** -0.5
    assert_mean(found, exact["mean"], error=sd * error)
    assert_mean(np.mean((found - exact["mean"]) ** 2 / sd**2, axis=-1), 1, error=error)
