"""A second way onto the surface, for attempts that have stalled.

Among many wiggling readings some row is always at a fold, where its step holds back all the others.
But any latents satisfy a noisy row, at some error. So meet the other rows first, and then descend.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.trees import stack
from numpyro_coarea.infer.strategy import traits_of
from numpyro_coarea.manifold.descent import descend, visit
from numpyro_coarea.manifold.start import Start, search
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.unlifted import unlift

_MAX_ROWS = 512  # that are left, since their factor is dense
_JAMMED = -20.0  # the logarithm of a slack
_SMALL_GAIN = 0.05  # nats


def stalled(surface: Surface, found: Start) -> np.ndarray:
    """The attempts to make again: none, unless most have failed and a detour may help."""
    is_failed, slacks = ~np.isfinite(found.potential), _slacks(surface).values
    num_left = surface.num_hard + len(slacks)
    if is_failed.mean() <= 0.5 or num_left == surface.num_rows or num_left > _MAX_ROWS:
        return is_failed & False
    if traits_of(surface).has_callbacks or not traits_of(surface).has_gradient:
        return is_failed & False
    is_jammed = np.any(found.position[:, surface.num_latents + slacks] < _JAMMED, axis=1)
    return (is_failed & np.isfinite(found.distance)) | (is_jammed & ~is_failed)


def with_detours(surface: Surface, candidates: np.ndarray, found: Start) -> Start:
    """`found`, by attempt, with another try for each that has stalled."""
    if not (is_stalled := stalled(surface, found)).any():
        return found
    others = unlift(surface, _slacks(surface), is_guarded=False)
    unread = Partial(
        _unread, surface.potential_fn, np.zeros(surface.num_lifted), _slacks(surface).values
    )
    others = replace(others, potential_fn=unread)

    def again(index: int) -> Start:
        start: Start = jax.tree.map(lambda leaf: leaf[index], found)
        if not is_stalled[index]:
            return start
        met = start
        if others.num_rows:  # from the beginning, since a stalled attempt is jammed against bounds
            met = jax.device_get(quick_jit(search)(others, candidates[index], True))
            if not np.isfinite(met.potential):
                return start
        latents = surface.split(met.position)[0] * surface.scale
        here = visit(surface, np.asarray(quick_jit(Surface.lift)(surface, latents)))
        if not np.isfinite(here.height):
            return start
        end = descend(surface, here, _SMALL_GAIN)
        residual, potential = np.asarray(end.point.residual), np.asarray(end.potential)
        other = Start(end.position, residual, 0 * potential, potential, end.position, np.False_)
        return other if potential < start.potential else start

    return stack([again(index) for index in range(len(is_stalled))])


def _unread(
    potential_fn: Callable, errors: Array, slacks: Array, latents: Array, eta: Array
) -> tuple[Array, Array]:
    """As if every reading were met, so that the prior moves a start away from its bounds."""
    potential, noise = potential_fn(latents, jnp.asarray(errors, eta.dtype).at[slacks].set(eta))
    return potential, noise[slacks]


def _slacks(surface: Surface) -> Indices:
    return surface.slacks.rows if surface.slacks else Indices([])
