"""Simulation-based calibration: where true latents rank among a flow's draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from scipy.stats import kstwo

from numpyro_coarea._util.arguments import require_counts, require_key
from numpyro_coarea.diagnostics.plots import panels
from numpyro_coarea.diagnostics.summary import as_matrix
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.data.arrays import read_pairs
from numpyro_coarea.flows.data.simulation import simulate
from numpyro_coarea.flows.trained import Trained
from numpyro_coarea.flows.variables.coordinates import constrain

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
        """How often central intervals hold the truth, over all data sets and coordinates.

        Args:
            prob: the intervals' probability.

        Returns:
            A share, which is `prob` for a calibrated flow.
        """
        if not 0 < prob < 1:
            raise ConstraintError(f"`prob` must lie between 0 and 1: got {prob!r}.")
        # A rank stands for an interval of levels, of which only a part may lie inside.
        ranks, half = as_matrix(self.ranks), prob * (self.num_samples + 1) / 2
        centre = (self.num_samples + 1) / 2
        inside = np.minimum(ranks + 1, centre + half) - np.maximum(ranks, centre - half)
        return float(np.maximum(inside, 0).mean())

    def plot(self) -> "Figure":
        """Each coordinate's rank distribution less the uniform, and coverage less its level.

        Returns:
            A new matplotlib figure.
        """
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


def calibrate(
    flow: Trained, key: Array, num_data_sets: int, num_samples: int, pairs: Any
) -> Calibration:
    require_key(key)
    require_counts(2, num_data_sets=num_data_sets, num_samples=num_samples)
    fitted, schema = flow.fitted, flow.schema
    if fitted.domain.is_closed and schema.inputs:
        raise ConstraintError(
            "This flow answers only its training data, and calibration asks about "
            "others. Measure its error with `correct`."
        )
    # Not the split that training made of the same key, which would repeat its simulations.
    data_key, flow_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
    if pairs is None:
        rows = simulate(data_key, flow.model_for("calibrate"), num_data_sets, True)
    elif isinstance(pairs, tuple | list) and len(pairs) == 2:
        rows = read_pairs(schema, flow.sites, *pairs)
    else:
        raise ConstraintError("`pairs` must be (samples, data): two dicts of arrays by site.")
    return _rank_truths(flow, flow_key, [each[:num_data_sets] for each in rows], num_samples)


def _rank_truths(flow: Trained, key: Array, pairs: list, num_samples: int) -> Calibration:
    total = len(pairs[0])
    is_finite = np.isfinite(np.hstack(pairs)).all(axis=1)
    _require_enough(is_finite.sum(), total)
    latents, data = (each[is_finite] for each in pairs)
    flow.require_regular(data[0])
    rows = np.repeat(data, num_samples, axis=0)
    solved = flow.fitted.draw(key, rows, flow.solver())
    truths, draws = constrain(flow.sites, latents, data), constrain(flow.sites, solved.value, rows)

    is_kept = (solved.status == 0).reshape(len(data), num_samples).all(axis=1)
    _require_enough(is_kept.sum(), total)
    ranks, ties = {}, np.random.RandomState(0)
    for site in flow.schema.latents:
        by_data_set = draws[site.name].reshape(len(data), num_samples, *site.shape)
        gaps = by_data_set - truths[site.name][:, None]
        # Ties are broken at random: a support can fix an entry, as on a correlation's diagonal.
        rank = (gaps < 0).sum(axis=1) + ties.randint((gaps == 0).sum(axis=1) + 1)
        ranks[site.name] = rank[is_kept]
    if num_failed := total - int(is_kept.sum()):
        warn(
            f"{num_failed} of {total} data sets are left out of the calibration, because their "
            "simulation or a draw failed. It says nothing of those: check the model's solver."
        )
    return Calibration(ranks, num_samples, num_failed)


def _require_enough(count: int, total: int) -> None:
    if count < 2:
        raise ConstraintError(
            f"Only {count} of {total} data sets can be ranked. Check them for NaN, or use more."
        )
