"""Simulation-based calibration: where true latents rank among a flow's draws."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jax import Array
from scipy.stats import kstwo

from numpyro_coarea.diagnostics.plots import panels
from numpyro_coarea.diagnostics.summary import as_matrix
from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.sampling import require_regular
from numpyro_coarea.flows.variables.coordinates import Sites, constrain
from numpyro_coarea.flows.variables.schema import Schema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FALSE_ALARMS = 0.01


@dataclass(frozen=True, eq=False)
class Calibration:
    """Ranks that are uniform if the flow is the posterior. The converse does not hold.

    Attributes:
        ranks: by latent site, how many of `num_samples` draws lie below the truth, with a row for
            each data set.
        num_failed: data sets left out because their simulation or one of their draws failed.
    """

    ranks: dict[str, np.ndarray]
    num_samples: int
    num_failed: int

    @property
    def ok(self) -> bool:
        """Whether every coordinate's ranks pass for uniform, at a joint level of 1%."""
        return bool(np.abs(self._excess()).max() <= self._band())

    def coverage(self, prob: float = 0.9) -> float:
        """How often central intervals hold the truth, over all data sets and coordinates."""
        if not 0 < prob < 1:
            raise ConstraintError(f"`prob` must lie between 0 and 1: got {prob!r}.")
        # A rank stands for an interval of levels, of which only a part may lie inside.
        ranks, half = as_matrix(self.ranks), prob * (self.num_samples + 1) / 2
        centre = (self.num_samples + 1) / 2
        inside = np.minimum(ranks + 1, centre + half) - np.maximum(ranks, centre - half)
        return float(np.maximum(inside, 0).mean())

    def plot(self) -> "Figure":
        """Each coordinate's rank distribution less the uniform, and coverage less its level."""
        figure, (left, right) = panels(2)
        levels = np.linspace(0, 1, self.num_samples + 2)
        left.axhspan(-self._band(), self._band(), color="0.9", label="99% band")
        left.plot(levels, self._excess(), linewidth=1)
        left.set(xlabel="rank of the truth, as a share", ylabel="ECDF − uniform")
        left.legend(loc="upper right")
        probs = np.linspace(0.02, 0.98, 49)
        error = 2 * np.sqrt(probs * (1 - probs) / len(as_matrix(self.ranks)))
        right.fill_between(probs, -error, error, color="0.9", label="±2 s.e. of one coordinate")
        right.plot(probs, [self.coverage(prob) - prob for prob in probs])
        right.set(xlabel="nominal level", ylabel="coverage − nominal")
        right.legend(loc="upper right")
        return figure

    def __str__(self) -> str:
        shares = ", ".join(f"{p:.0%}: {self.coverage(p):.1%}" for p in (0.5, 0.9, 0.95))
        return (
            f"The ranks {'pass for' if self.ok else 'are NOT'} uniform over "
            f"{len(as_matrix(self.ranks))} data sets ({self.num_failed} failed). "
            f"Coverage at {shares}"
        )

    def _excess(self) -> np.ndarray:
        edges = np.arange(self.num_samples + 2)
        ranks = np.sort(as_matrix(self.ranks), axis=0)
        below = np.column_stack([np.searchsorted(column, edges) for column in ranks.T])
        return below / len(ranks) - (edges / edges[-1])[:, None]

    def _band(self) -> float:
        count, size = as_matrix(self.ranks).shape
        return float(kstwo.isf(_FALSE_ALARMS / size, count))


def rank_truths(
    key: Array,
    fitted: Fitted,
    schema: Schema,
    sites: Sites,
    pairs: tuple[np.ndarray, np.ndarray],
    num_samples: int,
    solver: Solver,
) -> Calibration:
    total = len(pairs[0])
    is_finite = np.isfinite(np.hstack(pairs)).all(axis=1)
    _require_enough(is_finite.sum(), total)
    latents, data = (each[is_finite] for each in pairs)
    require_regular(fitted, data[0])
    rows = np.repeat(data, num_samples, axis=0)
    solved = fitted.draw(key, rows, solver)
    truths, draws = constrain(sites, latents, data), constrain(sites, solved.value, rows)

    is_kept = (solved.status == 0).reshape(len(data), num_samples).all(axis=1)
    _require_enough(is_kept.sum(), total)
    ranks, ties = {}, np.random.RandomState(0)
    for site in schema.latents:
        by_data_set = draws[site.name].reshape(len(data), num_samples, *site.shape)
        gaps = by_data_set - truths[site.name][:, None]
        # Ties are broken at random: a support can fix an entry, as on a correlation's diagonal.
        rank = (gaps < 0).sum(axis=1) + ties.randint((gaps == 0).sum(axis=1) + 1)
        ranks[site.name] = rank[is_kept]
    if num_failed := total - int(is_kept.sum()):
        warnings.warn(
            f"{num_failed} of {total} data sets are left out of the calibration, because their "
            "simulation or a draw failed. It says nothing of those: check the model's solver.",
            ConstraintWarning,
            stacklevel=3,
        )
    return Calibration(ranks, num_samples, num_failed)


def _require_enough(count: int, total: int) -> None:
    if count < 2:
        raise ConstraintError(
            f"Only {count} of {total} data sets can be ranked. Check them for NaN, or use more."
        )
