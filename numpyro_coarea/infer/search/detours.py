"""A second way onto the surface, for attempts that have stalled.

Among many wiggling readings some row is always at a fold, where its step holds back all the others.
But any latents satisfy a noisy row, at some error. So meet the other rows first, and then descend.
"""

import jax
import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.trees import stack
from numpyro_coarea.infer.strategy import traits_of
from numpyro_coarea.manifold.descent import descend, visit
from numpyro_coarea.manifold.start import Start, search
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.unlifted import unlift

_MAX_ROWS = 512  # that are left, since their factor is dense
_MAX_TRIES = 8
_SMALL_GAIN = 0.05  # nats


def with_detours(surface: Surface, found: Start) -> Start:
    """`found`, by attempt, with another try for each that has failed, if most have."""
    is_failed = ~np.isfinite(found.potential)
    slacks = surface.slacks.rows if surface.slacks else Indices([])
    num_left = surface.num_hard + len(slacks)
    if is_failed.mean() <= 0.5 or num_left == surface.num_rows or num_left > _MAX_ROWS:
        return found
    if (traits := traits_of(surface)).has_callbacks or not traits.has_gradient:
        return found

    def again(index: int) -> Start:
        start: Start = jax.tree.map(lambda leaf: leaf[index], found)
        if not (is_failed[index] and np.isfinite(start.distance) and index < _MAX_TRIES):
            return start
        latents = surface.split(start.position)[0]
        if num_left:
            met = quick_jit(search)(unlift(surface, slacks, is_guarded=False), latents[None], False)
            latents = np.asarray(met.position)[: len(latents)]
            if not np.isfinite(met.potential):
                return start
        here = visit(surface, np.asarray(quick_jit(Surface.lift)(surface, latents * surface.scale)))
        if not np.isfinite(here.height):
            return start
        end = descend(surface, here, _SMALL_GAIN)
        residual, potential = np.asarray(end.point.residual), np.asarray(end.potential)
        return Start(end.position, residual, 0 * potential, potential, end.position, np.False_)

    return stack([again(index) for index in range(len(is_failed))])
