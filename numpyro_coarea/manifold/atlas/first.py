"""A basin's first chart, from derivatives at its mode and with no trial proposals.

All is NumPy, in the scaled coordinates of one surface.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from numpyro_coarea._util.journal import recalled
from numpyro_coarea.manifold.atlas import reuse
from numpyro_coarea.manifold.atlas.charts import AtMode, Chart, Drift, placed, quadratics, units
from numpyro_coarea.manifold.atlas.stacking import as_atlas
from numpyro_coarea.manifold.laplace import curvature, hyperparameters
from numpyro_coarea.manifold.laplace.curvature import Stretch
from numpyro_coarea.manifold.laplace.derivatives import Derivatives, Plane
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.laplace.modes import Rest

_FIRST_DEPTH = 0.3
_LONGEST_STEP = 2.0  # from the mode, along each axis and along all the rest
NUM_GUESSES = 12
# Variances of the log weights: what an earlier curvature may add and be kept, and what it or the
# earlier slope may add while the posterior still counts as alike.
_KEPT_MISFIT, _ALIKE_MISFIT, _ALIKE_SLOPE = 0.1, 0.5, 0.1


class Shape(NamedTuple):
    """All that is measured for one chart."""

    plane: Plane
    slope: np.ndarray  # of ½ log det G
    stretch: Stretch
    is_familiar: bool = False  # whether it is much as an earlier chart found it


def shape_at(
    derivatives: Derivatives, position: np.ndarray, most: int, earlier: Chart | None = None
) -> Shape:
    """It takes a solve and an adjoint for each row, and up to `most` more."""
    plane = derivatives.plane(position)
    if not (plane.at.is_finite and np.isfinite(plane.half_log_det)):
        raise np.linalg.LinAlgError("the Jacobian is singular at a mode")
    products = curvature.products_at(derivatives, plane)

    def measured() -> Stretch:
        measure = partial(curvature.stretch_of, plane, products, most)
        return Stretch(*recalled("stretch", derivatives.surface, (position, most), measure))

    if earlier is None:
        stretch = measured()
        return Shape(plane, curvature.coarea_slope(derivatives, plane), stretch)
    size = derivatives.surface.num_latents
    stretch = reuse.stretch_from(earlier, plane, size)
    misfit = reuse.misfit(stretch, plane, products)
    # An old slope would cost a long run more than a new one costs set-up.
    if (slope := reuse.slope_if_same(earlier, derivatives, plane)) is None:
        slope = curvature.coarea_slope(derivatives, plane)
    old = reuse.slope_from(earlier, plane, size)
    change = plane.tangent(slope * plane.spread) - old
    is_familiar = misfit < _ALIKE_MISFIT and change @ change < _ALIKE_SLOPE + old @ old / 4
    # Hyperparameters take proposals to where a curvature's errors count for more than at the mode.
    is_kept = misfit < _KEPT_MISFIT and not len(derivatives.fixed)
    return Shape(plane, slope, stretch if is_kept else measured(), is_familiar)


def chart_of(shape: Shape, rank: int, tolerance: float) -> Chart:
    """With `rank` axes, and none yet for the hyperparameters."""
    plane, here = shape.plane, shape.plane.at
    is_whole, spread = rank == plane.dimension, plane.spread
    directions, widths = shape.stretch.leading(rank, plane)
    slope = plane.tangent((here.gradient + shape.slope) * spread)
    inside = directions @ slope
    rest = slope - inside @ directions
    rest /= max(1, float(np.linalg.norm(rest)) / _LONGEST_STEP)
    step = np.clip(widths * inside, -_LONGEST_STEP, _LONGEST_STEP) * widths @ directions + rest
    inverse = np.divide(1, spread, np.zeros_like(spread), where=spread > 0)
    normals = plane.normals * spread
    return Chart(
        centre=here.position - spread * (step + plane.correction(here.residual)),
        axes=widths[:, None] * directions * spread,
        normals=normals,
        reader=np.vstack([directions / widths[:, None], plane.normals]) * inverse,
        duals=plane.inverse.T @ normals,
        bend=np.zeros((quadratics(widths).size if is_whole else 1, len(normals))),
        depth=_FIRST_DEPTH,
        tolerance=tolerance,
        log_volume=np.log(widths).sum() + np.log(spread[spread > 0]).sum(),
        log_share=0.0,
        spread=None if is_whole else spread,
    )


def first_charts(
    derivatives: Derivatives,
    modes: list[Mode],
    most: int,
    guesses: tuple[np.random.Generator, int] | None = None,
    earlier: Chart | None = None,
) -> tuple[list[Chart], list[Shape]]:
    """One for each mode that no earlier one's chart holds. They have the same rank.

    `guesses` are the draws that tell how the surface bends away, and their number. By default a
    plain chart does without, since proposals will refit it.
    """
    surface, fixed = derivatives.surface, modes[0].fixed
    derivatives, kept = replace(derivatives, fixed=fixed), []
    shapes: list[Shape] = []
    if earlier and (len(modes) > 1 or reuse.hyperparameters_of(earlier) != fixed.tolist()):
        earlier = None

    def flat(shape: Shape, rank: int | None = None) -> Chart:
        rank = rank or shape.stretch.num_needed(shape.plane)
        return chart_of(shape, rank, shape.plane.tolerance(surface.rounding))

    for mode in modes:
        if len(fixed) or not any(holds(flat(each), mode.position) for each in shapes):
            shapes.append(shape_at(derivatives, mode.position.astype(float), most, earlier))
            kept.append(mode)
    rank = max(each.stretch.num_needed(each.plane) for each in shapes)
    charts = []
    for mode, shape in zip(kept, shapes, strict=True):
        chart, plane = flat(shape, rank), shape.plane
        if len(fixed) or not chart.is_plain:
            own = units(surface)
            measures = plane.at.position * own, plane.spread * own, shape.slope / own
            chart = chart._replace(at_mode=AtMode(*measures, mode.root))
        if len(fixed):
            chart = _with_drift(derivatives, chart, plane, mode.root / surface.scale[fixed])
            if earlier and shape.is_familiar:
                chart = reuse.tilted_like(chart, earlier)
        if guesses or not chart.is_plain:
            drawn = guesses or (np.random.default_rng(0), NUM_GUESSES)
            chart = _with_mean_depth(derivatives, chart, *drawn)
        charts.append(chart)
    return charts, shapes


def holds(chart: Chart, position: np.ndarray) -> bool:
    """Whether a position is as good as the chart's centre, as a second descent to it would be."""
    z, v = np.split(chart.reader @ (position - chart.centre), [len(chart.axes)])
    along = position - chart.centre - v @ chart.normals
    rest = 0 if chart.spread is None else (along - z @ chart.axes) / chart.spread
    size = len(position) - len(v) if chart.spread is None else len(v)
    is_near = z @ z + np.sum(rest**2) < 1 + size / 10
    return bool(is_near and np.linalg.norm(v) < 1e-3 + np.linalg.norm(along) / 5)


