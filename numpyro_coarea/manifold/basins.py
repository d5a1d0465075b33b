"""The mass of a basin, from importance weights that are annealed if they are uneven.

Peak density says little of it, nor is Laplace's method: over 600 skewed latents that is 36 nats
off. Here it only shapes the Gaussian that the weights begin from. Draws are made in the tangent
plane at the bottom and projected from there, by the compiled code that the descent has used.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from numpyro_coarea.manifold.descent import Visit, landed, visit
from numpyro_coarea.manifold.surface import Surface

_MAX_AXES = 32  # with a width of their own
_SPACING = 1e-2  # of the differences; a finer one would take a kink for a needle
_NUM_PROBES, _MAX_RESIZINGS = 4, 12
_NUM_DRAWS, _NUM_ANNEALED = 16, 5
_PERSISTENCE, _TARGET_ACCEPTANCE = 0.8, 0.8


class Mass(NamedTuple):
    log_value: float  # up to a constant that all basins share
    doubt: float  # how much larger it may be, since uneven weights err on the low side


class _Particle(NamedTuple):
    z: np.ndarray
    excess: float  # of the potential over the Gaussian's
    pull: np.ndarray  # roughly its gradient


@dataclass(frozen=True)
class Gaussian:
    """In the tangent plane, of unit width but along its orthonormal `axes`."""

    surface: Surface
    bottom: Visit
    axes: np.ndarray
    widths: np.ndarray
    log_units: float

    @classmethod
    def at(cls, surface: Surface, bottom: Visit) -> "Gaussian":
        rng, log_units = np.random.default_rng(0), 0.0
        if surface.dimension > _MAX_AXES:
            factor = _unit_lengths(rng, surface, bottom)
            scale, log_units = surface.scale * factor, float(np.log(factor).sum())
            position = surface.rescaled(bottom.position, scale)
            bottom = visit(surface := replace(surface, scale=scale), position)
        axes, curvatures = _stiffest(rng, surface, bottom)
        widths = [_width(surface, bottom, *each) for each in zip(axes, curvatures, strict=True)]
        return cls(surface, bottom, axes, np.array(widths), log_units)

    def mass(self, num_steps: int) -> Mass:
        """Every basin gets the same random numbers, so the errors of like basins cancel."""
        rng, size = np.random.default_rng(1), len(self.bottom.position)
        drawn = map(self._particle, self.bottom.tangents(rng.normal(size=(_NUM_DRAWS, size))))
        found = [each for each in drawn if np.isfinite(each.excess)]
        peak = self.log_units + np.log(self.widths).sum() - float(self.bottom.potential)
        if len(found) < 3:  # the surface turns away from its tangent plane, so nothing is known
            return Mass(peak, np.inf)
        logs = np.array([-each.excess for each in found])
        if num_steps:
            logs = np.array([self._annealed(rng, at, num_steps) for at in found[:_NUM_ANNEALED]])
        mean = logsumexp(logs) + np.log(len(found) / _NUM_DRAWS / len(logs))
        # Draws that meet a steep wall weigh nothing, and add no doubt.
        spread = 2.5 * np.maximum(logs - np.median(logs), 0).mean()
        return Mass(float(peak + mean), float(spread * (spread + 2 / len(logs) ** 0.5)))

    def _annealed(self, rng: np.random.Generator, here: _Particle, num_steps: int) -> float:
        """Neal's log weight. Each move turns the Gaussian part exactly, between two kicks."""
        powers, log_weight, angle = np.linspace(0, 1, num_steps + 1) ** 2, 0.0, 0.5
        momentum, *noises = self.bottom.tangents(rng.normal(size=(num_steps + 1, len(here.z))))
        for power, gain, noise in zip(powers[1:], np.diff(powers), noises, strict=True):
            log_weight -= gain * here.excess
            momentum = _PERSISTENCE * momentum + (1 - _PERSISTENCE**2) ** 0.5 * noise
            kicked = momentum - angle / 2 * power * here.pull
            there = self._particle(np.cos(angle) * here.z + np.sin(angle) * kicked)
            after = np.cos(angle) * kicked - np.sin(angle) * here.z - angle / 2 * power * there.pull
            change = (there.z @ there.z + after @ after - here.z @ here.z - momentum @ momentum) / 2
            chance = np.exp(min(0, -change - power * (there.excess - here.excess)))
            here, momentum = (there, after) if rng.uniform() < chance else (here, -momentum)
            angle = min(angle * np.exp(0.3 * (chance - _TARGET_ACCEPTANCE)), 1)
        return log_weight

    def _particle(self, z: np.ndarray) -> _Particle:
        there = landed(self.surface, self.bottom, self._stretched(z))
        excess = float(there.potential - self.bottom.potential) - z @ z / 2
        if not np.isfinite(there.height + excess):
            return _Particle(z, np.inf, 0 * z)
        return _Particle(z, excess, self._stretched(self.bottom.tangents(there.slope[None])[0]) - z)

    def _stretched(self, vector: np.ndarray) -> np.ndarray:
        return vector + ((self.widths - 1) * (self.axes @ vector)) @ self.axes


