"""Readings whose noise is below the rounding of their rows, as people write to mean exact.

Lifted, they serve as well as hard rows. But if they repeat each other, rounding alone sets their
errors, and only as hard rows can they be found redundant.
"""

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.infer.checks.measurements import Measurements
from numpyro_coarea.manifold.probes import Line, generic_direction, rounding_error
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE, Surface

_PRECISE = 1e-4  # of a row's slope: only such a reading is all but an equation
_NO_INSTRUMENT = 2e-13  # of a row's terms


def exact_readings(measured: Measurements, line: Line) -> dict[str, np.ndarray]:
    """Marks by site, in its shape. There are none if the surface is sharp as it is."""
    evaluator, position = measured.evaluator, measured.position
    table, surface, eps = evaluator.table, evaluator.surface, np.finfo(position.dtype).eps
    if table.is_slack.all():
        return {}

    def noise_at(position: np.ndarray) -> np.ndarray:
        noise = np.asarray(quick_jit(Surface.plain_potential)(surface, position)[1])
        return np.append(np.full(table.num_hard, np.inf), np.where(table.is_slack, np.inf, noise))

    if not (is_exact := (noise := noise_at(position)) < _PRECISE * line.reading.row_sizes).any():
        return {}
    # A row may happen to be free of rounding on the line, so its terms count too.
    latents = position * (np.arange(len(position)) < table.num_latents)
    moves = (latents * generic_direction(len(position), seed) for seed in range(2))
    terms = [np.abs(evaluator.probe(position, each.astype(position.dtype)).slope) for each in moves]
    rounding = np.fmax(rounding_error(line.residuals, line.reading.slope), eps * np.fmax(*terms))
    is_exact &= noise < max(4, _NO_INSTRUMENT / eps) * rounding
    is_exact &= noise == noise_at(position + 0.1)
    if not is_exact.any():
        return {}
    sharp, blurred = (
        evaluator.with_surface(rounding=each.astype(position.dtype)).probe(latents).resolution
        for each in (0 * rounding, rounding * is_exact)
    )
    if blurred < np.maximum(COARSEST_TOLERANCE / 10, 2 * sharp):
        return {}
    marks = table.by_site(is_exact)
    sites = (site for site in table.own.lifted if marks[site.name].any())
    return {site.name: marks[site.name].reshape(site.shape) for site in sites}
