"""First charts from rough draws of the posterior, such as a flow's. They need not be right."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.trees import stack
from numpyro_coarea.manifold.atlas import refit, shapes
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS, Chart, covers
from numpyro_coarea.manifold.atlas.shapes import Cloud
from numpyro_coarea.manifold.surface import Surface

_MAX_STEPS = 5
_MIN_VISITS = 8
_NEAR = 0.05  # the last step of a point that will do for a chart
_PLAUSIBLE = 4.0  # noise, in standard deviations
_POSITION_WEIGHT = 0.1  # beside that of the normals


class _Iterate(NamedTuple):
    position: Array
    duals: Array
    tolerance: Array
    length: Array  # of the last step
    turns: Array | int


def projected(
    surface: Surface, latents: Array, noise: Array, safe: Array, *, is_batched: bool
) -> tuple[Array, Array, Array]:
    """Positions near the surface, or NaN, with their duals and tolerances.

    `noise` holds standard normals, for the lifted rows.
    """

    def step(state: _Iterate) -> _Iterate:
        position = state.position
        is_usable = jnp.isfinite(jnp.sum(surface.residual(position))) & surface.is_safe(position)
        # Derivatives of a failed solve may throw.
        point = surface.point(jnp.where(is_usable, position, safe), with_force=False)
        move = point.factor.correction(point.residual)
        length = jnp.where(is_usable & point.is_finite, jnp.linalg.norm(move), jnp.nan)
        position -= move / jnp.maximum(1, length)
        return _Iterate(position, surface.duals(point), point.tolerance, length, state.turns + 1)

    def project(row: Array) -> tuple[Array, Array, Array]:
        guess, eta = surface.split(row)
        coordinates, solved = surface.split(surface.lift(guess))
        # A rough draw misses precise readings by many times their noise.
        if surface.num_lifted:  # on empty arrays, this makes JAX 0.10 miscompile calls to LAPACK
            eta = jnp.where(jnp.abs(solved) < _PLAUSIBLE, solved, eta)
        position, far = jnp.concatenate([coordinates, eta]), jnp.array(jnp.inf, eta.dtype)
        duals = jnp.zeros((surface.num_rows, len(position)), eta.dtype)
        end = lax.while_loop(
            lambda state: (state.length > _NEAR) & (state.turns < _MAX_STEPS),
            step,
            _Iterate(position, duals, far, far, 0),
        )
        return jnp.where(end.length <= _NEAR, end.position, jnp.nan), end.duals, end.tolerance

    inputs = jnp.hstack([latents, noise])
    if is_batched and surface.num_rows <= FEW_ROWS:
        return jax.vmap(surface.for_vmap(project))(inputs)
    return lax.map(project, inputs)


def charts_around(cloud: Cloud, seeded: list[Chart], size: int) -> list[Chart]:
    """At most `size`: one for each cluster, and the seeds' own where the cloud does not go."""
    kept = [chart for chart in seeded if not _is_visited(chart, cloud)]
    count = min(size - len(kept), len(cloud.positions) // refit.points_for(seeded[0]))
    if count < 1:
        return seeded
    # With their signs, the normals tell the two sides of a fold apart.
    normals = cloud.normals.reshape(len(cloud.positions), -1)
    features = np.hstack([normals, _POSITION_WEIGHT * cloud.positions])
    weights, fitted = np.ones(len(features)), []
    for part in refit.clusters(features, weights, count):
        centre = cloud.positions[part].mean(axis=0)
        parent = min(seeded, key=lambda chart: float(np.linalg.norm(chart.centre - centre)))
        fitted.append(shapes.from_points(cloud.take(part), weights[part], parent))
    return fitted + kept


def _is_visited(chart: Chart, cloud: Cloud) -> bool:
    """By points on its own side of any fold."""
    is_covered = covers(stack([chart]), cloud.positions)
    return np.sum(np.linalg.det(cloud.normals[is_covered] @ chart.normals.T) > 0) >= _MIN_VISITS
