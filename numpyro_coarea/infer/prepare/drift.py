"""Flat latents that curved rows and likelihoods leave unbounded, which no reading of them shows.

Each in turn is pulled outwards, sixteenfold at a time, while the others follow on the surface. The
mass near such a point must fall away in the end, or the posterior is improper.
"""

from dataclasses import replace

import numpy as np

from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.unbounded import flat_entries, improper
from numpyro_coarea.infer.search.starts import CANDIDATES, attempt
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.traces import Trace

_STRIDE, _NEARLY_FIXED = 16, 2.0**-10
_MAX_PULLED = 8
_CLIFF, _LEVEL = 30.0, 1.0  # nats below the most: to turn back, and to count as no fall at all


def require_no_drift(evaluator: Evaluator, start: Start, trace: Trace) -> None:
    table, surface = evaluator.table, evaluator.surface
    is_flat = flat_entries(table, trace)
    has_states = _MAX_PULLED < is_flat.sum() <= table.num_hard  # which the rows are there to fix
    if has_states or not is_flat.any() or table.is_series or evaluator.traits.may_hang:
        return
    latents = start.position[: table.num_latents] * surface.scale
    # The other flat latents are positive, and their coordinates are logarithms.
    is_real, limits = table.is_flat, np.finfo(latents.dtype)
    is_lost = is_flat & ~is_real & (latents > 0.8 * np.log(limits.max))
    pulled = np.random.default_rng(0).permutation(np.flatnonzero(is_flat))[:_MAX_PULLED]
    ways = [(entry, way) for entry in pulled for way in ((1, -1) if is_real[entry] else (1,))]
    for entry, way in ways if np.isfinite(start.potential) else ():
        if not is_lost[entry]:
            is_lost |= is_flat & _grown(surface, is_real, latents, entry, way)
    if is_lost.any():
        raise improper(table.latent_names(is_lost))


def _grown(
    surface: Surface, is_real: np.ndarray, first: np.ndarray, entry: int, way: int
) -> np.ndarray:
    """The latents that grow along with this one, if it can grow without losing mass."""
    latents, masses, limits = first, [_relaxed(surface, is_real, first)[1]], np.finfo(first.dtype)
    for _ in range(int(np.log(limits.max) / 3 / np.log(_STRIDE))):
        far, size = latents.copy(), max(abs(latents[entry]), surface.scale[entry])
        stride = way * _STRIDE * size if is_real[entry] else np.log(_STRIDE)
        far[entry] += stride
        there, mass = _relaxed(surface, is_real, _relaxed(surface, is_real, far, entry)[0])
        if not (np.isfinite(mass) and abs(there[entry] - far[entry]) < abs(stride) / 2):
            break  # far enough out, rounding or an overflow ends any walk
        latents, masses = there, [*masses, mass]
        if mass < max(masses) - _CLIFF:
            break
    if _STRIDE ** -len(masses) > limits.eps**0.8:
        return np.zeros_like(is_real)
    sizes = np.maximum(np.abs(first), surface.scale)
    has_grown = np.where(
        is_real, np.abs(latents) > _STRIDE * sizes, latents - first > np.log(_STRIDE)
    )
    return has_grown & (masses[-1] > max(masses) - _LEVEL)


def _relaxed(
    surface: Surface, is_real: np.ndarray, latents: np.ndarray, fixed: int | None = None
) -> tuple[np.ndarray, float]:
    """On the surface, with the log mass of a cell whose sides are as long as the latents are."""
    scale = np.where(is_real, np.maximum(surface.scale, np.abs(latents)), surface.scale)
    scale[np.arange(len(scale)) == fixed] *= _NEARLY_FIXED
    candidates = np.tile(latents / scale, (CANDIDATES, 1))
    found = attempt([], replace(surface, scale=scale), False, candidates)
    return found.position[: len(scale)] * scale, float(np.log(scale).sum() - found.potential)
