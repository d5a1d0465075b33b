"""The polytope of a model that is linear throughout, and whose log density is quadratic."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy import sparse

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.infer.prepare.region import Region
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.polytope.preconditioning import fit_ellipsoid
from numpyro_coarea.manifold.polytope.span import Span, row_lengths
from numpyro_coarea.manifold.polytope.units import groups_of
from numpyro_coarea.model.linear import MAX_ENTRIES, LinearParts
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Trace, is_inequality, unconstrained

MAX_DIMENSION = 1024
_MAX_LATENTS = 4096
_FEW_WALLS, _MAX_WALLS = 2048, 4096  # whose overlaps are kept at once, and if there is no other way
_FEW_ENTRIES = 500_000  # of the normals, for a product at each reflection to be cheap
_NUM_LINES = 16


class Flat(NamedTuple):
    """A model that is a polytope.

    Attributes:
        implied: the places of the hard rows that the others imply, with their tolerances.
        sizes: each value's spread, or its unit if the rows leave it none.
    """

    polytope: Polytope
    implied: dict[tuple[str, int], float]
    sizes: np.ndarray


def flat_of(region: Region, table: SiteTable, trace: Trace) -> Flat | None:
    """`table` and `trace` are the model's before anything was pinned."""
    parts, is_free, (point, units, _, _) = region.parts, region.is_free, region.interior
    if not parts.is_whole or region.pins.far_ends or point is None:
        return None
    values, box, (equations, places) = parts.flatten(trace), _box(parts), _equations(region)
    dtype, eps = values.dtype, np.finfo(values.dtype).eps
    if _is_too_large(region, equations) or not _has_own_coordinates(box, values, table, trace):
        return None
    point = np.where(is_free, point, np.where(point - box.lower < box.upper - point, *box))
    to_values = sparse.diags_array(units).tocsc()[:, np.flatnonzero(is_free)]
    rows = sparse.csr_array(equations[:, :-1] @ to_values)
    span = Span.of(rows, eps**0.7)
    if not 0 < span.tangents.shape[1] <= MAX_DIMENSION:
        return None

    slopes, basis = parts.walls[:, :-1], to_values @ span.tangents
    normals, rooms = slopes @ basis, parts.walls @ np.append(point, 1)
    least = np.finfo(float).eps ** 0.7 * row_lengths(slopes @ to_values)
    walls = np.setdiff1d(
        np.flatnonzero(np.linalg.norm(normals, axis=1) > least), region.interior.pinned
    )
    if np.any(rooms[walls] <= 0) or len(walls) * basis.shape[1] > MAX_ENTRIES:
        return None
    if (quadratic := _quadratic(parts, point.astype(dtype), basis.astype(dtype))) is None:
        return None
    slope, curvature = quadratic
    if (ellipsoid := fit_ellipsoid(normals[walls], rooms[walls], slope, curvature)) is None:
        return None
    # One refinement leaves each row the rounding of its own terms, however thin they are.
    centre, axes = point + basis @ ellipsoid.centre, basis @ ellipsoid.axes
    centre -= to_values @ (span.inverse @ (equations @ np.append(centre, 1)))
    axes -= to_values @ (span.inverse @ (equations[:, :-1] @ axes))
    normals, rooms = slopes[walls] @ axes, parts.walls[walls] @ np.append(centre, 1)
    lengths = np.linalg.norm(normals, axis=1)
    normals /= lengths[:, None]
    has_overlaps = len(walls) <= _FEW_WALLS or normals.size > _FEW_ENTRIES
    if has_overlaps and len(walls) > _FEW_WALLS:
        kept = _telling(normals, rooms / lengths)
        walls, normals, lengths = walls[kept], normals[kept], lengths[kept]
    if np.any(rooms <= 0) or (has_overlaps and len(walls) > _MAX_WALLS):
        return None

    implied, weights = span.implied(rows)
    can_move = np.linalg.norm(basis, axis=1) > eps**0.7 * units
    sizes = np.where(can_move, np.linalg.norm(axes, axis=1), np.maximum(np.abs(centre), units))
    rounding = 64 * eps * np.abs(weights) @ (abs(equations) @ np.append(np.abs(centre) + sizes, 1))
    if np.any(np.abs(weights @ (equations @ np.append(centre, 1))) > rounding):
        return None  # rows that contradict each other, which the checks of any surface will name
    tolerances = rounding + 3 * eps**0.5 * np.abs(weights) @ (abs(equations[:, :-1]) @ sizes)
    polytope = Polytope(
        box=box,
        is_free=is_free,
        centre=centre,
        axes=axes,
        duals=np.linalg.solve(ellipsoid.axes, span.tangents.T) @ to_values.T.power(-1.0),
        slope=(slope + curvature @ ellipsoid.centre) @ ellipsoid.axes,
        curvature=ellipsoid.axes.T @ curvature @ ellipsoid.axes,
        walls=_places_in_rooms(parts, table, trace)[walls],
        normals=normals,
        lengths=lengths,
        overlaps=normals @ normals.T if has_overlaps else None,
    )
    polytope = jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, polytope)
    return Flat(
        polytope, dict(zip((places[row] for row in implied), tolerances, strict=True)), sizes
    )


