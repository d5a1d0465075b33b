"""The basins of a surface, from as many rounds of attempts as each question calls for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np

from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.search.basins import ROUGHLY, Basin, extended, group, opposed, shortfall
from numpyro_coarea.infer.search.starts import StartSearch
from numpyro_coarea.manifold.atlas.fitting import MAX_CHARTS
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface

_SAME_MASS, _SOME_MASS, _NO_MASS = 0.5, 6.0, 15.0  # nats
_COUNTLESS = 12  # basins from 16 attempts: too many to find, or descents that have not converged
_MAX_ROUNDS = 16  # of eight attempts


@dataclass(frozen=True, eq=False)
class Survey:
    """Its key is fixed, so no answer depends on which others were asked for before."""

    search: StartSearch
    all_rows: Evaluator
    surface: Surface  # without the redundant rows
    start: AnyArray
    _rounds: list[Start] = field(default_factory=list, init=False)

    @cached_property
    def basins(self) -> list[Basin]:
        """Those that the first attempts found, unless there is plainly just one."""
        return group(self.surface, self._attempts(2), self._are_opposed)

    @cached_property
    def seeds(self) -> np.ndarray:
        """Where charts begin: at the bottom of each basin that may have mass, heaviest first."""
        basins = sorted(self._searched_further[0], key=lambda basin: -basin.log_masses.mean())
        basins = basins[: MAX_CHARTS - 4]
        bottoms = [each.bottom.position for each in basins if shortfall(each, basins) < _NO_MASS]
        return np.array(bottoms) if bottoms else self._lowest(self._attempts(2).bottom)[:1]

    @property
    def rough_seeds(self) -> np.ndarray:
        """The distinct ends of the first attempts, which spares the cost of weighing them."""
        is_cheap = self.all_rows.traits.is_worth_batching
        bottoms = self._lowest(self._attempts(4 if is_cheap else 2).bottom)
        gaps = np.abs(bottoms - bottoms[:, None]).max(axis=2)
        is_same = (gaps < ROUGHLY[0]) & ~self._are_opposed(bottoms)
        return bottoms[~np.tril(is_same, -1).any(axis=1)][: MAX_CHARTS - 4]

    def further_basins(self) -> np.ndarray:
        """The bottoms of those with mass that have no seed, after 16 more attempts."""
        known, (_, basins) = self._searched_further[0], self.rivals(has_jumps=True)
        is_seeded = [index < len(known) <= MAX_CHARTS - 4 for index in range(len(basins))]
        new = [each for each, has_seed in zip(basins, is_seeded, strict=True) if not has_seed]
        heavy = [each for each in new if shortfall(each, basins) < _SOME_MASS and len(basins) > 1]
        return np.reshape([each.bottom.position for each in heavy], (-1, len(self.start)))

    @property
    def num_sure_basins(self) -> int:
        """One that was met only once may be a descent that stopped short."""
        return sum(len(basin.members) > 1 for basin in self._searched_further[0])

    @property
    def typical_positions(self) -> np.ndarray:
        """A few, in the basins that have most of the mass."""
        if self.basins:
            heavy = [each for each in self.basins if shortfall(each, self.basins) < 3]
            return np.concatenate([basin.starts for basin in heavy])[:4]
        return self._lowest(self._attempts(2).position)[:4]

    def positions(self) -> Iterator[np.ndarray]:
        """Where the first attempts met the surface. They are made only once one is asked for."""
        yield from self._lowest(self._attempts(2).position)

    def rivals(self, has_jumps: bool) -> tuple[Start, list[Basin]]:
        """The attempts that a run has used and 16 more, with their basins."""
        basins, used = self._searched_further if has_jumps else (self.basins, 2)
        found = self._attempts(used + 2)
        return found, self._with_rounds(basins, used, used + 2)

    def weighted_starts(self, compares_starts: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """None unless some starts are better than others in ways that the search cannot see."""
        is_costly = self.surface.is_costly
        if is_costly and not compares_starts:
            return None
        if is_costly and not self.basins:  # these have been paid for
            starts = self._lowest(self._attempts(2).position)
            return starts, np.ones(len(starts))
        gaps = [shortfall(basin, self.basins) for basin in self.basins]
        counts = [len(basin.starts) for basin in self.basins]
        are_all_good = all(basin.has_only_starts for basin in self.basins)
        if max(gaps, default=0) < _SAME_MASS and are_all_good and not is_costly:
            return None
        starts = np.concatenate([basin.starts for basin in self.basins])
        return starts, np.repeat(np.exp(-np.array(gaps)) / counts, counts)

    @cached_property
    def _searched_further(self) -> tuple[list[Basin], int]:
        """And the rounds that this took. A basin that was seldom met suggests others."""
        basins, used = self.basins, 2
        is_cheap = self.all_rows.traits.is_worth_batching
        if len(basins) > _COUNTLESS and not is_cheap:
            return basins, used
        if len(basins) > 1 or is_cheap:
            basins, used = self._with_rounds(basins, used, 4), 4
        while used < _MAX_ROUNDS and len(basins) < MAX_CHARTS:
            counts = [len(each.members) for each in basins if shortfall(each, basins) < _SOME_MASS]
            if len(counts) < 2 or (min(counts) > 8 and used >= _MAX_ROUNDS // 2):
                break
            basins, used = self._with_rounds(basins, used, used + 4), used + 4
        return basins, used

    def _with_rounds(self, known: list[Basin], first: int, end: int) -> list[Basin]:
        found = self._attempts(end)
        if not known:
            return group(self.surface, found, self._are_opposed)
        skipped = len(found.potential) * first // end
        new = jax.tree.map(lambda leaf: leaf[skipped:], found)
        return extended(self.surface, new, known)

    def _are_opposed(self, positions: np.ndarray) -> np.ndarray:
        """Branches may lie very near each other, as those of x² = 0.01 do."""
        surface = self.all_rows.surface
        if not (surface.num_hard and self.all_rows.is_dense):
            return np.zeros((len(positions),) * 2, bool)
        entries = [self.all_rows.probe(at).entries for at in positions]
        return opposed(np.array(entries)[:, : surface.num_hard])

    def _attempts(self, num_rounds: int) -> Start:
        for turn in range(len(self._rounds), num_rounds):
            self._rounds.append(self.search.attempts(self.all_rows.surface, turn))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._rounds[:num_rounds])

    def _lowest(self, positions: np.ndarray) -> np.ndarray:
        """Of the first attempts' positions, those on the surface, by potential."""
        potentials = np.concatenate([each.potential for each in self._rounds])[: len(positions)]
        order = np.argsort(potentials)[: np.isfinite(potentials).sum()]
        return positions[order] if len(order) else np.array([self.start])
