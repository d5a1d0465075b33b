"""The rod of `pde.Darcy1D` in NumPy, with every kind of derivative, as a user's solver would be."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_coarea import constraint
from numpyro_coarea.external import ExternalModel


@dataclass(frozen=True)
class Rod:
    num_modes: int = 8
    num_cells: int = 48
    locations: tuple[float, ...] = (0.25, 0.5, 0.75)

    def forward(self, theta: np.ndarray) -> np.ndarray:
        resistance, flux = self._flow(theta)
        return self._lengths @ (resistance * flux)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        resistance, flux = self._flow(theta)
        shares = self._lengths @ resistance / resistance.sum()
        return (shares[:, None] - self._lengths) * (resistance * flux) @ self._modes

    def vjp(self, theta: np.ndarray, w: np.ndarray) -> np.ndarray:
        return w @ self.jacobian(theta)

    def jvp(self, theta: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.jacobian(theta) @ v

    def wrapped(self, *kinds: str, **options: Any) -> ExternalModel:
        derivatives = {kind: getattr(self, kind) for kind in kinds}
        return ExternalModel(self.forward, len(self.locations), **derivatives, **options)

    def _flow(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        resistance = np.exp(-self._modes @ theta)
        source = np.arange(self.num_cells) / self.num_cells
        return resistance, resistance @ source / resistance.sum() - source

    @cached_property
    def _modes(self) -> np.ndarray:
        x, k = (np.arange(self.num_cells) + 0.5) / self.num_cells, np.arange(1, self.num_modes + 1)
        return 1.2 / k * np.cos(np.pi * np.outer(x, k))

    @cached_property
    def _lengths(self) -> np.ndarray:
        """How much of each cell lies to the left of each sensor."""
        cells = np.array(self.locations)[:, None] * self.num_cells - np.arange(self.num_cells)
        return np.clip(cells, 0, 1) / self.num_cells


def model(forward: Any, y: Any = None, num_modes: int = 8, noise: float | None = None) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([num_modes]).to_event(1))
    constraint("y", forward(theta), obs=y, noise=noise)