def _with_mean_depth(
    derivatives: Derivatives, chart: Chart, rng: np.random.Generator, count: int
) -> Chart:
    """The surface bends away from the plane, so a solve should begin where most of them end."""

    def depths() -> np.ndarray:
        atlas = as_atlas([chart], 1, np.ones(len(chart.centre)))
        found = []
        for z in rng.normal(size=(count, atlas.num_drawn)):
            guess = placed(atlas, 0, z)
            found.append(-derivatives.values(guess.position)[1] @ guess.inverse)
        return np.array(found)

    found = recalled("depths", derivatives.surface, chart.centre, depths)
    found = found[np.isfinite(found).all(axis=1)]
    if not found.size:
        return chart
    depth = _FIRST_DEPTH + 1.5 * np.linalg.norm(found, axis=1).max()
    return chart._replace(bend=found.mean(axis=0, keepdims=True), depth=depth)


def _with_drift(derivatives: Derivatives, chart: Chart, plane: Plane, root: np.ndarray) -> Chart:
    """The modes about this one tell how the chart must follow the hyperparameters."""
    fixed, is_free = derivatives.fixed, plane.spread > 0
    centre = Rest(plane.at.position - plane.spread * plane.correction(plane.at.residual), 0, plane)

    def fitted() -> Drift:
        for shrinking in (1, 0.5, 0.25):
            offsets, rests = hyperparameters.around(derivatives, centre, shrinking * root)
            if rests:
                break
        else:
            raise np.linalg.LinAlgError("the mode is lost when the hyperparameters move")
        ones = np.ones(len(is_free))
        growths = [np.divide(e.plane.spread, plane.spread, ones * 1, where=is_free) for e in rests]
        slopes = [(chart.normals * g) @ e.plane.at.jacobian.T for g, e in zip(growths, rests)]  # noqa: B905
        shifts = [(each.position - centre.position) * is_free for each in rests]
        solver = np.linalg.pinv(quadratics(shrinking * offsets))
        values = shifts, np.log(growths), np.linalg.inv(slopes)
        return Drift(*(np.tensordot(solver, np.array(each), 1) for each in values))

    drift = Drift(*recalled("drift", derivatives.surface, (centre.position, root), fitted))
    axes, reader = np.zeros((2, len(fixed), len(is_free)))
    axes[:, fixed], reader[:, fixed] = root, np.linalg.inv(root).T
    return chart._replace(
        axes=np.vstack([axes, chart.axes]),
        reader=np.vstack([reader, chart.reader]),
        bend=chart.bend[:1],
        log_volume=chart.log_volume + np.linalg.slogdet(root)[1],
        drift=drift,
    )
