"""Points of the surface, solved for through charts, with their importance weights.

A solve is a function of the chart and z alone. The check of reach relies on that.
"""

from collections.abc import Callable
from functools import partial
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
from numpyro_coarea.manifold.projection import Explicit, Limits, broyden
from numpyro_coarea.manifold.surface import Point, Surface

# A batch waits for its slowest, and the local moves cover what is given up. Many rows take longer.
_MAX_SOLVES, _MOST_EXTRA = 20, 15
_MAX_ENTRIES = 2**22  # of the Jacobians that are held at once


class Draws(NamedTuple):
    """All that is random in some proposals."""

    chart: Array
    normals: Array
    width: Array
    threshold: Array  # a logarithm of a uniform, for the test of acceptance

    @property
    def z(self) -> Array:
        return self.normals * self.width[..., None]


class Proposal(NamedTuple):
    point: Point  # its position, potentials and tolerance alone
    log_weight: Array  # −∞ if it has failed
    responsibilities: Array  # each chart's share of the claims on it
    failure: Array
    num_solves: Array
    duals: Array | None  # where they can refit the charts
    squares: Array  # of z


def draw(key: Array, atlas: Atlas, count: int) -> Draws:
    normals, uniforms = normals_and_uniforms(key, atlas.num_drawn, 3, atlas.centre.dtype, (count,))
    which, width, threshold = uniforms.T
    width = charts.width_from(width, atlas.dimension).astype(normals.dtype)
    return Draws(pick(atlas.log_share, which), normals, width, jnp.log(threshold))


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
    # From this far, a Newton step ends within the tolerance on a bend of this width.
    axes = atlas.axes[:, atlas.num_hyperparameters :]
    widths = jnp.linalg.norm(axes / scale, axis=2).min(axis=1, initial=1)
    tolerances = jnp.maximum(2 * atlas.tolerance, jnp.sqrt(atlas.tolerance * widths))
    lengths = jnp.linalg.norm(atlas.normals / scale, axis=2).max(axis=1, initial=0)

    def solve(inputs: tuple[Array, charts.Guess]) -> tuple[Array, Array, Array]:
        index, guess = inputs

        def position(v: Array) -> Array:
            move = charts.along_normals(atlas, index, v)
            return (
                guess.position + (move if guess.growth is None else move * guess.growth)
            ) / scale

        is_drawn = guess.squares <= charts.farthest(atlas.dimension) ** 2
        tolerance = tolerances[index] / lengths[index]
        return _solve(surface, safe, position, guess.inverse, tolerance, is_drawn)

    def finish(inputs: tuple[Array, ...]) -> Proposal:
        index, position, failure, num_solves, squares = inputs
        # The model may go side by side even where its factorisations may not.
        measured = of_model(partial(_measured, surface), position)
        inputs = index, tolerances[index], position, failure, measured
        has_few_rows = surface.num_rows <= charts.FEW_ROWS
        point, failure, *rest = _for_each(partial(_claimed, atlas, surface), inputs, has_few_rows)
        point, failure = of_model(partial(_landed, surface), (point, failure))
        log_weight, responsibilities, duals = rest
        log_weight -= point.potential
        failure = first_failure(failure, (jnp.isfinite(log_weight), Failure.PROJECTION))
        log_weight = jnp.where(failure == Failure.NONE, log_weight, -jnp.inf)
        return Proposal(point, log_weight, responsibilities, failure, num_solves, duals, squares)

    def of_model(fn: Callable, rows: Any) -> Any:
        return _for_each(surface.for_vmap(fn) if is_batched else fn, rows, is_batched)

    guesses = jax.vmap(partial(charts.placed, atlas))(draws.chart, draws.z)
    solved = draws.chart, *of_model(solve, (draws.chart, guesses)), guesses.squares
    return in_groups(finish, solved, max(_MAX_ENTRIES // max(atlas.normals[0].size, 1), 1))


def in_groups(fn: Callable, rows: Any, most: int) -> Any:
    """`fn` of at most so many rows at a time."""
    count = len(jax.tree.leaves(rows)[0])
    width = max(each for each in range(1, min(most, count) + 1) if count % each == 0)
    if width == count:
        return fn(rows)
    found = lax.map(
        fn, jax.tree.map(lambda a: a.reshape(count // width, width, *a.shape[1:]), rows)
    )
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), found)


def light(point: Point) -> Point:
    """Without what is as large as a Jacobian, or belongs to a force."""
    blank: Any = None
    return point._replace(gradient=blank, tangent_gradient=blank, factor=blank, residual=blank)


def _for_each(fn: Callable, rows: Any, is_batched: bool) -> Any:
    if len(jax.tree.leaves(rows)[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(jax.tree.map(itemgetter(0), rows)))
    return jax.vmap(fn)(rows) if is_batched else lax.map(fn, rows)


def _solve(
    surface: Surface,
    safe: Array,
    position_at: Callable[[Array], Array],
    inverse: Array,
    tolerance: Array,
    is_drawn: Array,
) -> tuple[Array, Array, Array]:
    """Broyden's method stops early: the Jacobian that the weight needs gives a last Newton step."""
    v, failure, num_solves = jnp.zeros_like(inverse, shape=len(inverse)), jnp.int32(0), jnp.int32(0)
    if surface.num_rows:
        most = _MAX_SOLVES + min(len(v) // 4, _MOST_EXTRA)
        limits = Limits(tolerance, tolerance, _reach(surface), most)
        v, failure, num_solves = broyden(
            lambda v: surface.residual(position_at(v)), v, Explicit(inverse), limits, ~is_drawn
        )
    # A solver may fail off the surface, which says nothing of the posterior.
    failure = jnp.int32(jnp.where(is_drawn & (failure == Failure.NONE), 0, Failure.PROJECTION))
    # Derivatives of a failed solve may raise, so they are only taken where it has succeeded.
    position = jnp.where(failure == Failure.NONE, position_at(v), safe)
    if surface.num_rows and surface.is_guarded:
        failure = first_failure(failure, (surface.is_safe(position), Failure.NON_FINITE))
        position = jnp.where(failure == Failure.NONE, position, safe)
    return position, failure, num_solves


def _measured(surface: Surface, position: Array) -> tuple:
    return surface.linearize(position), surface.plain_potential(position)[0]


def _claimed(atlas: Atlas, surface: Surface, inputs: tuple) -> tuple:
    """The point after the Newton step, and its log weight but for its potential."""
    index, tolerance, position, failure, measured = inputs
    point = surface.point_from(position, *measured)
    step = point.factor.correction(point.residual)
    is_near = jnp.linalg.norm(step) <= 2 * jnp.maximum(tolerance, 2 * point.tolerance)
    failure = first_failure(
        failure,
        (jnp.isfinite(point.plain_potential + jnp.sum(point.residual)), Failure.NON_FINITE),
        (point.is_finite, Failure.JACOBIAN),
        (is_near, Failure.PROJECTION),
    )
    if surface.num_rows:
        point = point._replace(position=position - jnp.where(failure == Failure.NONE, step, 0))
    duals = surface.duals(point)
    _, log_densities, log_claims = charts.claims(atlas, surface, point.position, duals)
    total = logsumexp(log_claims)
    is_own = np.arange(len(log_claims)) == index  # a sum compiles to less than an index
    log_weight = jnp.sum(jnp.where(is_own, log_claims - log_densities, 0)) - total
    log_weight -= point.factor.half_log_det
    shares = jnp.exp(log_claims - total)
    return light(point), failure, log_weight, shares, duals if atlas.is_refitted else None


def _landed(surface: Surface, inputs: tuple[Point, Array]) -> tuple[Point, Array]:
    point, failure = inputs
    if surface.num_rows:
        plain, _ = surface.plain_potential(point.position)
        potential = point.potential - point.plain_potential + plain
        point = point._replace(potential=potential, plain_potential=plain)
    is_kept = surface.keeps_dropped_rows(surface.latents_of(point), point.tolerance)
    return point, first_failure(failure, (is_kept, Failure.PROJECTION))


def _reach(surface: Surface) -> float:
    """Of the first correction, in the chart's own units: several times a typical draw's length."""
    return 6 * (1 + surface.dimension) ** 0.5
