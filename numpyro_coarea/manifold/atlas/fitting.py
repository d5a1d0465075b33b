"""An atlas from a few points of the surface, with no chain and first derivatives only.

The model runs in two compiled functions, and all else is NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import register_static

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.tracing import array_module, each, fetch
from numpyro_coarea.manifold.atlas import charts, proposals, shapes
from numpyro_coarea.manifold.atlas.charts import USUAL_CHARTS, Atlas
from numpyro_coarea.manifold.atlas.guesses import are_held, charts_around, projected
from numpyro_coarea.manifold.atlas.refit import Sample, as_atlas, as_charts, refit
from numpyro_coarea.manifold.surface import AnyArray, Surface

MAX_CHARTS = 32
_BATCH = 128
ROUNDS = (2, 4, 4, 8, 8, 16)  # batches, for each eight seeds
_GUIDED_ROUNDS = (1, 4, 4, 8, 8)  # where rough draws have placed the charts
_MAX_BATCHES = 32
_MAX_KEPT_ENTRIES = 2**23
_MAX_CHEAP_ENTRIES = 256  # of a Jacobian
_PERFECT, _GOOD_ENOUGH, _HOPELESS = 1.05, 1.7, 50.0  # proposals for an effective draw
_GOOD_IF_GUIDED = 3.0  # the chains that follow are short
_LONGEST_STAY = 64
_SPACING = 1e-2
_AT_THE_EDGE = 2**20  # the index of a batch that goes as far out as any proposal can


class Fit(NamedTuple):
    atlas: Atlas
    stay: float  # proposals for an effective draw, as the last weights foretell
    solves: float  # for a proposal
    unsolved: float  # the share of proposals
    num_basins: int  # the seeds that no other seed's first chart held
    kurtosis: float = np.nan  # the largest of a coordinate, as far out as the charts go
    sample: Sample | None = None  # the last round's proposals


@register_static
@dataclass(frozen=True)
class Fitter:
    """If it `is_reused`, even a cheap model repays the time that optimising its code takes."""

    is_batched: bool
    is_reused: bool = False

    def fit(
        self,
        key: Array,
        surface: Surface,
        seeds: AnyArray,
        *,
        may_give_up: bool,
        guesses: np.ndarray | None = None,
    ) -> Fit:
        """`seeds` are positions on the surface, one in each basin that is to be weighed.

        `guesses` are rough draws of the latents. Unless the seeds' charts are good and hold them
        already, they take those charts' place.
        """
        surface = first_order(surface)
        units = charts.units(surface)
        num_basins = _num_charts(atlas := first_atlas(units, *around(surface, seeds)))
        fit = Fit(
            _leading(atlas, max(num_basins, USUAL_CHARTS)), np.nan, np.nan, np.nan, num_basins
        )
        share = len(fit.atlas.depth) // USUAL_CHARTS * (4 if self._is_cheap(surface) else 1)
        cloud = None if guesses is None else self._cloud(surface, guesses, seeds[0])
        rounds = np.array(ROUNDS if cloud is None else _GUIDED_ROUNDS)
        rounds = np.minimum(share * rounds, _most_batches(surface))
        with set_up_bar("fitting charts", rounds.sum() * _BATCH) as bar:
            for turn, batches in enumerate(np.split(np.arange(rounds.sum()), rounds.cumsum()[:-1])):
                sample = self.batches(key, fit.atlas, surface, seeds[0], batches, bar.update)
                fit = _judged(fit, sample)
                if turn == 0 and cloud is not None and not _suits(fit, cloud, units):
                    first = charts_around(cloud, as_charts(fit.atlas, units), len(fit.atlas.depth))
                    fit = fit._replace(atlas=as_atlas(first, len(fit.atlas.depth), units))
                    continue
                is_hopeless = may_give_up and turn >= 2 + (num_basins > 1) and fit.stay > _HOPELESS
                if is_hopeless or fit.stay < _PERFECT:
                    break
                fit = fit._replace(atlas=improved(units, fit.atlas, sample, turn))
                if turn >= 1 and fit.stay < (_GOOD_ENOUGH if cloud is None else _GOOD_IF_GUIDED):
                    break
        # A solver that would throw in the middle of a long run had better do so now.
        if not surface.has_workers:
            self.batches(key, fit.atlas, surface, seeds[0], np.array([_AT_THE_EDGE]))
        return fit._replace(atlas=_leading(fit.atlas, _num_charts(fit.atlas)))

    def _cloud(self, surface: Surface, guesses: np.ndarray, safe: Array) -> shapes.Cloud | None:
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

        def batch(index: AnyArray) -> Sample:
            sample = fetch(jit(_sample)(self, key, index, atlas, surface, safe))
            advance(_BATCH)
            return sample

        count = len(indices) * _BATCH
        return Sample(*(leaf.reshape(count, *leaf.shape[2:]) for leaf in each(batch, indices)))


def first_order(surface: Surface) -> Surface:
    return replace(surface, modes=surface.modes._replace(curvature=None))


def around(surface: Surface, seeds: AnyArray) -> tuple:
    """The seeds, what is measured at each, its tangents, and the slopes a little way along them."""

    def measure(position: AnyArray) -> _Measured:
        return fetch(quick_jit(_measure)(surface, position))

    def at(seed: AnyArray) -> tuple:
        here = measure(seed)
        frame = array_module(here).linalg.qr(here.duals.T, mode="complete")[0]
        tangents = frame.T[surface.num_rows :]
        nearby = (seed + _SPACING * tangents).astype(seed.dtype)
        return seed, here, tangents, each(lambda position: measure(position).slopes, nearby)

    return each(at, seeds)


def expected_stay(sample: Sample) -> float:
    """How many proposals a chain would spend at a point, on average over the posterior.

    Stays are longest in the tails, so the mean is tilted towards those of the worst coordinate.
    """
    weights = sample.weights
    order = np.argsort(weights)[np.sum(weights == 0) :]
    if not len(order):
        return np.inf
    ordered, positions = weights[order], sample.positions[order].astype(float)
    leaving = (np.cumsum(ordered) / ordered + np.arange(len(order))[::-1]) / len(weights)
    stays = np.minimum(2 / leaving - 1, _LONGEST_STAY)
    squares = (positions - np.average(positions, 0, ordered)) ** 2 + np.finfo(float).tiny
    tilts = squares / np.average(squares, 0, ordered) / ordered.sum()
    return float(np.max((ordered * stays) @ tilts))


class _Measured(NamedTuple):
    slopes: AnyArray  # the potential's gradient, along the surface and in all
    duals: AnyArray
    tolerance: AnyArray


def _measure(surface: Surface, position: Array) -> _Measured:
    point = surface.point(position)
    slopes = jax.numpy.stack([point.tangent_gradient, point.gradient])
    return _Measured(slopes, surface.duals(point), point.tolerance)


def _sample(
    fitter: Fitter, key: Array, index: Array, atlas: Atlas, surface: Surface, safe: Array
) -> Sample:
    draws = proposals.draw(jax.random.fold_in(key, index), atlas, _BATCH)
    to_edge = 0.999 * charts.farthest(surface.dimension) / jax.numpy.linalg.norm(draws.z, axis=1)
    draws = draws._replace(z=draws.z * jax.numpy.where(index == _AT_THE_EDGE, to_edge, 1)[:, None])
    solved = proposals.propose(atlas, surface, draws, safe, is_batched=fitter.is_batched)
    duals = jax.vmap(surface.duals)(solved.point)
    rest = solved.log_weight, solved.responsibilities, draws.chart, solved.num_solves
    return Sample._make([solved.point.position, duals, solved.point.tolerance, *rest])


def first_atlas(
    units: np.ndarray,
    seeds: np.ndarray,
    here: _Measured,
    tangents: np.ndarray,
    slopes: np.ndarray,
) -> Atlas:
    cloud = shapes.Cloud.of(seeds, here.duals, here.tolerance)
    first: list[charts.Chart] = []
    changes = np.nan_to_num(slopes - here.slopes[:, None], posinf=0, neginf=0) / _SPACING
    for i, basis in enumerate(tangents.astype(float)):
        if any(shapes.holds(chart, seeds[i]) for chart in first):
            continue
        hessians = np.swapaxes(changes[i] @ basis.T, 0, 1)
        first.append(
            shapes.from_curvature(cloud.take(np.array([i])), basis, here.slopes[i, 0], *hessians)
        )
    return as_atlas(first, _room_for(len(seeds)), units)


def _suits(fit: Fit, cloud: shapes.Cloud, units: np.ndarray) -> bool:
    return fit.stay < _GOOD_ENOUGH and are_held(as_charts(fit.atlas, units), cloud).mean() > 0.98


def _judged(fit: Fit, sample: Sample) -> Fit:
    weights = sample.weights
    fit = fit._replace(stay=expected_stay(sample), solves=sample.num_solves.mean(), sample=sample)
    if not weights.any():
        return fit._replace(unsolved=1.0)
    positions, kept = sample.positions[weights > 0].astype(float), weights[weights > 0]
    squares = (positions - np.average(positions, 0, kept)) ** 2
    # A coordinate that the rows pin has only rounding to show.
    variances = np.average(squares, 0, kept) + (100 * sample.tolerances[weights > 0].max()) ** 2
    kurtosis = np.average((squares / variances) ** 2, 0, kept).max()
    return fit._replace(unsolved=np.mean(weights == 0), kurtosis=kurtosis)


def improved(units: np.ndarray, atlas: Atlas, sample: Sample, turn: int) -> Atlas:
    known, size = as_charts(atlas, units), len(atlas.depth)
    may_split = 0 < turn < len(ROUNDS) - 2 and atlas.normals.shape[1] <= charts.FEW_ROWS
    is_poor = may_split and expected_stay(sample) >= _GOOD_ENOUGH
    return as_atlas(refit(known, sample, size if is_poor else 0), size, units)


def blank_atlas(surface: Surface, num_seeds: int) -> Atlas:
    n, m, size = surface.dimension, surface.num_rows, _room_for(num_seeds)
    d, terms = n + m, charts.quadratics(np.zeros(n)).size
    shapes = [(d,), (n, d), (m, d), (d, d), (m, d), (terms, m), (), (), (), ()]
    return Atlas(*(np.zeros((size, *shape), surface.scale.dtype) for shape in shapes))


def _most_batches(surface: Surface) -> int:
    """A round keeps every proposal's Jacobian."""
    entries = _BATCH * (surface.num_latents + surface.num_lifted) * (surface.num_rows + 1)
    return int(np.clip(_MAX_KEPT_ENTRIES // entries, 1, _MAX_BATCHES))


def _num_charts(atlas: Atlas) -> int:
    return int(np.isfinite(atlas.log_share).sum())


def _leading(atlas: Atlas, count: int) -> Atlas:
    return Atlas(*(leaf[: _padded(count)] for leaf in atlas))


def _room_for(num_seeds: int) -> int:
    return _padded(max(num_seeds, USUAL_CHARTS))


def _padded(count: int) -> int:
    """A power of two, so that like data sets share compiled code."""
    return 1 << (int(count) - 1).bit_length()
