"""The basins of a surface, from as many rounds of attempts as each question calls for."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numpyro_coarea._util.trees import concatenated
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.search.basins import (
    NO_MASS,
    ROUGHLY,
    Basin,
    extended,
    group,
    opposed,
    unfound_share,
    weighed,
)
from numpyro_coarea.infer.search.fields import Field
from numpyro_coarea.infer.search.roots import Ambiguity
from numpyro_coarea.infer.search.starts import (
    CANDIDATES,
    FIXED_KEY,
    PLAIN_ROUNDS,
    StartSearch,
    attempt,
)
from numpyro_coarea.infer.search.unimodality import is_unimodal
from numpyro_coarea.manifold.atlas.fitting import MAX_CHARTS
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

_SAME_MASS, _SOME_MASS = 0.5, 6.0  # nats
_COUNTLESS = 12  # basins from 16 attempts: too many to find, or descents that have not converged
_FEW_BASINS, _FEW_MODES = 4, 6
_FEW_GUESSES = 6  # where descents take long
_MAX_ROUNDS = 16  # of eight attempts


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """Its key is fixed, so no answer depends on which others were asked for before."""

    search: StartSearch
    all_rows: Evaluator
    surface: Surface  # without the redundant rows
    start: AnyArray
    is_chosen: bool = False  # whether the user gave that start, whose basin no attempt may find
    guesses: Sequence[np.ndarray] = ()  # an earlier fit's positions, which may be off the surface
    _rounds: list[Start] = dataclasses.field(default_factory=list, init=False)

    @cached_property
    def basins(self) -> list[Basin]:
        """Those that the first attempts found, unless there is plainly just one."""
        return [] if self.single_mode else self._grouped(self._attempts(2))

    @cached_property
    def field(self) -> Field:
        return Field(self.all_rows.program, self.surface, self.start)

    @cached_property
    def single_mode(self) -> Mode | None:
        """The only one, if attempts are expensive and a quick look finds no other."""
        return self._single_mode(FIXED_KEY)

    @property
    def is_expensive(self) -> bool:
        """Whether the usual attempts would take longer than a run, and a quick look can be had."""
        is_costly = self.surface.is_costly and self.field.is_dense
        return is_costly or (self.field.is_field and not self._is_cheap)

    def share_elsewhere(self) -> float:
        """Of the mass, outside the heaviest basin."""
        return 1 - float(weighed(self._searched[0]).shares.max(initial=not self._searched[0]))

    def modes(self, seeds: np.ndarray) -> list[Mode]:
        """Where the charts of these seeds begin."""
        found = [self.field.mode_near(seed) if self.field.is_field else None for seed in seeds]
        # All charts must hold the same latents, and no basin may go without.
        other = next(filter(None, found), Mode(self.start))
        return [mode or other._replace(position=at) for mode, at in zip(found, seeds, strict=True)]

    @cached_property
    def ambiguity(self) -> Ambiguity | None:
        """The groups of latents, if one of them has several roots."""
        basins = self._searched[0]
        # Among a few basins none is likely to be missing, so light ones need no step.
        if len(basins) <= _FEW_BASINS and np.sum(weighed(basins).shortfalls < NO_MASS) < 2:
            return None
        return Ambiguity.of(self.search, self.all_rows, self.surface, basins)

    @property
    def is_product(self) -> bool:
        return self.ambiguity is not None and self.ambiguity.is_product

    def seeds(self, *, among_roots: bool = False) -> np.ndarray:
        """Where charts begin: at the bottom of each basin that may have mass, heaviest first.

        A product has none, unless ties leave it a few modes between which no one group can step.
        """
        if self.single_mode:
            return self.single_mode.position[None].astype(self.start.dtype)
        is_product = among_roots and self.is_product
        basins = self._swept_basins if is_product else self._searched_further[0]
        weights, limit = weighed(basins), _SOME_MASS if is_product else NO_MASS
        kept = [i for i in np.argsort(-weights.shares) if weights.shortfalls[i] < limit]
        bottoms = np.array([basins[index].bottom.position for index in kept[: MAX_CHARTS - 4]])
        if is_product:
            most = _FEW_MODES if unfound_share(basins) < 0.2 else 2
            return bottoms if 1 < len(kept) <= most else bottoms[:0]
        return bottoms if kept else self._lowest(self._attempts(2).bottom)[:1]

    @property
    def rough_seeds(self) -> np.ndarray:
        """The distinct ends of the first attempts, which spares the cost of weighing them."""
        if self.single_mode:
            return self.seeds()
        bottoms = self._lowest(self._attempts(4 if self._is_cheap else 2).bottom)
        gaps = np.abs(bottoms - bottoms[:, None]).max(axis=2)
        is_same = (gaps < ROUGHLY[0]) & ~self._are_opposed(bottoms)
        return bottoms[~np.tril(is_same, -1).any(axis=1)][: MAX_CHARTS - 4]

    @property
    def num_sure_basins(self) -> int:
        """One that was met only once may be a descent that stopped short."""
        return sum(basin.num_met > 1 for basin in self._searched_further[0])

    def typical_positions(self, *, among_roots: bool) -> np.ndarray:
        """A few, in the basins that have most of the mass."""
        if self.single_mode:
            return np.vstack([self.seeds(), self.start])
        if basins := self._first_basins(among_roots):
            weights = weighed(basins)
            heavy = [i for i in np.argsort(-weights.shares) if weights.shortfalls[i] < 3]
            return np.concatenate([basins[index].starts for index in heavy])[:4]
        return self._lowest(self._attempts(2).position)[:4]

    def positions(self) -> Iterator[np.ndarray]:
        """Where the first attempts met the surface. They are made only once one is asked for."""
        yield from self._lowest(self._attempts(2).position)

    def restarts(
        self, key: np.ndarray, *, has_jumps: bool, among_roots: bool
    ) -> tuple[np.ndarray, list[Basin]]:
        """The positions and basins of a run's attempts, and of more that are made from `key`."""
        if self.single_mode and self._single_mode(key):
            return self.seeds(), []
        turns = (0, PLAIN_ROUNDS, 1, PLAIN_ROUNDS + 1) if self._is_cheap else (0, 1)
        fresh = concatenated(
            [self.search.attempts(self.all_rows.surface, i, key=key) for i in turns]
        )
        if among_roots and self.ambiguity is not None and self.is_product:
            swept = self.ambiguity.swept(self.surface, _on_surface(fresh))
            return swept, extended(self.surface, swept, self._swept_basins)
        known, used = self._searched_further if has_jumps else (self.basins, 2)
        found = concatenated([self._attempts(used), fresh])
        basins = (
            extended(self.surface, _on_surface(fresh), known) if known else self._grouped(found)
        )
        return _on_surface(found), basins

    def weighted_starts(
        self, compares_starts: bool, *, among_roots: bool
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """None unless some starts are better than others in ways that the search cannot see."""
        is_costly = self.surface.is_costly
        if (is_costly and not compares_starts) or self.single_mode:
            return None
        basins = self._first_basins(among_roots)
        if is_costly and not basins:  # these have been paid for
            starts = self._lowest(self._attempts(2).position)
            return starts, np.ones(len(starts))
        shares, counts = weighed(basins).shares, [len(basin.starts) for basin in basins]
        are_alike = np.all(shares >= np.exp(-_SAME_MASS) * shares.max(initial=0))
        is_swept = among_roots and self.is_product and basins
        if (
            are_alike
            and all(each.has_only_starts for each in basins)
            and not (is_costly or is_swept)
        ):
            return None
        starts = np.concatenate([basin.starts for basin in basins])
        return starts, np.repeat(shares / counts, counts)

    def _single_mode(self, key: np.ndarray) -> Mode | None:
        field, surface = self.field, self.surface
        if not self.is_expensive or (mode := field.mode_near(self.start)) is None:
            return None
        origins = self.search.origins(surface, key, has_box=not field.is_field).astype(float)
        with ignoring_solver_errors(), np.errstate(all="ignore"):
            around = origins[0], origins[1:], self.guesses[:_FEW_GUESSES]
            return mode if is_unimodal(field.derivatives, mode.position, *around) else None
        return None

    def _first_basins(self, among_roots: bool) -> list[Basin]:
        return self._swept_basins if among_roots and self.is_product else self.basins

    @cached_property
    def _swept_basins(self) -> list[Basin]:
        """An attempt's roots are a matter of luck, and would hide what else it has found."""
        assert self.ambiguity is not None
        swept = self.ambiguity.swept(
            self.surface, self._lowest(self._attempts(self._searched[1]).position)
        )
        return extended(self.surface, swept, [])

    @property
    def _is_cheap(self) -> bool:
        return self.all_rows.traits.is_worth_batching

    @cached_property
    def _searched(self) -> tuple[list[Basin], int]:
        """And the rounds that this took: two more, if they are cheap or there are a few basins."""
        if self._is_cheap or 1 < len(self.basins) <= _COUNTLESS:
            return self._with_rounds(self.basins, 2, 4), 4
        return self.basins, 2

    @cached_property
    def _searched_further(self) -> tuple[list[Basin], int]:
        """Likewise. A basin that was seldom met suggests others."""
        basins, used = self._searched
        while 2 < used < _MAX_ROUNDS and len(basins) < MAX_CHARTS:
            counts = np.array([each.num_met for each in basins])
            counts = counts[weighed(basins).shortfalls < _SOME_MASS]
            if len(counts) < 2 or (min(counts) > 8 and used >= _MAX_ROUNDS // 2):
                break
            basins, used = self._with_rounds(basins, used, used + 4), used + 4
        return basins, used

    def _with_rounds(self, known: list[Basin], first: int, end: int) -> list[Basin]:
        found = self._attempts(end)
        if not known:
            return self._grouped(found)
        return extended(self.surface, _on_surface(concatenated(self._rounds[first:end])), known)

    def _grouped(self, found: Start) -> list[Basin]:
        basins = group(self.surface, found, self._are_opposed)
        if not (known := [self.start] * self.is_chosen + self._projected_guesses):
            return basins
        basins = basins or extended(self.surface, _on_surface(found)[:2], [])
        return extended(self.surface, np.array(known), basins, are_attempts=False)

    @cached_property
    def _projected_guesses(self) -> list[np.ndarray]:
        surface, found = self.all_rows.surface, []
        for guess in self.guesses[: None if self._is_cheap else _FEW_GUESSES]:
            candidates = np.tile(guess[: surface.num_latents], (CANDIDATES, 1))
            found.append(attempt([], surface, not surface.is_costly, candidates))
        return [each.position for each in found if each.potential < np.inf]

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
        return concatenated(self._rounds[:num_rounds])

    def _lowest(self, positions: np.ndarray) -> np.ndarray:
        """Of the first attempts' positions, those on the surface, by potential."""
        potentials = np.concatenate([each.potential for each in self._rounds])[: len(positions)]
        order = np.argsort(potentials)[: np.isfinite(potentials).sum()]
        return positions[order] if len(order) else np.array([self.start])


def _on_surface(found: Start) -> np.ndarray:
    return found.position[np.isfinite(found.potential)]
