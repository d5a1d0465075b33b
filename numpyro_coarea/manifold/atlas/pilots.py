"""What trial proposals say of an atlas, and what they correct in one of low rank."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.trees import concatenated
from numpyro_coarea.manifold.atlas.charts import (
    Atlas,
    Chart,
    Drift,
    claims,
    log_tails,
    quadratics,
    units,
)
from numpyro_coarea.manifold.surface import Surface

_EVEN_SHARE = 0.15  # of the proposals, so that no chart is starved by a poor estimate of its mass
_MAX_INEFFICIENCY = 64
_LONGEST_SHIFT, _MOST_NARROWING = 2.0, 2.0
_MARGIN = 1.05  # too wide costs a few proposals, and too narrow holds the chain in the tails


class Sample(NamedTuple):
    """What fitting needs of some proposals. Only an atlas that is refitted gives `duals`."""

    positions: np.ndarray
    duals: np.ndarray
    tolerances: np.ndarray
    log_weights: np.ndarray
    responsibilities: np.ndarray
    chart: np.ndarray
    num_solves: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        top = self.log_weights.max()
        return np.exp(self.log_weights.astype(float) - (top if np.isfinite(top) else 0))

    def resampled(self, key: Array, count: int) -> np.ndarray:
        """Positions that follow the posterior, as far as the charts reach."""
        rng, weights = np.random.default_rng(np.asarray(jax.random.key_data(key))), self.weights
        return rng.choice(self.positions, count, p=weights / weights.sum())


def pooled(surface: Surface, rounds: list[tuple[Atlas, Sample]]) -> Sample:
    """All the rounds' proposals, as if from the mixture of their atlases, for the last of those."""
    whole, counts = concatenated([s for _, s in rounds]), [len(s.chart) for _, s in rounds]
    count = len(whole.chart) // np.gcd.reduce([*counts, 16])
    batches = list(zip(np.split(whole.positions, count), np.split(whole.duals, count), strict=True))
    log_claims = np.array(
        [
            np.concatenate([quick_jit(_log_claims)(atlas, surface, *each) for each in batches])
            for atlas, _ in rounds
        ],
        float,
    )
    totals, own = logsumexp(log_claims, axis=2), np.repeat(range(len(rounds)), counts)
    log_weights = whole.log_weights + totals[own, np.arange(len(own))]
    log_weights -= logsumexp(totals + np.log(counts)[:, None], axis=0)
    # A point that the last atlas has lost goes to its nearest chart.
    last = rounds[-1][0]
    gaps = cdist(whole.positions, last.centre / units(surface))
    nearest = np.eye(len(last.depth))[np.where(last.log_share > -np.inf, gaps, np.inf).argmin(1)]
    is_claimed = np.isfinite(totals[-1])[:, None]
    shares = np.where(is_claimed, softmax(log_claims[-1], axis=1), nearest)
    log_weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
    return whole._replace(log_weights=log_weights, responsibilities=shares, chart=shares.argmax(1))


def expected_inefficiency(sample: Sample) -> float:
    """How many proposals a chain would spend at a point, on average over the posterior.

    It spends most in the tails, so the mean is tilted towards those of the worst coordinate.
    Among more coordinates than proposals, that would only find noise.
    """
    weights = sample.weights
    if sample.duals is None or sample.positions.shape[1] > len(weights) / 2 or not weights.any():
        return inefficiency_of(sample.log_weights)
    order, inefficiencies = _by_weight(weights)
    ordered, positions = weights[order], sample.positions[order].astype(float)
    squares = (positions - np.average(positions, 0, ordered)) ** 2 + np.finfo(float).tiny
    tilts = squares / np.average(squares, 0, ordered) / ordered.sum()
    return float(np.max((ordered * inefficiencies) @ tilts))


def inefficiency_of(log_weights: np.ndarray) -> float:
    """The same, with no regard to any coordinate."""
    if not np.isfinite(top := log_weights.max()):
        return np.inf
    order, inefficiencies = _by_weight(weights := np.exp(log_weights.astype(float) - top))
    return float(np.average(inefficiencies, weights=weights[order]))


