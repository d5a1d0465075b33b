"""Charts of low rank, seen as charts of full rank in the span of their axes and normals.

The surface bends there, and the prior alone draws all other directions. All is NumPy, in the scaled
coordinates of one surface.
"""

from typing import NamedTuple

import numpy as np

from numpyro_coarea.manifold.atlas.charts import Chart, quadratics
from numpyro_coarea.manifold.atlas.pilots import Sample
from numpyro_coarea.manifold.laplace.derivatives import Derivatives, Plane

_NUM_JACOBIANS, _MOST_ADDED, _LEAST_LEANING = 12, 8, 0.1


class Subspace(NamedTuple):
    origin: np.ndarray
    spread: np.ndarray
    basis: np.ndarray  # orthonormal rows, in units of the spread

    @classmethod
    def of(cls, chart: Chart) -> "Subspace":
        """The charts that are fitted from this one all share it."""
        span = np.vstack([chart.axes, chart.normals]) / chart.spread
        return cls(chart.centre, chart.spread, np.linalg.qr(span.T)[0].T)

    def chart_within(self, chart: Chart) -> Chart:
        inwards = (self.basis / self.spread).T
        return chart._replace(
            centre=(chart.centre - self.origin) @ inwards,
            **{name: getattr(chart, name) @ inwards for name in ("axes", "normals", "duals")},
            reader=chart.reader @ (self.basis * self.spread).T,
            log_volume=chart.log_volume - np.log(self.spread).sum(),
            spread=None,
        )

    def chart_outside(self, chart: Chart) -> Chart:
        outwards = self.basis * self.spread
        return chart._replace(
            centre=self.origin + chart.centre @ outwards,
            **{name: getattr(chart, name) @ outwards for name in ("axes", "normals", "duals")},
            reader=chart.reader @ (self.basis / self.spread),
            log_volume=chart.log_volume + np.log(self.spread).sum(),
            spread=self.spread,
        )

    def sample_within(self, sample: Sample) -> Sample:
        is_solved = np.isfinite(sample.log_weights)
        slopes = _dual(sample.duals[is_solved].astype(float)) @ (self.basis * self.spread).T
        duals = np.zeros((len(is_solved), *slopes.shape[1:]))
        duals[is_solved] = _dual(slopes)
        positions = (sample.positions - self.origin) @ (self.basis / self.spread).T
        return sample._replace(positions=positions, duals=duals)


def ready_to_refit(chart: Chart, derivatives: Derivatives, pilot: Sample | None) -> Chart:
    """The same proposals, with axes towards which the normals lean, and room for a bend.

    The Hessian at the mode shows a bend only as far as the prior pulls against the surface.
    """
    assert pilot is not None
    span, leanings = Subspace.of(chart), [np.zeros_like(chart.normals)]
    for position in pilot.positions[np.isfinite(pilot.log_weights)][:_NUM_JACOBIANS]:
        normals = Plane.of(derivatives.at(position), span.spread).normals
        leanings.append(normals - normals @ span.basis.T @ span.basis)
    _, sines, directions = np.linalg.svd(np.vstack(leanings), full_matrices=False)
    added, rank = directions[sines > _LEAST_LEANING][:_MOST_ADDED], len(chart.axes)
    size = quadratics(np.zeros(rank + len(added))).size
    return chart._replace(
        axes=np.vstack([chart.axes, added * span.spread]),
        reader=np.insert(chart.reader, rank, added / span.spread, axis=0),
        bend=np.pad(chart.bend, ((0, size - len(chart.bend)), (0, 0))),
        at_mode=None,
    )


def _dual(rows: np.ndarray) -> np.ndarray:
    """From each Jacobian to its duals, or back."""
    return np.swapaxes(np.linalg.pinv(rows), 1, 2)
