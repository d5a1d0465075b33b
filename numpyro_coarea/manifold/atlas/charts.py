"""Charts of the surface, and the density with which each proposes a point.

A chart draws z, and solves the rows for v at centre + z·axes + v·normals. With respect to δ(c)dx
that point has the density q(z)·|det(J·normals)|/volume, so the co-area factor needs no Gram matrix.
Charts are in the latents' own units, and so outlive any change of the mass matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from numpyro_coarea.manifold.jacobian.factors import inner
from numpyro_coarea.manifold.surface import AnyArray, Point, Surface

MAX_BENT = 12  # coordinates of z on which the first guess of v depends
FEW_ROWS = 32  # past this, a chart's determinant costs more than most solves
USUAL_CHARTS = 8  # only separate basins make more
_WIDE_SHARE = 0.15
_MAX_UNROLLED = 4
_FADING = 8  # the power by which a chart's claim falls off past its depth


class Chart(NamedTuple):
    """For d coordinates and m rows. An atlas is a stack of these, with one more axis in front."""

    centre: AnyArray  # (d,)
    axes: AnyArray  # (d − m, d), those along which the surface bends most first
    normals: AnyArray  # (m, d), turned so that J·normals is near a positive triangle
    reader: AnyArray  # (d, d), from a position to z and v
    duals: AnyArray  # (m, d), the typical move along the normals that changes each row by one
    bend: AnyArray  # from the `quadratics` of z to a guess of v
    depth: AnyArray  # how far v usually goes
    tolerance: AnyArray  # of most points of the surface here
    log_volume: AnyArray  # of the axes and normals
    log_share: AnyArray  # of the proposals; −∞ in a chart that only pads the atlas


Atlas = Chart


def units(surface: Surface) -> AnyArray:
    """What a position on this surface is multiplied by, to give a chart's coordinates."""
    xp = surface.scale.__array_namespace__()
    return xp.concatenate([surface.scale, xp.ones(surface.num_lifted, surface.scale.dtype)])


def quadratics(z: AnyArray) -> AnyArray:
    """The products of pairs of 1 and the leading coordinates, along the last axis."""
    xp = z.__array_namespace__()
    terms = xp.concatenate([xp.ones_like(z, shape=(*z.shape[:-1], 1)), z[..., :MAX_BENT]], axis=-1)
    return (terms[..., None] * terms[..., None, :]).reshape(*z.shape[:-1], -1)


def widened(normal: Array, uniform: Array) -> Array:
    """A draw of z: standard normal, or now and then wider, which keeps the weights bounded."""
    return normal * jnp.where(uniform < _WIDE_SHARE, _width(len(normal)), 1)


def log_density(z: Array) -> Array:
    """Of `widened`, up to a constant. It ends at `farthest`, which spares solvers that throw."""
    size, squares = z.shape[-1], inner(z, z)
    width = _width(size)
    narrow = float(np.log1p(-_WIDE_SHARE)) - squares / 2
    wide = float(np.log(_WIDE_SHARE) - size * np.log(width)) - squares / (2 * width**2)
    # `logaddexp` would compile to ten times the code.
    total = jnp.maximum(narrow, wide) + jnp.log(1 + jnp.exp(-jnp.abs(narrow - wide)))
    return jnp.where(is_in_range(z), total, -jnp.inf)


def is_in_range(z: Array) -> Array:
    return inner(z, z) <= farthest(z.shape[-1]) ** 2


def farthest(size: int, beyond: float = 0.005) -> float:
    """The length of z that this share of the widened draws would exceed."""
    return _width(size) * float(special.chdtri(size, beyond)) ** 0.5


def log_normaliser(atlas: Atlas) -> float:
    """What the log weights leave out, of an integral over the latents in their own units."""
    # The volumes are in the units of the fit, and the readers in the latents' own.
    log_units = -np.linalg.slogdet(atlas.reader[0].astype(float))[1] - atlas.log_volume[0]
    log_shares = special.logsumexp(atlas.log_share.astype(float))
    return float(log_units + log_shares + atlas.axes.shape[1] / 2 * np.log(2 * np.pi))


