"""Whether the rows have corners near the draws, which a chain can seldom turn."""

import numpy as np

from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

_PIECES, _HALVINGS = 16, 14


def kinked_rows(prepared: Prepared, latents: np.ndarray) -> np.ndarray:
    """Rows of the search's table whose slope jumps on a line through these latents.

    Where it changes most, the line is halved again and again. A smooth change then goes to zero.
    """
    centre = prepared.position_near(latents)
    direction = generic_direction(len(centre)).astype(centre.dtype)

    def slopes(t: float) -> np.ndarray:
        return prepared.all_rows.probe(centre + float(t) * direction, direction).slope

    with ignoring_solver_errors(), np.errstate(all="ignore"):
        marks = np.linspace(-2, 2, _PIECES + 1)
        values = np.array([slopes(t) for t in marks])
        sizes = np.abs(values[1:]) + np.abs(values[:-1])
        changes = np.nan_to_num(np.abs(np.diff(values, axis=0)) / sizes, posinf=0)
        for piece in np.argsort(-changes.max(axis=1))[:3]:
            row, ends = changes[piece].argmax(), list(marks[piece : piece + 2])
            at_ends = [values[piece], values[piece + 1]]
            for _ in range(_HALVINGS):
                middle = slopes(np.mean(ends))
                nearer = int(np.argmin([abs(each[row] - middle[row]) for each in at_ends]))
                ends[nearer], at_ends[nearer] = np.mean(ends), middle
            if (has_jumped := np.abs(np.subtract(*at_ends)) > 0.05 * sizes[piece]).any():
                return np.flatnonzero(has_jumped)
    return np.zeros(0, int)
