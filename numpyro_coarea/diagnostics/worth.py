"""What a reading that has not been taken would tell of a forecast, by regression on draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from numpyro.diagnostics import effective_sample_size
from scipy import stats

from numpyro_coarea._util.arguments import as_count, as_fixed_array
from numpyro_coarea.diagnostics.maps import share_map
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.pde import Grid, Mesh, PointSensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FALSE_ALARMS = 0.01  # the chance that any unrelated candidate gets a share
_MIN_DRAWS = 20
_MIN_BATCHES, _LONG_BATCHES = 10, 32
_DETERMINED = 1e-12  # of a variance: what is left below this is rounding error


@dataclass(frozen=True, eq=False, repr=False)
class DataWorth:
    """What `data_worth` returns.

    Attributes:
        share: for each candidate, the part of the forecast's variance that reading it would remove.
            It is 0 where the draws cannot tell that from Monte Carlo error.
    """

    share: np.ndarray
    _prior: "_Regression"

    def best(self, k: int) -> np.ndarray:
        """A greedy choice: each candidate is the best one, given those before it.

        Args:
            k: how many.

        Returns:
            Their indices into `share.ravel()`, in the order of choice. It warns if a choice rests
            on Monte Carlo error alone.

        Examples:
            >>> worth.best(2).tolist()
            [1, 0]
        """
        if (k := as_count("k", k)) > self.share.size:
            raise ConstraintError(f"k is {k}, but there are only {self.share.size} candidates.")
        regression, gains = self._prior, []
        chosen: list[int] = []
        for _ in range(k):
            shares, squares = regression.shares()
            shares[chosen] = -1
            chosen.append(index := np.lexsort((-squares, -shares))[0])
            gains.append(shares[index])
            regression = regression.given(index)
        if (num_sure := int(np.argmin([*np.greater(gains, 0), False]))) < k:
            warn(
                f"Only the first {num_sure} of these {k} candidates have a gain that the draws can "
                "tell from Monte Carlo error, so the others may be worth nothing. Take more draws, "
                "or choose again after those readings."
            )
        return np.array(chosen)

    def share_of(self, indices: ArrayLike) -> float:
        """What several readings would remove together, which may be more or less than their sum.

        Args:
            indices: into `share.ravel()`, as from `best`. One that repeats is read twice.

        Returns:
            The part of the forecast's variance.

        Examples:
            >>> round(worth.share_of([0, 1]), 2)
            1.0
        """
        regression, left, waiting = self._prior, 1.0, self._indices(indices).tolist()
        while waiting:  # the best first, so that the order given does not matter
            shares, squares = (each[waiting] for each in regression.shares())
            turn = np.lexsort((-squares, -shares))[0]
            regression, left = regression.given(waiting.pop(turn)), left * (1 - shares[turn])
        return float(1 - left)

    def plot(
        self,
        domain: Grid | Mesh,
        *,
        locations: PointSensors | ArrayLike | None = None,
        sensors: PointSensors | ArrayLike | None = None,
        chosen: ArrayLike = (),
    ) -> "Figure":
        """A map of the shares. A mesh of tetrahedra is cut at half its height.

        Args:
            domain: the `Grid` or the `Mesh`.
            locations: the candidates' sensors or places, unless there is one at each of its points.
            sensors: readings already taken, or their locations, to mark.
            chosen: indices of candidates to number, as from `best`.

        Returns:
            A new matplotlib figure.

        Examples:
            >>> figure = worth.plot(pde.Grid(16), locations=[0.2, 0.5, 0.8], chosen=worth.best(2))
        """
        return share_map(domain, self.share, locations, sensors, self._indices(chosen))

    def _indices(self, indices: ArrayLike) -> np.ndarray:
        chosen, size = np.ravel(indices), self.share.size
        if chosen.size and not (chosen.dtype.kind in "iu" and np.all(np.abs(chosen + 0.5) < size)):
            raise ConstraintError(
                f"Candidates are chosen by integers below {size}, as `best` gives, not {indices!r}."
            )
        return chosen.astype(int)

    def __repr__(self) -> str:
        if not self.share.any():
            return f"None of {self.share.size:,} candidates has a share that these draws can show."
        return (
            f"Candidate {self.share.argmax()} would remove {self.share.max():.0%} of the "
            f"forecast's variance. Of {self.share.size:,}, {np.count_nonzero(self.share):,} have a "
            "share that these draws can show."
        )


def data_worth(candidates: ArrayLike, forecast: ArrayLike, noise: ArrayLike = 0.0) -> DataWorth:
    """How much of a forecast's variance each possible reading would remove. It needs no solve.

    A share is that of the best linear prediction of the forecast from the reading. For a Gaussian
    posterior it is exact. Otherwise it is a lower bound, on average over what may be read. Shares
    are tested against Monte Carlo error, allowing for autocorrelation and the number of candidates.

    Args:
        candidates: posterior draws of what would be read, without its error. The first axis counts
            the draws, in the order of `get_samples()`, and the others the candidates.
        forecast: one number for each of the same draws.
        noise: the standard deviation of a reading's error, or one for each candidate.

    Returns:
        A `DataWorth`, with `share`, `best`, `share_of` and `plot`.

    Raises:
        ConstraintError: if the shapes disagree, a value is not finite, there are under 20 draws,
            or the forecast does not vary.

    Examples:
        >>> readings = np.random.default_rng(0).normal(size=(8000, 3))
        >>> worth = diagnostics.data_worth(readings, readings[:, 0] + 2 * readings[:, 1])
        >>> worth.share.round(1).tolist()
        [0.2, 0.8, 0.0]
    """
    readings, outcomes = _checked(candidates, forecast)
    shape = readings.shape[1:]
    noise = as_fixed_array("noise", noise)
    if noise.shape not in ((), (1,), shape) or np.any(noise < 0):
        raise ConstraintError(
            f"noise must be a standard deviation of 0 or more, or an array of them of shape "
            f"{shape}. Got {noise.min()} at least, in shape {noise.shape}."
        )
    readings, sds = _standardised(readings.reshape(len(readings), -1), candidates)
    (outcomes,) = _standardised(outcomes[:, None], forecast)[0].T
    if not outcomes.any():
        raise ConstraintError("The forecast is the same in every draw, so no reading can help it.")
    variances = (np.broadcast_to(noise, shape).ravel() / sds) ** 2
    prior = _Regression(readings, outcomes, variances, np.zeros((0, len(sds))), np.zeros(0))
    if _num_batches(outcomes) < _MIN_BATCHES:
        warn(
            f"The {len(outcomes):,} draws of the forecast are too autocorrelated to show what any "
            "reading is worth, so every share is 0. Check the run with `diagnose`, or lengthen it."
        )
    return DataWorth(prior.shares()[0].reshape(shape), prior)


@dataclass(frozen=True)
class _Regression:
    """What the readings taken so far leave unexplained, of the others and of the forecast.

    Each column began with unit length. The error of a reading taken is one more row, as in ridge
    regression.
    """

    readings: np.ndarray
    forecast: np.ndarray
    noise_variances: np.ndarray
    reading_errors: np.ndarray
    forecast_errors: np.ndarray

    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Of what is left of the forecast, and the squared correlations that they come from."""
        sizes = _squares(self.readings) + _squares(self.reading_errors) + self.noise_variances
        left = _squares(self.forecast) + _squares(self.forecast_errors)
        if left < _DETERMINED:
            return np.zeros(len(sizes)), np.zeros(len(sizes))
        products = self.forecast @ self.readings + self.forecast_errors @ self.reading_errors
        squares = np.minimum(products**2 / (np.where(sizes > _DETERMINED, sizes, np.inf) * left), 1)
        test = _Test(_num_batches(self.forecast), len(self.forecast_errors), len(sizes))
        shares = test.shown(self.readings, self.forecast, products, squares)
        # Long tails make a covariance noisy, however close the relation. Ranks have none.
        (doubtful,) = np.nonzero((shares < 0.9 * squares) & test.might_show(squares))
        if len(doubtful):
            readings, forecast = _ranks(self.readings[:, doubtful]), _ranks(self.forecast)
            products = forecast @ readings
            by_rank = test.shown(readings, forecast, products, np.minimum(products**2, 1))
            shares[doubtful] = np.clip(by_rank, shares[doubtful], squares[doubtful])
        return shares, squares

    def given(self, index: int) -> "_Regression":
        errors = np.pad(self.reading_errors, ((0, 1), (0, 0)))
        forecast_errors = np.append(self.forecast_errors, 0)
        reading = self.readings[:, index]
        error = np.append(self.reading_errors[:, index], self.noise_variances[index] ** 0.5)
        if (size := _squares(reading) + _squares(error)) <= _DETERMINED:
            return self
        slopes = (reading @ self.readings + error @ errors) / size
        slope = (reading @ self.forecast + error @ forecast_errors) / size
        return _Regression(
            self.readings - np.outer(reading, slopes),
            self.forecast - slope * reading,
            self.noise_variances,
            errors - np.outer(error, slopes),
            forecast_errors - slope * error,
        )


