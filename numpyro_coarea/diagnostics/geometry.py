"""What the constraint's Jacobian J says of a posterior. J is in unconstrained coordinates."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea._util.batching import map_rows
from numpyro_coarea.diagnostics.summary import as_matrix
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.preparation import unit_surface
from numpyro_coarea.manifold.jacobian.derivatives import jacobian
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.flat import FlatModel


class Subspace(NamedTuple):
    directions: np.ndarray  # orthonormal columns, over the latents in the order of their names
    eigenvalues: np.ndarray  # falling


class DensityRatio(NamedTuple):
    log_sensitivity: np.ndarray  # the reference's median in each bin
    ratio: np.ndarray
    slope: float  # of log ratio on log √det G: 0 for exact draws, 1 without the co-area term


def log_sensitivity(
    model: Callable,
    samples: Mapping[str, Any],
    model_args: tuple = (),
    model_kwargs: dict | None = None,
) -> np.ndarray:
    """log √det G at each draw. The more it varies, the more the co-area factor matters.

    Args:
        model: a NumPyro model.
        samples: draws by site, as from `get_samples()`.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.

    Returns:
        One number for each draw.

    Raises:
        ConstraintError: if the draws lack a latent site, or the model has no constraint with data.

    Examples:
        >>> model = problems.curve()
        >>> theta = np.array([[0.0, 0.0], [np.pi / 4, 1.0]])  # where the curve is steep, and flat
        >>> diagnostics.log_sensitivity(model, {"theta": theta}, (0.0,)).round(2)
        array([0.8, 0. ])
    """
    flat = FlatModel(model, model_args, model_kwargs)
    return half_log_dets(unit_surface(flat.model), flat.flatten(samples))


def informed_subspace(
    model: Callable,
    samples: Mapping[str, Any],
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    rank: int,
) -> Subspace:
    """The leading eigenvectors of JᵀJ averaged over the draws: where the data act.

    Noisy rows are divided by their noise, and hard rows keep their units. The latents are not
    whitened, so this is the likelihood-informed subspace when their prior is standard normal.

    Args:
        model: a NumPyro model.
        samples: draws by site, as from `get_samples()`.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        rank: how many directions.

    Returns:
        A named tuple of the `directions`, as columns, and their `eigenvalues`.

    Raises:
        ConstraintError: if `rank` is more than the number of latents.

    Examples:
        >>> model = problems.curve()
        >>> theta = np.array([[0.0, 0.0], [np.pi / 4, 1.0]])  # where the curve is steep, and flat
        >>> found = diagnostics.informed_subspace(model, {"theta": theta}, (0.0,), rank=1)
        >>> found.directions.shape
        (2, 1)
    """
    flat = FlatModel(model, model_args, model_kwargs)
    require_counts(rank=rank)
    if rank > flat.table.num_latents:
        raise ConstraintError(f"`rank` is {rank}, above the {flat.table.num_latents} latents.")
    points, surface = flat.flatten(samples), unit_surface(flat.model)

    def whitened_jacobian(point: Array) -> Array:
        _, entries, noise = jacobian(surface.rows_fn, point, surface.modes.jacobian)
        return entries / jnp.pad(noise, (surface.num_hard, 0), constant_values=1)[:, None]

    rows = as_matrix({"Jacobian": np.vstack(map_rows(whitened_jacobian, points))})
    eigenvalues, directions = np.linalg.eigh(rows.T @ rows / len(points))
    return Subspace(directions[:, ::-1][:, :rank], eigenvalues[::-1][:rank])


def density_ratio(draws: ArrayLike, reference: ArrayLike, num_bins: int = 10) -> DensityRatio:
    """The density of draws over that of a reference, given the `log_sensitivity` of each.

    The bins hold equal shares of the reference, whose outer 1% on each side is left out.

    Args:
        draws: the `log_sensitivity` of each draw.
        reference: that of each draw of the reference.
        num_bins: how many bins.

    Returns:
        A named tuple of each bin's `log_sensitivity` and `ratio`, and the `slope` of the ratio's
        logarithm. That is 0 for right draws, and 1 without the co-area factor.

    Raises:
        ConstraintError: if √det G does not vary, or the two hardly overlap.

    Examples:
        >>> reference = np.random.default_rng(0).normal(size=20_000)
        >>> round(diagnostics.density_ratio(reference + 1, reference).slope)
        1
    """
    require_counts(2, num_bins=num_bins)
    ours, theirs = as_matrix(draws).ravel(), as_matrix(reference).ravel()
    marks = np.quantile(theirs, np.linspace(0.01, 0.99, 2 * num_bins + 1))
    edges, centres = marks[::2], marks[1::2]
    if np.diff(edges).min() < 1e-9:
        raise ConstraintError("√det G does not vary, so the co-area factor changes nothing here.")
    shares, true_shares = (np.histogram(x, edges)[0] / len(x) for x in (ours, theirs))
    ratio, is_seen = shares / true_shares, shares > 0
    if is_seen.sum() < 2:
        raise ConstraintError("The draws fall in fewer than two of the reference's bins.")
    slope = np.polyfit(centres[is_seen], np.log(ratio[is_seen]), 1)[0]
    return DensityRatio(centres, ratio, float(slope))


def half_log_dets(surface: Surface, points: np.ndarray) -> np.ndarray:
    def half_log_det(point: Array) -> Array:
        _, entries, noise = surface.linearize(surface.lift(point))
        return surface.layout.factorize(entries, noise).half_log_det

    return map_rows(half_log_det, points)