def walls_of(region: Region, polytope: Polytope) -> str:
    """If other data have the same, paths in this polytope are valid proposals for them too."""
    digest = hashlib.sha256()
    for slopes in (region.parts.rows[:, :-1], region.parts.walls[:, :-1]):
        for start in range(0, slopes.shape[0], 256):
            digest.update(slopes[start : start + 256].toarray().tobytes())
    for each in (*polytope.box, polytope.walls, np.asarray(region.interior.pinned)):
        digest.update(each.tobytes())
    return digest.hexdigest()


def _equations(region: Region) -> tuple[sparse.csr_array, list[tuple[str, int]]]:
    """The hard rows of the pinned model, and their places."""
    parts, rows = region.parts, np.flatnonzero(~region.is_met)
    pins = set(region.pins.entries)
    walls = [i for i, p in enumerate(parts.wall_places) if p in pins and p.site not in parts.shapes]
    places = [parts.row_places[row] for row in rows]
    places += [region.pins.row_of(parts.wall_places[wall]) for wall in walls]
    return sparse.vstack(
        [parts.rows[rows], parts.walls[np.array(walls, int)]], format="csr"
    ), places


def _is_too_large(region: Region, equations: sparse.csr_array) -> bool:
    """Past a size, many separate groups of latents are better served by slacks."""
    count, parts = int(region.is_free.sum()), region.parts
    if count <= MAX_DIMENSION:
        return equations.shape[0] > _MAX_LATENTS
    labels = groups_of(sparse.vstack([equations, parts.walls], format="csr")[:, :-1])[1]
    is_linked = 2 * np.bincount(labels[region.is_free]).max() > count
    is_small = (
        count - MAX_DIMENSION <= equations.shape[0]
        and max(count, equations.shape[0]) <= _MAX_LATENTS
    )
    return not (is_linked and is_small)


def _has_own_coordinates(box: Box, values: Array, table: SiteTable, trace: Trace) -> bool:
    """False if a support has a transform of its own."""
    rebuilt = quick_jit(Box.values)(box, table.flatten(unconstrained(trace)))
    sizes = np.abs(np.nan_to_num([*box, values], posinf=0, neginf=0)).max(axis=0)
    return bool(np.all(np.abs(rebuilt - values) <= np.finfo(values.dtype).eps ** 0.5 * sizes))


def _telling(normals: np.ndarray, rooms: np.ndarray) -> np.ndarray:
    """The walls within reach, and only the nearest of parallel ones. The model knows the rest."""
    order = np.argsort(rooms, kind="stable")
    order = order[rooms[order] < 2 * normals.shape[1]]  # John's bound on the radius, twice over
    shadows = normals[order] @ np.random.default_rng(0).normal(size=(normals.shape[1], 2))
    return np.sort(order[np.unique(shadows.round(7) + 0.0, axis=0, return_index=True)[1]])


def _box(parts: LinearParts) -> Box:
    ends = np.outer([-np.inf, np.inf], np.ones(len(parts.spreads)))
    constants = parts.walls[:, [-1]].toarray().ravel()
    for wall, pin in enumerate(parts.wall_places):
        if pin.site in parts.shapes:
            end = constants[wall] if pin.is_upper else -constants[wall]
            ends[int(pin.is_upper), parts.column_of(wall)] = end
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
    with suppress(Exception):  # a solver may raise, or lack these derivatives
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
