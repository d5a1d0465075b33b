"""The search for a start on a long path: a few attempts, each of a few dozen steps.

A simulated path may blow up, or be out of phase with every reading. So an attempt begins with the
path held still, whose pieces do not join, and mends the joins and the readings together.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.tracing import fetch, is_traced, quick_jit
from numpyro_coarea._util.trees import stack
from numpyro_coarea.infer.prepare.scales import lightness
from numpyro_coarea.infer.prepare.starts import StartSearch, draw_latents
from numpyro_coarea.manifold.descent import descend
from numpyro_coarea.manifold.settle import unsettled
from numpyro_coarea.manifold.start import Start, choose
from numpyro_coarea.manifold.surface import Surface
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
        self._table = series.table
        self._rounds: dict[tuple[int, bytes], Start] = {}

    def prior_draws(self, key: Array, data: list[Any], turn: int = 0) -> Any:
        return fetch(self._draw_held(key, turn)[0])

    def find(
        self, key: Array, surface: Surface, data: list[Any], given: Any, *, max_attempts: int
    ) -> Start:
        if self.is_default and given is None:
            return choose(self.attempts(key, surface, data, 0), first=False)
        found = []
        for jitter, first in product(_JITTERS, (0, 1)):
            candidates = fetch(self._draw_near(key, given, float(jitter)))[np.array([first, 1])]
            found.append(self._path_from(surface, candidates, may_descend=False))
            if is_traced(found) or np.isfinite(found[-1].potential):
                break
        return choose(stack(found), first=True)

    def attempts(self, key: Array, surface: Surface, data: list[Any], turn: int) -> Start:
        """Until the deepest bottom has been met twice. The key is always the same."""
        name = turn, surface.scale.tobytes()
        if name not in self._rounds:
            kinds, found = fetch(self._draw_held(key, turn)), []
            with set_up_bar("finding a path", _MAX_ATTEMPTS) as bar:
                while len(found) < _MAX_ATTEMPTS and not _is_settled(found):
                    index, kind = divmod(len(found), 2)
                    candidates = np.roll(kinds[kind], -index, axis=0)
                    found.append(self._path_from(surface, candidates, may_descend=True))
                    bar.update()
            self._rounds[name] = stack(found)
        return self._rounds[name]

    def _path_from(self, surface: Surface, candidates: Any, *, may_descend: bool) -> Start:
        light = replace(surface, scale=surface.scale * lightness(self._table, candidates.dtype))
        start = self._attempt(light, False, candidates / light.scale)
        start = self._bottom(light, start) if may_descend else start
        position = light.rescaled(start.position, surface.scale)
        return start._replace(position=position, bottom=position)

    def _bottom(self, surface: Surface, start: Start) -> Start:
        if not np.isfinite(start.potential):
            return start
        try:
            with catching_throws():
                return fetch(self._descend(surface, start))
        except SolverThrew as error:
            self.throws.append(error)
            return start


def _is_settled(found: list[Start]) -> bool:
    depths = np.sort([start.potential for start in found])
    return (
        len(found) >= _MIN_ATTEMPTS
        and np.isfinite(depths[1])
        and depths[1] - depths[0] < SAME_DEPTH
    )