@dataclass(frozen=True)
class _Test:
    """Student's test of each covariance, by the spread of its sums over batches of draws."""

    num_batches: int
    num_fitted: int  # readings, each of which leaves the residuals less free
    num_candidates: int

    def shown(
        self, readings: np.ndarray, forecast: np.ndarray, products: np.ndarray, squares: np.ndarray
    ) -> np.ndarray:
        """A share fades in above its limit, since those just above it are mostly the lucky ones."""
        if (num_free := self.num_batches - self.num_fitted) < _MIN_BATCHES:
            return 0 * squares
        terms, errors = readings * forecast[:, None], 0 * squares
        # Long batches see a slow drift, which may be too faint to show in the forecast alone.
        for count in {self.num_batches, min(self.num_batches, _LONG_BATCHES)}:
            sums = np.add.reduceat(terms, np.arange(count) * len(terms) // count)
            variances = count * sums.var(axis=0, ddof=1) * self.num_batches / num_free
            errors = np.maximum(errors, self._limit(min(count, num_free) - 1) ** 2 * variances)
        is_sure = products**2 > errors
        kept = squares * is_sure * (1 - (errors / np.where(is_sure, products**2, 1)) ** 2)
        return np.divide(kept, kept + 1 - squares, out=0 * squares, where=kept > 0)

    def might_show(self, squares: np.ndarray) -> np.ndarray:
        """Whether they would pass, if the draws were normal."""
        return squares * self.num_batches > self._limit(np.inf) ** 2

    def _limit(self, freedom: float) -> float:
        return stats.t.isf(_FALSE_ALARMS / 2 / self.num_candidates, freedom)


def _num_batches(forecast: np.ndarray) -> int:
    """Runs of draws that are long enough to be nearly independent."""
    # A product decorrelates at least as fast as the forecast does, whose signs may alternate.
    series = np.column_stack([forecast, forecast * (-1) ** np.arange(len(forecast))])
    time = np.max(len(forecast) / effective_sample_size(series[None]))
    return len(forecast) // (1 + round(3 * np.clip(time - 1, 0, None)))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Centred, and of unit length."""
    ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    return ranks / np.sqrt(_squares(ranks))


def _squares(values: np.ndarray) -> Any:
    return np.einsum("i...,i...->...", values, values)


def _standardised(values: np.ndarray, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """Columns of unit length, and their sds. One that only rounding error moves is zero."""
    sds, means = values.std(axis=0), values.mean(axis=0)
    # An exact reading is met to a few units of single precision, or to a solver's tolerance.
    is_single = getattr(given, "dtype", None) == np.float32
    varies = sds > (2e-6 if is_single else 1e-9) * np.abs(means)
    sds = np.where(varies, sds, np.inf)
    return (values - means) / (sds * len(values) ** 0.5), sds


def _checked(candidates: ArrayLike, forecast: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(candidates, str) or isinstance(forecast, str):
        raise ConstraintError("data_worth takes draws, as in mcmc.get_samples()[name], not names.")
    readings = as_fixed_array("candidates", candidates)
    outcomes = as_fixed_array("forecast", forecast)
    readings = readings[:, None] if readings.ndim == 1 else readings
    count = len(readings) if readings.ndim else 0
    if outcomes.shape not in ((count,), (count, 1)) or not readings.size:
        raise ConstraintError(
            f"candidates has shape {readings.shape} and forecast {outcomes.shape}, but they must "
            "be (draws, candidates) and (draws,). Take both from mcmc.get_samples(), and ask for "
            "one forecast at a time."
        )
    if count < _MIN_DRAWS:
        raise ConstraintError(f"data_worth needs at least {_MIN_DRAWS} draws, got {count}.")
    return readings, outcomes.ravel()
