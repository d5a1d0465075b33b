"""Solving a flow's ODE: to draw, to find a density, and as a smooth map for a sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm

from numpyro_coarea.flows.objective import FlowMatching
from numpyro_coarea.flows.records import DRAW_STATUSES


class Solver(NamedTuple):
    """The budget of Tsitouras' adaptive method, for each draw."""

    tolerance: float
    max_steps: int


class Solved(NamedTuple):
    value: Any
    status: Array  # an index into DRAW_STATUSES
    num_steps: Array


@eqx.filter_jit
def push(field: FlowMatching, solver: Solver, batch: tuple[Array, Array]) -> Solved:
    """The ends of the paths from a batch of base draws, each with its own data."""
    return jax.vmap(lambda x, data: _solve(field, solver, 0, 1, x, data))(*batch)


@eqx.filter_jit
def log_density(field: FlowMatching, solver: Solver, batch: tuple[Array, Array]) -> Solved:
    """By Liouville's formula, back along each path, with the exact divergence."""

    def with_divergence(t: Array, state: tuple[Array, Array], data: Array) -> tuple[Array, Array]:
        velocity, push_forward = jax.linearize(lambda x: field(t, x, data), state[0])
        return velocity, jnp.trace(jax.vmap(push_forward)(jnp.eye(len(velocity), dtype=t.dtype)))

    def one(x: Array, data: Array) -> Solved:
        solved = _solve(with_divergence, solver, 1, 0, (x, jnp.zeros((), x.dtype)), data)
        base, change = solved.value
        return solved._replace(value=norm.logpdf(base).sum() + change)

    return jax.vmap(one)(*batch)


def smooth_push(field: FlowMatching, base: Array, data: Array, num_steps: int) -> Array:
    """Fixed steps of the classical Runge–Kutta method, in the precision of `base`.

    Adaptive steps would make the map jump, and a constraint on it needs two derivatives.
    """
    field, data = jax.tree.map(lambda leaf: jnp.asarray(leaf, base.dtype), (field, data))
    h = 1 / num_steps
    nodes = jnp.array([0, 1 / 2, 1 / 2, 1], base.dtype)
    weights = jnp.array([1 / 6, 1 / 3, 1 / 3, 1 / 6], base.dtype)

    def step(x: Array, t: Array) -> tuple[Array, None]:
        # A loop over the stages compiles the network once, not four times.
        def stage(slope: Array, node: Array) -> tuple[Array, Array]:
            slope = field(t + node * h, x + node * h * slope, data)
            return slope, slope

        return x + h * weights @ lax.scan(stage, jnp.zeros_like(x), nodes)[1], None

    return lax.scan(step, base, h * jnp.arange(num_steps, dtype=base.dtype))[0]


def _solve(field: Callable, solver: Solver, t0: int, t1: int, start: Any, data: Array) -> Solved:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=jnp.float32(t0),
        t1=jnp.float32(t1),
        dt0=jnp.float32(0.25 * (t1 - t0)),
        y0=start,
        args=data,
        stepsize_controller=diffrax.PIDController(solver.tolerance, solver.tolerance),
        max_steps=solver.max_steps,
        adjoint=diffrax.ForwardMode(),  # a plain loop, with no checkpoints
        throw=False,
    )
    end = jax.tree.map(lambda leaf: leaf[0], solution.ys)
    is_finite = jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(end))))
    status = jnp.select(
        [
            solution.result == diffrax.RESULTS.max_steps_reached,
            (solution.result != diffrax.RESULTS.successful) | ~is_finite,
        ],
        [DRAW_STATUSES.index("max-steps-reached"), DRAW_STATUSES.index("non-finite")],
    )
    return Solved(end, status, solution.stats["num_steps"])
