"""Warm-up: dual averaging for the step size, and Stan's windows for the latents' scales.

A coordinate's variance on the surface is a poor scale, because the constraint has already taken
some of its freedom: a pinned coordinate has none. So the variance is divided by the share of the
coordinate that is tangent. Within a factor of that, the spread of the gradient has the last word,
since it finds the scale of a Gaussian direction exactly from a few draws.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.deferred import blackjax
from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.trees import max_over_lanes, select, stack
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.mass_factors import MassFactors, block_factor
from numpyro_coarea.manifold.surface import Point
from numpyro_coarea.manifold.transitions import Info, Tuning

_MAX_WINDOWS = 32
_EARLY_WINDOWS = {"initial_buffer_size": 8, "first_window_size": 15, "final_buffer_size": 30}
_GRADIENT_TRUST = 2.0
PATH_MASS = 1 / 16  # of a whole path that moves by its own spread, where one shock has 1
# On a unit Gaussian NUTS runs for up to a full turn, though a quarter turn gives a fresh draw. If
# warm-up took no more than a turn on average, later trees stop at about a quarter. The mean alone
# would miss a slow region, so long ones must be as rare as the turns that NUTS overlooks.
_FULL_TURN, _QUARTER_TURN = 7.0, 1.7
_TWO_TURNS, _RARELY = 14.5, 0.08


class Schedule(NamedTuple):
    """Iterations are counted from one."""

    first_collected: Array
    window_ends: Array  # padded with zeros
    num_warmup: Array

    @classmethod
    def of(cls, num_warmup: int, *, is_early: bool = False, num_idle: int = 0) -> "Schedule":
        """A chain that starts at the bottom of its basin can learn its scales early.

        The first `num_idle` iterations do nothing.
        """
        sizes, length = _EARLY_WINDOWS if is_early else {}, num_warmup - num_idle
        with jax.core.eval_context():
            stages = blackjax().adaptation.window_adaptation.build_schedule(length, **sizes)
        is_slow, is_end = np.asarray(stages).reshape(-1, 2).T
        ends = np.flatnonzero(is_end) + 1 + num_idle
        first = np.append(np.flatnonzero(is_slow), length)[0] + 1 + num_idle
        padded = np.pad(ends, (0, _MAX_WINDOWS - len(ends)))
        return cls(*jax.device_put([np.int32(part) for part in (first, padded, num_warmup)]))


class AdaptState(NamedTuple):
    step_size: Array
    inverse_mass_matrix: Array  # its diagonal, over the latents
    averaging: Any  # BlackJAX's state of dual averaging
    moments: Any  # and of Welford's algorithm, for the position, the gradient and the momentum
    lengths: Array  # of whole trajectories at this scale: their sum, their number, the long ones
    long_enough: Array
    schedule: Schedule
    mass_factors: MassFactors | None = None  # the dense blocks
    block_moments: tuple = ()

    @property
    def mixing(self) -> MassFactors | None:
        """Their name in `extra_fields`."""
        return self.mass_factors

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.step_size, self.long_enough)


@dataclass(frozen=True)
class Adaptation:
    """Chains mapped along `axis_name` pool what they learn, and so share one step and one scale.

    The coordinates of a `path` follow from the others, and are given as little mass as will do.
    """

    target_acceptance: float
    max_step_size: float = np.inf
    adapt_step_size: bool = True
    adapt_scale: bool = True
    adapt_length: bool = True
    axis_name: str | None = None
    path: Indices | None = None

    def init(
        self,
        step_size: Array,
        scale: Array,
        schedule: Schedule,
        mass_factors: MassFactors | None = None,
    ) -> AdaptState:
        if self.adapt_step_size:
            step_size = jnp.minimum(step_size, self.max_step_size)
        step_size = jnp.asarray(step_size, scale.dtype)
        return self._restart(step_size, scale**2, schedule, mass_factors)

    def update(self, state: AdaptState, iteration: Array, point: Point, info: Info) -> AdaptState:
        """Learn from one warm-up iteration. If the scale changes, `point` is out of date."""
        if self.adapt_length:
            state = self._update_length(state, iteration, info)
        if self.adapt_step_size:
            state = self._update_step_size(state, iteration, info)
        if not self.adapt_scale:
            return state
        size = len(state.inverse_mass_matrix)
        seen = jnp.concatenate([v[:size] for v in (point.position, point.gradient, info.momentum)])
        moments = _welford()[1](state.moments, seen)
        in_blocks = jnp.stack([point.position, point.tangent_gradient, info.momentum])
        block_moments = tuple(
            jax.vmap(_welford(is_diagonal=False)[1])(each, in_blocks[:, block.values])
            for each, block in zip(state.block_moments, _blocks(state.mass_factors), strict=True)
        )
        is_collected = iteration >= state.schedule.first_collected
        moments, block_moments = select(
            is_collected, (moments, block_moments), (state.moments, state.block_moments)
        )
        state = state._replace(moments=moments, block_moments=block_moments)
        is_window_end = max_over_lanes(jnp.any(iteration == state.schedule.window_ends))
        return lax.cond(is_window_end, self._close_window, lambda state: state, state)

    def _update_length(self, state: AdaptState, iteration: Array, info: Info) -> AdaptState:
        length = info.num_steps * state.step_size
        seen = jnp.array([length, 1, length > _TWO_TURNS]) * (info.failure == Failure.NONE)
        total, count, num_long = lengths = state.lengths + self._pool(seen)
        is_round = (iteration == state.schedule.num_warmup) & (count >= 10)
        is_round &= (total <= _FULL_TURN * count) & (num_long <= _RARELY * count)
        long_enough = jnp.where(is_round, _QUARTER_TURN, state.long_enough)
        return state._replace(lengths=lengths, long_enough=long_enough)

    def _update_step_size(self, state: AdaptState, iteration: Array, info: Info) -> AdaptState:
        _, update, final = self._dual_averaging()
        averaging = update(state.averaging, self._pool(info.step_quality))
        # The floor keeps a chain that cannot move at all from reaching a step of zero.
        floor = 4 * np.log(jnp.finfo(state.step_size.dtype).eps)
        log_step = jnp.clip(averaging.log_step_size, floor, np.log(self.max_step_size))
        averaging = averaging._replace(log_step_size=log_step)
        is_last = iteration == state.schedule.num_warmup
        step_size = jnp.where(is_last, final(averaging), jnp.exp(log_step))
        return state._replace(step_size=step_size, averaging=averaging)

    def _close_window(self, state: AdaptState) -> AdaptState:
        variances = self._pool(state.moments.m2 / (state.moments.sample_size - 1))
        position, gradient, freedom = jnp.split(variances, 3)
        spread = position / freedom
        curvature = jnp.where(gradient > 0, jnp.sqrt(position / gradient), spread)
        factor = jnp.clip(curvature, spread / _GRADIENT_TRUST**2, spread * _GRADIENT_TRUST**2)
        if self.path is not None and len(path := self.path.values):
            # Only a force on the path itself, as from an ordinary likelihood, calls for mass.
            lightest = jnp.maximum(1, len(path) * position[path] / PATH_MASS)
            factor = factor.at[path].set(jnp.minimum(lightest, 1 / gradient[path]))
        has_moved = (freedom > 100 * jnp.finfo(freedom.dtype).eps) & (position > 0)
        factor, mass_factors = self._with_blocks(state, jnp.where(has_moved, factor, 1))
        limits = jnp.finfo(factor.dtype)
        inverse_mass = jnp.clip(state.inverse_mass_matrix * factor, limits.tiny, limits.max)
        return self._restart(state.step_size, inverse_mass, state.schedule, mass_factors)._replace(
            lengths=0 * state.lengths
        )

    def _with_blocks(self, state: AdaptState, factor: Array) -> tuple[Array, MassFactors | None]:
        """The factor on the diagonal, with the blocks' own parts of it, and their correlations."""
        if (mass_factors := state.mass_factors) is None:
            return factor, None
        count, roots = state.moments.sample_size, []
        for old, block, moments in zip(
            mass_factors.factors, mass_factors.blocks, state.block_moments, strict=True
        ):
            root = old @ block_factor(
                self._pool(moments.m2 / (count - 1)), count, _GRADIENT_TRUST**2
            )
            lengths = jnp.linalg.norm(root, axis=1)
            factor = factor.at[block.values].set(lengths**2)
            roots.append(root / lengths[:, None])
        return factor, MassFactors(tuple(roots), mass_factors.blocks)

    def _restart(
        self,
        step_size: Array,
        inverse_mass: Array,
        schedule: Schedule,
        mass_factors: MassFactors | None,
    ) -> AdaptState:
        averaging = self._dual_averaging()[0](step_size)
        blocks = tuple(
            stack([_welford(is_diagonal=False)[0](len(block))] * 3)
            for block in _blocks(mass_factors)
        )
        fresh = (
            averaging,
            _welford()[0](3 * len(inverse_mass)),
            np.zeros(3),
            np.inf,
            mass_factors,
            blocks,
        )
        *typed, mass_factors, blocks = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, inverse_mass.dtype), fresh
        )
        return AdaptState._make([step_size, inverse_mass, *typed, schedule, mass_factors, blocks])

    def _dual_averaging(self) -> tuple[Callable, Callable, Callable]:
        return blackjax().adaptation.step_size.dual_averaging_adaptation(self.target_acceptance)

    def _pool(self, value: Array) -> Array:
        return value if self.axis_name is None else lax.pmean(value, self.axis_name)


def _welford(*, is_diagonal: bool = True) -> tuple[Callable, Callable, Callable]:
    return blackjax().adaptation.mass_matrix.welford_algorithm(is_diagonal_matrix=is_diagonal)


def _blocks(mass_factors: MassFactors | None) -> tuple[Indices, ...]:
    return mass_factors.blocks if mass_factors else ()
