"""One chain of CoCoS: its state, and one iteration as a pure function."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.trees import select
from numpyro_coarea.manifold.adaptation import Adaptation, AdaptState, Schedule
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.settle import is_current, rounding_at, settle, unsettled
from numpyro_coarea.manifold.surface import Point, Surface
from numpyro_coarea.manifold.transitions import Transition
from numpyro_coarea.model.table import SiteTable


class CoCoSState(NamedTuple):
    """Any of these can be an `extra_field`. Names that `NUTS` has keep their meaning.

    Attributes:
        failure: why the last trajectory ended early, as a `Failure`.
        failure_counts: iterations since warm-up by `Failure`, which thinning does not lose.
        num_solves: evaluations of the rows in the last iteration, apart from its Jacobians.
        num_stuck: how many iterations in a row the chain has not moved.
    """

    i: Array
    z: dict[str, Array]
    energy: Array
    num_steps: Array
    accept_prob: Array
    mean_accept_prob: Array
    failure: Array
    failure_counts: Array
    num_solves: Array
    num_stuck: Array
    adapt_state: AdaptState
    point: Point
    rounding: Array
    rng_key: Array

    @property
    def potential_energy(self) -> Array:
        return self.point.potential

    @property
    def half_log_det(self) -> Array:
        """log √det G, in the coordinates of the mass matrix."""
        return self.point.potential - self.point.plain_potential

    @property
    def diverging(self) -> Array:
        """Energy errors alone: the other failures are part of a correct run."""
        return self.failure == Failure.DIVERGENCE


@dataclass(frozen=True)
class Chain:
    table: SiteTable
    transition: Transition
    adaptation: Adaptation

    def init(
        self, surface: Surface, position: Array, step_size: Array, schedule: Schedule, key: Array
    ) -> CoCoSState:
        zero, count = jnp.zeros((), position.dtype), jnp.int32(0)
        return CoCoSState(
            i=count,
            z=self.table.unflatten(surface.scale * surface.split(position)[0]),
            energy=zero,
            num_steps=count,
            accept_prob=zero,
            mean_accept_prob=zero,
            failure=count,
            failure_counts=jnp.zeros(len(Failure), jnp.int32),
            num_solves=count,
            num_stuck=count,
            adapt_state=self.adaptation.init(step_size, surface.scale, schedule),
            point=jax.tree.map(jnp.asarray, unsettled(surface, position)),
            rounding=surface.rounding,
            rng_key=key,
        )

    def step(self, surface: Surface, start: Array, state: CoCoSState) -> CoCoSState:
        """`start` is a position on `surface`, for a chain that new data have left too far off."""
        adapt_state, i = state.adapt_state, state.i + 1
        scale = jnp.sqrt(adapt_state.inverse_mass_matrix)
        start = surface.rescaled(start, scale)
        surface = replace(surface, scale=scale, rounding=state.rounding)
        before = self._current_point(surface, start, state)
        key = jax.random.fold_in(state.rng_key, i)
        point, info = self.transition(key, surface, before, adapt_state.tuning)

        since_warmup = i - adapt_state.schedule.num_warmup
        is_warmup = since_warmup <= 0
        counted = jnp.where(is_warmup, i, since_warmup)
        return CoCoSState(
            i=i,
            z=self.table.unflatten(surface.latents_of(point)),
            energy=info.energy,
            num_steps=info.num_steps,
            accept_prob=info.acceptance_rate,
            mean_accept_prob=state.mean_accept_prob
            + (info.acceptance_rate - state.mean_accept_prob) / counted,
            failure=info.failure,
            failure_counts=state.failure_counts
            + ((jnp.arange(len(Failure)) == info.failure) & ~is_warmup),
            num_solves=info.num_solves + 1,
            num_stuck=jnp.where(jnp.all(point.position == before.position), state.num_stuck + 1, 0),
            adapt_state=lax.cond(
                is_warmup,
                lambda: self.adaptation.update(adapt_state, i, point, info),
                lambda: adapt_state,
            ),
            point=point,
            rounding=jnp.maximum(state.rounding, rounding_at(surface, point, is_warmup)),
            rng_key=state.rng_key,
        )

    def _current_point(self, surface: Surface, start: Array, state: CoCoSState) -> Point:
        """The cached point, unless the scale, the data or `z` have changed since it was computed.

        `MCMC` tells a kernel of none of these, not even when it resumes on another data set.
        """
        latents = self.table.flatten(state.z)
        cached, eta = surface.split(state.point.position)
        has_moved = jnp.any(latents != surface.scale * cached)
        position = jnp.concatenate([jnp.where(has_moved, latents / surface.scale, cached), eta])
        point = state.point._replace(position=position)
        is_stale = has_moved | ~is_current(surface, point)
        with_force = self.transition.with_force
        settled = settle(surface, point, is_stale, with_force=with_force, fallback=start)
        # A chain that cannot settle stands still, which `diagnose` reports. NaN is never a draw.
        return select(jnp.isnan(settled.position[0]), point, settled)
