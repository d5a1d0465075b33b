"""However a loop is written, its pieces give the same rows and the same law, in a few passes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan
from support import normal, slow_but

from numpyro_coarea import ConstraintWarning, ManifoldConstraint, constraint
from numpyro_coarea.infer.evaluator import bare_surface
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import cut_series
from numpyro_coarea.infer.search.starts import FIXED_KEY
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable

STEPS = 402  # so that the last piece is short
FIRST = jnp.array([0.3, -0.2])


def step(rate, x, shock):
    return jnp.array([0.8 * x[0] + 0.3 * jnp.sin(x[1]), jnp.tanh(rate) * x[1] + 0.4 * shock])


def simulated(path_of):
    def model():
        path = path_of(normal("rate"), normal("v", STEPS))
        constraint("y", path[2::3, 0], obs=0.1)

    model.__name__ = path_of.__name__
    return model


def by_scan(rate, v, **options):
    return lax.scan(lambda x, shock: (step(rate, x, shock),) * 2, FIRST, v, **options)[1]


def reversed_scan(rate, v):
    return by_scan(rate, v, reverse=True)[::-1]


def in_calls(rate, v):
    return jax.jit(jax.checkpoint(by_scan))(rate, v)


def with_inner_counter(rate, v):
    def outer(x, i):
        x = lax.fori_loop(0, 3, lambda j, x: step(rate, x, v[3 * i + j]), x)
        return x, x

    return jnp.repeat(lax.scan(outer, FIRST, jnp.arange(STEPS // 3))[1], 3, axis=0)


def short_around_long(rate, v):
    def outer(x, shocks):
        return lax.scan(lambda x, shock: (step(rate, x, shock),) * 2, x, shocks)

    return lax.scan(outer, FIRST, v.reshape(3, -1))[1].reshape(-1, 2)


def written_to_an_array(rate, v):
    def body(i, carry):
        x = step(rate, carry[0], v[i])
        return x, carry[1].at[i].set(x)

    return lax.fori_loop(0, STEPS, body, (FIRST, jnp.zeros((STEPS, 2))))[1]


def read_back_with_a_delay(rate, v):
    def body(i, path):
        return path.at[i].set(step(rate, path[i - 1], v[i]) + 0.1 * path[i - 2])

    return lax.fori_loop(2, STEPS + 2, body, jnp.zeros((STEPS + 2, 2)).at[1].set(rate))[2:]


def with_a_clock_and_a_branch(rate, v):
    def body(carry, shock):
        t, x = carry
        x = lax.cond(t % 2 < 1, lambda: step(rate, x, shock), lambda: step(-rate, x, shock))
        return (t + 0.5, x), x + jnp.cos(t)

    return lax.scan(body, (0.0, FIRST), v)[1]


def moving_average(rate, v):
    def body(lags, shock):
        return (shock, lags[0]), shock + rate * lags[0] + 0.5 * lags[1] ** 2

    return lax.scan(body, (0.0, 0.0), v)[1][:, None]


def two_loops(rate, v):
    return by_scan(rate, by_scan(0.5, v)[:, 1] + v)


def summed_twice(rate, v):
    return 0.01 * jnp.cumsum(jnp.cumsum(jnp.exp(rate) * v))[:, None]


def multiplied(rate, v):
    return jnp.cumprod(1 + 0.05 * jnp.exp(rate) * v)[:, None]


def many_series(over, count, length):
    def model():
        shared = normal("shared")
        with numpyro.plate("series", count):
            rates = numpyro.sample("rate", dist.Normal(shared, 0.1))
        paths = over(lambda pair: by_scan(*pair), (rates, normal("v", count, 3 * length)))
        with numpyro.handlers.mask(mask=np.arange(count * length).reshape(count, -1) % 7 > 0):
            constraint("y", paths[:, 2::3, 0], obs=0.1)

    return model


def sites_in_the_loop(noise):
    def model():
        rate = normal("rate")

        def body(x, is_read):
            x = step(rate, x, numpyro.sample("v", dist.Gamma(3.0)))
            with numpyro.handlers.mask(mask=is_read):
                constraint("y", x[0], obs=0.1, noise=noise)
            return x, None

        scan(body, FIRST, np.arange(STEPS) % 3 == 2)

    return model


def recorded():
    numpyro.deterministic("y", by_scan(normal("rate"), normal("v", STEPS))[2::3, 0])


def stepwise(law, first=0.5):
    def model():
        rate, scale = normal("rate"), numpyro.sample("scale", dist.LogNormal())
        body = lambda x, _: (numpyro.sample("x", law(jnp.tanh(rate) * x, scale)),) * 2  # noqa: E731
        path = scan(body, first, None, length=200)[1]
        constraint("y", path.reshape(200, -1)[::4, 0] ** 3, obs=0.1)

    return model


def path_prior(law):
    def model():
        path = numpyro.sample("x", law(numpyro.sample("scale", dist.LogNormal())))
        constraint("y", jnp.exp(path).reshape(40, -1).sum(axis=1), obs=3.0)

    return model


TRIL = jnp.array([[1.0, 0.0], [0.5, 2.0]])
PATHS = [
    by_scan,
    read_back_with_a_delay,
    reversed_scan,
    in_calls,
    with_inner_counter,
    short_around_long,
    written_to_an_array,
    with_a_clock_and_a_branch,
    moving_average,
    two_loops,
    summed_twice,
    multiplied,
]
LOOPS = {path.__name__: simulated(path) for path in PATHS} | {
    "vmap": many_series(lambda fn, inputs: jax.vmap(fn)(inputs), 30, 34),
    "map": many_series(lax.map, 6, 40),
    "hard sites": sites_in_the_loop(None),
    "noisy sites": sites_in_the_loop(0.1),
    "handler": ManifoldConstraint(recorded, {"y": np.zeros(STEPS // 3)}),
}
STEPWISE = {
    "walk": path_prior(lambda scale: dist.GaussianRandomWalk(scale, 200)),
    "normal": stepwise(dist.Normal),
    "log-normal": stepwise(lambda x, scale: dist.LogNormal(0.1 * x, scale)),
    "student": stepwise(lambda x, scale: dist.StudentT(4.0, x, scale)),
    "vector": stepwise(lambda x, s: dist.MultivariateNormal(x, scale_tril=s * TRIL), FIRST),
    "walks": path_prior(lambda s: dist.GaussianRandomWalk(s, 100).expand([2])),
    "state space": path_prior(
        lambda s: dist.GaussianStateSpace(120, TRIL / 3, scale_tril=s * TRIL)
    ),
}


def request_of(model):
    request = Request(BoundModel.of(model).as_sampled(), may_cut=True)
    return request, SiteTable.of(request.model.first_trace())


def read(surface, latents):
    """The rows, and V with η solved for."""
    point = jax.jit(lambda x: surface.point(surface.lift(x), with_force=False))(latents)
    return np.asarray(surface.rows_fn(latents)[0]), point


@pytest.mark.parametrize("name", slow_but([0], LOOPS))
def test_pieces_have_the_rows_and_the_potential_of_the_loop(name):
    request, table = request_of(LOOPS[name])
    (cut, search), whole = cut_series(request, table), trace_program(request.model, table)
    # As the states' mass goes to zero, the surface's measure becomes that of the latents alone.
    light, surface = 1e6, cut.surface
    surface = replace(surface, scale=np.where(cut.table.is_path, light, 1))
    latents = 0.5 * np.random.default_rng(0).normal(size=table.num_latents)
    rows, point = read(surface, search.series.simulated(latents))
    true_rows, true_point = read(bare_surface(whole), latents)
    hard, joins, lifted = np.split(rows, [table.num_hard, cut.table.num_hard])
    np.testing.assert_allclose(np.r_[hard, lifted], true_rows, atol=1e-12)
    np.testing.assert_allclose(joins, 0, atol=1e-12)
    potential = point.potential - len(joins) * np.log(light)
    np.testing.assert_allclose(potential, true_point.potential, atol=1e-5)
    assert surface.layout.num_passes <= 36


@pytest.mark.parametrize("name", slow_but([0], STEPWISE))
def test_lifted_steps_are_the_shocks_and_keep_the_density(name):
    request, table = request_of(STEPWISE[name])
    (cut, search), whole = cut_series(request, table), trace_program(request.model, table)
    surface, rng = cut.surface, np.random.default_rng(0)
    latents = 0.5 * rng.normal(size=table.num_latents)
    position = surface.lift(search.series.simulated(latents))
    potential, noise = surface.plain_potential(position)
    # Integrating δ(residual + noise·η) over η divides by the noise.
    expected, _ = bare_surface(whole).plain_potential(latents)
    np.testing.assert_allclose(potential + np.log(noise).sum(), expected, rtol=1e-12)
    # With the right shocks as coordinates, the prior leaves no force on the path.
    force = jax.grad(lambda at: surface.plain_potential(at)[0])(position)
    np.testing.assert_allclose(force[: surface.num_latents][cut.table.is_path], 0, atol=1e-9)
    assert surface.layout.num_passes <= 16


def wide_carry():
    def diffuse(field, _):
        return field + 0.1 * jnp.diff(jnp.pad(field, 1), 2) - 0.01 * field**3, field[::16]

    constraint("y", lax.scan(diffuse, normal("field", 64), length=100)[1][::10], noise=0.1)


def short_loop():
    constraint("y", by_scan(normal("rate"), normal("v", 24))[:, 0] + normal("e", 40, 24))


def without_shocks():
    constraint("y", by_scan(normal("rate"), jnp.ones(STEPS))[:, 0] + normal("e"), noise=0.1)


def with_a_regime():
    def body(carry, shock):
        x = 0.5 * carry[0] + carry[1] + shock
        return (x, jnp.int32(x > 5)), x

    constraint("y", lax.scan(body, (0.0, jnp.int32(0)), normal("v", STEPS))[1][::3])


def with_a_callback():
    def body(x, shock):
        x = x / 2 + shock + jax.pure_callback(np.sign, x, lax.stop_gradient(x))
        return x, x

    constraint("y", lax.scan(body, jnp.zeros(()), normal("v", STEPS))[1][::3])


def with_a_first_passage():
    def body(carry, pair):
        x = carry[0] / 2 + pair[1]
        return (x, jnp.where(x > 1, jnp.minimum(carry[1], pair[0]), carry[1])), x

    inputs = np.arange(STEPS) * 1.0, normal("v", STEPS)
    (_, first), path = lax.scan(body, (0.0, np.inf), inputs)
    numpyro.deterministic("first", first)
    constraint("y", path[::3])


@pytest.mark.parametrize(
    "model",
    [wide_carry, short_loop, without_shocks, with_a_regime, with_a_callback, with_a_first_passage],
)
def test_other_loops_are_left_whole(model):
    assert cut_series(*request_of(model)) is None


def with_a_second_state(update, effect):
    def body(state, shock):
        x = 0.8 * state[0] + effect(state[1]) + 0.3 * shock
        return jnp.array([x, update(state[1], x)]), x

    return lambda: constraint("y", lax.scan(body, jnp.zeros(2), normal("v", STEPS))[1][::3])


def with_a_recorded_flag():
    def body(state, shock):
        x = 0.8 * state[0] + 0.3 * shock
        return (x, jnp.maximum(0, state[1] / 2 + x)), (x, state[1] > 0)

    path, is_wet = lax.scan(body, (0.0, 0.0), normal("v", STEPS))[1]
    numpyro.deterministic("wet", is_wet)
    constraint("y", path[::3])


TIED = [
    with_a_second_state(lambda t, _: t + 1, lambda t: t % 7 == 0),
    with_a_second_state(lambda t, _: t + 1, lambda t: jnp.sin(t.astype(int))),
    with_a_second_state(lambda store, x: jnp.maximum(0, store / 2 + x), lambda s: -0.1 * (s > 0)),
    with_a_recorded_flag,
]


@pytest.mark.parametrize("precision", slow_but([0], [64, 32]))
@pytest.mark.parametrize("model", slow_but([0], TIED))
def test_a_state_that_meets_a_threshold_exactly_is_not_cut(model, precision):
    with jax.enable_x64(precision == 64), pytest.warns(ConstraintWarning, match="sampled whole"):
        assert cut_series(*request_of(model)) is None


@pytest.mark.slow
@pytest.mark.parametrize("precision", [64, 32])
@pytest.mark.parametrize(
    "model",
    [
        with_a_second_state(lambda mean, x: (mean + x) / 2, lambda mean: -0.1 * (mean > 0.2)),
        with_a_second_state(lambda store, x: jnp.maximum(0, store / 2 + x), lambda s: -0.1 * s),
        with_a_second_state(lambda t, _: t + 1, jnp.sin),
    ],
)
def test_a_threshold_that_is_only_crossed_is_cut(model, precision):
    with jax.enable_x64(precision == 64):
        assert cut_series(*request_of(model)) is not None


@pytest.mark.slow
def test_an_outer_loop_of_one_step_has_a_start():
    def model():
        def year(x, shocks):
            return lax.scan(lambda x, shock: (x / 2 + shock,) * 2, x, shocks)

        constraint("y", lax.scan(year, normal("first"), normal("v", 1, STEPS))[1].ravel()[::3])

    _, search = cut_series(*request_of(model))
    assert np.isfinite(search.prior_draws(FIXED_KEY)).all()
