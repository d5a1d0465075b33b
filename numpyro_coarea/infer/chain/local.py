"""One iteration of a chain that makes local moves."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.noise import key_at
from numpyro_coarea._util.trees import joined, max_over_lanes, select
from numpyro_coarea.infer.chain.state import CoCoSState, CutLatents, Statistics
from numpyro_coarea.manifold.adaptation import Adaptation, AdaptState, Schedule
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.polytope.billiard import Billiard
from numpyro_coarea.manifold.reprojection import (
    compare,
    reproject,
    reproject_and_move,
    rounding_at,
    stale_point,
)
from numpyro_coarea.manifold.roots.groups import Groups
from numpyro_coarea.manifold.roots.step import among_roots
from numpyro_coarea.manifold.surface import Point, Surface
from numpyro_coarea.manifold.transitions import Transition
from numpyro_coarea.model.table import SiteTable


class Move(NamedTuple):
    """What an iteration does to the state."""

    point: Point
    adapt_state: AdaptState
    rounding: Array
    energy: Array
    accept_prob: Array
    failure: Array
    num_steps: Array
    num_solves: Array

    @classmethod
    def none(cls, state: CoCoSState) -> "Move":
        same = state.point, state.adapt_state, state.rounding, state.energy, state.accept_prob
        return cls._make([*same, *[jnp.int32(0)] * 3])


@dataclass(frozen=True)
class Chain:
    table: SiteTable
    transition: Transition
    adaptation: Adaptation

    def init(
        self, surface: Surface, position: Array, step_size: Array, schedule: Schedule, key: Array
    ) -> CoCoSState:
        """`position` is at the surface's scale, but takes no account of its dense blocks."""
        zero, count = jnp.zeros((), position.dtype), jnp.int32(0)
        position = _whitened(surface, position)
        counts = jnp.zeros(len(Failure), jnp.int32)
        return CoCoSState(
            i=count,
            z=self._sites(surface.unscaled(surface.split(position)[0]), has_states=True),
            rng_key=key,
            point=jax.tree.map(jnp.asarray, stale_point(surface, position)),
            rounding=surface.rounding,
            adapt_state=self.adaptation.init(
                step_size, surface.scale, schedule, surface.mass_factors
            ),
            statistics=Statistics(zero, count, zero, count, count, zero, counts, count, count),
        )

    def evaluated(self, surface: Surface, state: CoCoSState) -> CoCoSState:
        """In place of a warm-up, so that the first draw can tell whether the data have changed."""
        surface, _ = self.as_adapted(surface, state.point.position, state)
        point = reproject(surface, state.point.position, with_force=self.transition.with_force)
        point = select(jnp.isnan(point.position[0]), state.point, point)
        return state._replace(point=point, z=self._sites(surface.latents_of(point), True))

    def step(
        self, surface: Surface, start: Array, state: CoCoSState, groups: Groups | None = None
    ) -> CoCoSState:
        """`start` is a position on `surface`, for a chain that new data have left too far off."""
        surface, start = self.as_adapted(surface, start, state)
        # `MCMC` tells a kernel of no change in the data or `z`, not even when it resumes.
        point, has_moved = self.stored_point(surface, state)
        is_stale = has_moved | ~compare(surface, point).is_current
        state = state._replace(point=point)
        return self.recorded(surface, state, self.move(surface, start, state, is_stale, groups))

    def as_adapted(
        self, surface: Surface, start: Array, state: CoCoSState
    ) -> tuple[Surface, Array]:
        scale = jnp.sqrt(state.adapt_state.inverse_mass_matrix)
        factors = state.adapt_state.mass_factors
        adapted = replace(
            surface, scale=scale, rounding=state.rounding, mass_factors=factors, slope=state.slope
        )
        return adapted, _whitened(adapted, surface.rescaled(start, scale))

    def move(
        self,
        surface: Surface,
        start: Array,
        state: CoCoSState,
        is_stale: Array,
        groups: Groups | None,
    ) -> Move:
        """A step among any roots, a local move, and what warm-up learns from that."""
        adapt_state, i, point = state.adapt_state, state.i + 1, state.point
        if groups is not None:
            position = among_roots(key_at(state.rng_key, -i), groups, surface, point.position)
            # Under new data the chain must first return to the surface.
            position = jnp.where(
                compare(surface, point).is_nearly_current, position, point.position
            )
            point, is_stale = point._replace(position=position), jnp.bool_(True)
        transition = self.transition if state.polytope is None else Billiard(state.polytope)
        noise = transition.draw(key_at(state.rng_key, 2 * i), point)
        before = point.position
        point, info = reproject_and_move(
            transition, noise, surface, point, adapt_state.tuning, is_stale, start
        )

        def adapt() -> tuple[AdaptState, Array]:
            rounding = jnp.maximum(state.rounding, rounding_at(surface, point))
            # The scale must suit one root, so the spread between roots is kept out of it.
            stride = point._replace(position=(point.position - before) / 2**0.5)
            seen = point if groups is None else stride
            return self.adaptation.update(adapt_state, i, seen, info), rounding

        # Vectorized chains are all at the same iteration.
        is_warmup = max_over_lanes(i <= adapt_state.schedule.num_warmup)
        adapted = lax.cond(is_warmup, adapt, lambda: (adapt_state, state.rounding))
        outcome = info.energy, info.acceptance_rate, info.failure, info.num_steps, info.num_solves
        return Move._make([point, *adapted, *outcome])

    def recorded(self, surface: Surface, state: CoCoSState, move: Move) -> CoCoSState:
        i, old = state.i + 1, state.statistics
        since_warmup = i - state.adapt_state.schedule.num_warmup
        is_kept = since_warmup > 0
        change = (move.accept_prob - old.mean_accept_prob) / jnp.where(is_kept, since_warmup, i)
        is_stuck = jnp.all(move.point.position == state.point.position)
        num_stuck = jnp.where(is_stuck, old.num_stuck + 1, 0)
        is_counted = (jnp.arange(len(Failure)) == move.failure) & is_kept
        statistics = Statistics(
            energy=move.energy,
            num_steps=move.num_steps,
            accept_prob=move.accept_prob,
            failure=move.failure,
            num_solves=move.num_solves + 1,
            mean_accept_prob=old.mean_accept_prob + change,
            failure_counts=old.failure_counts + is_counted,
            num_stuck=num_stuck,
            longest_stay=jnp.maximum(old.longest_stay, jnp.minimum(num_stuck, since_warmup)),
        )
        return state._replace(
            i=i,
            z=self._sites(surface.latents_of(move.point), isinstance(state.z, CutLatents)),
            point=move.point,
            rounding=move.rounding,
            adapt_state=move.adapt_state,
            statistics=statistics,
        )

    def stored_point(self, surface: Surface, state: CoCoSState) -> tuple[Point, Array]:
        """The cached point at the position that `z` gives, and whether that is another."""
        own, (cached, eta) = self.table.own, surface.split(state.point.position)
        known = surface.unscaled(cached)
        states = getattr(state.z, "states", known[own.num_latents :])
        latents = joined(own.flatten(state.z), states)
        factors = surface.mass_factors
        allowance = surface.scale * factors.rounding(cached) if factors else 0
        has_moved = jnp.any((latents != known) & ~(jnp.abs(latents - known) < allowance))
        position = joined(jnp.where(has_moved, surface.scaled(latents), cached), eta)
        return state.point._replace(position=position), has_moved

    def refreshed(self, surface: Surface, state: CoCoSState) -> CoCoSState:
        """With the latents as they are, and the noise and slacks that the rows now call for."""
        surface, _ = self.as_adapted(surface, state.point.position, state)
        position = self.stored_point(surface, state)[0].position
        latents = surface.split(position)[0]
        residual, noise = surface.rows_fn(surface.unscaled(latents))
        eta = surface.solved_noise(residual, noise)
        # A bound that was −10²⁰ under other values leaves a rounding that would now swamp its row.
        is_slack = np.pad(self.table.is_slack, (surface.num_hard, 0))
        is_stale = is_slack & (state.rounding > 1e-3 * jnp.abs(residual))
        rounding = jnp.where(is_stale, jnp.finfo(eta.dtype).eps * jnp.abs(residual), state.rounding)
        unknown = jnp.full_like(state.point.plain_potential, jnp.nan)
        point = state.point._replace(position=joined(latents, eta), plain_potential=unknown)
        return state._replace(point=point, rounding=rounding)

    def _sites(self, latents: Array, has_states: bool) -> dict[str, Array]:
        """A `z` that the user has replaced is a plain dict, and stays one."""
        own = self.table.own
        sites, states = own.unflatten(latents), latents[own.num_latents :]
        return CutLatents(sites, states) if has_states and len(states) else sites


def _whitened(surface: Surface, position: Array) -> Array:
    return surface.mass_factors.whiten(position) if surface.mass_factors else position
