"""Moving along a flow: by an adaptive solver or by fixed jumps, and with or without a density."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm

from numpyro_coarea._util.arguments import as_count, as_positive
from numpyro_coarea.flows.networks.objectives import Objective
from numpyro_coarea.flows.records import DRAW_STATUSES


class Solver(NamedTuple):
    """The budget of Tsitouras' adaptive method for each draw, or the jumps that replace it."""

    tolerance: float
    max_steps: int
    num_jumps: int | None = None

    @classmethod
    def of(cls, tolerance: float, max_steps: int) -> "Solver":
        return cls(as_positive("tolerance", tolerance), as_count("max_steps", max_steps))


DRAWS = Solver(tolerance=1e-3, max_steps=256)
DENSITIES = Solver(tolerance=1e-4, max_steps=256)


class Solved(NamedTuple):
    value: Any
    status: Any  # an index into DRAW_STATUSES
    num_steps: Any


@eqx.filter_jit
def push(field: Objective, solver: Solver, batch: tuple[Array, Array]) -> Solved:
    """The ends of the paths from a batch of base draws, each with its own data."""

    def one(x: Array, data: Array) -> Solved:
        if solver.num_jumps is None:
            return _solve(field.velocity, solver, 0, 1, x, data)
        end = jumps(field, x, data, solver.num_jumps)
        status = jnp.where(jnp.isfinite(end).all(), 0, DRAW_STATUSES.index("non-finite"))
        return Solved(end, status, jnp.asarray(solver.num_jumps))

    return jax.vmap(one)(*batch)


@eqx.filter_jit
def log_density(field: Objective, solver: Solver, batch: tuple[Array, Array]) -> Solved:
    """By Liouville's formula, back along each path, with the exact divergence."""

    def with_divergence(t: Array, state: tuple[Array, Array], data: Array) -> tuple[Array, Array]:
        velocity, push_forward = jax.linearize(lambda x: field.velocity(t, x, data), state[0])
        return velocity, jnp.trace(jax.vmap(push_forward)(jnp.eye(len(velocity), dtype=t.dtype)))

    def one(x: Array, data: Array) -> Solved:
        solved = _solve(with_divergence, solver, 1, 0, (x, jnp.zeros((), x.dtype)), data)
        base, change = solved.value
        return solved._replace(value=norm.logpdf(base).sum() + change)

    return jax.vmap(one)(*batch)


def jumps(field: Objective, start: Array, data: Array, count: int) -> Array:
    """From t = 0 to t = 1 in equal steps of the objective's own kind."""
    times = jnp.linspace(0, 1, count + 1, dtype=start.dtype)

    def step(x: Array, ends: tuple[Array, Array]) -> tuple[Array, None]:
        return field.jump(*ends, x, data), None

    return lax.scan(step, start, (times[:-1], times[1:]))[0]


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
