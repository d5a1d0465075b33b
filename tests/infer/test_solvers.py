"""Users' own solvers, with no option set. Each computes eˣ, so each has the same exact answer."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from jax import lax
from jax.experimental.ode import odeint
from support import assert_mean, draws_of, normal, run, slow_but, start

from numpyro_coarea import ConstraintWarning, constraint
from numpyro_coarea.infer.run import run_of


def by_diffrax(x, **options):
    term = diffrax.ODETerm(lambda t, y, rate: rate * y)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.2, 1.0, args=x, **options).ys[0]


def by_diffrax_forward(x):
    return by_diffrax(x, adjoint=diffrax.ForwardMode())


def by_odeint(x):
    return odeint(lambda y, t, rate: rate * y, jnp.ones(1), jnp.array([0.0, 1.0]), x)[1, 0]


def by_lineax(x):
    matrix = jnp.array([[jnp.exp(-x), 0], [1, 1]])
    return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), jnp.ones(2)).value[0]


def by_optimistix(x):
    solver = optimistix.Newton(rtol=1e-8, atol=1e-8)
    return optimistix.root_find(lambda y, x: jnp.log(y) - x, solver, jnp.exp(x) / 2, x).value


def with_reverse_rule(exponential):
    fn = jax.custom_vjp(exponential)
    fn.defvjp(lambda x: (exponential(x),) * 2, lambda value, cotangent: (value * cotangent,))
    return fn


by_custom_vjp = with_reverse_rule(lambda x: jnp.exp(x))


@jax.custom_vjp
def by_callback(x):
    return jax.pure_callback(np.exp, x, x)


by_callback.defvjp(
    lambda x: (by_callback(x), x),
    lambda x, cotangent: (jax.pure_callback(lambda x, c: np.exp(x) * c, x, x, cotangent),),
)


def in_single_precision(x):
    return jnp.exp(x.astype("float32")).astype(x.dtype)


@pytest.mark.parametrize(
    ("exponential", "jacobian", "has_curvature"),
    slow_but(
        [5],
        [
            (by_diffrax, "reverse", False),
            (by_diffrax_forward, "forward", True),
            (by_odeint, "reverse", True),
            (by_lineax, "reverse", True),
            (by_optimistix, "reverse", True),
            (by_custom_vjp, "reverse", True),
            (by_callback, "serial", False),
            (in_single_precision, "reverse", True),
        ],
    ),
    ids=["diffrax", "forward", "odeint", "lineax", "optimistix", "vjp", "callback", "float32"],
)
def test_solver(exponential, jacobian, has_curvature):
    def model():
        constraint("c", normal("y") * exponential(normal("x")), obs=1)

    mcmc = run(model, draws=1500, warmup=200)
    modes = run_of(mcmc).prepared.surface.modes
    assert (modes.jacobian, modes.curvature is not None) == (jacobian, has_curvature)
    assert_mean(draws_of(mcmc)["x"], 0.2014, unlike=0.5063)


def test_the_search_steps_around_a_solver_that_raises_on_some_draws():
    def model():
        x = normal("x", 2)
        constraint("c", eqx.error_if(x, x[0] < 0, "no solution").sum(), obs=6)

    with pytest.warns(ConstraintWarning, match="'c'.*no solution.*throw=False"):
        assert start(model).z["x"].sum() == pytest.approx(6)


def test_a_solver_that_raises_while_sampling_names_the_remedy():
    def model():
        x = normal("x", 2)
        constraint("c", eqx.error_if(x, x[0] > 2.5, "no solution").sum(), obs=0)

    with pytest.raises(Exception, match=r"'c'.*throws.*no solution.*throw=False"):
        draws_of(run(model, init_params={"x": np.zeros(2)}, draws=20_000))


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.filterwarnings("ignore:Dropping the redundant rows")
@pytest.mark.optimised
def test_a_jacobian_that_jax_miscompiles_in_one_mode(repeats):
    """JAX 0.10.2 gives all ones for this row in reverse mode."""

    def model():
        constraint("c", jnp.repeat(jnp.cumsum(normal("x", 11))[5:6], repeats), obs=2)

    assert_mean(draws_of(run(model, draws=1000))["x"], np.repeat([1 / 3, 0], [6, 5]))


@pytest.mark.slow
def test_a_wrong_reverse_mode_gives_way_to_a_right_forward_one():
    def exponential(x):
        def solve(transposed):
            return lambda _, b: b * jnp.exp(lax.stop_gradient(x)) * (1 + transposed * x)

        return lax.custom_linear_solve(lambda y: y * jnp.exp(-x), 1.0, solve(0), solve(1))

    mcmc = run(lambda: constraint("c", normal("y") * exponential(normal("x")), obs=1))
    assert run_of(mcmc).prepared.surface.modes.jacobian == "forward"
    assert_mean(draws_of(mcmc)["x"], 0.2014, unlike=0.5063)
