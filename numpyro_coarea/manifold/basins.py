"""The mass of a basin of the potential, by Laplace's method along the surface.

Peak density is no guide to it: a scale that shrinks raises the peak of every latent under it, and
takes away as much volume.
"""

import numpy as np

from numpyro_coarea._util.lanczos import ritz_quadratures
from numpyro_coarea.manifold.descent import Visit, visit
from numpyro_coarea.manifold.surface import Surface

_MAX_EXACT = 64  # dimensions, past which random probes estimate the Hessian's determinant
_NUM_PROBES, _LANCZOS_STEPS = 4, 12
_SPACING = 1e-2  # of the differences; a finer one would take a kink for a needle
_FLATTEST = 0.1  # a direction of less curvature ends somewhere too


def log_masses(surface: Surface, bottom: Visit) -> np.ndarray:
    """Estimates, up to a constant. Every basin gets the same probes, so their errors cancel."""
    rng, dtype = np.random.default_rng(0), bottom.position.dtype

    def times_hessian(vector: np.ndarray) -> np.ndarray:
        moved = visit(surface, bottom.position + _SPACING * vector)
        change = np.nan_to_num(moved.slope - bottom.slope, posinf=0, neginf=0)
        return bottom.tangents(change[None] / _SPACING)[0]

    def log_curvature(values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(np.abs(values), _FLATTEST))

    if surface.dimension <= _MAX_EXACT:
        spanning = rng.normal(size=(surface.dimension, len(bottom.position))).astype(dtype)
        basis = np.linalg.qr(bottom.tangents(spanning).T)[0].T
        hessian = np.reshape([basis @ times_hessian(each) for each in basis], (len(basis),) * 2)
        log_dets = [log_curvature(np.linalg.eigvalsh(hessian + hessian.T) / 2).sum()] * _NUM_PROBES
    else:
        signs, log_dets = rng.choice([-1, 1], (_NUM_PROBES, len(bottom.position))).astype(dtype), []
        for probe in bottom.tangents(signs):
            *_, (nodes, weights) = ritz_quadratures(times_hessian, probe, _LANCZOS_STEPS)
            log_dets.append(weights @ log_curvature(nodes))
    return -float(bottom.potential) - np.array(log_dets) / 2
