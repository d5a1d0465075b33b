"""The starts that a search has found, grouped by basin and ranked by mass."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import Array

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.manifold.basins import log_masses
from numpyro_coarea.manifold.descent import Visit, descend, visit
from numpyro_coarea.manifold.jacobian.factors import Dense
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.throws import SolverThrew, catching_throws

# Two bottoms this near, in position and in potential, are one: as searched, and once polished.
ROUGHLY, _CLOSELY = (0.7, 0.7), (0.1, 0.1)
_SMALL_GAIN = 2e-3  # nats
_FAR_UP = 100  # times the height of a typical draw


@dataclass
class Basin:
    bottom: Visit
    log_masses: np.ndarray
    thermal: float  # how far above the bottom a typical draw lies
    members: list[tuple[float, Any]] = field(default_factory=list)  # potentials and positions

    @property
    def starts(self) -> list[np.ndarray]:
        """The members that are not far up its sides, from where a chain might fall out of it."""
        return self._low_members() or [self.bottom.position]

    @property
    def has_only_starts(self) -> bool:
        return len(self._low_members()) == len(self.members)

    def _low_members(self) -> list[np.ndarray]:
        lowest, height = min(potential for potential, _ in self.members), self.thermal + 2
        limit = min(lowest + height, self.bottom.potential + _FAR_UP * height)
        return [position for potential, position in self.members if potential <= limit]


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
    return extended(surface, found, [])


def extended(surface: Surface, found: Start, known: list[Basin]) -> list[Basin]:
    known = [replace(basin, members=list(basin.members)) for basin in known]
    for start in found.position[np.isfinite(found.potential)]:
        locate(surface, start, known)
    return known


def locate(surface: Surface, position: np.ndarray, known: list[Basin]) -> Basin | None:
    """The basin of a position, which becomes a member. A new basin joins the `known` ones."""
    with suppress(SolverThrew), catching_throws():
        here = visit(surface, position)
        if not (
            np.isfinite(here.height) and quick_jit(_keeps_dropped_rows)(surface, here.position)
        ):
            return None
        bottom = descend(surface, here, _SMALL_GAIN)
        basin = next((each for each in known if _is_same(each.bottom, bottom)), None)
        if basin is None:
            known.append(basin := Basin(bottom, log_masses(surface, bottom), surface.dimension / 2))
        basin.members.append((float(here.potential), here.position))
        return basin
    return None


def shortfall(basin: Basin, known: list[Basin]) -> float:
    """By how many nats its mass is surely less than the largest."""
    gaps = max((each.log_masses for each in known), key=np.mean) - basin.log_masses
    return max(float(gaps.mean() - 2 * gaps.std(ddof=1) / len(gaps) ** 0.5), 0)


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
