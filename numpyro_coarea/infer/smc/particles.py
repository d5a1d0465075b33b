"""Moving a population of particles on a surface."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.batching import over_devices
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.reprojection import reproject
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.transitions import Hamiltonian, Tuning

_NUM_STEPS = 3
_TARGET_ACCEPTANCE = 0.75
# Sweeps go on until the mean squared length of accepted trajectories adds up to this.
_ENOUGH_TRAVEL = 4.0
_MAX_SWEEPS = 30


class Moved(NamedTuple):
    latents: np.ndarray
    step_size: float
    gradients: np.ndarray  # of the potential, in the latents' own units
    failure_counts: np.ndarray


class ParticleKernel:
    def __init__(self, surface: Surface) -> None:
        self._sweep = over_devices(surface.for_vmap(_sweep))
        self.project = over_devices(surface.for_vmap(_project))
        self.nonlinearity = over_devices(_nonlinearity)

    def move(self, key: Array, surface: Surface, latents: np.ndarray, step_size: float) -> Moved:
        """Sweep with HMC until the particles have forgotten their parents, tuning the step."""
        travel, counts = 0.0, np.zeros(len(Failure), int)
        for sweep in range(_MAX_SWEEPS):
            keys = jax.random.split(jax.random.fold_in(key, sweep), len(latents))
            shared = surface, np.asarray(step_size, latents.dtype)
            latents, gradients, acceptance, length, failure = self._sweep(shared, (keys, latents))
            counts += np.bincount(failure, minlength=len(Failure))
            travel += np.mean(acceptance * length**2)
            step_size = min(step_size * np.exp(2 * (acceptance.mean() - _TARGET_ACCEPTANCE)), 0.9)
            if travel >= _ENOUGH_TRAVEL:
                break
        return Moved(latents, step_size, gradients, counts)


def _sweep(shared: tuple[Surface, Array], particle: tuple[Array, Array]) -> tuple[Array, ...]:
    (surface, step_size), (key, latents) = shared, particle
    jitter_key, key = jax.random.split(key)
    step_size *= jax.random.uniform(jitter_key, (), latents.dtype, 0.3, 1)
    transition = Hamiltonian(num_steps=_NUM_STEPS, split=True, shortest=1)  # jittered already
    point, info = transition(key, surface, surface.point(surface.lift(latents)), Tuning(step_size))
    latents = surface.latents_of(point)
    gradient = surface.split(point.gradient)[0] / surface.scale
    return latents, gradient, info.acceptance_rate, _NUM_STEPS * step_size, info.failure


def _project(surface: Surface, latents: Array) -> tuple[Array, ...]:
    """The latents on the surface, or NaN; log √det G, the tolerance, and if dropped rows hold."""
    point = reproject(replace(surface, dropped_fn=None), surface.lift(latents), with_force=False)
    polished = point.position - point.factor.correction(point.residual)
    latents = surface.scale * surface.split(polished)[0]
    holds = surface.keeps_dropped_rows(latents, point.tolerance)
    return latents, point.factor.half_log_det, point.tolerance, holds


def _nonlinearity(surface: Surface, latents: Array) -> tuple[Array, Array]:
    """A particle's distance from the surface, and how much the potential changes on the way."""
    here = surface.point(surface.lift(latents), with_force=False)
    step = here.factor.correction(here.residual)
    there = surface.point(here.position - step, with_force=False)
    return jnp.max(jnp.abs(step)), jnp.abs(there.potential - here.potential)
