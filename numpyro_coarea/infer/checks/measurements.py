"""The rows and their Jacobian, measured around a start. Traced data get the same measurements."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from numpyro_coarea._util.tracing import array_module, each, only_if
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.manifold.probes import Line, Reading, generic_direction, slope_errors, stencil
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray
from numpyro_coarea.model.solver_errors import unless_raised

_SURE = 1e-4  # a Jacobian's relative error on one line, which spares a costly solver the other


@dataclass(frozen=True)
class Measurements:
    evaluator: Evaluator
    position: AnyArray

    def reading(self, position: AnyArray | None = None) -> Reading:
        position = self.position if position is None else position
        return self.evaluator.probe(position, self._direction())

    def lines(self, here: Reading, may_spare: bool = False) -> list[Line]:
        """One through the start, and one nearby in case the start lies on a kink."""
        moves = stencil(self._direction())
        first = Line(self.evaluator.rows(self.position + moves), here._replace(entries=None))
        if may_spare and np.isfinite(first.residuals).all() and slope_errors([first]).max() < _SURE:
            return [first]
        nearby = self.position + 0.05 * self._direction()
        reading = self.reading(nearby)._replace(entries=None)
        return [first, Line(self.evaluator.rows(nearby + moves), reading)]

    def residuals_elsewhere(self, here: Reading, prior_draws: AnyArray) -> AnyArray:
        """Along the normal, towards the origin, along other lines and at draws of the prior."""
        xp = array_module((self.position, prior_draws))
        with np.errstate(invalid="ignore"):
            normal = xp.nan_to_num(here.normal / xp.abs(here.normal).max())
        directions = [normal, 3 * self.position, *map(self._direction, (1, 2, 3))]
        batches = [self.position + stencil(direction) for direction in directions]
        batches.append(self._positions(prior_draws, len(batches[0])))
        return xp.concatenate(each(self._rows_or_nan, xp.stack(batches)))

    def residuals_at_draws(self, prior_draws: AnyArray) -> AnyArray:
        return self._rows_or_nan(self._positions(prior_draws, len(stencil(self._direction()))))

    def hard_jacobians_elsewhere(self, prior_draws: AnyArray) -> AnyArray:
        """Dense, at five points off the surface. Each is NaN if the model fails there."""
        xp, surface = array_module((self.position, prior_draws)), self.evaluator.surface
        spreads = enumerate((0.1, 0.5, 1.0), start=1)
        points = [self.position + spread * self._direction(seed) for seed, spread in spreads]
        points += list(self._positions(prior_draws, 2))
        missing = np.full((surface.num_hard, surface.num_latents), np.nan, self.position.dtype)

        def jacobian(point: AnyArray) -> AnyArray:
            works = xp.isfinite(self.evaluator.rows(point[None])).all()
            return only_if(works, lambda: self.reading(point).entries[: len(missing)], missing)

        return each(partial(unless_raised, missing, jacobian), xp.stack(points))

    def _rows_or_nan(self, positions: AnyArray) -> AnyArray:
        shape = len(positions), self.evaluator.surface.num_rows
        return unless_raised(
            np.full(shape, np.nan, self.position.dtype), self.evaluator.rows, positions
        )

    def _direction(self, seed: int = 0) -> np.ndarray:
        return generic_direction(len(self.position), seed).astype(self.position.dtype)

    def _positions(self, prior_draws: AnyArray, count: int) -> AnyArray:
        draws = prior_draws.reshape(-1, self.evaluator.surface.num_latents)
        latents = draws[np.arange(count) % len(draws)] / self.evaluator.surface.scale
        return array_module(latents).pad(latents, ((0, 0), (0, self.evaluator.surface.num_lifted)))


def off_surface(start: Start, here: Reading) -> np.ndarray:
    """A position a few tolerances along the normal, where a regular Jacobian is much the same.

    Where the rows are dependent their weakest normal may be a tangent, so it leans a little aside.
    """
    with np.errstate(invalid="ignore"):
        normal = here.normal / np.abs(here.normal).max() + generic_direction(len(here.normal)) / 30
        offset = np.minimum(30 * np.maximum(here.resolution, start.distance), 0.3) * normal
    offset = offset if np.isfinite(offset).all() else 1e-3 * generic_direction(len(normal))
    return (start.position + offset).astype(start.position.dtype)