def _unit_lengths(rng: np.random.Generator, surface: Surface, bottom: Visit) -> np.ndarray:
    """For each latent, a length over which its row of the Hessian is of unit size."""
    moves = _SPACING * rng.choice([-1, 1], (_NUM_PROBES, len(bottom.position)))
    changes = [visit(surface, bottom.position + move).point.gradient for move in moves]
    changes = (np.array(changes) - np.asarray(bottom.point.gradient))[:, : surface.num_latents]
    sizes = np.sqrt(np.mean(changes.astype(float) ** 2, axis=0)) / _SPACING
    is_known = np.isfinite(sizes) & (sizes > 0)
    return np.clip(np.where(is_known, sizes, 1) ** -0.5, 1e-4, 1e4).astype(surface.scale.dtype)


def _stiffest(
    rng: np.random.Generator, surface: Surface, bottom: Visit
) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvectors and eigenvalues of the Hessian, within a Krylov space that may be all of it."""
    shape = min(surface.dimension, _MAX_AXES), len(bottom.position)
    basis, images, vector = np.zeros(shape), np.zeros(shape), np.zeros(shape[1])
    for index in range(len(basis)):
        # A little noise goes on where the space would close.
        vector = vector / max(float(np.linalg.norm(vector)), 1) + 0.01 * rng.normal(size=shape[1])
        for _ in range(2):  # once leaves errors that grow from vector to vector
            vector = bottom.tangents((vector - (basis @ vector) @ basis)[None])[0]
        basis[index] = vector / np.linalg.norm(vector)
        change = visit(surface, bottom.position + _SPACING * basis[index]).slope - bottom.slope
        images[index] = vector = np.nan_to_num(change, posinf=0, neginf=0) / _SPACING
    values, vectors = np.linalg.eigh((basis @ images.T + images @ basis.T) / 2)
    return vectors.T @ basis, values


def _width(surface: Surface, bottom: Visit, axis: np.ndarray, curvature: float) -> float:
    """Where V has risen by about a half. Curvature alone misses it at a kink, or along a ring."""
    width, has_shrunk = max(abs(curvature), 1e-4) ** -0.5, False
    for _ in range(_MAX_RESIZINGS):
        sides = (landed(surface, bottom, sign * width * axis) for sign in (1, -1))
        rises = [float(each.potential - bottom.potential) for each in sides if each.height < np.inf]
        rise = np.mean(rises) if rises else np.inf
        if rise < 1.2 and (rise > 0.2 or has_shrunk):
            break
        has_shrunk = not rise < 1.2
        width *= float(np.clip((2 * max(rise, 1e-3)) ** -0.5, 0.3, 4))
    return width
