"""How far the draws of a field are from a reference posterior."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numpyro_coarea._util.batching import BATCH
from numpyro_coarea.diagnostics.plots import panels
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.variables.fields import values_of
from numpyro_coarea.pde import GaussianField

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FieldMoments(NamedTuple):
    """A field's mean and standard deviation at each point of its grid.

    Attributes:
        mean: of the grid's shape.
        sd: likewise.

    Examples:
        >>> field = pde.Darcy1D().field
        >>> mean, sd = flows.field_moments(field, np.random.default_rng(0).normal(size=(100, 8)))
        >>> mean.shape == sd.shape
        True
    """

    mean: Any
    sd: Any


def field_moments(field: GaussianField, coefficients: ArrayLike) -> FieldMoments:
    """The mean and standard deviation of a field, whose values are never all held at once.

    Args:
        field: the `GaussianField` that the coefficients belong to.
        coefficients: draws of them, with a row for each.

    Returns:
        The `FieldMoments`.

    Raises:
        ConstraintError: if the draws do not have the field's number of modes.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(8, ndim=2), num_modes=9)
        >>> draws = 1 + np.random.default_rng(0).normal(size=(500, 9))
        >>> flows.field_moments(field, draws).sd.shape
        (9, 9)
    """
    draws = _read(field, coefficients, minimum=2)
    centre, squares = draws.mean(axis=0), np.zeros(field.grid.shape)
    # With few modes, a triangular factor has the same sums of squares in far fewer rows.
    rows: Any = draws - centre
    rows = np.linalg.qr(rows, mode="r") if field.num_modes <= BATCH else rows
    for start in range(0, len(rows), BATCH):
        squares += np.sum(values_of(field, rows[start : start + BATCH]) ** 2, axis=0)
    return FieldMoments(np.asarray(field(centre)), np.sqrt(squares / (len(draws) - 1)))


def field_errors(moments: FieldMoments, reference: FieldMoments) -> FieldMoments:
    """The L² error of each moment, over the L² norm of the reference's.

    Args:
        moments: from `field_moments`.
        reference: likewise.

    Returns:
        `FieldMoments` with one relative error in each place.

    Raises:
        ConstraintError: if their grids differ.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(8, ndim=2), num_modes=9)
        >>> draws = 1 + np.random.default_rng(0).normal(size=(500, 9))
        >>> ours, theirs = flows.field_moments(field, 2 * draws), flows.field_moments(field, draws)
        >>> round(float(flows.field_errors(ours, theirs).sd), 2)
        1.0
    """
    if len({np.shape(each) for each in (*moments, *reference)}) > 1:
        raise ConstraintError(
            f"The moments have shape {np.shape(moments[0])} and the reference's "
            f"{np.shape(reference[0])}. Take both on one grid, with `field.on`."
        )
    pairs = zip(moments, reference, strict=True)
    return FieldMoments(*(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs))


def energy_spectrum(field: GaussianField, coefficients: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Each whole wavenumber k, and the mean square of the modes whose |k| rounds to it.

    The modes are the field's own, since an FFT would smear a field that is not periodic.

    Args:
        field: the `GaussianField` that the coefficients belong to.
        coefficients: draws of them, with a row for each.

    Returns:
        The wavenumbers, and the energy at each.

    Raises:
        ConstraintError: if the draws do not have the field's number of modes.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(8, ndim=2), num_modes=9)
        >>> draws = 1 + np.random.default_rng(0).normal(size=(500, 9))
        >>> wavenumbers, energy = flows.energy_spectrum(field, draws)
        >>> bool(energy[0] > energy[-1])
        True
    """
    energies = np.mean(_read(field, coefficients) ** 2, axis=0) * field.amplitudes**2
    lengths = np.rint(np.linalg.norm(field.wavenumbers, axis=1)).astype(int)
    shells, members = np.unique(lengths, return_inverse=True)
    return shells, np.bincount(members, energies) / np.bincount(members)


def plot_spectra(field: GaussianField, methods: Mapping[str, ArrayLike], axes: Any = None) -> Any:
    """The `energy_spectrum` of each method's coefficients. The first is drawn as the reference.

    Args:
        field: the `GaussianField` that the coefficients belong to.
        methods: draws of the coefficients, by label.
        axes: matplotlib axes to draw on. By default a new figure's.

    Returns:
        The figure.

    Raises:
        ConstraintError: if the draws do not have the field's number of modes.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(8, ndim=2), num_modes=9)
        >>> draws = 1 + np.random.default_rng(0).normal(size=(500, 9))
        >>> figure = flows.plot_spectra(field, {"exact": draws, "narrow": draws / 2})
    """
    axes = panels(1, width=5)[1][0] if axes is None else axes
    for index, (label, coefficients) in enumerate(methods.items()):
        shells, energies = energy_spectrum(field, coefficients)
        style = {"color": "0.8", "linewidth": 5} if index == 0 else {}
        axes.loglog(shells[shells > 0], energies[shells > 0], label=label, **style)
    axes.set(xlabel="wavenumber", ylabel="energy")
    axes.legend()
    return axes.figure


def plot_errors(
    field: GaussianField, truth: ArrayLike, moments: FieldMoments, reference: FieldMoments
) -> "Figure":
    """The field of the coefficients `truth`, then each moment beside the reference's.

    Args:
        field: the `GaussianField` that the coefficients belong to.
        truth: the true coefficients.
        moments: from `field_moments`.
        reference: likewise.

    Returns:
        A new matplotlib figure.

    Examples:
        >>> field = pde.GaussianField(pde.Grid(8, ndim=2), num_modes=9)
        >>> draws = 1 + np.random.default_rng(0).normal(size=(500, 9))
        >>> ours, theirs = (flows.field_moments(field, part) for part in np.split(draws, 2))
        >>> figure = flows.plot_errors(field, draws[0], ours, theirs)
    """
    import matplotlib.pyplot as plt

    errors, grid = field_errors(moments, reference), field.grid
    figure, rows = plt.subplots(2, 4, figsize=(12, 5), layout="constrained")
    rows[1, 0].remove()

    def draw(axes: Any, title: str, values: Any, **colours: Any) -> None:
        if grid.ndim == 1:
            axes.plot(grid.axis, values)
        else:
            figure.colorbar(axes.pcolormesh(*grid.coordinates, values, **colours), ax=axes)
            axes.set(aspect="equal", xticks=[], yticks=[])
        axes.set_title(title)

    draw(rows[0, 0], "truth", field(truth))
    for row, name, ours, theirs, error in zip(
        rows, ("mean", "standard deviation"), moments, reference, errors, strict=True
    ):
        shared, limit = {"vmin": theirs.min(), "vmax": theirs.max()}, np.abs(ours - theirs).max()
        draw(row[1], name, ours, **shared)
        draw(row[2], "reference", theirs, **shared)
        draw(row[3], f"error: {error:.1%}", ours - theirs, cmap="RdBu_r", vmin=-limit, vmax=limit)
    return figure


def _read(field: GaussianField, coefficients: ArrayLike, minimum: int = 1) -> np.ndarray:
    draws = np.asarray(coefficients, float)
    if draws.ndim != 2 or draws.shape[1] != field.num_modes or len(draws) < minimum:
        raise ConstraintError(
            f"Expected {minimum} or more rows of {field.num_modes} coefficients, but got shape "
            f"{draws.shape}. Pass the field's site from `sample`, called without `resolution`."
        )
    return draws
