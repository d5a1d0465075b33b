"""Pairs of latents and data, from any route, and their split for validation."""

from dataclasses import dataclass, replace

import numpy as np

from numpyro_coarea._util.weights import effective_count
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.networks.subspace import Subspace
from numpyro_coarea.flows.records import Ledger, Source

MIN_DRAWS = 100
_VALIDATION_SHARE = 0.1
_MAX_VALIDATION = 2**15
_SEGMENTS = 50


@dataclass(frozen=True)
class TrainingSet:
    """Unconstrained latents and their data, row by row.

    Attributes:
        groups: rows with one label depend on each other, and stay on one side of the split.
        failure: why no rows could be made.
        subspace: if there is one, `latents` are the coordinates in it.
    """

    latents: np.ndarray
    data: np.ndarray
    groups: np.ndarray
    source: Source
    ledger: Ledger
    failure: str | None = None
    subspace: Subspace | None = None

    @classmethod
    def of(cls, route: str, latents: np.ndarray, data: np.ndarray, ledger: Ledger) -> "TrainingSet":
        """Independent rows, of which those that are not finite count as failed."""
        latents, data = np.asarray(latents, float), np.asarray(data, float)
        is_finite = np.isfinite(latents).all(axis=1) & np.isfinite(data).all(axis=1)
        total, kept = len(latents), int(is_finite.sum())
        source = Source(route, total, total - kept, None)
        result = cls(latents[is_finite], data[is_finite], np.arange(kept), source, ledger)
        if total < MIN_DRAWS:
            raise ConstraintError(f"A flow needs {MIN_DRAWS} draws or more, but has {total}.")
        summary = f"{total - kept} of {total} draws are NaN, infinite or outside their support"
        if kept < MIN_DRAWS:
            return replace(result, failure=f"{summary}. Check the model with numpyro's Predictive.")
        if kept < total:
            warn(
                f"{summary}, and are left out. The flow will give such latents no probability. If "
                "they are possible, repair the solver or narrow the prior."
            )
        return result

    def in_segments(self) -> "TrainingSet":
        """For rows that resemble their neighbours, as the draws of a chain do."""
        return replace(self, groups=np.arange(len(self.latents)) * _SEGMENTS // len(self.latents))

    def resampled(self, weights: np.ndarray) -> "TrainingSet":
        """As many rows again, of equal weight, by systematic resampling."""
        size = effective_count(weights)
        if not size >= 2 * MIN_DRAWS:
            raise ConstraintError(
                f"The weights have collapsed: {len(weights)} draws have an effective sample size "
                f"of {size:.1f}, and a flow needs {2 * MIN_DRAWS}. Use more draws, or train on "
                "simulations or a run."
            )
        marks = (np.arange(len(weights)) + 0.5) / len(weights)
        rows = np.searchsorted(np.cumsum(weights) / weights.sum(), marks)
        return replace(
            self,
            latents=self.latents[rows],
            data=self.data[rows],
            groups=self.groups[rows],
            source=replace(self.source, effective_size=size),
        )

    def is_validation(self) -> np.ndarray:
        labels = np.random.RandomState(0).permutation(np.unique(self.groups))
        share = min(_VALIDATION_SHARE, _MAX_VALIDATION / len(self.groups))
        return np.isin(self.groups, labels[: max(round(share * len(labels)), 1)])
