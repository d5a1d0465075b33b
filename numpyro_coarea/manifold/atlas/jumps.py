"""A batch of Metropolis–Hastings jumps, exact however poor the charts are.

The chain's state is a point and a chart, drawn in proportion to the charts' claims on the point. A
chart may not reach the point: its solve may fail there, or find another root. No jump could then
come back, so none may leave, and the batch stays where it is.

Jumps are independent, or else autoregressive in the normals behind z. A group of those draws a
centre about the chain's own normals, and its proposals about that centre. Given the centre they are
independent, and have the same weights.

Where every state is kept as a draw, independent jumps are not tested one by one, but `resampled`.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea.manifold.atlas import charts, proposals
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.proposals import Draws, Proposal
from numpyro_coarea.manifold.projection import return_tolerance
from numpyro_coarea.manifold.surface import Point, Surface

GROUP = 4  # autoregressive proposals about one centre
_PERIOD, _CLOSER = 4, 5  # groups, of which one stays so much closer that it leaves a heavy point


class JumpBatch(NamedTuple):
    """Its first entry is the point where it began, which the check of reach solves for again."""

    points: Point  # their positions, potentials and tolerances
    path: Array  # the entry at which the chain is, once each has been proposed
    log_weights: Array
    failures: Array
    num_solves: Array
    is_within_reach: Array
    squares: Array  # of z


class _Current(NamedTuple):
    entry: Array
    log_weight: Array


def jump(
    key: Array,
    atlas: Atlas,
    surface: Surface,
    point: Point,
    size: int,
    *,
    is_batched: bool,
    correlation: Array | None = None,
    resamples: bool = False,
) -> JumpBatch:
    """Make `size` − 1 jumps. Wherever its path is read, the chain has the law that `point` had.

    `correlation` is that of a proposal's normals with the chain's own.
    """
    key, centre_key = (key, key) if correlation is None else jax.random.split(key)
    draws, indices = proposals.draw(key, atlas, size), jnp.arange(size, dtype=jnp.int32)
    here = charts.claims(atlas, surface, point.position, surface.duals(point))
    chart = proposals.pick(here.log_claims, jnp.exp(draws.threshold[0]))

    def offer(current: _Current, draws: Draws, indices: Array) -> tuple[_Current, tuple]:
        is_first = indices == 0
        draws = draws._replace(
            chart=jnp.where(is_first, chart, draws.chart),
            normals=jnp.where(is_first[:, None], here.z[chart], draws.normals),
            width=jnp.where(is_first, 1, draws.width),
        )
        solved = proposals.propose(atlas, surface, draws, point.position, is_batched=is_batched)
        first = jax.tree.map(itemgetter(0), solved)
        is_reached = is_within_reach(point, here.log_claims[chart], first)
        own = jnp.where(is_reached, first.log_weight, jnp.inf)
        current = current._replace(log_weight=jnp.where(is_first[0], own, current.log_weight))
        if resamples and correlation is None:
            path = resampled(solved.log_weight.at[0].set(own), jnp.exp(draws.threshold[1]))
        else:
            offers = _Current(indices, solved.log_weight), draws.threshold
            current, path = lax.scan(_decide, current, offers)
        is_reached = jnp.broadcast_to(is_reached, path.shape)
        return current, (solved._replace(duals=None), path, is_reached)

    def offer_nearby(carry: tuple[_Current, Array], group: tuple) -> tuple[tuple, tuple]:
        (current, own), (draws, indices, noise, renewed) = carry, group
        kept, fresh = jnp.sqrt(1 - renewed), jnp.sqrt(renewed)
        normals = kept * (kept * own + fresh * noise) + fresh * draws.normals
        moved, results = offer(current, draws._replace(normals=normals), indices)
        own = jnp.where(moved.entry == current.entry, own, normals[moved.entry - indices[0]])
        return (moved, own), results

    begin = _Current(jnp.int32(0), jnp.zeros_like(point.potential))
    if correlation is None:
        _, (solved, path, is_reached) = offer(begin, draws, indices)
    else:
        noise, uniforms = normals_and_uniforms(
            centre_key, atlas.num_drawn, 1, point.position.dtype, (size // GROUP,)
        )
        own = _normals_behind(atlas, chart, here.z[chart], draws.normals[0], uniforms[0, 0])
        groups = jax.tree.map(lambda a: a.reshape(-1, GROUP, *a.shape[1:]), (draws, indices))
        is_close = np.arange(len(noise)) % _PERIOD == _PERIOD - 1
        renewed = jnp.where(is_close, (1 - correlation) / _CLOSER, 1 - correlation)
        _, results = lax.scan(offer_nearby, (begin, own), (*groups, noise, renewed))
        solved, path, is_reached = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), results)
    points = jax.tree.map(lambda a, b: a.at[0].set(b), solved.point, proposals.light(point))
    outcome = solved.log_weight, solved.failure, solved.num_solves
    return JumpBatch(points, path, *outcome, is_reached[0], solved.squares)


def resampled(log_weights: Array, uniform: Array) -> Array:
    """A path from entry 0, by systematic resampling. An infinite weight there holds it.

    Lay the weights around a circle. The chain is uniform on it, and stays so under any turn that
    does not depend on which entry is its own. Equal steps then visit each entry in proportion to
    its weight, where Metropolis's holding times would be geometric. They stop short of a whole
    turn by the largest weight, or a heavy point would begin batch after batch.
    """
    top = log_weights.max()
    weights = jnp.exp(jnp.where(log_weights == top, 0, log_weights - top))
    ends, times = jnp.cumsum(weights), np.linspace(0, 1, len(weights), dtype=weights.dtype)
    places = uniform * weights[0] + times * (ends[-1] - 1)
    path = jnp.sum(ends[:-1] <= places[:, None], axis=1, dtype=jnp.int32)
    return jnp.where((weights[path] > 0) & (times > 0), path, 0)  # whatever the rounding


def _decide(current: _Current, offer: tuple[_Current, Array]) -> tuple[_Current, Array]:
    new, threshold = offer
    accept = threshold < new.log_weight - current.log_weight
    current = _Current(*(jnp.where(accept, a, b) for a, b in zip(new, current, strict=True)))
    return current, current.entry


def _normals_behind(atlas: Atlas, chart: Array, z: Array, fresh: Array, uniform: Array) -> Array:
    """A draw of the standard normals from which this chart would have made z."""
    size, rank = atlas.dimension, atlas.axes.shape[1]
    normals = z / charts.width_from(uniform, size, charts.chance_of_wide(z @ z, size))
    if atlas.spread is None:
        return normals
    return normals.at[rank:].add(fresh[rank:] - charts.beyond_axes(atlas, chart, fresh[rank:]))


def is_within_reach(point: Point, log_claim: Array, again: Proposal) -> Array:
    """Whether the chart's solve has come back to the point.

    In potential too: the batched model is another program, whose Jacobian is otherwise unchecked.
    """
    near, eps = return_tolerance(point), jnp.finfo(point.position.dtype).eps
    allowance = 0.01 + 100 * near + 100 * eps * jnp.abs(point.potential)
    # A solve ends by a Newton step along the true normals, which moves it a little in the chart.
    gap = jnp.maximum(10 * near, 4 * jnp.sqrt(point.tolerance))
    is_same = jnp.linalg.norm(again.point.position - point.position) <= gap
    is_same &= jnp.abs(again.point.potential - point.potential) <= allowance
    return is_same & jnp.isfinite(log_claim + again.log_weight)
