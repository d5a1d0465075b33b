"""The search for a start: reach the surface, then move along it to where the mass is."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_coarea._util.trees import joined, select
from numpyro_coarea.manifold.surface import FINEST_TOLERANCE, AnyArray, Surface

_MAX_RESTORATIONS = 200
_MAX_DESCENTS = 100
_MAX_SOUNDINGS = 12  # descents past the typical set, which only measure the basin
_MARGIN = 3.0  # of two basins of one shape, the shallower then holds about 5% of the mass


class Start(NamedTuple):
    position: AnyArray
    residual: AnyArray
    distance: AnyArray  # to the surface, roughly; infinite where the model failed
    potential: AnyArray  # V near the bottom of its basin; infinite unless it is on the surface
    bottom: AnyArray  # where that is
    is_typical: (
        AnyArray  # whether the start is as near that bottom, in potential, as a draw would be
    )


def search(surface: Surface, candidates: Array, descend: Array) -> Start:
    """Find a point of the surface from the first of `candidates` at which the model is finite.

    The noise coordinates start at zero. Solving for them would always be feasible, but could land
    10⁵ standard deviations out.
    """

    def is_unusable(index: Array) -> Array:
        position = surface.first_position(candidates[index])
        value = surface.plain_potential(position)[0] + jnp.sum(surface.residual(position))
        return (index < len(candidates)) & ~jnp.isfinite(value)

    index = lax.while_loop(is_unusable, lambda index: index + 1, jnp.int32(0))
    origin = surface.first_position(candidates[index])
    none, zero = jnp.array(jnp.inf, origin.dtype), jnp.zeros_like(origin)
    no, is_hopeless = jnp.bool_(False), index == len(candidates)
    unknown = jnp.full_like(surface.rounding, jnp.nan)
    nowhere = Start(origin, unknown, none, none, origin, no)
    begin = _Descent(
        (nowhere, none), (nowhere, none), nowhere, none, zero, zero[0] + 1, no, is_hopeless, 0, 0
    )
    thermal = 1 + max(surface.dimension, 0) / 2

    def improve(state: _Descent) -> _Descent:
        length = _length(surface, state.slope)
        share = jnp.minimum(1, state.reach / length)
        is_first = state.turns == 0
        budget = jnp.where(is_first, _MAX_RESTORATIONS, _MAX_RESTORATIONS // 8)
        trial = state.lowest.position - share * state.slope
        found, guidance, slope = restore(surface, trial, budget)
        gain = state.guidance - guidance
        accept = is_first | (gain > 0)
        is_slowing = (gain > 0) & ((share == 1) | state.has_overshot)
        # A start taken once the gains are thermal keeps chains apart, and out of funnels' necks.
        is_typical = is_slowing & (gain < thermal)
        soundings = state.soundings + (is_typical | (state.soundings > 0))
        first = select(is_first, (found, guidance), state.first)
        typical = select(accept & (soundings == 0), (found, guidance), state.typical)
        lowest, guidance, slope = select(
            accept, (found, guidance, slope), (state.lowest, state.guidance, state.slope)
        )
        reach = jnp.where(is_first, 1, jnp.where(accept, 2 * state.reach, share * length / 4))
        is_done = (is_slowing & (gain < 0.05)) | (soundings >= _MAX_SOUNDINGS)
        is_done |= ~descend | ~jnp.isfinite(guidance) | ~(reach > 1e-9)
        has_overshot = state.has_overshot | ~accept
        return _Descent(
            first, typical, lowest, guidance, slope, reach, has_overshot, is_done, soundings,
            state.turns + 1,
        )  # fmt: skip

    end = lax.while_loop(lambda s: ~s.is_done & (s.turns < _MAX_DESCENTS), improve, begin)
    start, guidance = select(end.first[1] - end.guidance < thermal + 1, end.first, end.typical)
    is_typical = guidance - end.guidance < 2 * thermal + 2
    lowest = end.lowest
    return start._replace(potential=lowest.potential, bottom=lowest.position, is_typical=is_typical)


def choose(starts: Start, *, first: bool) -> Start:
    """The first start whose basin is not much shallower than the deepest, or the nearest miss.

    Always taking the deepest would put every chain on one branch, and hide the others from R-hat.
    With `first`, any start on the surface is good enough.
    """
    xp = starts.potential.__array_namespace__()
    is_good = xp.isfinite(starts.potential)
    is_good &= first or starts.potential <= starts.potential.min() + _MARGIN
    # One that is high above its bottom may lie in another basin, which the descent jumped out of.
    is_good &= first or starts.is_typical | ~xp.any(is_good & starts.is_typical)
    miss = xp.where(xp.isfinite(starts.distance), xp.abs(starts.residual).max(axis=1), xp.inf)
    index = xp.where(is_good.any(), is_good.argmax(), miss.argmin())
    return jax.tree.map(lambda leaf: leaf[index], starts)


def _length(surface: Surface, move: Array) -> Array:
    """Noise enters the rows linearly, so it may move any distance."""
    latents, eta = surface.split(move)
    slacks = eta[surface.slacks.rows.values] if surface.slacks else eta[:0]
    return jnp.max(jnp.abs(jnp.concatenate([latents, slacks])))


class _Descent(NamedTuple):
    first: tuple[Start, Array]  # with its guidance, since it may have been typical all along
    typical: tuple[Start, Array]
    lowest: Start
    guidance: Array
    slope: Array
    reach: Array
    has_overshot: Array
    is_done: Array
    soundings: Array | int
    turns: Array | int


class Linearized(NamedTuple):
    residual: Array
    sizes: Array  # each row's largest slope
    correction: Callable[[Array], Array]
    tangent: Callable[[Array], Array]
    half_log_det: Array


def linearized(surface: Surface, position: Array, damping: Array | float) -> Linearized:
    """Damping is noise on the hard rows, so the same factors serve, whatever the rank."""
    size, num_hard = surface.num_latents, surface.num_hard
    residual, entries, noise = surface.linearize(position)
    sizes = jnp.maximum(surface.layout.row_sizes(entries), jnp.pad(noise, (num_hard, 0)))
    sizes = jnp.where(sizes > 0, sizes, 1e-6 * jnp.abs(residual) + (residual == 0))
    noise = jnp.maximum(noise, jnp.finfo(sizes.dtype).eps ** 0.85 * sizes[num_hard:])  # likewise
    factor = surface.layout.factorize(entries, joined(damping * sizes[:num_hard], noise))

    def undamped(move: Array) -> Array:
        return joined(move[:size], move[size + num_hard :])

    def correction(residual: Array) -> Array:
        return undamped(factor.correction(residual))

    def tangent(vector: Array) -> Array:
        parts = vector[:size], jnp.zeros(num_hard, vector.dtype), vector[size:]
        return undamped(factor.tangent(joined(*parts)))

    return Linearized(residual, sizes, correction, tangent, factor.half_log_det)


class _Restoration(NamedTuple):
    position: Array
    residual: Array
    weights: Array
    step: Array
    slope: Array
    guidance: Array
    potential: Array
    radius: Array
    damping: Array
    turns: Array | int


def restore(surface: Surface, position: Array, budget: Array | int) -> tuple[Start, Array, Array]:
    """Levenberg–Marquardt on rows of unit size. Also the guidance, and its tangent gradient."""
    eps = float(jnp.finfo(position.dtype).eps)
    least_damping = eps**0.75

    def distance(state: _Restoration) -> Array:
        return jnp.maximum(
            jnp.max(jnp.abs(state.residual * state.weights)), jnp.max(jnp.abs(state.step))
        )

    def grain(state: _Restoration) -> Array:
        return jnp.maximum(FINEST_TOLERANCE / 100, 2 * eps * jnp.max(jnp.abs(state.position)))

    def is_running(state: _Restoration) -> Array:
        is_open = (distance(state) > grain(state)) & (state.radius > grain(state) / 4)
        return is_open & (state.turns < budget)

    def iterate(state: _Restoration) -> _Restoration:
        length = _length(surface, state.step)
        share = jnp.minimum(1, state.radius / length)
        trial = state.position - share * state.step
        misfit = jnp.linalg.norm(surface.residual(trial) * state.weights)
        is_better = misfit < jnp.linalg.norm(state.residual * state.weights)
        is_better &= jnp.isfinite(surface.plain_potential(trial)[0])
        # Only a point at which the model is finite is ever differentiated.
        position = jnp.where(is_better, trial, state.position)
        damping = jnp.where(is_better, state.damping / 10, jnp.maximum(30 * state.damping, 1e-4))
        damping = jnp.clip(damping, least_damping, 10)
        grown, shrunk = jnp.maximum(state.radius, 2 * share * length), share * length / 3
        radius = jnp.where(is_better, grown, shrunk)

        rows = linearized(surface, position, damping)
        guidance, gradient, plain = surface.first_order_guidance(position)
        return _Restoration(
            position, rows.residual, 1 / rows.sizes, rows.correction(rows.residual),
            rows.tangent(gradient), guidance, plain + rows.half_log_det, radius, damping,
            state.turns + 1,
        )  # fmt: skip

    zero, ones = jnp.zeros_like(position), jnp.ones_like(surface.rounding)
    none = jnp.array(jnp.inf, position.dtype)
    is_finite = jnp.isfinite(jnp.sum(surface.residual(position)))
    # Far from the origin, a step of one would be lost to rounding.
    radius = jnp.where(is_finite, jnp.maximum(1, eps**0.5 * jnp.max(jnp.abs(position))), 0)
    begin = _Restoration(
        position, jnp.inf * ones, ones, zero, zero, none, none, radius, least_damping * ones[0], 0
    )
    end = lax.while_loop(is_running, iterate, begin)
    # A solver's own error may stop the iteration short of the grain.
    has_arrived = distance(end) <= jnp.maximum(eps**0.3, 10 * grain(end))
    has_arrived &= jnp.isfinite(end.potential + jnp.sum(end.slope))
    miss = jnp.nan_to_num(distance(end), nan=jnp.inf, posinf=jnp.inf)
    potential = jnp.where(has_arrived, end.potential, none)
    start = Start(end.position, end.residual, miss, potential, end.position, has_arrived)
    guidance, slope = end.guidance, end.slope
    if surface.may_cancel_log_det and surface.modes.curvature:
        point = surface.point(end.position)  # which redundant rows leave without a factor
        guidance, slope = select(
            point.is_finite, (point.guidance, point.tangent_gradient), (guidance, slope)
        )
    return start, jnp.where(has_arrived, guidance, none), slope
