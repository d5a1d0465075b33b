"""What Markov chains are worth as an estimate of W1."""

from collections.abc import Mapping

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from numpyro_coarea.diagnostics.summary import Samples, as_matrix, levels, varies
from numpyro_coarea.errors import ConstraintError, warn

MAX_R_HAT = 1.05
_MIN_LENGTH = 20


def effective_size(chains: Samples) -> float:
    """How many independent draws would give quantiles as precise, on average over coordinates.

    This is the size to give `w1_floor`: the least ESS of any coordinate would raise the floor, and
    so flatter the chains. It warns if the chains disagree.

    Args:
        chains: as from `get_samples(group_by_chain=True)`.

    Returns:
        The number of draws.

    Raises:
        ConstraintError: if the draws are not grouped by chain, or a chain has fewer than 20.

    Examples:
        >>> chains = np.random.default_rng(0).normal(size=(4, 500, 2)).repeat(4, axis=1)
        >>> 1500 < diagnostics.effective_size(chains) < 2500  # each draw is there four times
        True
    """
    sites = chains.values() if isinstance(chains, Mapping) else [chains]
    arrays = [np.asarray(each) for each in sites]
    shapes = {array.shape[:2] for array in arrays}
    if len(shapes) != 1 or not all(len(shape) == 2 and shape[1] >= _MIN_LENGTH for shape in shapes):
        raise ConstraintError(
            f"The first two axes must count the chains and their draws, at least {_MIN_LENGTH} "
            f"each: got {sorted(shapes)}. Use get_samples(group_by_chain=True)."
        )
    matrix = np.hstack([as_matrix(np.concatenate(array)) for array in arrays])
    matrix = matrix[:, varies(matrix.std(axis=0), matrix.mean(axis=0))]
    grouped = matrix.reshape(*shapes.pop(), -1)
    if not (r_hat := largest_r_hat(grouped)) <= 1.1:
        warn(
            f"The chains disagree (R-hat {r_hat:.2f}), so their errors mix bias with poor "
            "convergence. Take more draws, or run the model alone and call `diagnose`."
        )
    marks = np.quantile(matrix, levels(5), axis=0)
    sizes = np.array([effective_sample_size(1.0 * (grouped < mark)) for mark in marks])
    # Antithetic chains can have a negative estimate of the autocorrelation time.
    errors = np.sqrt(1 / np.where(sizes > 0, sizes, len(matrix))).mean(axis=0)
    return float(np.average(errors, weights=matrix.std(axis=0)) ** -2)


def largest_r_hat(chains: np.ndarray) -> float:
    """Over the coordinates of draws by chain. Infinite if none of them moves."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(split_gelman_rubin(free).max()) if (free := varying(chains)).size else np.inf


def varying(chains: np.ndarray) -> np.ndarray:
    """Without the coordinates that a constraint pins, which hold only the solver's noise."""
    chains = np.asarray(chains, float)
    spread = chains.std(axis=(0, 1))
    return chains[..., spread > 1e-8 * np.maximum(np.abs(chains).max(axis=(0, 1)), spread.max())]
