"""Scales for the latents whose prior does not set one, read from the model itself.

A flat prior says nothing of its latent's units, and a wide one about zero may be vague or in large
units. Such a scale grows while the latent is free to move that far, and the model is nearly linear
over the move. Flat states that the rows determine end about as heavy, together, as one latent.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.infer.search.scales import FAR_OFF, prior_spread, revised_scale
from numpyro_coarea.manifold.descent import curvatures
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.manifold.start import Start, linearized
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.solver_errors import ignoring_solver_errors
from numpyro_coarea.model.table import SiteTable

_STEP, _MAX_STEPS = 4, 48
_FEW = 32  # latents, each of which may have units of its own
_NUM_PROBES, _FAR_AHEAD = 16, 16
# A scale may be this many times the reach, which latents that must move together share.
_FLAT_ROOM, _WIDE_ROOM = 8, 32
_LONG_PATH = 2**14  # a random walk spreads far beyond its steps


class _Group(NamedTuple):
    entries: np.ndarray
    ceiling: float  # the prior's spread


@dataclass(frozen=True)
class OpenScales:
    groups: tuple[_Group, ...]
    first: np.ndarray  # the scales that the prior gave
    is_flat: np.ndarray

    @classmethod
    def of(cls, table: SiteTable, first: np.ndarray, prior_draws: np.ndarray) -> "OpenScales":
        is_flat = table.is_flat
        ceilings = np.where(is_flat, np.inf, prior_spread(prior_draws))
        is_open = ceilings > (_LONG_PATH if table.is_series else FAR_OFF) * first
        sites = np.repeat(np.arange(len(table.latents)), [site.size for site in table.latents])
        decades = np.round(np.log10(np.clip(ceilings, 1, 1e300)))
        labels = np.arange(len(first)) if is_open.sum() <= _FEW else 1000 * sites + decades
        members = (
            np.flatnonzero(is_open & (labels == each)) for each in np.unique(labels[is_open])
        )
        return cls(tuple(_Group(each, ceilings[each].min()) for each in members), first, is_flat)

    def before_search(self, surface: Surface, prior_draws: np.ndarray) -> np.ndarray:
        """At a typical draw of the other latents, with these at zero."""
        if not self.groups:
            return surface.scale
        latents = np.nanmedian(prior_draws, axis=(0, 1))
        latents[self._is_open] = 0
        position = quick_jit(Surface.first_position)(surface, latents / surface.scale)
        return self._at(surface, np.asarray(position))

    def after_search(self, surface: Surface, prior_draws: np.ndarray, start: Start) -> np.ndarray:
        scale, raised = (
            self._at(surface, start.position),
            revised_scale(surface.scale, prior_draws, start),
        )
        return np.where(self._is_open, scale, raised)

    @property
    def _is_open(self) -> np.ndarray:
        entries = [entry for group in self.groups for entry in group.entries]
        return np.isin(np.arange(len(self.first)), entries)

    def _at(self, surface: Surface, position: np.ndarray) -> np.ndarray:
        """A scale stays as it is, unless that is far off."""
        scale = surface.scale
        with ignoring_solver_errors(), np.errstate(all="ignore"):
            scale = self._walk(surface, position) if self.groups else scale
        scale = np.where(self.is_flat | (scale > FAR_OFF * self.first), scale, self.first)
        is_far_off = np.abs(np.log(scale / surface.scale)) > np.log(2 * _STEP)
        return np.where(is_far_off, scale, surface.scale)

    def _walk(self, surface: Surface, position: np.ndarray) -> np.ndarray:
        """Each group in turn takes a step, until none wants to."""
        model, scale, is_open = _Response(surface, position), surface.scale.copy(), self._is_open
        low, high = np.finfo(scale.dtype).max ** np.array([-0.45, 0.45])
        room = np.where(self.is_flat, max(_FLAT_ROOM, np.sqrt(self.is_flat.sum())), _WIDE_ROOM)
        for _ in range(_MAX_STEPS if np.isfinite(model.here).all() else 0):
            (reach, sizes), before = model.reach(scale, is_open), scale.copy()
            wanted = np.maximum(room * reach, np.abs(model.latents) / scale)
            has_sites = len(self.groups) < is_open.sum() and not surface.is_costly
            lengths = np.fmin(wanted, model.widths(scale)) if has_sites else wanted
            for entries, ceiling in _alike(self.groups, lengths):
                want, now = np.sqrt(np.mean(wanted[entries] ** 2)), scale[entries].max()
                move, own = scale * is_open, np.isin(np.arange(len(scale)), entries)
                may_grow = want > 2 and 2 * now < min(ceiling, high)
                may_shrink = now > (low if ceiling == np.inf else self.first[entries].max())
                if may_grow and model.is_straight(move, own, _STEP, sizes):
                    scale[entries] *= _STEP
                elif may_shrink and (
                    (want < 1 / _STEP and model.is_dominant(move * own, sizes))
                    or not model.is_straight(move, own, 1, sizes)
                ):
                    scale[entries] /= _STEP
            if np.array_equal(scale, before):
                return scale
        return surface.scale  # the model has no length of its own here, as a cone has none


def _alike(groups: tuple[_Group, ...], wanted: np.ndarray) -> Iterator[_Group]:
    """Entries of one site that want very different scales go their own ways."""
    for entries, ceiling in groups:
        sizes = np.log(np.clip(wanted[entries], 1e-30, 1e30))
        ways = np.round((sizes - np.median(sizes)) / np.log(FAR_OFF))
        yield from (_Group(entries[ways == way], ceiling) for way in np.unique(ways))


class _Response:
    """The rows and the potential about one position, as moves of the latents change them."""

    def __init__(self, surface: Surface, position: np.ndarray) -> None:
        self._surface, self._position = surface, position
        self.latents = surface.scale * position[: surface.num_latents]
        self._direction = generic_direction(surface.num_latents) / surface.scale
        self._values: Callable[[bytes], np.ndarray] = cache(self._evaluate)

    @property
    def here(self) -> np.ndarray:
        return self._after(np.zeros_like(self.latents))

    def reach(self, scale: np.ndarray, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each latent must or may move, in units of `scale`, and the rows' slopes."""
        surface, position = self._surface, self._position
        probes = np.random.default_rng(0).normal(size=(_NUM_PROBES, len(position)))
        inputs = surface.rescaled(position, scale), probes.astype(position.dtype), is_open
        reach, sizes = quick_jit(_reach)(replace(surface, scale=scale), *inputs)
        return np.nan_to_num(reach, nan=1), np.nan_to_num(sizes, posinf=0)

    def widths(self, scale: np.ndarray) -> np.ndarray:
        """Of the potential along each latent, in the same units."""
        position = self._surface.rescaled(self._position, scale)
        return (
            np.asarray(quick_jit(curvatures)(replace(self._surface, scale=scale), position)) ** -0.5
        )

    def is_straight(self, move: np.ndarray, own: np.ndarray, times: int, sizes: np.ndarray) -> bool:
        """Whether the `own` part of a move, made so many times, adds little bend to the rest."""
        whole, others = move * np.where(own, times, 1), move * ~own
        line = _STEP * (self._after(whole / _STEP) - self._after(others / _STEP))
        bend = np.abs(self._after(whole) - self._after(others) - line)
        rounding = 1e3 * np.finfo(move.dtype).eps * np.abs(self.here)
        rows = np.abs(line[:-1]) / 2 + (np.abs(self.here[:-1]) + sizes) / 16
        return bool(np.all(bend <= rounding + np.append(rows, 2 * own.sum())))

    def is_dominant(self, move: np.ndarray, sizes: np.ndarray) -> bool:
        """Whether it has the steepest slope of some row."""
        return bool(np.any(_STEP * np.abs(self._after(move / _STEP) - self.here)[:-1] > sizes / 4))

    def _after(self, move: np.ndarray) -> np.ndarray:
        return self._values(np.asarray(move, float).tobytes())

    def _evaluate(self, move: bytes) -> np.ndarray:
        offset = np.pad(np.frombuffer(move) * self._direction, (0, self._surface.num_lifted))
        position = (self._position + offset).astype(self._position.dtype)
        with ignoring_solver_errors():
            return np.asarray(quick_jit(_rows_and_potential)(self._surface, position), float)
        return np.full(self._surface.num_rows + 1, np.nan)


def _rows_and_potential(surface: Surface, position: Array) -> Array:
    return jnp.append(surface.residual(position), surface.plain_potential(position)[0])


def _reach(surface: Surface, position: Array, probes: Array, is_open: Array) -> tuple[Array, Array]:
    """To meet the rows, along the tangent, and as the surface curves away from it."""
    rows = linearized(surface, position, jnp.finfo(position.dtype).eps ** 0.75)
    tangents = jax.vmap(rows.tangent)(probes)
    freedom = jnp.sqrt(jnp.mean(tangents**2, axis=0))
    move = jnp.sign(tangents[0]) * freedom * jnp.pad(is_open, (0, surface.num_lifted))
    near, far = lax.map(surface.residual, position + jnp.stack([move, _FAR_AHEAD * move]))
    bend = far - rows.residual - _FAR_AHEAD * (near - rows.residual)
    steps = jax.vmap(rows.correction)(jnp.stack([rows.residual, bend]))
    reach = jnp.fmax(freedom, jnp.nanmax(jnp.abs(steps), axis=0))
    return surface.split(reach)[0], rows.sizes
