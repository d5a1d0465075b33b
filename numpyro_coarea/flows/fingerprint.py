"""What a model said at one point, by which a loaded flow recognises it."""

from dataclasses import dataclass

import jax
import numpy as np

from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.variables.bridge import Bridge


@dataclass(frozen=True)
class Fingerprint:
    latents: tuple[float, ...]
    data: tuple[float, ...]
    densities: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, bridge: Bridge, pairs: TrainingSet) -> "Fingerprint":
        # Off the surface, so that the residual is more than rounding.
        latents, data = pairs.latents[0] + 0.3 * pairs.latents.std(axis=0), pairs.data[0]
        latents = pairs.subspace.expand(latents) if pairs.subspace else latents
        values = jax.jit(bridge.densities)(latents, data).flat()
        stored = tuple(tuple(each.tolist()) for each in values)
        return cls(tuple(latents.tolist()), tuple(data.tolist()), stored)

    def matches(self, bridge: Bridge) -> bool:
        """To within what float32 and float64 can differ by."""
        point = np.array(self.latents), np.array(self.data)
        return bridge.agrees(*point, [np.array(each) for each in self.densities], 1e-3)
