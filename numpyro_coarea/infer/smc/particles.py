"""Moving a population of particles on a surface, spread over the local devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.settle import settle, unsettled
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.transitions import Hamiltonian, Tuning

_NUM_STEPS = 3
_TARGET_ACCEPTANCE = 0.75
# Sweeps go on until the mean squared length of accepted trajectories adds up to this.
_ENOUGH_TRAVEL = 4.0
_MAX_SWEEPS = 30
_MAX_BATCH = 250  # a batch waits for its slowest projection


class Moved(NamedTuple):
    latents: np.ndarray
    step_size: float
    gradients: np.ndarray  # of the potential, in the latents' own units
    failure_counts: np.ndarray


class Mover:
    def __init__(self) -> None:
        self._sweep = over_particles(_sweep)
        self.project = over_particles(_project)
        self.nonlinearity = over_particles(_nonlinearity)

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


def over_particles(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`fn(shared, particle)` for every particle, compiled, with the results in NumPy."""

    def in_batches(shared: Any, particles: Any) -> Any:
        size = _largest_divisor(len(jax.tree.leaves(particles)[0]), _MAX_BATCH)
        batches = jax.tree.map(
            lambda leaf: leaf.reshape(len(leaf) // size, size, *leaf.shape[1:]), particles
        )
        # `lax.map` can batch by itself, but not when a result is empty, as a hard site's noise is.
        return jax.tree.map(
            partial(lax.collapse, start_dimension=0, stop_dimension=2),
            lax.map(jax.vmap(partial(fn, shared)), batches),
        )

    @jax.jit
    @full_precision
    def on_devices(shared: Any, particles: Any) -> Any:
        count = _largest_divisor(len(jax.tree.leaves(particles)[0]), jax.local_device_count())
        if count == 1:
            return in_batches(shared, particles)
        mesh, split = Mesh(jax.local_devices()[:count], "devices"), PartitionSpec("devices")
        specs = {"in_specs": (PartitionSpec(), split), "out_specs": split, "check_vma": False}
        return jax.shard_map(in_batches, mesh=mesh, **specs)(shared, particles)  # type: ignore[call-overload]

    return lambda shared, particles: jax.device_get(on_devices(shared, particles))


def _lift(surface: Surface, latents: Array) -> Array:
    residual, noise = surface.rows_fn(latents)
    return jnp.concatenate([latents / surface.scale, -residual[surface.num_hard :] / noise])


def _sweep(shared: tuple[Surface, Array], particle: tuple[Array, Array]) -> tuple[Array, ...]:
    (surface, step_size), (key, latents) = shared, particle
    jitter_key, key = jax.random.split(key)
    step_size *= jax.random.uniform(jitter_key, (), latents.dtype, 0.3, 1)
    transition = Hamiltonian(num_steps=_NUM_STEPS, split=True)
    point, info = transition(
        key, surface, surface.point(_lift(surface, latents)), Tuning(step_size)
    )
    latents = surface.scale * surface.split(point.position)[0]
    gradient = surface.split(point.gradient)[0] / surface.scale
    return latents, gradient, info.acceptance_rate, _NUM_STEPS * step_size, info.failure


def _project(surface: Surface, latents: Array) -> tuple[Array, Array, Array]:
    """The latents on the surface, or NaN; log √det G and the tolerance there."""
    stale = jax.tree.map(jnp.asarray, unsettled(surface, _lift(surface, latents)))
    point = settle(surface, stale, jnp.bool_(True), with_force=False)
    polished = point.position - point.factor.correction(point.residual)
    latents = surface.scale * surface.split(polished)[0]
    return latents, point.factor.half_log_det, point.tolerance


def _nonlinearity(surface: Surface, latents: Array) -> tuple[Array, Array]:
    """A particle's distance from the surface, and how much the potential changes on the way."""
    here = surface.point(_lift(surface, latents), with_force=False)
    step = here.factor.correction(here.residual)
    there = surface.point(here.position - step, with_force=False)
    return jnp.max(jnp.abs(step)), jnp.abs(there.potential - here.potential)


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)
