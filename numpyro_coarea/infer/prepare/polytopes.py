"""The polytope of a model that is linear throughout, and whose log density is quadratic."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import jax
import numpy as np
from jax import Array, lax
from scipy.linalg import null_space

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.infer.prepare.region import Region
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.polytope.rounding import fit_ellipsoid
from numpyro_coarea.model.linear import LinearParts
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Trace, is_inequality, unconstrained

MAX_LATENTS = 1024
_MAX_OVERLAPS = 2048  # walls
_MAX_ENTRIES = 500_000  # of the normals, if there are more walls than that
_NUM_LINES = 16


def polytope_of(region: Region, table: SiteTable, trace: Trace) -> Polytope | None:
    """`table` and `trace` are the model's before anything was pinned."""
    parts, (point, units, pinned, _) = region.parts, region.interior
    if not parts.is_whole or region.pins.far_ends or point is None or len(point) > MAX_LATENTS:
        return None
    values, box = parts.flatten(trace), _box(parts)
    dtype, rebuilt = values.dtype, quick_jit(Box.values)(box, table.flatten(unconstrained(trace)))
    eps = np.finfo(dtype).eps
    if not np.allclose(rebuilt, values, rtol=eps**0.5, atol=eps**0.5 * np.abs(values).max()):
        return None  # a support has a transform of its own

    walls = parts.walls.toarray()
    rows = np.vstack([parts.rows.toarray(), walls[pinned]])[:, :-1] * units
    tangents = (
        null_space(rows / _lengths(rows)[:, None], eps**0.7) if len(rows) else np.eye(len(units))
    )
    basis = units[:, None] * tangents
    normals, rooms = walls[:, :-1] @ basis, walls @ np.append(point, 1)
    can_run_out = np.linalg.norm(normals, axis=1) > eps**0.7 * _lengths(walls[:, :-1] * units)
    normals, rooms = normals[can_run_out], rooms[can_run_out]
    is_large = len(rooms) > _MAX_OVERLAPS
    if not basis.size or (is_large and normals.size > _MAX_ENTRIES) or np.any(rooms <= 0):
        return None
    if (quadratic := _quadratic(parts, point.astype(dtype), basis.astype(dtype))) is None:
        return None
    slope, curvature = quadratic
    if (ellipsoid := fit_ellipsoid(normals, rooms, slope, curvature)) is None:
        return None
    centre, axes = ellipsoid
    normals = normals @ axes
    lengths = np.linalg.norm(normals, axis=1)
    normals /= lengths[:, None]
    polytope = Polytope(
        box=box,
        is_free=region.is_free,
        centre=point + basis @ centre,
        axes=basis @ axes,
        duals=np.linalg.solve(axes, tangents.T / units),
        slope=(slope + curvature @ centre) @ axes,
        curvature=axes.T @ curvature @ axes,
        walls=_places_in_rooms(parts, table, trace)[can_run_out],
        normals=normals,
        lengths=lengths,
        overlaps=None if is_large else normals @ normals.T,
    )
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, polytope)


def walls_of(region: Region, polytope: Polytope) -> str:
    """If other data have the same, paths in this polytope are valid proposals for them too."""
    slopes = (each[:, :-1].toarray() for each in (region.parts.rows, region.parts.walls))
    arrays = *slopes, *polytope.box, polytope.walls, np.asarray(region.interior.pinned)
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.maximum(np.linalg.norm(rows, axis=1), np.finfo(float).tiny)


def _box(parts: LinearParts) -> Box:
    size = parts.walls.shape[1] - 1
    ends, columns = (
        np.outer([-np.inf, np.inf], np.ones(size)),
        split_sites(np.arange(size), parts.shapes),
    )
    for pin, constant in zip(parts.wall_places, parts.walls[:, [-1]].toarray().flat, strict=True):
        if pin.site in columns:
            end = constant if pin.is_upper else -constant
            ends[int(pin.is_upper), columns[pin.site].flat[pin.entry]] = end
    return Box(*ends)


def _places_in_rooms(parts: LinearParts, table: SiteTable, trace: Trace) -> np.ndarray:
    """`Polytope.rooms` has the box's two sides, and then each slack's first and second bound."""
    bounded = {site.name: (site.size,) for site in table.lifted if site.is_inequality}
    size, count = table.num_latents, int(table.is_slack.sum())
    places = split_sites(np.arange(size), {site.name: (site.size,) for site in table.latents})
    places |= split_sites(2 * size + np.arange(count), bounded)
    to_upper = {name: np.full(len(each), size) for name, each in places.items()}
    for name in filter(lambda name: is_inequality(trace[name]), places):
        fn = trace[name]["fn"]
        to_upper[name] = (
            count * np.broadcast_to(np.isfinite(unwrap(fn)[0].lower), fn.shape()).ravel()
        )
    return np.array(
        [places[s][i] + is_upper * to_upper[s][i] for s, i, is_upper in parts.wall_places], np.int32
    )


def _quadratic(
    parts: LinearParts, point: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The potential's slope and curvature along the basis, if it is quadratic and convex."""

    def along_line(key: Array) -> Array:
        end = parts.flatten(parts.model.trace(key, from_prior))
        return lax.map(lambda t: parts.potential(point + t * (end - point)), np.linspace(0, 1, 4))

    def derivatives(basis: Array) -> tuple[Array, Array]:
        gradient: Callable = jax.grad(lambda y: parts.potential(point + basis @ y))
        zero = np.zeros(basis.shape[1], basis.dtype)
        return gradient(zero), jax.jacfwd(gradient)(zero)

    tolerance = np.finfo(point.dtype).eps ** 0.7
    with suppress(Exception):  # a solver may throw, or lack these derivatives
        heights = call_staged(
            lambda: lax.map(along_line, jax.random.split(jax.random.key(0), _NUM_LINES))
        ).astype(float)
        if not np.isfinite(heights).all():
            return None
        if np.any(np.abs(np.diff(heights, 3)) > tolerance * (1 + np.abs(heights)).sum(1)[:, None]):
            return None
        slope, curvature = (np.asarray(a, float) for a in call_staged(derivatives, basis))
        spectrum = np.linalg.eigvalsh(curvature)
        if spectrum[0] >= -tolerance * spectrum[-1]:
            return slope, (curvature + curvature.T) / 2
    return None
