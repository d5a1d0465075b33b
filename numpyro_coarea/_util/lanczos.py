"""Functions of a symmetric operator, from its products with vectors alone."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import eigh_tridiagonal


def ritz_quadratures(
    times: Callable, probe: np.ndarray, max_steps: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever better nodes and weights, with which probeᵀ f(A) probe is weights @ f(nodes)."""
    basis = probe[None] / np.linalg.norm(probe)
    diagonal: list[float] = []
    beside: list[float] = []
    for _ in range(max_steps):
        vector = np.array(times(basis[-1]))
        diagonal.append(vector @ basis[-1])
        for _ in range(2):  # once leaves rounding errors that grow
            vector -= basis.T @ (basis @ vector)
        nodes, vectors = eigh_tridiagonal(diagonal, beside, check_finite=False)
        yield nodes, probe @ probe * vectors[0] ** 2
        length = float(np.linalg.norm(vector))
        if length <= 10 * np.finfo(probe.dtype).eps * np.abs(nodes).max():
            return
        basis = np.vstack([basis, vector / length])
        beside.append(length)
