"""The problems with their data, their exact posteriors and the paper's bands."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numpyro_coarea import problems
from numpyro_coarea.diagnostics import Summary

_FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"


class Instance(NamedTuple):
    name: str
    model: problems.InverseProblem
    y: np.ndarray
    band: float
    reference: Summary


def quadric() -> Instance:
    return _load("quadric", problems.quadric(), band=0.01)


def darcy1d(num_modes: int = 8, index: int = 0) -> Instance:
    return _load(f"darcy1d_d{num_modes}_{index}", problems.darcy1d(num_modes), band=0.003)


def burgers1d(num_modes: int) -> Instance:
    return _load(f"burgers1d_d{num_modes}_0", problems.burgers1d(num_modes), band=0.02)


def darcy2d() -> Instance:
    return _load("darcy2d_d64_0", problems.darcy2d(), band=0.02)


def curve() -> Instance:
    """With y = 0, θ₁ has the density φ(θ₁)·φ(sin 2θ₁), which a grid resolves."""
    first = np.linspace(-6, 6, 100_001)
    mass = np.cumsum(np.exp(-(first**2 + np.sin(2 * first) ** 2) / 2))
    first = np.interp((np.arange(100_000) + 0.5) / 100_000, mass / mass[-1], first)
    reference = Summary.of(np.column_stack([first, np.sin(2 * first)]), np.inf)
    return Instance("curve", problems.curve(), np.zeros(1), 0.01, reference)


def _load(name: str, model: problems.InverseProblem, band: float) -> Instance:
    saved = json.loads((_FIXTURES / f"{name}.json").read_text())
    fields = "mean", "covariance", "quantiles", "effective_draws"
    reference = Summary(*(saved[field] for field in fields))
    return Instance(name, model, np.array(saved["observed"]), band, reference)
