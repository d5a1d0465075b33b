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
        values = tuple(tuple(each.tolist()) for each in _evaluate(bridge, latents, data))
        return cls(tuple(latents.tolist()), tuple(data.tolist()), values)

    def matches(self, bridge: Bridge) -> bool:
        """To within what float32 and float64 can differ by."""
        values = _evaluate(bridge, np.array(self.latents), np.array(self.data))
        return all(
            len(ours) == len(theirs)
            and np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs) + 1e-9
            for ours, theirs in zip(values, map(np.array, self.densities), strict=True)
        )


def _evaluate(bridge: Bridge, latents: np.ndarray, data: np.ndarray) -> list[np.ndarray]:
    values = jax.jit(bridge.densities)(latents, data)
    return [np.nan_to_num(np.ravel(each), posinf=0, neginf=0).astype(float) for each in values]
