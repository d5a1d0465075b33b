"""One iteration of a chain that jumps through an atlas, with local moves between its batches."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.noise import key_at
from numpyro_coarea._util.trees import max_over_lanes, select
from numpyro_coarea.infer.chain.local import Chain, Move
from numpyro_coarea.infer.chain.state import CoCoSState
from numpyro_coarea.infer.plan import num_moving
from numpyro_coarea.manifold.atlas.jumps import jump
from numpyro_coarea.manifold.atlas.schedule import SPARSE_PERIOD, JumpState
from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.reprojection import compare
from numpyro_coarea.manifold.roots.groups import Groups
from numpyro_coarea.manifold.surface import Surface


@dataclass(frozen=True)
class JumpingChain:
    """Vectorized chains keep one schedule, so that they all take the same branches."""

    chain: Chain
    is_batched: bool
    is_low_budget: bool
    axis_name: str | None

    def step(
        self, surface: Surface, start: Array, state: CoCoSState, groups: Groups | None = None
    ) -> CoCoSState:
        if not (surface.is_costly or self.is_low_budget):
            return self._step(surface, start, state, groups)
        num_warmup = state.adapt_state.schedule.num_warmup
        is_moving = state.i >= num_warmup - num_moving(num_warmup, is_low_budget=self.is_low_budget)
        return lax.cond(
            max_over_lanes(is_moving),
            lambda: self._step(surface, start, state, groups),
            lambda: state._replace(i=state.i + 1),
        )

    def _step(
        self, surface: Surface, start: Array, state: CoCoSState, groups: Groups | None
    ) -> CoCoSState:
        jumps, i = state.jumps, state.i + 1
        assert jumps is not None
        surface, start = self.chain.as_adapted(surface, start, state)
        point, has_moved = self.chain.stored_point(surface, state)
        state = state._replace(point=point)
        since_warmup = max_over_lanes(i - state.adapt_state.schedule.num_warmup)
        # On a low budget the first draw is a local move, so that it waits for no batch.
        lead = int(self.is_low_budget)
        is_known = (i > 1) | ~jnp.isnan(point.plain_potential)
        is_carried = is_known & (since_warmup > 0) & ~jumps.is_sparse
        has_batch = is_carried & (since_warmup > 2 * lead)
        # The factor is of the point at which the batch began, which a costly solver remembers.
        cached = compare(surface, select(has_batch, jumps.point_at(0, point), point))
        is_stale = has_moved | ~cached.is_current | jnp.isnan(point.guidance)
        # The batch's other points, and the charts, then belong to a posterior that is gone.
        is_outdated = is_carried & (has_moved | ~cached.is_nearly_current)
        stays_sparse = max_over_lanes(jumps.is_sparse | is_outdated)
        jumps = jumps._replace(is_sparse=stays_sparse, stride=max_over_lanes(jumps.stride))
        is_sparse = (since_warmup <= lead) | stays_sparse
        stride = jnp.where(is_sparse, jumps.size, jumps.stride)
        period = jnp.where(is_sparse, SPARSE_PERIOD, lax.div(jnp.int32(jumps.size), stride))
        # Local moves fall on the iterations that thinning keeps, so their divergences are seen.
        slot = lax.rem(since_warmup, period)
        is_due = (slot == 0) | (since_warmup == 1 + lead)
        is_due &= (since_warmup > lead) | (not self.is_low_budget)
        first = jnp.where(is_sparse, 0, slot * stride)

        def refill(jumps: JumpState) -> JumpState:
            assert state.atlas is not None
            key = key_at(state.rng_key, 2 * i + 1)
            options: dict[str, Any] = {
                "is_batched": self.is_batched,
                "correlation": jumps.correlation,
                "resamples": self.is_low_budget,
            }
            batch = jump(key, state.atlas, surface, move.point, jumps.size, **options)
            filled = jumps.with_batch(batch)
            return select(since_warmup == 0, filled.after_warmup(self.axis_name), filled)

        move = lax.cond(
            is_sparse | is_due,
            lambda: self.chain.move(surface, start, state, is_stale, groups),
            lambda: Move.none(state),
        )
        jumps = lax.cond(is_due, refill, lambda jumps: jumps, jumps)
        point, solves, failure = jumps.read(first, first + stride - 1, move.point)
        jumped = move._replace(
            point=point,
            energy=move.energy - move.point.potential + point.potential,
            failure=first_failure(move.failure, (failure == Failure.NONE, failure)),
            num_steps=move.num_steps + stride,
            num_solves=move.num_solves + solves,
        )
        move = select(is_due | ~is_sparse, jumped, move)
        return self.chain.recorded(surface, state, move)._replace(jumps=jumps)
