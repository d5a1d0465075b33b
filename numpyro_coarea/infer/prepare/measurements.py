"""The rows and their Jacobian, measured around a start. Traced data get the same measurements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from numpyro_coarea._util.batching import each
from numpyro_coarea._util.tracing import array_module, fetch, is_traced, only_if
from numpyro_coarea.infer.prepare.compiled import CompiledModel
from numpyro_coarea.manifold.probes import Line, Reading, generic_direction, slope_errors, stencil
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_SURE = 1e-4  # a Jacobian's relative error on one line, which spares a costly solver the other


@dataclass(frozen=True)
class Measurements:
    compiled: CompiledModel
    surface: Surface
    position: AnyArray

    def reading(self, position: AnyArray) -> Reading:
        return fetch(self.compiled.probe(self.surface, position, self._direction()))

    def lines(self, here: Reading) -> list[Line]:
        """One through the start, and one nearby in case the start lies on a kink."""
        moves = stencil(self._direction())
        first = Line(self._residuals(self.position + moves), here._replace(entries=None))
        may_spare = self.surface.is_costly and not is_traced(first)
        if may_spare and np.isfinite(first.residuals).all() and slope_errors([first]).max() < _SURE:
            return [first]
        nearby = self.position + 0.05 * self._direction()
        reading = self.reading(nearby)._replace(entries=None)
        return [first, Line(self._residuals(nearby + moves), reading)]

    def residuals_elsewhere(self, here: Reading, prior_draws: AnyArray) -> AnyArray:
        """Along the normal, towards the origin, along other lines and at draws of the prior."""
        xp = array_module((self.position, prior_draws))
        with np.errstate(invalid="ignore"):
            normal = xp.nan_to_num(here.normal / xp.abs(here.normal).max())
        directions = [normal, 3 * self.position, *map(self._direction, (1, 2, 3))]
        batches = [self.position + stencil(direction) for direction in directions]
        size = len(batches[0])
        batches.append(self._positions(prior_draws, size))
        missing = np.full((size, self.surface.num_rows), np.nan, self.position.dtype)
        return xp.concatenate(each(partial(_or, missing, self._residuals), xp.stack(batches)))

    def hard_jacobians_elsewhere(self, prior_draws: AnyArray) -> AnyArray:
        """Dense, at five points off the surface. Each is NaN if the model fails there."""
        xp, surface = array_module((self.position, prior_draws)), self.surface
        spreads = enumerate((0.1, 0.5, 1.0), start=1)
        points = [self.position + spread * self._direction(seed) for seed, spread in spreads]
        points += list(self._positions(prior_draws, 2))
        missing = np.full((surface.num_hard, surface.num_latents), np.nan, self.position.dtype)

        def jacobian(point: AnyArray) -> AnyArray:
            works = xp.isfinite(self._residuals(point[None])).all()
            return only_if(works, lambda: self.reading(point).entries[: len(missing)], missing)

        return each(partial(_or, missing, jacobian), xp.stack(points))

    def _direction(self, seed: int = 0) -> np.ndarray:
        return generic_direction(len(self.position), seed).astype(self.position.dtype)

    def _residuals(self, points: AnyArray) -> AnyArray:
        return fetch(self.compiled.residuals(self.surface, points))

    def _positions(self, prior_draws: AnyArray, count: int) -> AnyArray:
        draws = prior_draws.reshape(-1, self.surface.num_latents)
        latents = draws[np.arange(count) % len(draws)] / self.surface.scale
        return array_module(latents).pad(latents, ((0, 0), (0, self.surface.num_lifted)))


def _or(missing: np.ndarray, measure: Callable[[Any], Any], where: AnyArray) -> AnyArray:
    try:
        with catching_throws():
            return measure(where)
    except SolverThrew:
        return missing