def _by_weight(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The solved proposals from the lightest up, and the inefficiency at each."""
    order = np.argsort(weights)[np.sum(weights == 0) :]
    ordered = weights[order]
    leaving = (np.cumsum(ordered) / ordered + np.arange(len(order))[::-1]) / len(weights)
    return order, np.minimum(2 / leaving - 1, _MAX_INEFFICIENCY)


def kurtosis(sample: Sample) -> float:
    """The largest of a coordinate, as far out as the charts go."""
    is_kept = sample.weights > 0
    positions, weights = sample.positions[is_kept].astype(float), sample.weights[is_kept]
    squares = (positions - np.average(positions, 0, weights)) ** 2
    # A coordinate that the rows pin has only rounding to show.
    variances = np.average(squares, 0, weights) + (100 * sample.tolerances[is_kept].max()) ** 2
    return float(np.average((squares / variances) ** 2, 0, weights).max())


def shared_out(charts: list[Chart], masses: np.ndarray) -> list[Chart]:
    shares = (1 - _EVEN_SHARE) * masses / masses.sum() + _EVEN_SHARE / len(charts)
    return [c._replace(log_share=np.log(share)) for c, share in zip(charts, shares, strict=True)]


def adjusted(charts: list[Chart], sample: Sample) -> list[Chart]:
    """Each with its share of the weight, and its hyperparameters where the weights want them."""
    if not sample.weights.any():
        return charts
    masses = (sample.weights @ np.nan_to_num(sample.responsibilities))[: len(charts)]
    is_solved, moved = np.isfinite(sample.log_weights), list(charts)
    for index, chart in enumerate(charts):
        own = is_solved & (sample.chart == index)
        if chart.drift is not None and own.sum() > 3 * chart.num_hyperparameters + 4:
            moved[index] = _tilted(chart, sample.positions[own], sample.log_weights[own])
    return shared_out(moved, masses)


def _tilted(chart: Chart, positions: np.ndarray, log_weights: np.ndarray) -> Chart:
    """By regression of the log weights, which is far less noisy than their weighted moments."""
    num_fixed = chart.num_hyperparameters
    along = (positions - chart.centre) @ chart.reader[:num_fixed].T
    terms, heights = quadratics(along, num_fixed), log_weights - np.median(log_weights)
    # A few proposals that weigh nothing must not decide the fit.
    says = np.exp(np.minimum(heights, 0))
    noise = np.cov(heights, aweights=says)
    heights += log_tails(along)
    ridge = np.full((num_fixed + 1, num_fixed + 1), 60.0)
    ridge[0], ridge[:, 0] = 1, 1
    normal = says * terms.T @ terms + np.diag(ridge.ravel()) * (0.05 + noise)
    form = np.linalg.solve(normal, says * terms.T @ heights).reshape(num_fixed + 1, -1)
    values, vectors = np.linalg.eigh(np.eye(num_fixed) - 2 * form[1:, 1:])
    root = (vectors / np.sqrt(np.clip(values, 1 / _MOST_NARROWING, _MOST_NARROWING**2))).T
    shift = root.T @ root @ (2 * form[0, 1:])
    shift /= max(1, float(np.linalg.norm(shift)) / _LONGEST_SHIFT)
    return with_hyperparameters(chart, shift, _MARGIN * root)


def with_hyperparameters(chart: Chart, shift: np.ndarray, root: np.ndarray) -> Chart:
    """Drawn about another mean and along other axes, both in the chart's present coordinates."""
    assert chart.drift is not None
    num_fixed = len(shift)
    # The old coordinates, with their leading 1, are the new ones times this.
    change = np.block([[1, shift], [np.zeros((num_fixed, 1)), root]])
    axes, reader = chart.axes.copy(), chart.reader.copy()
    axes[:num_fixed] = root @ axes[:num_fixed]
    reader[:num_fixed] = np.linalg.solve(root.T, reader[:num_fixed])
    return chart._replace(
        centre=chart.centre + shift @ chart.axes[:num_fixed],
        axes=axes,
        reader=reader,
        log_volume=chart.log_volume + np.linalg.slogdet(root)[1],
        drift=Drift(*(np.tensordot(np.kron(change, change), each, 1) for each in chart.drift)),
    )


def _log_claims(atlas: Atlas, surface: Surface, positions: Array, duals: Array) -> Array:
    return lax.map(lambda point: claims(atlas, surface, *point).log_claims, (positions, duals))
