"""Ends of uniform priors and of linear inequalities that are written to mean none, such as −10²⁰.

A coordinate that is measured from one would round its value away. An end is far only beside the
sizes in the rows that it is linked to, and what is done about it changes coordinates but no law.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.infer.prepare.polytopes import Flat
from numpyro_coarea.infer.prepare.region import Region
from numpyro_coarea.infer.prepare.unbounded import unconfined
from numpyro_coarea.manifold.polytope.extent import distances, reach
from numpyro_coarea.manifold.polytope.units import groups_of
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.pins import own_prior
from numpyro_coarea.model.restated import Restatement
from numpyro_coarea.model.sides import with_split_ranges
from numpyro_coarea.model.table import split_sites
from numpyro_coarea.model.traces import Trace

_MUCH_NEARER = 1e3


def without_far_ends(region: Region, flat: Flat | None, trace: Trace) -> BoundModel:
    """The same object, if no far end is in the way."""
    parts, model = region.parts, region.parts.model
    if region.interior.point is None:
        return model
    if flat and flat.polytope.curvature.any():  # a likelihood may confine what the rows do not
        units = np.minimum(region.interior.units, flat.sizes)
        region = replace(region, interior=region.interior._replace(units=units))
    far = float(jnp.finfo(jnp.result_type(float)).eps) ** -0.6
    gaps = distances(parts.walls, region.interior)
    if nearer := _nearer_ends(region, trace, gaps, far):
        return nearer.applied_to(model)
    places = (parts.wall_places[wall] for wall in np.flatnonzero(gaps > far))
    has_far_range = any(not (place.is_upper or place.site in parts.shapes) for place in places)
    return with_split_ranges(model, trace) if parts.is_whole and has_far_range else model


def _nearer_ends(region: Region, trace: Trace, gaps: np.ndarray, far: float) -> Restatement:
    """A prior's go just beyond the rows' reach, or else are left to its density."""
    parts, interior = region.parts, region.interior
    assert interior.point is not None
    level = dist.Uniform, dist.ImproperUniform
    uniform = [name for name in parts.shapes if isinstance(own_prior(trace[name]["fn"])[0], level)]
    moved, lost = np.full((2, len(interior.point)), np.nan), np.zeros((2, len(interior.point)))
    walls = [int(i) for i in np.flatnonzero(gaps > far) if parts.wall_places[i].site in uniform]
    walls = [wall for wall in walls if region.is_free[parts.column_of(wall)]]
    with set_up_bar("finding the range of the rows", len(walls)) as bar:
        for wall in walls:
            side, column = int(parts.wall_places[wall].is_upper), parts.column_of(wall)
            most = reach(parts.rows, parts.walls, interior, wall, gaps[wall] / _MUCH_NEARER)
            if _MUCH_NEARER**0.5 * most < gaps[wall]:
                # Coarsely, so that data sets of one kind get the same coordinates.
                grain = 2 ** np.ceil(np.log2(most * interior.units[column]))
                steps = np.round(interior.point[column] / grain) + (2 if side else -2)
                moved[side, column] = steps * grain
            else:
                lost[side, column] = gaps[wall]
            bar.update()
    if np.isnan(moved).all() and lost[0].any():  # a far upper end alone costs no digits
        is_opened = lost > far * _widest_prior(region)
        is_opened &= is_opened[0] & ~_is_reached(region, trace, is_opened & is_opened[0])
        moved = _opened(is_opened)
    return _restatement(moved, parts.shapes)


def _widest_prior(region: Region) -> np.ndarray:
    """Among the latents that rows and bounds link to each, in the interior's units."""
    parts = region.parts
    labels = groups_of(sparse.vstack([parts.rows, parts.walls], format="csr")[:, :-1])[1]
    widest = np.ones(labels.max() + 1)
    np.fmax.at(widest, labels, parts.spreads / region.interior.units)
    return widest[labels]


def _is_reached(region: Region, trace: Trace, is_opened: np.ndarray) -> np.ndarray:
    """An end is a real one if its latent would be unbounded without it."""
    shapes = region.parts.shapes
    model = _restatement(_opened(is_opened), shapes).applied_to(region.parts.model)
    there = model.trace_with({name: trace[name]["value"] for name in shapes})
    is_reached, columns = np.zeros_like(is_opened[0]), region.parts.columns
    places = unconfined(model, there, split_sites(is_opened[0], shapes))
    is_reached[[columns[name].flat[entry] for name, entry in places]] = True
    return is_reached


def _opened(is_opened: np.ndarray) -> np.ndarray:
    return np.where(is_opened, [[-np.inf], [np.inf]], np.nan)


def _restatement(moved: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> Restatement:
    sites = split_sites(moved, shapes).items()
    return Restatement(moved={name: each for name, each in sites if not np.isnan(each).all()})
