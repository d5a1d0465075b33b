"""The starts that a search has found, grouped by basin and weighed, and what it has not found."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array
from scipy.special import softmax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.manifold.basins import Gaussian, Mass
from numpyro_coarea.manifold.descent import Visit, descend, visit
from numpyro_coarea.manifold.jacobian.factors import Dense
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

# Two bottoms this near, in position and in potential, are one: as searched, and once polished.
ROUGHLY, _CLOSELY = (0.7, 0.7), (0.1, 0.1)
NO_MASS = 15.0  # nats below the heaviest
_SMALL_GAIN = 2e-3  # nats
FEW_DIMENSIONS = 8  # in which a few steps of annealing will do, and charts adapt to any shape
_FAR_UP = 100  # times the height of a typical draw
_ANNEALINGS = (24, 2.0, 8), (192, 5.0, 3)  # steps, for a doubt of more nats than this, basins


@dataclass(eq=False)
class MassEstimator:
    """The mass of one basin, as finely as it has been asked for."""

    surface: Surface
    bottom: Visit
    _masses: dict[int, Mass] = field(default_factory=dict)

    def mass(self, num_steps: int) -> Mass:
        if num_steps not in self._masses:
            self._masses[num_steps] = Mass(-float(self.bottom.potential), np.inf)
            with ignoring_solver_errors(), np.errstate(all="ignore"):
                self._masses[num_steps] = self._gaussian.mass(num_steps)
        return self._masses[num_steps]

    @cached_property
    def _gaussian(self) -> Gaussian:
        return Gaussian.at(self.surface, self.bottom)


@dataclass(eq=False)
class Basin:
    estimator: MassEstimator
    members: list[tuple[float, Any]] = field(default_factory=list)  # potentials and positions
    num_met: int = 0  # by attempts, which a chosen start and a draw are not

    @property
    def bottom(self) -> Visit:
        return self.estimator.bottom

    @property
    def starts(self) -> list[np.ndarray]:
        """The members that are not far up its sides, from where a chain might fall out of it."""
        return self._low_members() or [self.bottom.position]

    @property
    def has_only_starts(self) -> bool:
        return len(self._low_members()) == len(self.members)

    def _low_members(self) -> list[np.ndarray]:
        lowest = min(potential for potential, _ in self.members)
        height = self.estimator.surface.dimension / 2 + 2  # of a typical draw
        limit = min(lowest + height, self.bottom.potential + _FAR_UP * height)
        return [position for potential, position in self.members if potential <= limit]


@dataclass(frozen=True)
class Weights:
    """Of some basins, in their order.

    Attributes:
        shares: of their mass together.
        shortfalls: by how many nats each is surely lighter than the heaviest. Only this discards.
        doubts: by how many nats each may be heavier than its share says.
    """

    shares: np.ndarray
    shortfalls: np.ndarray
    doubts: np.ndarray


def weighed(basins: list[Basin]) -> Weights:
    """By importance weights, and by annealing those that are uneven and might yet matter."""
    if len(basins) < 2:
        return Weights(np.ones(len(basins)), *np.zeros((2, len(basins))))
    with set_up_bar("weighing modes") as bar:

        def mass(basin: Basin, num_steps: int) -> Mass:
            bar.update()
            return basin.estimator.mass(num_steps)

        masses = np.array([mass(basin, 0) for basin in basins])
        surface = basins[0].estimator.surface
        num_levels = 0 if surface.is_costly else 1 + (surface.dimension > FEW_DIMENSIONS)
        for num_steps, doubt, count in _ANNEALINGS[:num_levels]:
            contenders = np.flatnonzero(_shortfalls(masses) < NO_MASS)
            if len(contenders) < 2:
                break
            unsure = [i for i in contenders if doubt < masses[i, 1] < np.inf]
            for index in sorted(unsure, key=lambda i: -masses[i, 0])[:count]:
                log_value, left = mass(basins[index], num_steps)
                # An estimate that has just risen far may rise as far again.
                masses[index] = log_value, max(left, log_value - masses[index, 0])
    return Weights(softmax(masses[:, 0]), _shortfalls(masses), masses[:, 1])


def unfound_share(basins: list[Basin], is_covered: np.ndarray | None = None) -> float:
    """Of the mass, in basins that no attempt has met. Those met only once stand for them.

    Their number is Good and Turing's estimate, or Chao's if that is more. Descents also stop at
    many places along one ridge, so singletons count only if most are not `is_covered` by a move.
    """
    counts = np.array([basin.num_met for basin in basins])
    is_singleton = counts == 1
    if len(basins) < 2 or not is_singleton.any():
        return 0.0
    if is_covered is not None and is_covered[is_singleton].mean() >= 0.5:
        return 0.0
    unseen = is_singleton.sum() * max(1, (is_singleton.sum() - 1) / (2 * np.sum(counts == 2) + 2))
    mass = unseen * weighed(basins).shares[is_singleton].mean()
    return float(mass / (1 + mass))


def group(surface: Surface, found: Start, are_opposed: Callable) -> list[Basin]:
    """Nothing, if all the starts on the surface plainly share one basin. That compiles nothing.

    `are_opposed` tells, of each pair of some positions, whether a fold lies between them.
    """
    is_found = np.isfinite(found.potential)
    potentials, bottoms = found.potential[is_found], found.bottom[is_found]
    is_typical = found.is_typical[is_found].all()
    if len(bottoms) < 2:
        return []
    if is_typical and _is_one(bottoms, potentials, ROUGHLY) and not are_opposed(bottoms).any():
        return []
    return extended(surface, found.position[is_found], [])


def extended(
    surface: Surface, positions: np.ndarray, known: list[Basin], *, are_attempts: bool = True
) -> list[Basin]:
    known = [replace(basin, members=list(basin.members)) for basin in known]
    for position in positions:
        if (basin := locate(surface, position, known)) is not None:
            basin.num_met += are_attempts
    return known


def locate(surface: Surface, position: np.ndarray, known: list[Basin]) -> Basin | None:
    """The basin of a position, which becomes a member. A new basin joins the `known` ones."""
    with ignoring_solver_errors():
        here = visit(surface, position)
        if not (
            np.isfinite(here.height) and quick_jit(_keeps_dropped_rows)(surface, here.position)
        ):
            return None
        bottom = descend(surface, here, _SMALL_GAIN)
        basin = next((each for each in known if _is_same(each.bottom, bottom)), None)
        if basin is None:
            known.append(basin := Basin(MassEstimator(surface, bottom)))
        basin.members.append((float(here.potential), here.position))
        return basin
    return None


def _shortfalls(masses: np.ndarray) -> np.ndarray:
    log_values, doubts = masses.T
    surest = np.where(np.isfinite(doubts), log_values, -np.inf).max()
    return np.maximum(surest - log_values - doubts, 0)


def _is_same(a: Visit, b: Visit) -> bool:
    if not _is_one([a.position, b.position], [a.potential, b.potential], _CLOSELY):
        return False
    first, second = a.point.factor, b.point.factor
    if isinstance(first, Dense) and isinstance(second, Dense):
        return not opposed(np.stack([first.duals, second.duals])).any()
    return True


def opposed(rows: np.ndarray) -> np.ndarray:
    """For each pair of Jacobians, whether some row has turned round, as it does across a fold."""
    return (np.einsum("aij,bij->abi", rows, rows) < 0).any(axis=2)


def _is_one(positions: np.ndarray | list, potentials: np.ndarray | list, limits: tuple) -> bool:
    return bool(np.ptp(positions, axis=0).max() < limits[0] and np.ptp(potentials) < limits[1])


def _keeps_dropped_rows(surface: Surface, position: Array) -> Array:
    return surface.keeps_dropped_rows(surface.unscaled(surface.split(position)[0]), 1e-4)
