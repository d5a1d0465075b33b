"""Readings whose noise is below the rounding of their rows, as people write to mean exact.

Lifted, they serve as well as hard rows. But if they repeat each other, rounding alone sets their
errors, and only as hard rows can they be found redundant.
"""

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.infer.checks.measurements import Measurements
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE, Surface

_NO_INSTRUMENT = 1e-11  # a relative error that none achieves


def exact_readings(measured: Measurements, start: Start) -> dict[str, np.ndarray]:
    """Marks by site, in its shape. There are none if the surface is sharp as it is."""
    table, surface = measured.evaluator.table, measured.evaluator.surface
    if table.is_slack.all():
        return {}
    eps, size = (
        np.finfo(start.position.dtype).eps,
        np.abs(start.position[: table.num_latents]).max(),
    )
    # A row may happen to be free of rounding at the start.
    rounding = np.fmax(surface.rounding, eps * size * measured.reading().row_sizes)
    blur = measured.evaluator.with_surface(rounding=rounding).probe(start.position).resolution
    if np.isfinite(start.potential) and blur < COARSEST_TOLERANCE / 10:
        return {}
    noise, nearby = (
        np.asarray(quick_jit(Surface.plain_potential)(surface, start.position + move)[1])
        for move in (0, 0.1)
    )
    is_exact = noise < max(4, _NO_INSTRUMENT / eps) * rounding[table.num_hard :]
    is_exact &= noise == nearby
    marks = table.by_site(np.pad(is_exact & ~table.is_slack, (table.num_hard, 0)))
    sites = (site for site in table.own.lifted if marks[site.name].any())
    return {site.name: marks[site.name].reshape(site.shape) for site in sites}
