"""An atlas from a few modes, with no chain and first derivatives only.

Each mode gets a chart from its derivatives. Trial proposals then judge the atlas, and refine it
where that pays. The model runs in a few compiled functions, and all else is NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import register_static

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.journal import recalled
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.tracing import each, fetch
from numpyro_coarea._util.trees import concatenated
from numpyro_coarea._util.weights import effective_count
from numpyro_coarea.manifold.atlas import charts, pilots, proposals, shapes
from numpyro_coarea.manifold.atlas.charts import USUAL_CHARTS, Atlas, Chart
from numpyro_coarea.manifold.atlas.first import first_charts
from numpyro_coarea.manifold.atlas.guesses import are_covered, charts_around, projected
from numpyro_coarea.manifold.atlas.pilots import Sample, expected_inefficiency
from numpyro_coarea.manifold.atlas.refit import refit
from numpyro_coarea.manifold.atlas.reuse import Precedent, moved_across
from numpyro_coarea.manifold.atlas.stacking import as_atlas, as_charts
from numpyro_coarea.manifold.atlas.subspace import Subspace, ready_to_refit
from numpyro_coarea.manifold.laplace.derivatives import Derivatives, Priors
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.surface import AnyArray, Surface

MAX_CHARTS = 32
_BATCH, _SMALL_BATCH = 128, 16
ROUNDS = (2, 4, 4, 8, 8, 16)  # batches, for each eight seeds
_ROUNDS_ABOUT_A_FOLD = (2, 4, 4, *[8] * 6, 16)  # a field's charts get only a little further in each
_ROUNDS_FROM_DRAWS = (1, 4, 4, 8, 8)  # where rough draws have placed the charts
_EXPENSIVE_ROUNDS = (6, 8, 10, 14, 16)
_ROUGHLY, _LAST_SOLVES = 1e-2, 3  # a solve's tolerance in those, and the solves that it spares
_PILOTS, _GOOD_PILOT = 3, 1.5  # rounds for low rank, and the inefficiency that ends them
_FEWEST_PILOTS = 32  # proposals, or a fold would often be missed
_MAX_BATCHES = 32
_MAX_KEPT_ENTRIES = 2**23
_MAX_CHEAP_ENTRIES = 256  # of a Jacobian
_MAX_PRODUCTS, _MAX_EXPENSIVE_PRODUCTS = 512, 256
_PERFECT, _GOOD_ENOUGH, _HOPELESS = 1.05, 1.7, 50.0  # proposals for an effective draw
FEW_UNSOLVED = 0.02  # more mean a fold, with corners beyond it that no weight has seen
_FOLDED = 0.04
MANY_DIMENSIONS = 32
_GOOD_IF_CHEAP = 1.25
_GOOD_FROM_DRAWS = 3.0  # the chains that follow are short
_TRUSTED, _AS_GOOD = 2.5, 1.5  # an earlier run's inefficiency, and a factor on it
_AT_THE_EDGE = 2**20  # the index of a batch that goes as far out as any proposal can


class Fit(NamedTuple):
    atlas: Atlas
    inefficiency: float  # proposals for an effective draw, as the last weights predict
    solves: float  # for a proposal
    unsolved: float  # the share of proposals
    num_basins: int  # the seeds that no other seed's first chart covered
    kurtosis: float = np.nan  # the largest of a coordinate, as far out as the charts go
    sample: Sample | None = None  # the last round's proposals
    slope: np.ndarray | None = None  # as in `Surface`, from a field's only mode
    is_inherited: bool = False  # whether an earlier run vouches for these charts

    @property
    def is_folded(self) -> bool:
        """Whether much may lie beyond a fold. A pilot is too short to tell by one failure."""
        return self.unsolved > _FOLDED


@register_static
@dataclass(frozen=True)
class Fitter:
    """If it `is_reused`, even a cheap model repays the time that optimising its code takes."""

    is_batched: bool
    is_reused: bool = False
    batch_size: int | None = None  # by default it suits the model

    def fit(
        self,
        key: Array,
        surface: Surface,
        modes: list[Mode],
        *,
        may_give_up: bool,
        guesses: np.ndarray | None = None,
        priors: Priors | None = None,
        effort: float = 1.0,
        precedent: Precedent | None = None,
    ) -> Fit:
        """`modes` lie on the surface, one in each basin that is to be weighed.

        `guesses` are rough draws of the latents. Unless the modes' charts are good and hold them
        already, they take those charts' place. `effort` scales the work on a costly model.
        """
        surface = first_order(surface)
        safe = modes[0].position.astype(surface.scale.dtype)
        most = most_products(surface, effort)
        derivatives = Derivatives(surface, priors)
        # An old chart may seem to hold a second mode, which its solves would never reach.
        if (
            precedent
            and len(modes) == 1
            and (moved := self._moved(key, derivatives, modes[0], precedent))
        ):
            return moved
        earlier = precedent.only_chart if precedent else None
        first, measured = first_charts(derivatives, modes, most, earlier=earlier)
        if not first[0].is_plain:
            vouched = measured[0].is_familiar and _vouched(surface, first, precedent)
            fit, guesses = vouched or self._piloted(key, surface, first, safe, effort), None
            if fit.is_folded and _can_refit(first):
                first = [ready_to_refit(first[0], derivatives, fit.sample)]
        if first[0].is_refitted and surface.is_costly:
            fit = self._sparingly_refined(key, surface, first, safe, effort)
        elif first[0].is_refitted:
            fit = self._refined(key, surface, first, safe, may_give_up, guesses)
        if priors is not None and len(first) == 1:
            fit = fit._replace(slope=measured[0].slope[: surface.num_latents] / surface.scale)
        # A solver that would raise in the middle of a long run had better do so now.
        if not surface.has_workers:
            fitter = replace(self, batch_size=1) if fit.is_inherited else self
            fitter.batches(key, fit.atlas, surface, safe, np.array([_AT_THE_EDGE]))
        count = _padded(int(np.isfinite(fit.atlas.log_share).sum()))
        return fit._replace(atlas=jax.tree.map(lambda leaf: leaf[:count], fit.atlas))

    def _moved(
        self, key: Array, derivatives: Derivatives, mode: Mode, old: Precedent
    ) -> Fit | None:
        """Charts that a costly solver's proposals have shaped, if one round finds them as good."""
        surface = derivatives.surface
        if not (surface.is_costly and old.atlas.is_refitted and old.inefficiency < _HOPELESS):
            return None
        if (atlas := moved_across(old.atlas, derivatives, mode)) is None:
            return None
        safe = mode.position.astype(surface.scale.dtype)
        rough = atlas._replace(tolerance=np.maximum(atlas.tolerance, _ROUGHLY))
        with set_up_bar("trying charts") as bar:
            indices = np.arange(_EXPENSIVE_ROUNDS[0])
            sample = self.batches(key, rough, surface, safe, indices, bar.update)
        fit = _judged(Fit(atlas, np.nan, np.nan, np.nan, 1, is_inherited=True), sample)
        if not pilots.inefficiency_of(sample.log_weights) < _AS_GOOD * old.inefficiency:
            return None
        return fit._replace(solves=old.solves)

    def _piloted(
        self, key: Array, surface: Surface, first: list[Chart], safe: np.ndarray, effort: float
    ) -> Fit:
        """Proposals cannot shape these charts, but they can share them out and place them."""
        units, known, num_fixed = charts.units(surface), first, first[0].num_hyperparameters
        has_freedom = len(first) > 1 or num_fixed > 0
        count = max(round(effort * (len(first) + (num_fixed + 1) // 2)), 1)
        tried: list[Fit] = []
        with set_up_bar("trying charts") as bar:
            for batches in np.arange(_PILOTS * count).reshape(_PILOTS, count):
                is_same = tried and not has_freedom
                atlas = tried[-1].atlas if is_same else as_atlas(known, len(known), units)
                sample = self.batches(key, atlas, surface, safe, batches, bar.update)
                sample = concatenated([tried.pop().sample, sample]) if is_same else sample
                tried.append(_judged(Fit(atlas, np.nan, np.nan, np.nan, len(first)), sample))
                known = pilots.adjusted(known, sample) if has_freedom else known
                is_flat = len(sample.chart) >= _FEWEST_PILOTS * effort and not tried[-1].unsolved
                if is_flat and tried[-1].inefficiency < _GOOD_PILOT:
                    break
        best = min(tried, key=lambda each: each.inefficiency)
        if not has_freedom or tried[-1].inefficiency > 1.5 * best.inefficiency:
            return best
        return tried[-1]._replace(atlas=as_atlas(known, len(known), units))

    def _sparingly_refined(
        self, key: Array, surface: Surface, first: list[Chart], safe: np.ndarray, effort: float
    ) -> Fit:
        """From few proposals, solved roughly and pooled. They would only blur a good chart."""
        units, tried = charts.units(surface), []
        atlas = as_atlas(first, room_for(len(first)), units)
        rounds = np.ceil(np.multiply(_EXPENSIVE_ROUNDS, effort * len(first) ** 0.5)).astype(int)
        with set_up_bar("fitting charts", rounds.sum() * _SMALL_BATCH) as bar:
            for turn, batches in enumerate(np.split(np.arange(rounds.sum()), rounds.cumsum()[:-1])):
                rough = atlas._replace(tolerance=np.maximum(atlas.tolerance, _ROUGHLY))
                tried.append((atlas, self.batches(key, rough, surface, safe, batches, bar.update)))
                fit = _judged(Fit(atlas, np.nan, np.nan, np.nan, len(first)), tried[-1][1])
                is_good = fit.inefficiency < _GOOD_ENOUGH and fit.unsolved < FEW_UNSOLVED
                if is_good and (turn or len(first) == 1):
                    break
                atlas = improved(units, atlas, pilots.pooled(surface, tried), turn)
        # One heavy weight may decide a round's inefficiency, and the refit has allowed for it.
        typical = np.median([expected_inefficiency(sample) for _, sample in tried])
        inefficiency = min(typical, fit.inefficiency)
        solves = fit.solves + _LAST_SOLVES * bool(surface.num_rows)
        return fit._replace(atlas=atlas, inefficiency=inefficiency, solves=solves)

    def _refined(
        self,
        key: Array,
        surface: Surface,
        first: list[Chart],
        safe: np.ndarray,
        may_give_up: bool,
        guesses: np.ndarray | None,
    ) -> Fit:
        """By rounds of proposals, each of which refits every chart and may split some."""
        units, size = charts.units(surface), room_for(len(first))
        fit = Fit(as_atlas(first, size, units), np.nan, np.nan, np.nan, len(first))
        share = size // USUAL_CHARTS * (4 if self._is_cheap(surface) else 1)
        cloud = None if guesses is None else self._cloud(surface, guesses, safe)
        is_low_rank = not first[0].is_plain
        planned = _ROUNDS_ABOUT_A_FOLD if is_low_rank else ROUNDS
        rounds = np.array(planned if cloud is None else _ROUNDS_FROM_DRAWS)
        rounds = np.minimum(share * rounds, _most_batches(surface))
        # Proposals that cost nothing go on until the rare heavy weights are gone too. In many
        # dimensions they would only blur a good chart.
        good = _GOOD_IF_CHEAP if self._is_cheap(surface) or is_low_rank else _GOOD_ENOUGH
        is_wide = surface.dimension > MANY_DIMENSIONS and not is_low_rank
        with set_up_bar("fitting charts", rounds.sum() * _BATCH) as bar:
            for turn, batches in enumerate(np.split(np.arange(rounds.sum()), rounds.cumsum()[:-1])):
                sample = self.batches(key, fit.atlas, surface, safe, batches, bar.update)
                fit = _judged(fit, sample, is_expensive=False)
                if turn == 0 and cloud is not None and not _suits(fit, cloud, units):
                    around = charts_around(cloud, as_charts(fit.atlas, units), size)
                    fit = fit._replace(atlas=as_atlas(around, size, units))
                    continue
                is_late = turn >= 2 + (len(first) > 1)
                is_hopeless = may_give_up and is_late and fit.inefficiency > _HOPELESS
                if is_hopeless or fit.inefficiency < _PERFECT:
                    break
                if turn == 0 and len(first) == 1 and is_wide and fit.inefficiency < _GOOD_ENOUGH:
                    fitted = shapes.with_guess_from(first[0], sample)
                    return fit._replace(atlas=as_atlas([fitted], size, units))
                fit = fit._replace(atlas=improved(units, fit.atlas, sample, turn, good))
                if turn >= 1 and fit.inefficiency < (good if cloud is None else _GOOD_FROM_DRAWS):
                    break
        return fit

    def _cloud(self, surface: Surface, guesses: np.ndarray, safe: AnyArray) -> shapes.Cloud | None:
        """Some of the guesses, moved to the surface. None if few arrive."""
        count = _BATCH * min(4 if self._is_cheap(surface) else 2, _most_batches(surface))
        chosen = guesses[np.linspace(0, len(guesses) - 1, count).astype(int)].astype(safe.dtype)
        noise = np.random.default_rng(0).standard_normal((count, surface.num_lifted), safe.dtype)
        found = fetch(shared_jit(Fitter._project)(self, surface, chosen, noise, safe))
        is_near = np.isfinite(found[0]).all(axis=1)
        return shapes.Cloud.of(*(leaf[is_near] for leaf in found)) if is_near.mean() > 0.1 else None

    def _project(self, surface: Surface, *inputs: Array) -> tuple[Array, Array, Array]:
        return projected(surface, *inputs, is_batched=self.is_batched)

    def _is_cheap(self, surface: Surface) -> bool:
        """Whether proposals cost next to nothing beside compiling."""
        entries = (surface.num_latents + surface.num_lifted) * (surface.num_rows + 1)
        return self.is_batched and not surface.is_costly and entries <= _MAX_CHEAP_ENTRIES

    def size_for(self, surface: Surface, atlas: Atlas) -> int:
        """Of a batch of proposals."""
        is_large = atlas.is_refitted and not surface.is_costly
        return self.batch_size or (_BATCH if is_large else _SMALL_BATCH)

    def batches(
        self,
        key: Array,
        atlas: Atlas,
        surface: Surface,
        safe: AnyArray,
        indices: AnyArray,
        advance: Callable[[int], object] = int,
    ) -> Sample:
        jit = quick_jit if self._is_cheap(surface) and not self.is_reused else shared_jit
        size = self.size_for(surface, atlas)

        def batch(index: AnyArray) -> Sample:
            drawn = partial(jit(_sample), self, key, index, atlas, surface, safe)
            sample = recalled(
                "pilot", surface, (key, index, atlas, self.batch_size), lambda: fetch(drawn())
            )
            advance(size)
            return Sample(*sample)

        count = len(indices) * size
        return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), each(batch, indices))


def first_order(surface: Surface) -> Surface:
    return replace(surface, modes=surface.modes._replace(curvature=None))


def most_products(surface: Surface, effort: float = 1.0) -> int:
    """With the Hessian, for one chart."""
    return int(_MAX_EXPENSIVE_PRODUCTS * effort) if surface.is_costly else _MAX_PRODUCTS


def improved(
    units: np.ndarray, atlas: Atlas, sample: Sample, turn: int, good: float = _GOOD_ENOUGH
) -> Atlas:
    known, size = as_charts(atlas, units), len(atlas.depth)
    may_split = 0 < turn < len(ROUNDS) - 2 and atlas.normals.shape[1] <= charts.FEW_ROWS
    num_wanted = size if may_split and expected_inefficiency(sample) >= good else 0
    if atlas.is_plain:
        return as_atlas(refit(known, sample, num_wanted), size, units)
    span = Subspace.of(known[0])
    fitted = refit(list(map(span.chart_within, known)), span.sample_within(sample), num_wanted)
    return as_atlas(list(map(span.chart_outside, fitted)), size, units)


def room_for(num_seeds: int) -> int:
    return _padded(max(num_seeds, USUAL_CHARTS))


def _sample(
    fitter: Fitter, key: Array, index: Array, atlas: Atlas, surface: Surface, safe: Array
) -> Sample:
    draws = proposals.draw(jax.random.fold_in(key, index), atlas, fitter.size_for(surface, atlas))
    edge = 0.999 * charts.farthest(surface.dimension) / jax.numpy.linalg.norm(draws.normals, axis=1)
    draws = draws._replace(width=jax.numpy.where(index == _AT_THE_EDGE, edge, draws.width))
    solved = proposals.propose(atlas, surface, draws, safe, is_batched=fitter.is_batched)
    rest = solved.log_weight, solved.responsibilities, draws.chart, solved.num_solves
    return Sample._make([solved.point.position, solved.duals, solved.point.tolerance, *rest])


def _vouched(surface: Surface, first: list[Chart], old: Precedent | None) -> Fit | None:
    """A run's jumps say more of a like chart than a pilot would."""
    if not (old and old.inefficiency < _TRUSTED and old.unsolved < FEW_UNSOLVED):
        return None
    atlas = as_atlas(first, 1, charts.units(surface))
    return Fit(atlas, old.inefficiency, old.solves, old.unsolved, 1, is_inherited=True)


def _suits(fit: Fit, cloud: shapes.Cloud, units: np.ndarray) -> bool:
    is_good = fit.inefficiency < _GOOD_ENOUGH
    return is_good and are_covered(as_charts(fit.atlas, units), cloud).mean() > 0.98


def _judged(fit: Fit, sample: Sample, *, is_expensive: bool = True) -> Fit:
    """A costly model gives few proposals, so its tails count only where chance is ruled out."""
    weights = sample.weights
    fit = fit._replace(sample=sample, inefficiency=expected_inefficiency(sample))
    fit = fit._replace(solves=sample.num_solves.mean(), unsolved=np.mean(weights == 0))
    if not (weights.any() and fit.atlas.is_plain):
        return fit
    chance = is_expensive * 15 / effective_count(weights) ** 0.5
    return fit._replace(kurtosis=pilots.kurtosis(sample) - chance)


def _can_refit(first: list[Chart]) -> bool:
    """In the subspace of one chart of low rank, which takes a batch's Jacobians in memory."""
    num_rows, size = first[0].normals.shape
    is_small = num_rows <= charts.FEW_ROWS and _BATCH * size * num_rows <= _MAX_KEPT_ENTRIES
    return len(first) == 1 and first[0].drift is None and num_rows > 0 and is_small


def _most_batches(surface: Surface) -> int:
    """A round keeps every proposal's Jacobian."""
    entries = _BATCH * (surface.num_latents + surface.num_lifted) * (surface.num_rows + 1)
    return int(np.clip(_MAX_KEPT_ENTRIES // entries, 1, _MAX_BATCHES))


def _padded(count: int) -> int:
    """A power of two, so that like data sets share compiled code."""
    return 1 << (int(count) - 1).bit_length()
