"""One iteration of a chain that jumps through an atlas, with local moves between its blocks."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_coarea._util.trees import select, update_if
from numpyro_coarea.infer.chain import Chain, CoCoSState, Move
from numpyro_coarea.manifold.atlas.jumps import jump
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.failures import Failure, first_failure
from numpyro_coarea.manifold.settle import is_nearly_current
from numpyro_coarea.manifold.surface import Surface

# Iterations of warm-up in which a chain moves, if it jumps and they are dear. The charts
# have found the posterior, and only the local moves between blocks remain to be tuned.
SHORT_WARMUP = 40


@dataclass(frozen=True)
class JumpingChain:
    chain: Chain
    is_batched: bool
    axis_name: str | None

    def step(self, surface: Surface, start: Array, state: CoCoSState) -> CoCoSState:
        if not surface.is_costly:
            return self._step(surface, start, state)
        is_moving = state.i >= state.adapt_state.schedule.num_warmup - SHORT_WARMUP
        idle = state._replace(i=state.i + 1, atlas=None)
        # Chains side by side share their atlas, so it stays out of the branch.
        moved = update_if(
            is_moving, lambda _: self._step(surface, start, state)._replace(atlas=None), idle
        )
        return moved._replace(atlas=state.atlas)

    def _step(self, surface: Surface, start: Array, state: CoCoSState) -> CoCoSState:
        assert state.jumps is not None
        surface, start = self.chain.as_adapted(surface, start, state)
        jumps, i, num_warmup = state.jumps, state.i + 1, state.adapt_state.schedule.num_warmup
        is_warmup = i <= num_warmup
        point, has_moved = self.chain.stored_point(surface, state)
        has_block, tested = (i > 1) & ~is_warmup & ~jumps.is_sparse, point
        if surface.is_costly:  # its solver remembers the point at which the block began
            tested = select(has_block, jumps.read(jnp.int32(0), jnp.int32(0), point)[0], point)
        # The block's other points, and the charts, then belong to a posterior that is gone.
        is_outdated = has_moved | ~is_nearly_current(surface, tested)
        jumps = jumps._replace(is_sparse=jumps.is_sparse | (is_outdated & has_block))
        is_sparse = is_warmup | jumps.is_sparse
        stride = jnp.where(is_sparse, jumps.size, jumps.stride)
        period = jnp.where(is_sparse, jumps.sparse_period, jumps.size // stride)
        # Local moves fall on the iterations that thinning keeps, so their divergences are seen.
        slot = (i - num_warmup) % period
        is_due = (slot == 0) | (i == num_warmup + 1)
        slot = jnp.where(is_sparse, 0, slot)

        def move_locally(_: Move) -> Move:
            lacks_force = ~jnp.any(state.point.gradient != 0)
            return self.chain.move(surface, start, state, is_stale=lacks_force)

        def refill(jumps: JumpState) -> JumpState:
            assert state.atlas is not None
            key = jax.random.fold_in(state.rng_key, 2**30 + i)
            make = partial(jump, size=jumps.size, is_batched=self.is_batched)
            jumps = jumps.with_block(make(key, state.atlas, surface, move.point))
            return select(i == num_warmup, jumps.settled(self.axis_name), jumps)

        move = update_if(is_sparse | is_due, move_locally, Move.none(state))
        jumps = update_if(is_due, refill, jumps)
        point, solves, failure = jumps.read(slot * stride, (slot + 1) * stride - 1, point)
        jumped = move._replace(
            point=point,
            energy=move.energy - move.point.potential + point.potential,
            failure=first_failure(move.failure, (failure == Failure.NONE, failure)),
            num_steps=move.num_steps + stride,
            num_solves=move.num_solves + solves,
        )
        move = select(is_due | ~is_sparse, jumped, move)
        return self.chain.recorded(surface, state, move)._replace(jumps=jumps)
