"""A block of independent Metropolis–Hastings jumps, exact however poor the charts are.

The chain's state is a point and a chart, drawn in proportion to the charts' claims on the point. A
chart may not reach the point: its solve may fail there, or find another root. No jump could then
come back, so none may leave, and the block stays where it is.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea.manifold.atlas import charts, proposals
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.proposals import Proposal
from numpyro_coarea.manifold.projection import return_tolerance
from numpyro_coarea.manifold.surface import Point, Surface


class Block(NamedTuple):
    """Its first entry is the point where it began, which the check of reach solves for again."""

    points: Point  # without their forces
    path: Array  # the entry at which the chain is, once each has been proposed
    log_weights: Array
    failures: Array
    num_solves: Array
    is_within_reach: Array


def jump(
    key: Array, atlas: Atlas, surface: Surface, point: Point, size: int, *, is_batched: bool
) -> Block:
    """Make `size` − 1 jumps. Wherever its path is read, the chain has the law that `point` had."""
    draws = proposals.draw(key, atlas, size)
    here = charts.claims(atlas, surface, point)
    chart = proposals.pick(here.log_claims, jnp.exp(draws.threshold[0]))
    is_first = np.arange(size) == 0
    draws = draws._replace(
        chart=jnp.where(is_first, chart, draws.chart),
        z=jnp.where(is_first[:, None], here.z[chart], draws.z),
    )
    solved = proposals.propose(atlas, surface, draws, point.position, is_batched=is_batched)
    first = jax.tree.map(itemgetter(0), solved)
    is_reached = is_within_reach(point, here.log_claims[chart], first)

    def decide(held: tuple[Array, Array], offer: tuple[Array, ...]) -> tuple[tuple, Array]:
        (index, log_weight), (new_index, new_log_weight, threshold) = held, offer
        accept = threshold < new_log_weight - log_weight
        index = jnp.where(accept, new_index, index)
        return (index, jnp.where(accept, new_log_weight, log_weight)), index

    begin = jnp.int32(0), jnp.where(is_reached, solved.log_weight[0], jnp.inf)
    offers = jnp.arange(size, dtype=jnp.int32), solved.log_weight, draws.threshold
    _, path = lax.scan(decide, begin, offers)
    points = jax.tree.map(lambda leaves, leaf: leaves.at[0].set(leaf), solved.point, point)
    return Block(points, path, solved.log_weight, solved.failure, solved.num_solves, is_reached)


def is_within_reach(point: Point, log_claim: Array, again: Proposal) -> Array:
    """Whether the chart's solve has come back to the point.

    In potential too: the batched model is another program, whose Jacobian is otherwise unchecked.
    """
    near, eps = return_tolerance(point), jnp.finfo(point.position.dtype).eps
    slack = 0.01 + 100 * near + 100 * eps * jnp.abs(point.potential)
    is_same = jnp.linalg.norm(again.point.position - point.position) <= 10 * near
    is_same &= jnp.abs(again.point.potential - point.potential) <= slack
    return is_same & jnp.isfinite(log_claim + again.log_weight)
