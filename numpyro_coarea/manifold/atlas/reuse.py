"""What the charts of a like posterior can spare the fit of this one.

Jumps are exact through any charts, so a poor precedent costs only speed. Each part of it is tested
against the new model before it is kept. All is NumPy, in the scaled coordinates of one surface.
"""

from typing import NamedTuple

import jax
import numpy as np

from numpyro_coarea.manifold.atlas import charts, pilots
from numpyro_coarea.manifold.atlas.charts import Atlas, AtMode, Chart
from numpyro_coarea.manifold.atlas.stacking import as_atlas, as_charts
from numpyro_coarea.manifold.laplace.curvature import Products, Stretch
from numpyro_coarea.manifold.laplace.derivatives import Derivatives, Plane
from numpyro_coarea.manifold.laplace.hyperparameters import Mode

_SAME_PLACE = 0.1  # in the prior's standard deviations
_FLATTEST = 0.05  # of a precision, beside the prior's


class Precedent(NamedTuple):
    """An earlier atlas, and what its run's jumps showed of it. That is NaN if there were few."""

    atlas: Atlas
    inefficiency: float = np.nan
    unsolved: float = np.nan  # the share of proposals
    solves: float = np.nan  # for a proposal

    @property
    def only_chart(self) -> Chart | None:
        """In the latents' own units, if derivatives made it and no proposals have reshaped it."""
        atlas = self.atlas
        if atlas.at_mode is None or np.isfinite(atlas.log_share).sum() > 1:
            return None
        return jax.tree.map(lambda leaf: leaf[0].astype(float), atlas)


def hyperparameters_of(earlier: Chart) -> list[int]:
    return np.flatnonzero(_at_mode(earlier).spread == 0).tolist()


def slope_if_same(earlier: Chart, derivatives: Derivatives, plane: Plane) -> np.ndarray | None:
    """That of ½ log det G, if there are as many rows and the mode has not moved."""
    if earlier.normals.shape != plane.normals.shape:
        return None
    at, units = _at_mode(earlier), charts.units(derivatives.surface)
    gaps = (at.position / units - plane.at.position) / np.where(plane.spread > 0, plane.spread, 1)
    return at.slope * units if np.linalg.norm(gaps) < _SAME_PLACE else None


def slope_from(earlier: Chart, plane: Plane, num_latents: int) -> np.ndarray:
    """Along this plane, in units of the spread."""
    at = _at_mode(earlier)
    return plane.tangent(_on(plane, (at.slope * at.spread)[:num_latents]))


def stretch_from(earlier: Chart, plane: Plane, num_latents: int) -> Stretch:
    """Its curvature, restricted to this plane."""
    spread = _at_mode(earlier).spread
    axes = earlier.axes[earlier.num_hyperparameters :] / np.where(spread > 0, spread, np.inf)
    widths = np.linalg.norm(axes, axis=1)
    directions = plane.tangent(_on(plane, axes[:, :num_latents] / widths[:, None]))
    basis, lengths, turn = np.linalg.svd(directions.T, full_matrices=False)
    is_kept = lengths > 1e-3  # the rest lie along new normals
    inside = (lengths[:, None] * turn)[is_kept]
    values, vectors = np.linalg.eigh(inside * (widths**-2 - 1) @ inside.T)
    return Stretch((basis[:, is_kept] @ vectors).T, np.maximum(1 + values, _FLATTEST) ** -0.5)


def misfit(stretch: Stretch, plane: Plane, products: Products) -> float:
    """The variance that the log weights would gain from this curvature's errors, by one probe."""
    probe = plane.tangent(np.random.default_rng(1).normal(size=len(plane.spread)))
    length, (directions, widths) = np.linalg.norm(probe), stretch
    expected = probe + (widths**-2 - 1) * (directions @ probe) @ directions
    error = plane.tangent(products(probe / length).sum(axis=0) * length - expected)
    return float(np.nan_to_num(error @ error / 2, nan=np.inf))


def tilted_like(chart: Chart, earlier: Chart) -> Chart:
    """Laplace's marginal of the hyperparameters errs much as it did, so it is corrected as then."""
    fixed, count = hyperparameters_of(earlier), chart.num_hyperparameters
    old, new = _at_mode(earlier).root, _at_mode(chart).root
    # Eigenvectors may swap between the two fits, which a symmetric root does not notice.
    turn = np.linalg.solve(_symmetric(old), _symmetric(new)) @ np.linalg.inv(new)
    shift = (earlier.centre - _at_mode(earlier).position)[fixed] @ turn
    return pilots.with_hyperparameters(chart, shift, earlier.axes[:count, fixed] @ turn)


def moved_across(atlas: Atlas, derivatives: Derivatives, mode: Mode) -> Atlas | None:
    """Each chart, shifted along its normals to these data. None unless they hold the mode."""
    surface, units = derivatives.surface, charts.units(derivatives.surface)
    if atlas.normals.shape[1:] != (surface.num_rows, len(units)):
        return None
    known, moved = as_charts(atlas, units), []
    scaled = as_atlas(known, len(known), np.ones(len(units)))
    for index, chart in enumerate(known):
        guess = charts.placed(scaled, index, np.zeros(scaled.num_drawn))
        miss = np.nan_to_num(derivatives.values(guess.position)[1], posinf=0, neginf=0)
        moved.append(chart._replace(centre=chart.centre - miss @ guess.inverse @ chart.normals))
    atlas = as_atlas(moved, len(atlas.depth), units)
    return atlas if charts.covers(atlas, mode.position[None] * units).all() else None


def _at_mode(chart: Chart) -> AtMode:
    assert chart.at_mode is not None
    return chart.at_mode


def _on(plane: Plane, vectors: np.ndarray) -> np.ndarray:
    """From the latents alone, since the lifted errors may be others."""
    padding = [(0, 0)] * (vectors.ndim - 1) + [(0, len(plane.spread) - vectors.shape[-1])]
    return np.pad(vectors, padding)


def _symmetric(root: np.ndarray) -> np.ndarray:
    _, values, vectors = np.linalg.svd(root)
    return vectors.T * values @ vectors
