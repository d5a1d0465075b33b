"""A model is its program, with its constants: what is shared between runs, and what never is."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from support import ROOT, assert_mean, assert_moments, draws_of, normal, run, slow_but, with_bar

from numpyro_coarea import CoCoS, constraint, inequality
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable

KEY = jax.random.key(0)


def program_of(model, *args):
    bound = BoundModel.of(model, args).as_sampled()
    return trace_program(bound, SiteTable.of(bound.first_trace()))


def with_a_wall(stiffness, total=0.0):
    """At a total of 0, E[x₀] is −0.012 for a stiffness of 0.1, and −0.250 for 100."""
    x = normal("x", 2)
    constraint("c", x.sum(), obs=total)
    numpyro.factor("wall", -stiffness * jnp.maximum(x[0] - 0.5, 0) ** 2)


@pytest.mark.parametrize("jit_model_args", slow_but([0], [False, True]))
def test_a_change_that_does_not_show_at_the_start_reaches_a_second_run(jit_model_args):
    closed_over = {"stiffness": 0.1}
    kernel = CoCoS(lambda total: with_a_wall(closed_over["stiffness"], total))
    mcmc, total = with_bar(kernel, draws=2000, jit_model_args=jit_model_args), jnp.zeros(())
    mcmc.run(KEY, total)
    assert_mean(draws_of(mcmc)["x"][..., 0], -0.012, unlike=-0.250)
    closed_over["stiffness"] = 100.0
    mcmc.run(KEY, total)
    assert_mean(draws_of(mcmc)["x"][..., 0], -0.250, unlike=-0.012)


def by_rule(matrix, rule_matrix):
    @jax.custom_vjp
    def solve(x):
        return matrix @ x

    solve.defvjp(lambda x: (solve(x), None), lambda _, back: (back @ rule_matrix,))
    constraint("c", solve(normal("x", 3)))


def by_callback(matrix):
    like = jax.ShapeDtypeStruct((1,), float)
    solve = jax.custom_jvp(lambda x: jax.pure_callback(lambda x: matrix @ x, like, x))
    solve.defjvps(lambda move, *_: move.sum(keepdims=True))
    constraint("c", solve(normal("x", 3)))


def in_a_loop(rate):
    end, _ = lax.scan(lambda x, shock: (rate * x + shock, None), 0.0, normal("shocks", 3))
    constraint("c", eqx.error_if(end, end > 1e9, "too far"))


def by_inner_jit(matrix):
    constraint("c", jax.jit(lambda x: matrix @ x)(normal("x", 3)))


def by_batching_rule(matrix):
    constraint("c", (x := normal("x", 3)).sum())
    numpyro.deterministic("d", jax.custom_batching.sequential_vmap(lambda x: matrix @ x)(x))


ONES, TWOS = np.ones((1, 3)), np.full((1, 3), 2.0)


@pytest.mark.parametrize(
    ("model", "first", "second", "shares_code"),
    [
        (with_a_wall, (0.1,), (100.0,), True),
        (with_a_wall, (0.1, np.array(0.0)), (0.1, np.array(1e-300)), True),
        (in_a_loop, (np.array(0.5),), (np.array(0.6),), True),
        (by_rule, (ONES, ONES), (ONES, TWOS), False),  # only the derivative shows it
        (by_callback, (ONES,), (TWOS,), False),
        (by_inner_jit, (ONES,), (TWOS,), False),
        (by_batching_rule, (ONES,), (TWOS,), False),
        (lambda i: constraint("c", normal("x", 3)[i]), (0,), (1,), False),
    ],
)
def test_other_constants_make_another_identity(model, first, second, shares_code):
    one, again, other = (program_of(model, *args) for args in (first, first, second))
    assert one.identity == again.identity
    assert one.identity != other.identity
    assert (one.whole.code == other.whole.code) == shares_code


def test_a_program_keeps_the_data_that_it_was_traced_on():
    matrix = np.ones((1, 3))
    program = program_of(lambda: constraint("c", matrix @ normal("x", 3)))
    matrix[...] = 2
    assert program.functions["rows_fn"](np.ones(3))[0] == 3


@pytest.mark.parametrize("model", [by_inner_jit, lambda matrix: by_rule(ONES, matrix)])
def test_code_is_not_shared_once_an_array_inside_it_has_changed(model):
    matrix = np.ones((1, 3))
    first, second = program_of(model, matrix), program_of(model, np.ones((1, 3)))
    assert first.functions["rows_fn"](np.ones(3))[0] == 3
    assert first.whole.code == second.whole.code
    matrix *= 2
    assert first.whole.code != second.whole.code
    assert jax.jit(second.functions["rows_fn"])(np.ones(3))[0] == 3


@pytest.mark.parametrize("kind", ["callback", "rule"])
def test_code_is_not_shared_once_a_variable_that_it_closes_over_has_moved_on(kind):
    def sweep():
        def times_gain(x):
            return gain * x

        def model():
            x = normal("x")
            solve = jax.custom_vjp(lambda x: x)
            solve.defvjp(lambda x: (x, None), lambda _, back: (times_gain(back),))
            constraint("c", solve(x) if kind == "rule" else jax.pure_callback(times_gain, x, x))

        for gain in (1.0, 2.0):  # noqa: B007
            yield program_of(model).whole.code

    first, second = sweep(), sweep()
    old, new = next(first), next(second)
    assert old == new
    next(first)
    assert old != new


@pytest.mark.slow
def test_a_model_of_the_same_form_gets_its_own_posterior():
    for total in (3.0, -6.0):
        x = draws_of(run(lambda total=total: constraint("c", normal("x", 3).sum(), obs=total)))
        assert_moments(x["x"], total / 3, np.sqrt(2 / 3))


def curved(y, scale):
    x = normal("x", 3, scale=scale)
    numpyro.deterministic("twice", 2 * x)
    constraint("c", jnp.sum(x + x**3 / 50), obs=y)


def noisy(y, scale):
    constraint("c", normal("x", 3, scale=scale).sum(), obs=y, noise=0.01)


def banded(y, scale):
    constraint("c", jnp.diff(normal("x", 101, scale=scale)), obs=y / 100)


def flat(y, scale):
    x = numpyro.sample("x", dist.HalfNormal(scale).expand([3]))
    constraint("c", x.sum(), obs=y)
    inequality("order", x[0] - x[1], lower=0)


COMPILED = []  # those that the persistent cache answers count too
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **details: (
        event.endswith("backend_compile_duration") and COMPILED.append(details)
    )
)


@pytest.mark.parametrize(
    ("model", "options"),
    slow_but(
        [0],
        [
            (curved, {"chains": 2, "chain_method": "sequential"}),
            (noisy, {"chains": 2}),
            (banded, {}),
            (flat, {}),
        ],
    ),
)
def test_new_data_and_a_new_prior_scale_compile_nothing(model, options):
    mcmc = with_bar(CoCoS(model), draws=20, warmup=60, jit_model_args=True, **options)
    COMPILED.clear()
    mcmc.run(KEY, np.array(1.0), 1.0)
    assert COMPILED
    COMPILED.clear()
    for y, scale in ((1.5, 1.0), (0.7, 1.2)):
        mcmc.run(KEY, np.array(y), scale)
    assert COMPILED == []
    draw = numpyro.handlers.substitute(model, {"x": mcmc.get_samples()["x"][-1]})
    site = numpyro.handlers.trace(draw).get_trace(np.array(y), scale)["c"]
    np.testing.assert_allclose(site["fn"].loc, site["value"], atol=0.05 if model is noisy else 1e-6)


AS_USERS_RUN_IT = """
import jax, numpy as np, support
from numpyro.infer import MCMC
from numpyro_coarea import CoCoS, diagnose

assert jax.device_count() == 1 and not jax.config.jax_enable_x64
sizes = {"num_warmup": 300, "num_samples": 1500, "num_chains": 2}
mcmc = MCMC(CoCoS(support.curve), **sizes, chain_method="sequential")
mcmc.run(jax.random.key(0), np.array(1.0))
support.assert_mean(support.draws_of(mcmc)["x"], 0.2014, unlike=0.5063)
assert mcmc.get_samples()["x"].dtype == np.float32 and diagnose(mcmc).ok
"""


@pytest.mark.slow
def test_with_the_bar_one_device_float32_and_the_default_compiler():
    hidden = ("CI", "PYTEST_XDIST_WORKER", "XLA_FLAGS", "TQDM_DISABLE")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "False"
    env["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    done = subprocess.run(
        [sys.executable, "-c", AS_USERS_RUN_IT], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "steps of size" in done.stderr
