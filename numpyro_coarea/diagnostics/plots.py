"""Figures of posteriors. Each function returns a new matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from numpyro_coarea.diagnostics.geometry import density_ratio
from numpyro_coarea.diagnostics.metrics import moment_errors
from numpyro_coarea.diagnostics.summary import (
    Samples,
    Summary,
    as_matrix,
    levels,
    moments,
    quantiles,
)
from numpyro_coarea.errors import ConstraintError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REFERENCE_COLOUR = "0.8"


def plot_marginals(
    methods: Mapping[str, Samples], reference: Samples | Summary, coordinates: Sequence[int] = (0,)
) -> "Figure":
    """Each method's density along some coordinates, over that of the reference.

    Args:
        methods: draws by label.
        reference: draws, or their `Summary`.
        coordinates: which to draw, counting through the sites in sorted order.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: if the draws have different numbers of coordinates.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> figure = diagnostics.plot_marginals({"narrow": draws / 2}, other, coordinates=(0, 1))
    """
    table = quantiles(reference)
    matrices = {label: as_matrix(draws) for label, draws in methods.items()}
    sizes = {len(table), *(matrix.shape[1] for matrix in matrices.values())}
    if len(sizes) > 1 or not coordinates or not all(0 <= at < len(table) for at in coordinates):
        raise ConstraintError(
            f"The draws have {sorted(sizes)} coordinates. They must all have the same number, "
            f"and `coordinates` must count below it: got {list(coordinates)}."
        )
    figure, row = panels(len(coordinates), width=max(3.2, 6 / len(coordinates)))
    for axes, at in zip(row, coordinates, strict=True):
        low, high = table[at, [0, -1]]
        edges = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 46)
        shares = np.diff(np.interp(edges, table[at], levels(table.shape[1])))
        axes.stairs(
            shares / np.diff(edges), edges, fill=True, color=_REFERENCE_COLOUR, label="reference"
        )
        for label, matrix in matrices.items():
            density = np.histogram(matrix[:, at], edges)[0] / len(matrix) / np.diff(edges)
            axes.plot((edges[1:] + edges[:-1]) / 2, density, label=label)
        axes.set_xlabel(f"coordinate {at}")
    row[0].set_ylabel("density")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def plot_covariances(methods: Mapping[str, Samples], reference: Samples | Summary) -> "Figure":
    """The covariance of the reference and of each method on one scale, with the relative error.

    Args:
        methods: draws by label.
        reference: draws, or their `Summary`.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: if the draws have different numbers of coordinates.

    Examples:
        >>> draws, other = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> figure = diagnostics.plot_covariances({"narrow": draws / 2}, other)
    """
    covariances = {"reference": moments(reference)[1]}
    for label, draws in methods.items():
        error = moment_errors(draws, reference).covariance
        covariances[f"{label}: {error:.0%}"] = moments(draws)[1]
    limit = 1.5 * np.abs(covariances["reference"]).max()  # a wild method must not blank the rest
    figure, row = panels(len(covariances), width=2.8)
    for axes, (title, covariance) in zip(row, covariances.items(), strict=True):
        image = axes.imshow(covariance, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set_title(title)
    figure.colorbar(image, ax=row, shrink=0.8, extend="both")
    return figure


def plot_density_ratio(methods: Mapping[str, ArrayLike], reference: ArrayLike) -> "Figure":
    """Each method's `density_ratio` against √det G, given the `log_sensitivity` of all draws.

    Args:
        methods: the `log_sensitivity` of each method's draws, by label.
        reference: that of the reference's.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: as `density_ratio` does.

    Examples:
        >>> reference = np.random.default_rng(0).normal(size=20_000)
        >>> figure = diagnostics.plot_density_ratio({"tilted": reference + 1}, reference)
    """
    sensitivity = np.exp(density_ratio(reference, reference).log_sensitivity)
    figure, (axes,) = panels(1, width=6.5)
    for label, values in methods.items():
        _, ratio, slope = density_ratio(values, reference)
        axes.plot(sensitivity, ratio, "o-", label=f"{label}: slope {slope:.2f}")
    law = sensitivity / np.exp(np.asarray(reference)).mean()
    axes.plot(sensitivity, law, "k--", label="∝ √det G")
    axes.axhline(1, color=_REFERENCE_COLOUR, zorder=0)
    axes.set(xscale="log", yscale="log", xlabel="√det G", ylabel="density over the reference's")
    figure.legend(loc="outside right center")
    return figure


def panels(
    count: int, width: float = 3.4, rows: int = 1, height: float = 3
) -> tuple["Figure", Any]:
    """A figure with rows of axes, and those in reading order."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        rows, count, figsize=(count * width, rows * height), layout="constrained", squeeze=False
    )
    return figure, axes.ravel()
