"""A surface that has been checked, and where chains start on it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.batching import each
from numpyro_coarea._util.tracing import array_module, is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.basins import ROUGHLY, Basin, opposed, shortfall
from numpyro_coarea.infer.prepare.compiled import CompiledModel, Request
from numpyro_coarea.manifold.atlas.fitting import MAX_CHARTS
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_SEARCH_BATCH = 1024  # chains
_SAME_MASS, _SOME_MASS, _NO_MASS = 0.5, 6.0, 15.0  # nats
_COUNTLESS = 12  # basins from 16 attempts: too many to find, or descents that have not converged
_MAX_ROUNDS = 16  # of eight attempts


@dataclass(frozen=True)
class Problem:
    request: Request
    table: SiteTable  # without its redundant rows
    surface: Surface
    start: AnyArray
    compiled: CompiledModel  # for the search, which keeps all the rows that are not constant
    search_surface: Surface
    polytope: Polytope | None = None
    choices: dict[bool, Any] = field(default_factory=dict, init=False)  # the kernel's, of moves
    _rounds: list[Start] = field(default_factory=list, init=False)

    @property
    def first_scale(self) -> AnyArray:
        """That of a chain, until warm-up learns a better one."""
        return self.surface.scale

    def unlifted(self) -> "Problem":
        """The one whose noisy sites a plan turns back into likelihoods."""
        return self

    @cached_property
    def basins(self) -> list[Basin]:
        """Those that a fixed set of attempts found, unless there is plainly just one."""
        with jax.core.eval_context():  # the chains' keys may be traced
            return self.compiled.basins.group(self.surface, self._attempts(2), self._are_opposed)

    @cached_property
    def seeds(self) -> AnyArray:
        """Where charts begin: at the bottom of each basin that may have mass, heaviest first."""
        if self.request.is_traced:
            found = lax.map(self._round, np.arange(2))
            seeds = jax.numpy.where(found.potential[..., None] < np.inf, found.bottom, self.start)
            return lax.collapse(seeds, 0, 2)
        basins = sorted(self._searched_further[0], key=lambda basin: -basin.log_masses.mean())
        basins = basins[: MAX_CHARTS - 4]
        bottoms = [each.bottom.position for each in basins if shortfall(each, basins) < _NO_MASS]
        return np.array(bottoms) if bottoms else self._lowest(self._attempts(2).bottom)[:1]

    @property
    def rough_seeds(self) -> np.ndarray:
        """The distinct ends of the first attempts, which spares the cost of weighing them."""
        is_cheap = self.compiled.traits(self.surface).is_worth_batching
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

    def rivals(self, has_jumps: bool) -> tuple[Start, list[Basin]]:
        """The attempts that a run has used and 16 more, with their basins."""
        basins, used = self._searched_further if has_jumps else (self.basins, 2)
        found = self._attempts(used + 2)
        return found, self._with_rounds(basins, used, used + 2)

    def start_of_chain(self, key: Array, given: Any) -> Array:
        """In a basin that is drawn by its mass, or else from a search of this chain's own."""
        if starts := self._weighted_starts(given):
            chosen = jax.random.choice(
                jax.random.fold_in(key, 0), len(starts[0]), p=starts[1] / starts[1].sum()
            )
            return jax.numpy.asarray(starts[0])[chosen]
        search, data = self.compiled.search, self.compiled.data(self.request)
        found = search.find(key, self.search_surface, data, given, max_attempts=16)
        is_found = found.potential < np.inf
        return array_module((found, self.start)).where(is_found, found.position, self.start)

    def starts_of_chains(self, keys: Array, given: Any) -> Array:
        """`start_of_chain` for each key. Many chains first search side by side, to the same end."""

        def start(pair: tuple[Array, Any]) -> Array:
            return self.start_of_chain(*pair)

        inputs = keys, given
        if self._weighted_starts(given):
            return jax.vmap(start)(inputs)
        if is_traced((inputs, self.start)) or len(keys) < _min_side_by_side():
            return each(start, inputs)
        search = jax.jit(partial(lax.map, start, batch_size=_SEARCH_BATCH))
        try:
            with catching_throws():
                positions = np.array(search(inputs))
        except (SolverThrew, ConstraintError):  # only a lone search can step around a throw
            return each(start, inputs)
        for chain in np.flatnonzero((positions == self.start).all(axis=1)):  # needs more rounds
            positions[chain] = start(jax.tree.map(itemgetter(chain), inputs))
        return jax.numpy.asarray(positions)

    def position_near(self, latents: np.ndarray) -> np.ndarray:
        """A position of the search's surface, from the latents of a draw."""
        surface = self.search_surface
        return np.pad(latents / surface.scale, (0, surface.num_lifted)).astype(surface.scale.dtype)

    def row_sizes_at(self, latents: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The slopes of the search's rows, for moves that are at least as large as `spread`."""
        surface = self.search_surface
        with np.errstate(over="ignore", invalid="ignore"):
            scale = np.fmax(surface.scale, spread).astype(surface.scale.dtype)
            position = np.pad(latents / scale, (0, surface.num_lifted)).astype(scale.dtype)
        reading = self.compiled.probe(replace(surface, scale=scale), position, position)
        return np.asarray(reading.row_sizes)

    @cached_property
    def _searched_further(self) -> tuple[list[Basin], int]:
        """And the rounds that this took. A basin that was seldom met suggests others."""
        basins, used = self.basins, 2
        is_cheap = self.compiled.traits(self.surface).is_worth_batching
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
            return self.compiled.basins.group(self.surface, found, self._are_opposed)
        skipped = len(found.potential) * first // end
        new = jax.tree.map(lambda leaf: leaf[skipped:], found)
        return self.compiled.basins.extended(self.surface, new, known)

    def _are_opposed(self, positions: np.ndarray) -> np.ndarray:
        """Branches may lie very near each other, as those of x² = 0.01 do."""
        surface = self.search_surface
        if not (surface.num_hard and isinstance(surface.layout, DenseLayout)):
            return np.zeros((len(positions),) * 2, bool)
        entries = [self.compiled.probe(surface, at, at).entries for at in positions]
        return opposed(np.array(entries)[:, : surface.num_hard])

    def _round(self, turn: Any) -> Start:
        data = self.compiled.data(self.request)
        return self.compiled.search.attempts(jax.random.key(0), self.search_surface, data, turn)

    def _attempts(self, num_rounds: int) -> Start:
        self._rounds.extend(map(self._round, range(len(self._rounds), num_rounds)))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._rounds[:num_rounds])

    def _lowest(self, positions: np.ndarray) -> np.ndarray:
        """Of the first attempts' positions, those on the surface, by potential."""
        potentials = np.concatenate([each.potential for each in self._rounds])[: len(positions)]
        order = np.argsort(potentials)[: np.isfinite(potentials).sum()]
        return positions[order] if len(order) else np.array([self.start])

    def _weighted_starts(self, given: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """None unless some starts are better than others in ways that the search cannot see."""
        if given is not None or not self.compiled.search.is_default or self.request.is_traced:
            return None
        is_costly = self.surface.is_costly
        if is_costly and not self.request.compares_starts:
            return None
        if is_costly and not self.basins:  # these have been paid for
            starts = self._lowest(self._attempts(2).position)
            return starts, np.ones(len(starts))
        gaps = [shortfall(basin, self.basins) for basin in self.basins]
        counts = [len(basin.starts) for basin in self.basins]
        are_all_good = counts == [len(basin.members) for basin in self.basins]
        if max(gaps, default=0) < _SAME_MASS and are_all_good and not is_costly:
            return None
        starts = np.concatenate([basin.starts for basin in self.basins])
        return starts, np.repeat(np.exp(-np.array(gaps)) / counts, counts)


def _min_side_by_side() -> int:
    """Chains that repay the compilation. An accelerator gains nothing on one small search."""
    return _SEARCH_BATCH if jax.default_backend() == "cpu" else 64
