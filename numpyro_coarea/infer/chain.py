"""One chain of CoCoS: its state, and one iteration as a pure function."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_pytree_node_class

from numpyro_coarea._util.trees import select
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.manifold.adaptation import Adaptation, AdaptState, Schedule
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.polytope.billiard import Billiard, Polytope
from numpyro_coarea.manifold.settle import is_current, rounding_at, settle, unsettled
from numpyro_coarea.manifold.surface import Point, Surface
from numpyro_coarea.manifold.transitions import Transition
from numpyro_coarea.model.table import SiteTable


@register_pytree_node_class
class CutLatents(dict):
    """The model's own latents. The states of its cut loops go with them, out of sight."""

    def __init__(self, latents: dict[str, Array], states: Array) -> None:
        super().__init__(latents)
        self.states = states

    def tree_flatten(self) -> tuple[tuple, None]:
        return (dict(self), self.states), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> "CutLatents":
        return cls(*children)


class CoCoSState(NamedTuple):
    """Any of these can be an `extra_field`. Names that `NUTS` has keep their meaning.

    Attributes:
        failure: why the last trajectory ended early, as a `Failure`.
        failure_counts: iterations since warm-up by `Failure`, which thinning does not lose.
        num_solves: evaluations of the rows in the last iteration, apart from its Jacobians.
        num_stuck: how many iterations in a row the chain has not moved.
        longest_stay: the most that `num_stuck` has been since warm-up.
        plan: what "auto" or "atlas" chose. With jumps, `num_steps` counts each as one, and
            `accept_prob` is that of the latest local move.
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
    longest_stay: Array | None = None  # states from earlier releases end before these
    plan: Plan | None = None
    jumps: JumpState | None = None
    atlas: Atlas | None = None  # vectorized chains share one
    polytope: Polytope | None = None  # and this too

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


SHARED_FIELDS = ("atlas", "polytope")  # of the state, which all chains have in common


class Move(NamedTuple):
    """What an iteration does to the state."""

    point: Point
    energy: Array
    accept_prob: Array
    failure: Array
    num_steps: Array
    num_solves: Array
    adapt_state: AdaptState
    rounding: Array

    @classmethod
    def none(cls, state: CoCoSState) -> "Move":
        same = state.point, state.energy, state.accept_prob
        return cls._make([*same, *[jnp.int32(0)] * 3, state.adapt_state, state.rounding])


@dataclass(frozen=True)
class Chain:
    table: SiteTable
    transition: Transition
    adaptation: Adaptation

    def init(
        self, surface: Surface, position: Array, step_size: Array, schedule: Schedule, key: Array
    ) -> CoCoSState:
        """`position` is at the surface's scale, but takes no account of its mixing."""
        zero, count = jnp.zeros((), position.dtype), jnp.int32(0)
        position = _unmixed(surface, position)
        return CoCoSState(
            i=count,
            z=self._sites(surface.unscaled(surface.split(position)[0]), has_states=True),
            energy=zero,
            num_steps=count,
            accept_prob=zero,
            mean_accept_prob=zero,
            failure=count,
            failure_counts=jnp.zeros(len(Failure), jnp.int32),
            num_solves=count,
            num_stuck=count,
            adapt_state=self.adaptation.init(step_size, surface.scale, schedule, surface.mixing),
            point=jax.tree.map(jnp.asarray, unsettled(surface, position)),
            rounding=surface.rounding,
            rng_key=key,
            longest_stay=count,
        )

    def step(self, surface: Surface, start: Array, state: CoCoSState) -> CoCoSState:
        """`start` is a position on `surface`, for a chain that new data have left too far off."""
        surface, start = self.as_adapted(surface, start, state)
        return self.recorded(surface, state, self.move(surface, start, state))

    def as_adapted(
        self, surface: Surface, start: Array, state: CoCoSState
    ) -> tuple[Surface, Array]:
        scale = jnp.sqrt(state.adapt_state.inverse_mass_matrix)
        mixing = state.adapt_state.mixing
        adapted = replace(surface, scale=scale, rounding=state.rounding, mixing=mixing)
        return adapted, _unmixed(adapted, surface.rescaled(start, scale))

    def move(
        self, surface: Surface, start: Array, state: CoCoSState, is_stale: Array | bool = False
    ) -> Move:
        """A local move, and what warm-up learns from it."""
        adapt_state, i = state.adapt_state, state.i + 1
        is_warmup = i <= adapt_state.schedule.num_warmup
        before = self._current_point(surface, start, state, is_stale)
        key = jax.random.fold_in(state.rng_key, i)
        transition = self.transition if state.polytope is None else Billiard(state.polytope)
        point, info = transition(key, surface, before, adapt_state.tuning)
        return Move(
            point=point,
            energy=info.energy,
            accept_prob=info.acceptance_rate,
            failure=info.failure,
            num_steps=info.num_steps,
            num_solves=info.num_solves,
            adapt_state=lax.cond(
                is_warmup,
                lambda: self.adaptation.update(adapt_state, i, point, info),
                lambda: adapt_state,
            ),
            rounding=jnp.maximum(state.rounding, rounding_at(surface, point, is_warmup)),
        )

    def recorded(self, surface: Surface, state: CoCoSState, move: Move) -> CoCoSState:
        i = state.i + 1
        since_warmup = i - state.adapt_state.schedule.num_warmup
        is_kept = since_warmup > 0
        change = (move.accept_prob - state.mean_accept_prob) / jnp.where(is_kept, since_warmup, i)
        before, _ = self.stored_point(surface, state)
        num_stuck = jnp.where(
            jnp.all(move.point.position == before.position), state.num_stuck + 1, 0
        )
        if (longest_stay := state.longest_stay) is not None:
            longest_stay = jnp.maximum(longest_stay, jnp.minimum(num_stuck, since_warmup))
        return state._replace(
            **move._replace(num_solves=move.num_solves + 1)._asdict(),
            i=i,
            z=self._sites(surface.latents_of(move.point), isinstance(state.z, CutLatents)),
            mean_accept_prob=state.mean_accept_prob + change,
            failure_counts=state.failure_counts
            + ((jnp.arange(len(Failure)) == move.failure) & is_kept),
            num_stuck=num_stuck,
            longest_stay=longest_stay,
        )

    def stored_point(self, surface: Surface, state: CoCoSState) -> tuple[Point, Array]:
        """The cached point at the position that `z` gives, and whether that is another."""
        own, (cached, eta) = self.table.own, surface.split(state.point.position)
        known = surface.unscaled(cached)
        states = getattr(state.z, "states", known[own.num_latents :])
        latents = jnp.concatenate([own.flatten(state.z), states])
        slack = surface.scale * surface.mixing.rounding(cached) if surface.mixing else 0
        has_moved = jnp.any((latents != known) & ~(jnp.abs(latents - known) < slack))
        position = jnp.concatenate([jnp.where(has_moved, surface.scaled(latents), cached), eta])
        return state.point._replace(position=position), has_moved

    def refreshed(self, surface: Surface, state: CoCoSState) -> CoCoSState:
        """With the latents as they are, and the noise and slacks that the rows now call for."""
        surface, _ = self.as_adapted(surface, state.point.position, state)
        position = self.stored_point(surface, state)[0].position
        latents = surface.split(position)[0]
        eta = surface.solved_noise(*surface.rows_fn(surface.unscaled(latents)))
        unknown = jnp.full_like(state.point.plain_potential, jnp.nan)
        point = state.point._replace(position=jnp.append(latents, eta), plain_potential=unknown)
        return state._replace(point=point)

    def _sites(self, latents: Array, has_states: bool) -> dict[str, Array]:
        """A `z` that the user has replaced is a plain dict, and stays one."""
        own = self.table.own
        sites, states = own.unflatten(latents), latents[own.num_latents :]
        return CutLatents(sites, states) if has_states and len(states) else sites

    def _current_point(
        self, surface: Surface, start: Array, state: CoCoSState, is_stale: Array | bool
    ) -> Point:
        """The cached point, unless the scale, the data or `z` have changed since it was computed.

        `MCMC` tells a kernel of none of these, not even when it resumes on another data set.
        """
        point, has_moved = self.stored_point(surface, state)
        is_stale = is_stale | has_moved | ~is_current(surface, point)
        with_force = self.transition.with_force
        settled = settle(surface, point, is_stale, with_force=with_force, fallback=start)
        # A chain that cannot settle stands still, which `diagnose` reports. NaN is never a draw.
        return select(jnp.isnan(settled.position[0]), point, settled)


def _unmixed(surface: Surface, position: Array) -> Array:
    return surface.mixing.unmix(position) if surface.mixing else position
