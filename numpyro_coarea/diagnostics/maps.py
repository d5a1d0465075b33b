"""Fields on a grid or a mesh, drawn or written for ParaView."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.arguments import as_count
from numpyro_coarea.diagnostics.plots import panels
from numpyro_coarea.diagnostics.summary import as_matrix
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.pde import ForwardModel, Grid, Mesh, PointSensors
from numpyro_coarea.pde.meshes import files, simplices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SPREAD, _FEW_DRAWS = "standard deviation", 3
_PIXELS = 160  # along each side of a section


def plot_field(
    grid: Grid | Mesh,
    draws: ArrayLike,
    *,
    truth: ArrayLike | None = None,
    sensors: PointSensors | ArrayLike | None = None,
    num_draws: int | None = None,
) -> "Figure":
    """Draws of a field: bands in one dimension, and maps of mean and spread in two.

    A mesh of tetrahedra is cut at half its height. For more of it, see `write_field`.

    Args:
        grid: the `Grid` or the `Mesh` where the values live.
        draws: the field's values, with the draws along the first axis.
        truth: values to draw beside them.
        sensors: sensors to mark, or their locations.
        num_draws: how many single draws to show as well. By default three on a mesh, else none.

    Returns:
        A new matplotlib figure.

    Raises:
        ConstraintError: if a shape is not the grid's.

    Examples:
        >>> rod = pde.Darcy1D()
        >>> fields = jax.vmap(rod.field)(np.random.default_rng(0).normal(size=(100, 8)))
        >>> figure = diagnostics.plot_field(rod.solver.input_grid, fields, sensors=rod.sensors)
    """
    num_draws = _FEW_DRAWS * isinstance(grid, Mesh) if num_draws is None else num_draws
    maps, sensors = _maps(grid, draws, truth, num_draws), _as_sensors(grid, sensors)
    if grid.ndim == 1 and isinstance(grid, Grid):
        return _bands(grid, np.asarray(draws), maps, sensors)
    width, height = np.ptp(_points(grid), axis=0)[:2]
    rows = -(-len(maps) // 3)
    columns = -(-len(maps) // rows)
    figure, axes = panels(columns, rows=rows, height=0.6 + 2.4 * np.clip(height / width, 0.3, 1.5))
    for own, (title, each) in zip(axes, maps.items(), strict=False):
        # Single draws range far wider than their mean, which one scale would wash out.
        alike = [name for name in maps if name != _SPREAD and ("draw" in name) == ("draw" in title)]
        shared = np.stack([maps[name] for name in alike])
        colours = {"vmin": shared.min(), "vmax": shared.max()}
        _draw(own, title, grid, each, sensors, {"cmap": "magma"} if title == _SPREAD else colours)
    for spare in axes[len(maps) :]:
        spare.remove()
    return figure


def write_field(
    path: PathLike,
    mesh: Mesh,
    draws: ArrayLike,
    *,
    truth: ArrayLike | None = None,
    sensors: PointSensors | ArrayLike | None = None,
    num_draws: int = _FEW_DRAWS,
) -> None:
    """Write what `plot_field` shows to a VTU file, for ParaView. It needs the extra `[mesh]`.

    The point data are `mean`, `standard deviation`, `draw 1` and so on. Sensors follow the nodes,
    as vertices with the field's values there, and the array `sensor` is 1 at them.

    Args:
        path: a name that ends in `.vtu`.
        mesh: where the values live.
        draws: the field's values, with the draws along the first axis.
        truth: values to write beside them.
        sensors: sensors on that mesh, or their locations.
        num_draws: how many single draws to write.

    Raises:
        ConstraintError: if a shape is not the mesh's, or the name has another suffix.

    Examples:
        >>> mesh = pde.Mesh.read(pde.VALLEY)
        >>> draws = np.random.default_rng(0).normal(size=(100, *mesh.shape))
        >>> diagnostics.write_field("log_k.vtu", mesh, draws)
    """
    if not isinstance(mesh, Mesh) or Path(path).suffix.lower() != ".vtu":
        raise ConstraintError(f"Expected a .vtu file and a Mesh, got {path} and {mesh}.")
    maps, points, cells = _maps(mesh, draws, truth, num_draws), mesh.points, [mesh.cells]
    if (sensors := _as_sensors(mesh, sensors)) is not None:
        corners, weights = mesh._stencils(places := np.array(sensors.locations), "sensor")
        read = (
            None if each is None else np.vecdot(np.asarray(each)[..., corners], weights)
            for each in (draws, truth)
        )
        at_sensors = _maps(places[:, 0], next(read), next(read), num_draws)
        maps = {title: np.r_[each, at_sensors[title]] for title, each in maps.items()}
        maps["sensor"] = np.repeat([0, 1], [len(points), len(places)])
        points, cells = np.vstack([points, places]), [*cells, np.argwhere(maps["sensor"])]
    files.write(path, points, cells, maps)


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
    _draw(row[0], "field", solver.input_grid, field, None, {})
    _draw(row[1], "solution", solver.output_grid, solver(field), sensors, {})
    total = np.abs(slopes).sum(axis=0)
    _draw(row[2], "sensitivity", solver.input_grid, total, sensors, {"cmap": "magma"})
    return figure


def share_map(
    domain: Grid | Mesh, shares: np.ndarray, locations: Any, sensors: Any, chosen: np.ndarray
) -> "Figure":
    """As a field if there is a candidate at each point of the domain, and else as dots."""
    sensors, is_line = _as_sensors(domain, sensors), isinstance(domain, Grid) and domain.ndim == 1
    points = _points(domain)
    places = points if locations is None else np.array(_as_sensors(domain, locations).locations)
    if len(places) != shares.size:
        raise ConstraintError(
            f"There are {shares.size:,} candidates for {len(places):,} places. Give `locations`, "
            "with one for each candidate."
        )
    shares, (width, height) = shares.ravel(), np.r_[np.ptp(points, axis=0), 0.5][:2]
    figure, (axes,) = panels(1, width=6, height=0.8 + 4.4 * np.clip(height / width, 0.3, 1.5))
    title = "share of the forecast's variance that a reading would remove"
    colours = {"cmap": "magma", "vmin": 0, "vmax": max(shares.max(), 0.01)}
    marks = np.column_stack([places, shares])[:, :2]
    if locations is None:
        _draw(axes, title, domain, shares.reshape(domain.shape), sensors, colours)
    else:
        if not is_line:
            _coloured(
                axes, domain, np.zeros(domain.shape), {"cmap": "Greys", "vmin": -1, "vmax": 9}
            )
            axes.set_aspect("equal")
        figure.colorbar(axes.scatter(*marks.T, c=shares, **colours), ax=axes, shrink=0.8)
        axes.set_title(title)
        _mark_sensors(axes, sensors)
    axes.title.set_size("medium")
    box = {"boxstyle": "circle,pad=0.15", "facecolor": "white"}
    for number, mark in enumerate(marks[chosen], 1):
        axes.text(*mark, number, size="small", ha="center", va="center", bbox=box)
    return figure


def _points(domain: Grid | Mesh) -> np.ndarray:
    if isinstance(domain, Mesh):
        return domain.points
    return np.column_stack([each.ravel() for each in domain.coordinates])


def _as_sensors(domain: Grid | Mesh, sensors: Any) -> Any:
    return sensors if isinstance(sensors, PointSensors | None) else PointSensors(domain, sensors)


def _maps(domain: Any, draws: Any, truth: Any, num_draws: int) -> dict[str, np.ndarray]:
    """By title. The single draws are far apart in the chain."""
    values = np.asarray(draws, float)
    if values.shape == domain.shape:
        raise ConstraintError(
            f"These values, of shape {values.shape}, are a single field. Give many draws along a "
            "first axis. One field can be shown beside them, as `truth`."
        )
    if values.shape[1:] != domain.shape or (truth is not None and np.shape(truth) != domain.shape):
        raise ConstraintError(
            f"Each draw, and the truth, must have the {type(domain).__name__.lower()}'s shape "
            f"{domain.shape}, but the draws have shape {values.shape}. Map coefficients to values "
            "with jax.vmap(field)."
        )
    as_matrix(values)
    chosen = np.linspace(-1, -len(values), min(as_count("num_draws", num_draws, 0), len(values)))
    maps = {} if truth is None else {"truth": np.asarray(truth, float)}
    maps |= {"mean": values.mean(axis=0), _SPREAD: values.std(axis=0)}
    return maps | {f"draw {n}": values[int(at)] for n, at in enumerate(chosen, 1)}


def _bands(
    grid: Grid, values: np.ndarray, maps: dict[str, np.ndarray], sensors: PointSensors | None
) -> "Figure":
    figure, (axes,) = panels(1, width=6)
    for share, tail in (("90%", 0.05), ("50%", 0.25)):
        band = np.quantile(values, [tail, 1 - tail], axis=0)
        axes.fill_between(grid.axis, *band, color="C0", alpha=0.1 + 2 * tail, lw=0, label=share)
    axes.plot(grid.axis, maps["mean"], color="C0", label="mean")
    for title in filter(lambda title: title.startswith("draw"), maps):
        axes.plot(grid.axis, maps[title], color="C0", lw=0.5)
    if "truth" in maps:
        axes.plot(grid.axis, maps["truth"], "k--", label="truth")
    _mark_sensors(axes, sensors)
    axes.set_xlabel("x")
    axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return figure


def _draw(
    axes: "Axes",
    title: str,
    domain: Grid | Mesh,
    values: Any,
    sensors: PointSensors | None,
    colours: dict[str, Any],
) -> None:
    if isinstance(domain, Grid) and domain.ndim == 1:
        axes.plot(domain.axis, values)
    else:
        axes.figure.colorbar(_coloured(axes, domain, values, colours), ax=axes, shrink=0.8)
        axes.set_aspect("equal")
    axes.set_title(title)
    _mark_sensors(axes, sensors)


def _coloured(axes: "Axes", domain: Grid | Mesh, values: Any, colours: dict[str, Any]) -> Any:
    if isinstance(domain, Grid):
        return axes.pcolormesh(*domain.coordinates, values, **colours)
    if domain.ndim == 2:
        x, y = domain.points.T
        return axes.tripcolor(x, y, values, triangles=domain.cells, shading="gouraud", **colours)
    x, y, z, corners, weights = _section(domain)
    axes.set_xlabel(f"at z = {z:g}")
    return axes.pcolormesh(x, y, np.vecdot(values[corners], weights).reshape(x.shape), **colours)


@lru_cache(1)  # for all the panels of a figure
def _section(mesh: Mesh) -> tuple[np.ndarray, np.ndarray, float, np.ndarray, np.ndarray]:
    """The coordinates of the pixels at half its height, and their stencils."""
    low, high = mesh.points.min(axis=0), mesh.points.max(axis=0)
    (x, y), z = np.meshgrid(*np.linspace(low, high, _PIXELS).T[:2]), (low[2] + high[2]) / 2
    places = np.column_stack([x.ravel(), y.ravel(), np.full(x.size, z)])
    return x, y, z, *simplices.located(mesh.points, mesh.cells, places)


def _mark_sensors(axes: "Axes", sensors: PointSensors | None) -> None:
    if sensors is None:
        return
    points = np.array(sensors.locations).T
    if len(points) == 1:
        foot = axes.get_xaxis_transform()
        axes.plot(*points, 0 * points[0] + 0.03, "k^", transform=foot, label="sensors")
    else:
        axes.scatter(points[0], points[1], s=18, color="cyan", edgecolors="black", linewidths=0.5)
