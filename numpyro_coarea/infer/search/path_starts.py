"""The search for a start on a long path: a few attempts, each of a few dozen steps.

A simulated path may blow up, or be out of phase with every reading. So an attempt is multiple
shooting from a constant path: it solves for continuity and for the readings together.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.staging import Staged, staged
from numpyro_coarea._util.tracing import fetch
from numpyro_coarea._util.trees import concatenated, stack
from numpyro_coarea.infer.search.basins import Basin
from numpyro_coarea.infer.search.mode_search import ModeSearch
from numpyro_coarea.infer.search.scales import path_metric
from numpyro_coarea.infer.search.starts import (
    FIXED_KEY,
    Attempt,
    StartSearch,
    attempt,
    draw_latents,
    turn_key,
)
from numpyro_coarea.manifold.descent import curvatures, descend, visit
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.series.program import Series
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

SAME_DEPTH = 6.0  # nats between bottoms, which the descents find only roughly
_SMALL_GAIN = 0.2  # nats
_CANDIDATES = 16  # of each kind in a round
_MIN_ATTEMPTS, _MAX_ATTEMPTS = 3, 8
_RADII = (1.0, 0.1, 2.0, 0.01)  # of the box, in turn
_JITTERS = (0, 0.01, 0.1, 1)  # around a start that the user chose


class PathSearch(StartSearch):
    def __init__(self, series: Series, strategy: Callable) -> None:
        super().__init__(series.model, series.table.own, strategy)
        self.series = series
        self._metric: np.ndarray | None = None  # of the descents, whose depths depend on it
        self._made: dict[tuple[int, bytes], Start] = {}

    def prior_draws(self, key: AnyArray, turn: int = 0) -> AnyArray:
        return fetch(self._draw_constant(key, np.int32(turn))[0])

    def some_latents(self) -> np.ndarray:
        """Eight values of the model's own, from the prior and from the unit box."""
        kinds = fetch(self._draw_constant(FIXED_KEY, np.int32(0)))
        return np.concatenate([each[:4, : self.table.num_latents] for each in kinds])

    def latents_near(self, surface: Surface, position: np.ndarray) -> np.ndarray:
        """As many, about a position."""
        size = self.table.num_latents
        near = position[:size] + 1e-3 * np.random.default_rng(0).normal(size=(8, size))
        return (near * surface.scale[:size]).astype(position.dtype)

    def attempts(
        self, surface: Surface, turn: Any, make: Any = None, key: Any = FIXED_KEY
    ) -> Start:
        """Until the deepest bottom has been met twice."""
        name, make = (turn, key.tobytes() + surface.scale.tobytes()), make or partial(attempt, [])
        if name not in self._made:
            kinds = fetch(self._draw_constant(key, np.int32(turn)))
            found: list[Start] = []
            with set_up_bar("finding an initial path", _MAX_ATTEMPTS) as bar:
                while len(found) < _MAX_ATTEMPTS and not _has_converged(found):
                    index, kind = divmod(len(found), 2)
                    candidates = np.roll(kinds[kind], -index, axis=0)
                    found.append(self._bottom(surface, self._restored(surface, candidates, make)))
                    bar.update()
            self._made[name] = stack(found)
        return self._made[name]

    def metric_at(self, surface: Surface, position: AnyArray) -> np.ndarray:
        stiffness = 0.0
        with ignoring_solver_errors():
            stiffness = fetch(quick_jit(curvatures)(surface, position))
        return path_metric(self.series.table, surface.scale, stiffness)

    def _rounds(
        self, key: AnyArray, surface: Surface, given: Any, make: Attempt, count: int
    ) -> Iterator[Start]:
        if self._is_free(given):
            yield self.attempts(surface, 0, make)
            return
        draw = staged(self._draw_near, key, given, 0.0)
        for jitter, first in product(_JITTERS, (0, 1)):
            candidates = fetch(draw(key, given, float(jitter)))[np.array([first, 1])]
            yield stack([self._restored(surface, candidates, make)])

    @cached_property
    def _draw_constant(self) -> Staged:
        def draw(pair: tuple[Array, Array]) -> Array:
            box = jax.random.uniform(pair[0], (self.table.num_latents,), minval=-1, maxval=1)
            drawn = draw_latents(self.model, self.table, from_prior, pair[0])
            return lax.map(self.series.constant_path, jax.numpy.stack([drawn, pair[1] * box]))

        def draw_all(words: Array, turn: Array) -> tuple[Array, Array]:
            keys = jax.random.split(turn_key(words, turn), _CANDIDATES)
            both = lax.map(draw, (keys, np.repeat(_RADII, _CANDIDATES // len(_RADII))))
            return both[:, 0], both[:, 1]

        return staged(draw_all, FIXED_KEY, np.int32(0))

    def _draw_near(self, words: Array, given: Any, jitter: Array) -> Array:
        key = turn_key(words, 0)
        centre = (
            draw_latents(self.model, self.table, self.strategy, key) if given is None else given
        )
        near = centre + jitter * jax.random.uniform(key, centre.shape, minval=-1, maxval=1)
        return jax.numpy.stack([self.series.simulated(near), self.series.constant_path(near)])

    def _restored(self, surface: Surface, candidates: Any, make: Attempt) -> Start:
        light = replace(surface, scale=path_metric(self.series.table, surface.scale))
        return _rescaled(make(light, False, candidates / light.scale), light, surface)

    def _bottom(self, surface: Surface, start: Start) -> Start:
        if not np.isfinite(start.potential):
            return start
        if self._metric is None:
            self._metric = self.metric_at(surface, start.position)
        light = replace(surface, scale=self._metric)
        with ignoring_solver_errors():
            here = visit(light, surface.rescaled(start.position, light.scale))
            if np.isfinite(here.height):
                bottom = descend(light, here, _SMALL_GAIN)
                start = start._replace(position=bottom.position, potential=bottom.potential)
                residual = np.asarray(bottom.point.residual)
                return _rescaled(start._replace(residual=residual), light, surface)
        return start


class PathModeSearch(ModeSearch):
    """Basins are told apart by depth alone: grouping them would cost thousands of steps."""

    ambiguity = None

    def restarts(self, key: np.ndarray, **_: bool) -> tuple[np.ndarray, list[Basin]]:  # type: ignore[override]
        fresh = self.search.attempts(self.all_rows.surface, 0, key=key)
        both = concatenated([self._attempts(1), fresh])
        return _deepest(both).position, []

    def weighted_starts(self, compares_starts: bool, **_: bool) -> tuple[np.ndarray, np.ndarray]:  # type: ignore[override]
        starts = _deepest(self._attempts(1)).position
        return (starts, np.ones(len(starts))) if len(starts) else (self.start[None], np.ones(1))


def _deepest(found: Start) -> Start:
    is_deep = found.potential < found.potential.min() + SAME_DEPTH
    return jax.tree.map(lambda leaf: leaf[is_deep], found)


def _rescaled(start: Start, old: Surface, new: Surface) -> Start:
    position = old.rescaled(start.position, new.scale)
    return start._replace(position=position, bottom=position)


def _has_converged(found: list[Start]) -> bool:
    depths = np.sort([start.potential for start in found])
    return (
        len(found) >= _MIN_ATTEMPTS
        and np.isfinite(depths[1])
        and depths[1] - depths[0] < SAME_DEPTH
    )