def padded(atlas: Atlas) -> Atlas:
    """To the usual number of charts, so that the atlases of like problems share compiled code."""
    extra = max(USUAL_CHARTS - len(atlas.depth), 0)
    whole = Atlas(*(np.concatenate([leaf, np.repeat(leaf[:1], extra, 0)]) for leaf in atlas))
    whole.log_share[len(atlas.depth) :] = -np.inf
    return whole


class Claims(NamedTuple):
    """What each chart makes of one point."""

    z: Array
    log_densities: Array  # of proposing it, over det G
    log_claims: Array  # the same, faded where the point lies deeper than the chart's own do


def claims(atlas: Atlas, surface: Surface, point: Point) -> Claims:
    """Any rule of fading is exact. It keeps a chart from claiming a parallel branch."""
    scale, size = units(surface), surface.dimension
    coordinates = jnp.einsum("kij,kj->ki", atlas.reader, point.position * scale - atlas.centre)
    z, v = coordinates[:, :size], coordinates[:, size:]
    log_densities = atlas.log_share - atlas.log_volume + log_density(z)
    if not surface.num_rows:
        return Claims(z, log_densities, log_densities)
    # The duals are G⁻¹J, so this determinant is that of J·normals over det G.
    duals = surface.duals(point) / scale
    if surface.num_rows <= _MAX_UNROLLED:  # as a sum, it fuses
        log_densities += jax.vmap(_log_positive_det)(inner(duals[:, None], atlas.normals[:, None]))
    elif surface.num_rows <= FEW_ROWS:
        log_densities += jax.vmap(_log_positive_det)(duals @ atlas.normals.mT)
    else:  # one at a time, since batches of large factorisations can deadlock on a few cores
        signs, logs = lax.map(jnp.linalg.slogdet, duals @ atlas.normals.mT)
        log_densities += jnp.where((signs > 0) & jnp.isfinite(logs), logs, -jnp.inf)
    fading = _FADING / 2 * jnp.log(jnp.maximum(1, inner(v, v) / atlas.depth**2))
    return Claims(z, log_densities, log_densities - fading)


def covers(atlas: Atlas, points: np.ndarray) -> np.ndarray:
    """Whether each lies where some chart usually proposes. The atlas may have further axes."""
    size, is_covered = atlas.axes.shape[-2], np.zeros(len(points), bool)
    for index in np.argwhere(np.isfinite(atlas.log_share)):
        centre, reader, depth = (a[*index] for a in (atlas.centre, atlas.reader, atlas.depth))
        parts = np.split((points - centre) @ reader.T, [size], axis=1)
        z, v = (np.linalg.norm(part, axis=1) for part in parts)
        is_covered |= (z <= farthest(size)) & (v <= 2 * depth)
    return is_covered


def _width(size: int) -> float:
    return 1 + size**-0.5


def _log_positive_det(matrix: Array) -> Array:
    """−∞ past a fold, where the sign turns. The charts' triangular form spares the pivoting."""
    size = len(matrix)

    def eliminate(index: Array | int, matrix: Array) -> Array:
        below = jnp.where(jnp.arange(size) > index, matrix[:, index] / matrix[index, index], 0)
        return matrix - below[:, None] * matrix[index]

    if size <= _MAX_UNROLLED:
        value, sign = jnp.zeros((), matrix.dtype), jnp.ones((), matrix.dtype)
        for _ in range(size):
            value, sign = value + jnp.log(jnp.abs(matrix[0, 0])), sign * jnp.sign(matrix[0, 0])
            matrix = matrix[1:, 1:] - matrix[1:, :1] / matrix[0, 0] * matrix[:1, 1:]
    else:
        pivots = jnp.diagonal(lax.fori_loop(0, size - 1, eliminate, matrix))
        value, sign = jnp.sum(jnp.log(jnp.abs(pivots))), jnp.prod(jnp.sign(pivots))
    return jnp.where((sign > 0) & jnp.isfinite(value), value, -jnp.inf)
