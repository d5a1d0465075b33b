"""Points of the surface, solved for through charts, with their importance weights.

A solve is a function of the chart and z alone. The check of reach relies on that.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.jacobian.factors import combine
from numpyro_coarea.manifold.projection import Explicit, Limits, broyden
from numpyro_coarea.manifold.surface import Point, Surface

_MAX_SOLVES = 20  # a batch waits for its slowest, and the local moves cover what is given up


class Draws(NamedTuple):
    """All that is random in some proposals."""

    chart: Array
    z: Array
    threshold: Array  # a logarithm of a uniform, for the test of acceptance


class Proposal(NamedTuple):
    point: Point  # without its force
    log_weight: Array  # −∞ if it has failed
    responsibilities: Array  # each chart's share of the claims on it
    failure: Array
    num_solves: Array


def draw(key: Array, atlas: Atlas, count: int) -> Draws:
    size, dtype = atlas.axes.shape[1], atlas.centre.dtype
    normals, uniforms = normals_and_uniforms(key, size, 3, dtype, (count,))
    which, width, threshold = uniforms.T
    z = jax.vmap(charts.widened)(normals, width)
    return Draws(pick(atlas.log_share, which), z, jnp.log(threshold))


def pick(log_shares: Array, uniform: Array) -> Array:
    shares = jnp.exp(log_shares - log_shares.max())
    totals = jnp.sum(np.tri(len(shares), dtype=bool) * shares, 1)  # unlike `cumsum`, it fuses
    return jnp.int32(jnp.sum(totals < uniform[..., None] * totals[-1], axis=-1))


def propose(
    atlas: Atlas, surface: Surface, draws: Draws, safe: Array, *, is_batched: bool
) -> Proposal:
    """`safe` is a position where the model is finite, which stands in for a failed solve.

    Without `is_batched` the model is only ever called at one position at a time.
    """
    scale = charts.units(surface)
    # From twice as far as this, a Newton step ends within the tolerance on a bend of this width.
    widths = jnp.linalg.norm(atlas.axes / scale, axis=2).min(axis=1, initial=1)
    tolerances = jnp.maximum(2 * atlas.tolerance, jnp.sqrt(atlas.tolerance * widths) / 2)

    def guess(index: Array, z: Array) -> tuple[Array, ...]:
        chart = jax.tree.map(itemgetter(index), atlas)
        move = (z @ atlas.axes)[index]  # one product for the block is cheaper than copies of axes
        if surface.num_rows:
            move += combine(combine(charts.quadratics(z), chart.bend), chart.normals)
        is_drawn = charts.is_in_range(z)
        return (chart.centre + move) / scale, chart.duals / scale, tolerances[index], is_drawn

    def solve(inputs: tuple[Array, ...]) -> tuple[Point, Array, Array]:
        return _solve(surface, safe, *inputs)

    has_few_rows, guesses = (
        surface.num_rows <= charts.FEW_ROWS,
        jax.vmap(guess)(draws.chart, draws.z),
    )
    is_batched &= has_few_rows
    solve = surface.for_vmap(solve) if is_batched else solve
    points, failure, num_solves = _for_each(solve, guesses, is_batched)

    def weigh(inputs: tuple[Array, Point]) -> tuple[Array, Array]:
        index, point = inputs
        _, log_densities, log_claims = charts.claims(atlas, surface, point)
        total = logsumexp(log_claims)
        log_weight = -point.potential - point.factor.half_log_det
        is_own = np.arange(len(log_claims)) == index  # a sum compiles to less than an index
        log_weight += jnp.sum(jnp.where(is_own, log_claims - log_densities, 0)) - total
        return log_weight, jnp.exp(log_claims - total)

    log_weight, responsibilities = _for_each(weigh, (draws.chart, points), has_few_rows)
    failure = first_failure(failure, (jnp.isfinite(log_weight), Failure.PROJECTION))
    log_weight = jnp.where(failure == Failure.NONE, log_weight, -jnp.inf)
    return Proposal(points, log_weight, responsibilities, failure, num_solves)


def _for_each(fn: Callable, rows: Any, is_batched: bool) -> Any:
    return jax.vmap(fn)(rows) if is_batched else lax.map(fn, rows)


def _solve(
    surface: Surface, safe: Array, guess: Array, duals: Array, tolerance: Array, is_drawn: Array
) -> tuple[Point, Array, Array]:
    """Broyden's method stops early: the Jacobian that the weight needs gives a last Newton step."""
    position, failure, num_solves = guess, jnp.int32(Failure.NONE), jnp.int32(0)
    if surface.num_rows:
        limits = Limits(tolerance, tolerance, reach=_reach(surface), max_solves=_MAX_SOLVES)
        move, failure, num_solves = broyden(
            surface, guess, jnp.zeros_like(guess), Explicit(duals), limits, skip=~is_drawn
        )
        # A solver may fail off the surface, which says nothing of the posterior.
        position, failure = guess + move, jnp.where(failure, Failure.PROJECTION, failure)
    failure = first_failure(failure, (is_drawn, Failure.PROJECTION))
    # Derivatives of a failed solve may throw, so they are only taken where it has succeeded.
    position = jnp.where(failure == Failure.NONE, position, safe)
    if surface.num_rows:
        failure = first_failure(failure, (surface.is_safe(position), Failure.NON_FINITE))
    point = surface.point(jnp.where(failure == Failure.NONE, position, safe), with_force=False)
    step = point.factor.correction(point.residual)
    failure = first_failure(
        failure,
        (jnp.isfinite(point.plain_potential + jnp.sum(point.residual)), Failure.NON_FINITE),
        (point.is_finite, Failure.JACOBIAN),
        (
            jnp.linalg.norm(step) <= 2 * jnp.maximum(tolerance, 2 * point.tolerance),
            Failure.PROJECTION,
        ),
    )
    if surface.num_rows:
        position = point.position - jnp.where(failure == Failure.NONE, step, 0)
        plain, _ = surface.plain_potential(position)
        point = point._replace(
            position=position,
            potential=point.potential - point.plain_potential + plain,
            residual=jnp.zeros_like(point.residual),
            plain_potential=plain,
        )
    is_kept = surface.keeps_dropped_rows(surface.latents_of(point), point.tolerance)
    return point, first_failure(failure, (is_kept, Failure.PROJECTION)), num_solves


def _reach(surface: Surface) -> float:
    """Of the first correction: several times the length of a typical draw."""
    return 6 * (1 + surface.dimension) ** 0.5
