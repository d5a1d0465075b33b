"""How far draws lie from a reference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numpyro_coarea.diagnostics.summary import (
    Samples,
    Summary,
    as_matrix,
    levels,
    moments,
    quantiles,
    varies,
)
from numpyro_coarea.errors import ConstraintError


class MomentErrors(NamedTuple):
    mean: float  # the Euclidean distance
    sd: float  # the relative error, averaged over the coordinates that vary
    covariance: float  # the relative error in the Frobenius norm


def w1(draws: Samples | Summary, reference: Samples | Summary) -> float:
    """The 1-Wasserstein distance between marginals, averaged over coordinates.

    It is the mean absolute difference of the quantiles, at 400 levels or at those of a Summary.

    Args:
        draws: an array with a row for each draw, a dict of them by site, or a `Summary`.
        reference: likewise, of the law to compare with.

    Returns:
        The distance, in the units of the draws.

    Raises:
        ConstraintError: if the two have different sites or sizes, or hold NaN.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> round(diagnostics.w1(draws + 1, other), 1)
        1.0
    """
    ours, theirs = _paired_quantiles(draws, reference)
    return float(np.abs(ours - theirs).mean())


def w1_floor(reference: Samples | Summary, num_draws: float | None = None) -> float:
    """The `w1` to `reference` that `num_draws` exact, independent draws have on average.

    The reference's own sampling error is included. Without `num_draws`, this is the distance to
    expect between two halves of the reference.

    Args:
        reference: independent draws, or their `Summary`.
        num_draws: how many, or the `effective_size` of Markov chains.

    Returns:
        The distance. Draws that lie about this near are as good as exact.

    Raises:
        ConstraintError: if `num_draws` is not positive.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> round(diagnostics.w1_floor(other, 4000), 2)
        0.03
    """
    if num_draws is not None and not num_draws > 0:
        raise ConstraintError(f"`num_draws` must be positive: got {num_draws!r}.")
    size = reference.effective_size if isinstance(reference, Summary) else len(as_matrix(reference))
    variance = 4 / size if num_draws is None else 1 / size + 1 / num_draws
    table = quantiles(reference)
    p = levels(table.shape[1])
    # A sample quantile is nearly normal, with variance p(1 − p)·slope²/n.
    spread = np.sqrt(p * (1 - p)) * np.gradient(table, p, axis=1)
    return float(np.sqrt(2 / np.pi * variance) * spread.mean())


def moment_errors(draws: Samples | Summary, reference: Samples | Summary) -> MomentErrors:
    """The errors of the mean, the standard deviations and the covariance.

    Args:
        draws: an array with a row for each draw, a dict of them by site, or a `Summary`.
        reference: likewise, of the law to compare with.

    Returns:
        A named tuple of the Euclidean distance of the `mean`, the mean relative error of the `sd`,
        and the relative Frobenius error of the `covariance`.

    Raises:
        ConstraintError: if the two have different sites or sizes, or hold NaN.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> round(diagnostics.moment_errors(2 * draws, draws).sd, 2)
        1.0
    """
    (mean, covariance), (true_mean, true_covariance) = moments(draws), moments(reference)
    _require_same_coordinates(draws, reference, len(mean), len(true_mean))
    sd, true_sd = np.sqrt(np.diag(covariance)), np.sqrt(np.diag(true_covariance))
    is_free = varies(true_sd, true_mean)
    return MomentErrors(
        float(np.linalg.norm(mean - true_mean)),
        float(np.abs(sd[is_free] / true_sd[is_free] - 1).mean()),
        float(np.linalg.norm(covariance - true_covariance) / np.linalg.norm(true_covariance)),
    )


def coverage(draws: Samples | Summary, reference: Samples | Summary, prob: float = 0.9) -> float:
    """The reference's mass in the draws' central intervals, averaged over coordinates that vary.

    Args:
        draws: an array with a row for each draw, a dict of them by site, or a `Summary`.
        reference: likewise, of the law to compare with.
        prob: the intervals' probability.

    Returns:
        A share, which is `prob` if the draws are right.

    Raises:
        ConstraintError: if the two do not match, or `prob` is out of range.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> round(diagnostics.coverage(draws / 2, other), 1)
        0.6
    """
    ours, theirs = _paired_quantiles(draws, reference)
    p = levels(theirs.shape[1])
    if not 0 < prob <= p[-1] - p[0]:
        raise ConstraintError(f"`prob` must lie between 0 and {p[-1] - p[0]:g}: got {prob!r}.")
    is_free = varies(theirs.std(axis=1), theirs.mean(axis=1))
    ends = [np.interp([(1 - prob) / 2, (1 + prob) / 2], p, row) for row in ours[is_free]]
    masses = [np.interp(at, row, p, 0, 1) for at, row in zip(ends, theirs[is_free], strict=True)]
    return float(np.diff(masses).mean())


def _paired_quantiles(
    draws: Samples | Summary, reference: Samples | Summary
) -> tuple[np.ndarray, np.ndarray]:
    counts = {each.quantiles.shape[1] for each in (draws, reference) if isinstance(each, Summary)}
    if len(counts) > 1:
        raise ConstraintError(f"The summaries have different numbers of levels: {sorted(counts)}.")
    ours, theirs = quantiles(draws, *counts), quantiles(reference, *counts)
    _require_same_coordinates(draws, reference, len(ours), len(theirs))
    return ours, theirs


def _require_same_coordinates(draws: Any, reference: Any, size: int, true_size: int) -> None:
    are_dicts = isinstance(draws, Mapping) and isinstance(reference, Mapping)
    if are_dicts and set(draws) != set(reference):
        raise ConstraintError(
            f"The draws have the sites {sorted(draws)} and the reference has "
            f"{sorted(reference)}. Pass the same sites of both."
        )
    if size != true_size:
        raise ConstraintError(
            f"The draws have {size} coordinates and the reference has {true_size}. The first axis "
            "counts the draws, so do not group them by chain."
        )
