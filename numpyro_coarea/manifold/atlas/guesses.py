"""First charts from rough draws of the posterior, such as a flow's. They need not be right."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial.distance import cdist

from numpyro_coarea._util.trees import joined, stack
from numpyro_coarea.manifold.atlas import refit, shapes
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS, Chart, covers
from numpyro_coarea.manifold.atlas.shapes import Cloud
from numpyro_coarea.manifold.start import restore
from numpyro_coarea.manifold.surface import Surface

_MAX_STEPS = 5
_MIN_VISITS = 8
_NEAR = 0.05  # the last step of a point that will do for a chart
_PLAUSIBLE = 4.0  # noise, in standard deviations
_POSITION_WEIGHT = 0.1  # beside that of the normals


def projected(
    surface: Surface, latents: Array, noise: Array, safe: Array, *, is_batched: bool
) -> tuple[Array, Array, Array]:
    """Positions near the surface, or NaN, with their duals and tolerances.

    `noise` holds standard normals, for the lifted rows.
    """

    def project(row: Array) -> tuple[Array, Array, Array]:
        guess, eta = surface.split(row)
        coordinates, solved = surface.split(surface.lift(guess))
        # A rough draw misses precise readings by many times their noise.
        eta = jnp.where(jnp.abs(solved) < _PLAUSIBLE, solved, eta)
        found = restore(surface, joined(coordinates, eta), _MAX_STEPS)[0]
        is_near = found.distance <= _NEAR
        # Derivatives of a failed solve may raise.
        point = surface.point(jnp.where(is_near, found.position, safe), with_force=False)
        position = point.position - point.factor.correction(point.residual)
        return jnp.where(is_near, position, jnp.nan), surface.duals(point), point.tolerance

    inputs = jnp.hstack([latents, noise])
    if is_batched and surface.num_rows <= FEW_ROWS:
        return jax.vmap(surface.for_vmap(project))(inputs)
    return lax.map(project, inputs)


def charts_around(cloud: Cloud, seeded: list[Chart], size: int) -> list[Chart]:
    """At most `size`. Each seed keeps its own chart, or gets some for the points nearest to it."""
    features = _features(cloud.normals, cloud.positions)
    seeds = stack(seeded)
    nearest = cdist(features, _features(seeds.normals, seeds.centre)).argmin(axis=1)
    num_spare, fitted = size - len(seeded), []
    for index, seed in enumerate(seeded):
        own = np.flatnonzero(nearest == index)
        most = len(own) // refit.points_for(seed)
        is_replaced = most > 0 and are_covered([seed], cloud.take(own)).sum() >= _MIN_VISITS
        fitted += [] if is_replaced else [seed]
        if count := min(most, is_replaced + num_spare * len(own) // len(features)):
            for part in refit.clusters(features[own], np.ones(len(own)), count):
                fitted.append(shapes.from_points(cloud.take(own[part]), np.ones(len(part)), seed))
    return fitted


def are_covered(charts: list[Chart], cloud: Cloud) -> np.ndarray:
    """Whether each point lies in some chart, and on that chart's side of any fold."""
    is_covered = np.zeros(len(cloud.positions), bool)
    for chart in charts:
        is_facing = np.linalg.det(cloud.normals @ chart.normals.T) > 0
        is_covered |= is_facing & covers(stack([chart]), cloud.positions)
    return is_covered


def _features(normals: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """With their signs, the normals tell the two sides of a fold apart."""
    flat = normals.reshape(len(positions), normals[0].size)
    return np.hstack([flat, _POSITION_WEIGHT * positions])
