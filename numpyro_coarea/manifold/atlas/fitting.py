"""An atlas from a few points of the surface, with no chain and first derivatives only.

The model runs in two compiled functions. All else is on the host, by callbacks under a trace.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_coarea._util.batching import each
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.tracing import array_module, fetch, is_traced, on_host, quick_jit
from numpyro_coarea.manifold.atlas import charts, proposals, shapes
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.refit import Sample, as_atlas, as_charts, refit
from numpyro_coarea.manifold.surface import AnyArray, Surface

MAX_CHARTS = 32
_BATCH = 128
_ROUNDS = (2, 4, 4, 8, 8, 16)  # batches, for each eight seeds
_SPLIT_UP_TO = 8  # charts
_GOOD_ENOUGH, _HOPELESS = 1.7, 50.0  # proposals for an effective draw
_LONGEST_STAY = 64
_SPACING = 1e-2


class Fit(NamedTuple):
    atlas: Atlas
    stay: float  # proposals for an effective draw, as the last weights foretell; NaN under a trace
    solves: float  # for a proposal
    num_proposals: int  # that the fitting took


class Fitter:
    """Keeps its compiled code, for other data on the same model."""

    def __init__(self, *, is_batched: bool) -> None:
        self.is_batched = is_batched
        self._measure = quick_jit(_measure)
        sample = partial(_sample, is_batched=is_batched)
        self._sample = quick_jit(sample) if is_batched else jax.jit(full_precision(sample))

    def fit(self, key: Array, surface: Surface, seeds: AnyArray, *, may_give_up: bool) -> Fit:
        """`seeds` are positions on the surface, one in each basin that is to be weighed."""
        surface = replace(surface, modes=surface.modes._replace(curvature=None))
        size, units = _padded(max(len(seeds), _SPLIT_UP_TO)), charts.units(surface)
        rounds = [count * size // _SPLIT_UP_TO for count in _ROUNDS]
        measured = each(partial(self._around, surface), seeds)
        atlas = on_host(partial(_first_atlas, size), _blank(surface, size), units, *measured)
        stay, solves, done = np.nan, np.nan, 0
        with tqdm(total=sum(rounds) * _BATCH, desc="fitting charts", delay=2, leave=False) as bar:
            for turn, count in enumerate(rounds):
                batches = np.arange(done, done := done + count)
                sample = each(partial(self._batch, key, atlas, surface, seeds[0], bar), batches)
                sample = Sample(*(leaf.reshape(count * _BATCH, *leaf.shape[2:]) for leaf in sample))
                if not is_traced(sample):
                    stay, solves = expected_stay(sample), sample.num_solves.mean()
                    if may_give_up and turn >= 2 and stay > _HOPELESS:
                        break
                if stay < 1.05:  # refitting would only add noise
                    break
                may_split = 0 < turn < len(rounds) - 2
                atlas = on_host(partial(_improved, size, may_split), atlas, units, atlas, sample)
                if turn >= 1 and stay < _GOOD_ENOUGH:
                    break
        return Fit(atlas if is_traced(atlas) else _trimmed(atlas), stay, solves, done * _BATCH)

    def _around(self, surface: Surface, seed: AnyArray) -> tuple:
        """What is measured at a seed, its tangents, and the slopes a little way along each."""
        here = fetch(self._measure(surface, seed))
        xp = array_module(here)
        tangents = xp.linalg.qr(here.duals.T, mode="complete")[0].T[surface.num_rows :]
        nearby = (seed + _SPACING * tangents).astype(seed.dtype)
        slopes = each(lambda position: fetch(self._measure(surface, position).slopes), nearby)
        return seed, here, tangents, slopes

    def _batch(
        self, key: Array, atlas: Atlas, surface: Surface, safe: AnyArray, bar: tqdm, index: AnyArray
    ) -> Sample:
        sample = fetch(self._sample(key, index, atlas, surface, safe))
        bar.update(_BATCH)
        return sample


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
    return _Measured(slopes, surface.duals(point), proposals.solve_tolerance(point))


def _sample(
    key: Array, index: Array, atlas: Atlas, surface: Surface, safe: Array, *, is_batched: bool
) -> Sample:
    draws = proposals.draw(jax.random.fold_in(key, index), atlas, _BATCH)
    solved = proposals.propose(atlas, surface, draws, safe, is_batched=is_batched)
    duals = jax.vmap(surface.duals)(solved.point)
    tolerances = jax.vmap(proposals.solve_tolerance)(solved.point)
    rest = solved.log_weight, solved.responsibilities, draws.chart, solved.num_solves
    return Sample._make([solved.point.position, duals, tolerances, *rest])


def _first_atlas(
    size: int,
    units: np.ndarray,
    seeds: np.ndarray,
    here: _Measured,
    tangents: np.ndarray,
    slopes: np.ndarray,
) -> Atlas:
    cloud, first = shapes.Cloud.of(seeds, here.duals, here.tolerance), []
    changes = np.nan_to_num(slopes - here.slopes[:, None], posinf=0, neginf=0) / _SPACING
    for i, basis in enumerate(tangents.astype(float)):
        hessians = np.swapaxes(changes[i] @ basis.T, 0, 1)
        first.append(shapes.from_curvature(cloud.take([i]), basis, here.slopes[i, 0], *hessians))
    return as_atlas(first, size, units)


def _improved(size: int, may_split: bool, units: np.ndarray, atlas: Atlas, sample: Sample) -> Atlas:
    known = as_charts(atlas, units)
    is_poor = may_split and expected_stay(sample) >= _GOOD_ENOUGH
    return as_atlas(refit(known, sample, size if is_poor else 0), size, units)


def _blank(surface: Surface, size: int) -> Atlas:
    n, m = surface.dimension, surface.num_rows
    d, terms = n + m, charts.quadratics(np.zeros(n)).size
    shapes = [(d,), (n, d), (m, d), (d, d), (m, d), (terms, m), (), (), (), ()]
    return Atlas(*(np.zeros((size, *shape), surface.scale.dtype) for shape in shapes))


def _trimmed(atlas: Atlas) -> Atlas:
    size = _padded(np.isfinite(atlas.log_share).sum())
    return Atlas(*(leaf[:size] for leaf in atlas))


def _padded(count: int) -> int:
    """A power of two, so that like data sets share compiled code."""
    return 1 << (int(count) - 1).bit_length()
