"""Figures of posteriors. Each function returns a new matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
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
from numpyro_coarea.pde import ForwardModel, Grid, PointSensors

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REFERENCE_COLOUR = "0.8"


def plot_field(
    grid: Grid,
    draws: ArrayLike,
    *,
    truth: ArrayLike | None = None,
    sensors: PointSensors | None = None,
) -> "Figure":
    """Draws of a field on `grid`: bands in one dimension, and maps of mean and spread in two.

    Args:
        grid: where the values live.
        draws: the field's values, with the draws along the first axis.
        truth: values to draw beside them.
        sensors: sensors to mark.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: if a shape is not the grid's.

    Examples:
        >>> rod = pde.Darcy1D()
        >>> fields = jax.vmap(rod.field)(np.random.default_rng(0).normal(size=(100, 8)))
        >>> figure = diagnostics.plot_field(rod.solver.input_grid, fields, sensors=rod.sensors)
    """
    values = np.asarray(draws)
    if values.shape[1:] != grid.shape or (truth is not None and np.shape(truth) != grid.shape):
        raise ConstraintError(
            f"Each draw, and the truth, must have the grid's shape {grid.shape}, but the draws "
            f"have shape {values.shape}. Map coefficients to values with jax.vmap(field)."
        )
    as_matrix(values)
    if grid.ndim == 1:
        figure, (axes,) = panels(1, width=6)
        for share, tail in (("90%", 0.05), ("50%", 0.25)):
            band = np.quantile(values, [tail, 1 - tail], axis=0)
            axes.fill_between(grid.axis, *band, color="C0", alpha=0.1 + 2 * tail, lw=0, label=share)
        axes.plot(grid.axis, values.mean(axis=0), color="C0", label="mean")
        if truth is not None:
            axes.plot(grid.axis, truth, "k--", label="truth")
        _mark_sensors(axes, sensors)
        axes.set_xlabel("x")
        axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return figure
    maps = {"mean": values.mean(axis=0)}
    if truth is not None:
        maps = {"truth": np.asarray(truth), **maps}
    figure, row = panels(len(maps) + 1)
    shared = np.stack(list(maps.values()))
    for axes, (title, each) in zip(row, maps.items(), strict=False):
        _draw(axes, title, grid, each, sensors, vmin=shared.min(), vmax=shared.max())
    _draw(row[-1], "standard deviation", grid, values.std(axis=0), sensors, cmap="magma")
    return figure


def plot_sensitivity(forward: ForwardModel, coefficients: ArrayLike) -> "Figure":
    """A field, its solution, and Σᵢ|∂yᵢ/∂field|: where the sensors see the field.

    Args:
        forward: a `pde.ForwardModel` with a ready solver.
        coefficients: one field's.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: if the solver has no `input_grid` and `output_grid`.

    Examples:
        >>> figure = diagnostics.plot_sensitivity(pde.Darcy1D(), np.zeros(8))
    """
    solver: Any = getattr(forward, "solver", None)
    if not hasattr(solver, "input_grid") or not hasattr(solver, "output_grid"):
        raise ConstraintError(
            "`forward` must be a ForwardModel whose solver has `input_grid` and `output_grid`."
        )
    sensors = forward.sensors if isinstance(forward.sensors, PointSensors) else None
    field = forward.field(coefficients)
    slopes = jax.jit(jax.jacrev(lambda values: forward.sensors(solver(values)).ravel()))(field)
    figure, row = panels(3)
    _draw(row[0], "field", solver.input_grid, field, None)
    _draw(row[1], "solution", solver.output_grid, solver(field), sensors)
    _draw(
        row[2], "sensitivity", solver.input_grid, np.abs(slopes).sum(axis=0), sensors, cmap="magma"
    )
    return figure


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


def panels(count: int, width: float = 3.4) -> tuple["Figure", Any]:
    """A figure with one row of axes."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        1, count, figsize=(count * width, 3), layout="constrained", squeeze=False
    )
    return figure, axes[0]


def _draw(
    axes: "Axes", title: str, grid: Grid, values: Any, sensors: PointSensors | None, **colours: Any
) -> None:
    if grid.ndim == 1:
        axes.plot(grid.axis, values)
    else:
        mesh = axes.pcolormesh(*grid.coordinates, values, **colours)
        axes.figure.colorbar(mesh, ax=axes, shrink=0.8)
        axes.set_aspect("equal")
    axes.set_title(title)
    _mark_sensors(axes, sensors)


def _mark_sensors(axes: "Axes", sensors: PointSensors | None) -> None:
    if sensors is None:
        return
    points = np.array(sensors.locations).T
    if len(points) == 1:
        foot = axes.get_xaxis_transform()
        axes.plot(*points, 0 * points[0] + 0.03, "k^", transform=foot, label="sensors")
    else:
        axes.scatter(points[0], points[1], s=18, color="cyan", edgecolors="black", linewidths=0.5)
