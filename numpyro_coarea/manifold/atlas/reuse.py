"""What the charts of a like posterior can spare the fit of this one.

Jumps are exact through any charts, so a poor precedent costs only speed. Each part of it is tested
against the new model before it is kept. All is NumPy, in the scaled coordinates of one surface.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from numpyro_coarea.manifold.atlas import charts, pilots
from numpyro_coarea.manifold.atlas.charts import Atlas, Chart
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
    def low_rank_chart(self) -> Chart | None:
        """In the latents' own units, if it is the only one and is still as derivatives gave it."""
        atlas = self.atlas
        if atlas.at_mode is None or atlas.is_refitted or np.isfinite(atlas.log_share).sum() > 1:
            return None
        return jax.tree.map(lambda leaf: leaf[0].astype(float), atlas)


def is_same_mode(earlier: Chart, derivatives: Derivatives, plane: Plane) -> bool:
    assert earlier.at_mode is not None
    if earlier.normals.shape != plane.normals.shape:
        return False
    gaps = earlier.at_mode.position / charts.units(derivatives.surface) - plane.at.position
    return bool(np.linalg.norm(gaps / np.where(plane.spread > 0, plane.spread, 1)) < _SAME_PLACE)


def slope_from(earlier: Chart, plane: Plane, num_latents: int) -> np.ndarray:
    """Of ½ log det G, in units of the spread."""
    assert earlier.at_mode is not None
    return _on(plane, earlier.at_mode.slope[:num_latents])


def stretch_from(earlier: Chart, plane: Plane, num_latents: int) -> Stretch:
    """Its curvature, restricted to this plane."""
    axes = earlier.axes[earlier.num_hyperparameters :]
    axes = axes / np.where(earlier.spread > 0, earlier.spread, np.inf)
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
    assert earlier.at_mode is not None
    assert chart.at_mode is not None
    fixed, count = np.flatnonzero(earlier.spread == 0), chart.num_hyperparameters
    old, new = earlier.at_mode.root, chart.at_mode.root
    # Eigenvectors may swap between the two fits, which a symmetric root does not notice.
    turn = np.linalg.solve(_symmetric(old), _symmetric(new)) @ np.linalg.inv(new)
    shift = (earlier.centre - earlier.at_mode.position)[fixed] @ turn
    return pilots.with_hyperparameters(chart, shift, earlier.axes[:count, fixed] @ turn)


def moved_across(atlas: Atlas, derivatives: Derivatives, modes: list[Mode]) -> Atlas | None:
    """Each chart, shifted along its normals to these data. None unless they hold all the modes."""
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
    positions = np.array([*map(itemgetter(0), modes)]) * units
    return atlas if charts.covers(atlas, positions).all() else None


def _on(plane: Plane, vectors: np.ndarray) -> np.ndarray:
    """From the latents alone, since the lifted errors may be others."""
    padding = [(0, 0)] * (vectors.ndim - 1) + [(0, len(plane.spread) - vectors.shape[-1])]
    return np.pad(vectors, padding)


def _symmetric(root: np.ndarray) -> np.ndarray:
    _, values, vectors = np.linalg.svd(root)
    return vectors.T * values @ vectors
