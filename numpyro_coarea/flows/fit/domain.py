"""The data sets that a flow can speak for."""

import equinox as eqx
import numpy as np
from scipy.spatial.distance import cdist

MIN_DATA_SETS = 20  # a flow trained on fewer answers only those
_MAX_LANDMARKS = 1000
_NEIGHBOURS = 3
_FALSE_ALARMS = 0.002


class Domain(eqx.Module):
    """A sample of the training data, and how far from it a typical data set lies.

    Attributes:
        landmarks: normalised data sets or, if `radius` is None, the only raw ones of training.
    """

    landmarks: np.ndarray
    radius: float | None = eqx.field(static=True)

    @classmethod
    def fit(cls, data: np.ndarray, normalised: np.ndarray) -> "Domain":
        changes = np.flatnonzero(np.append(True, np.any(data[1:] != data[:-1], axis=1)))
        starts = np.random.RandomState(0).permutation(changes)[: 20 * _MAX_LANDMARKS]
        first = starts[np.unique(data[starts], axis=0, return_index=True)[1]]
        # A discrete site has few values, but then each draw brings its own.
        if len(first) < MIN_DATA_SETS and len(changes) <= len(data) / 10:
            return cls(data[first], None)
        rows = normalised[np.random.RandomState(0).permutation(first)].astype(np.float32)
        landmarks, probes = rows[:_MAX_LANDMARKS], rows[: 5 * _MAX_LANDMARKS]
        distances = cdist(probes, landmarks)
        np.fill_diagonal(distances, np.inf)
        return cls(landmarks, float(np.quantile(_isolation(distances), 1 - _FALSE_ALARMS)))

    @property
    def is_closed(self) -> bool:
        return self.radius is None

    def contains(self, data: np.ndarray, normalised: np.ndarray) -> bool:
        if self.radius is None:
            # Equal but for a round trip through float32.
            return bool(np.isclose(data, self.landmarks, rtol=1e-6, atol=0).all(axis=1).any())
        distances = cdist(normalised[None], self.landmarks)
        return bool(distances.min() < 1e-3 or _isolation(distances)[0] <= self.radius)


def _isolation(distances: np.ndarray) -> np.ndarray:
    return np.sort(distances, axis=1)[:, min(_NEIGHBOURS, distances.shape[1] - 1) - 1]
