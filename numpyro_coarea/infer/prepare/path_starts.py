"""The search for a start on a long path: a few attempts, each of a few dozen steps.

A simulated path may blow up, or be out of phase with every reading. So an attempt begins with the
path held still, whose pieces do not join, and mends the joins and the readings together.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.tracing import fetch, is_traced, quick_jit
from numpyro_coarea._util.trees import stack
from numpyro_coarea.infer.prepare.scales import path_metric
from numpyro_coarea.infer.prepare.starts import StartSearch, draw_latents
from numpyro_coarea.manifold.descent import curvatures, descend
from numpyro_coarea.manifold.settle import unsettled
from numpyro_coarea.manifold.start import Start, choose
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.series.program import Series
from numpyro_coarea.model.throws import SolverThrew, catching_throws

SAME_DEPTH = 6.0  # nats between bottoms, which the descents find only roughly
_CANDIDATES = 16  # of each kind in a round
_MIN_ATTEMPTS, _MAX_ATTEMPTS = 3, 8
_RADII = (1.0, 0.1, 2.0, 0.01)  # of the box, in turn
_JITTERS = (0, 0.01, 0.1, 1)  # around a start that the user chose


class PathSearch(StartSearch):
    def __init__(self, model: BoundModel, series: Series, strategy: Callable) -> None:
        own = series.table.own
        super().__init__(model, own, strategy)

        def draw_held(key: Array, turn: Array) -> tuple[Array, Array]:
            def draw(pair: tuple[Array, Array]) -> Array:
                box = jax.random.uniform(pair[0], (own.num_latents,), minval=-1, maxval=1)
                drawn = draw_latents(model, own, from_prior, pair[0])
                return lax.map(series.held, jax.numpy.stack([drawn, pair[1] * box]))

            keys = jax.random.split(jax.random.fold_in(key, 2**31 - 1 - turn), _CANDIDATES)
            both = lax.map(draw, (keys, np.repeat(_RADII, _CANDIDATES // len(_RADII))))
            return both[:, 0], both[:, 1]

        def draw_near(key: Array, given: Any, jitter: Array) -> Array:
            key = jax.random.fold_in(key, 2**31 - 1)
            centre = draw_latents(model, own, self.strategy, key) if given is None else given
            near = centre + jitter * jax.random.uniform(key, centre.shape, minval=-1, maxval=1)
            return jax.numpy.stack([series.simulated(near), series.held(near)])

        self._draw_held, self._draw_near = quick_jit(draw_held), quick_jit(draw_near)
        self._descend = quick_jit(lambda s, start: descend(s, start, unsettled(s, start.position)))
        self._curvatures, self._table = quick_jit(curvatures), series.table
        self._metric: np.ndarray | None = None  # of the descents, whose depths depend on it
        self._rounds: dict[tuple[int, bytes], Start] = {}

    def prior_draws(self, key: Array, data: list[Any], turn: int = 0) -> Any:
        return fetch(self._draw_held(key, turn)[0])

    def some_latents(self) -> np.ndarray:
        """Eight values of the model's own, from the prior and from the unit box."""
        kinds = fetch(self._draw_held(jax.random.key(0), 0))
        return np.concatenate([each[:4, : self._table.own.num_latents] for each in kinds])

    def find(
        self, key: Array, surface: Surface, data: list[Any], given: Any, *, max_attempts: int
    ) -> Start:
        if self.is_default and given is None:
            return choose(self.attempts(key, surface, data, 0), first=False)
        found = []
        for jitter, first in product(_JITTERS, (0, 1)):
            candidates = fetch(self._draw_near(key, given, float(jitter)))[np.array([first, 1])]
            found.append(self._restored(surface, candidates))
            if is_traced(found) or np.isfinite(found[-1].potential):
                break
        return choose(stack(found), first=True)

    def attempts(self, key: Array, surface: Surface, data: list[Any], turn: int) -> Start:
        """Until the deepest bottom has been met twice. The key is always the same."""
        name = turn, surface.scale.tobytes()
        if name not in self._rounds:
            kinds = fetch(self._draw_held(key, turn))
            found: list[Start] = []
            with set_up_bar("finding a path", _MAX_ATTEMPTS) as bar:
                while len(found) < _MAX_ATTEMPTS and not _is_settled(found):
                    index, kind = divmod(len(found), 2)
                    candidates = np.roll(kinds[kind], -index, axis=0)
                    found.append(self._bottom(surface, self._restored(surface, candidates)))
                    bar.update()
            self._rounds[name] = stack(found)
        return self._rounds[name]

    def metric_at(self, surface: Surface, position: AnyArray) -> np.ndarray:
        stiffness = 0.0
        with suppress(SolverThrew), catching_throws(), jax.core.eval_context():
            stiffness = fetch(self._curvatures(surface, position))
        return path_metric(self._table, surface.scale, stiffness)

    def _restored(self, surface: Surface, candidates: Any) -> Start:
        light = replace(surface, scale=path_metric(self._table, surface.scale))
        return _rescaled(self._attempt(light, False, candidates / light.scale), light, surface)

    def _bottom(self, surface: Surface, start: Start) -> Start:
        if not np.isfinite(start.potential):
            return start
        if self._metric is None:
            self._metric = self.metric_at(surface, start.position)
        light = replace(surface, scale=self._metric)
        try:
            with catching_throws():
                bottom = fetch(self._descend(light, _rescaled(start, surface, light)))
        except SolverThrew as error:
            self.throws.append(error)
            return start
        return _rescaled(bottom, light, surface)


def _rescaled(start: Start, old: Surface, new: Surface) -> Start:
    position = old.rescaled(start.position, new.scale)
    return start._replace(position=position, bottom=position)


def _is_settled(found: list[Start]) -> bool:
    depths = np.sort([start.potential for start in found])
    return (
        len(found) >= _MIN_ATTEMPTS
        and np.isfinite(depths[1])
        and depths[1] - depths[0] < SAME_DEPTH
    )
