"""Charts of the surface, and the density with which each proposes a point.

A chart draws z, and solves the rows for v at centre + z·axes + v·normals. With respect to δ(c)dx
that point has the density q(z)·|det(J·normals)|/volume, so the co-area factor needs no Gram matrix.
Charts are in the latents' own units, and so outlive any change of the mass matrix.
"""

from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from numpyro_coarea._util.tracing import array_module
from numpyro_coarea.manifold.jacobian.factors import inner
from numpyro_coarea.manifold.surface import AnyArray, Surface

MAX_BENT = 12  # coordinates of z on which the first guess of v depends
FEW_ROWS = 32  # past this, batches of factorisations can deadlock on a few cores
USUAL_CHARTS = 8  # only separate basins make more
_WIDE_SHARE, _WIDE_SIZE = 0.15, 128  # in more dimensions the prior bounds the tails, and it falls
_TAIL = 0.3  # a hyperparameter is the sinh of this times a normal, over this
_MAX_UNROLLED = 4
_FADING = 8  # the power by which a chart's claim falls off past its depth


class Drift(NamedTuple):
    """How a chart follows the hyperparameters, by the `quadratics` of their part of z·axes."""

    centre: AnyArray  # (terms, d)
    log_growth: AnyArray  # (terms, d), of every move from that centre
    inverse: AnyArray  # (terms, m, m), from the rows to v


class AtMode(NamedTuple):
    """What a chart that is not plain was made from, for a later fit to compare with its own."""

    position: AnyArray  # (d,), in the latents' own units
    spread: AnyArray  # (d,), likewise; 0 for a hyperparameter
    slope: AnyArray  # (d,), of ½ log det G, per unit of the latents
    root: AnyArray  # as in `Mode`


class Chart(NamedTuple):
    """For d coordinates and m rows. An atlas is a stack of these, with one more axis in front.

    A chart of low rank has r < d − m axes. Its z has d more entries, which make a move of the size
    of `spread` in all other directions of its plane.
    """

    centre: AnyArray  # (d,)
    axes: AnyArray  # (r, d): the hyperparameters', then those along which the surface bends most
    normals: AnyArray  # (m, d), turned so that J·normals is near a positive triangle
    reader: AnyArray  # (r + m, d), from a position to its coordinates along those
    duals: AnyArray  # (m, d), the typical move along the normals that changes each row by one
    bend: AnyArray  # from the `quadratics` of z to a guess of v
    depth: AnyArray  # how far v usually goes
    tolerance: AnyArray  # of most points of the surface here
    log_volume: AnyArray  # of all its directions
    log_share: AnyArray  # of the proposals; −∞ in a chart that only pads the atlas
    spread: AnyArray = None  # (d,)
    drift: Drift | None = None
    at_mode: AtMode | None = None

    @property
    def dimension(self) -> int:
        return self.normals.shape[-1] - self.normals.shape[-2]

    @property
    def num_drawn(self) -> int:
        """The length of z."""
        return self.axes.shape[-2] + (0 if self.spread is None else self.spread.shape[-1])

    @property
    def num_hyperparameters(self) -> int:
        return 0 if self.drift is None else isqrt(self.drift.centre.shape[-2]) - 1

    @property
    def is_plain(self) -> bool:
        """Whether it is a Gaussian of full rank."""
        return self.spread is None and self.drift is None

    @property
    def is_refitted(self) -> bool:
        """Whether weighted points shape it. In low rank they do so only about a fold."""
        return self.is_plain or self.bend.shape[-2] > 1


Atlas = Chart


class Guess(NamedTuple):
    """Where the solve for one z begins."""

    position: AnyArray
    growth: AnyArray  # of the normals; None unless the chart drifts
    inverse: AnyArray  # from the rows to v
    squares: AnyArray  # of the part of z that counts


def units(surface: Surface) -> AnyArray:
    """What a position on this surface is multiplied by, to give a chart's coordinates."""
    xp = surface.scale.__array_namespace__()
    return xp.concatenate([surface.scale, xp.ones(surface.num_lifted, surface.scale.dtype)])


def quadratics(z: AnyArray, count: int = MAX_BENT) -> AnyArray:
    """The products of pairs of 1 and the leading coordinates, along the last axis."""
    xp = z.__array_namespace__()
    terms = xp.ones_like(z, shape=(*z.shape[:-1], 1))
    terms = xp.concatenate([terms, z[..., :count]], axis=-1) if count else terms
    return (terms[..., None] * terms[..., None, :]).reshape(*z.shape[:-1], -1)


def placed(atlas: Atlas, index: AnyArray, z: AnyArray) -> Guess:
    """Under `vmap`, a product with every chart is cheaper than a copy of one for each lane."""
    xp, rank, num_fixed = array_module((atlas, z)), atlas.axes.shape[1], atlas.num_hyperparameters
    along = z[:rank]
    if num_fixed:
        along = xp.where(np.arange(rank) < num_fixed, xp.sinh(_TAIL * along) / _TAIL, along)
    terms = quadratics(along, isqrt(atlas.bend.shape[1]) - 1)
    v, growth = xp.sum(terms[:, None] * atlas.bend[index], axis=0), None
    move = (along @ atlas.axes)[index] + along_normals(atlas, index, v)
    squares = xp.sum(z[:rank] ** 2)
    if atlas.spread is not None:
        rest = beyond_axes(atlas, index, z[rank:])
        move, squares = move + atlas.spread[index] * rest, squares + rest @ rest
    if atlas.drift is None:
        inverse = (atlas.duals @ atlas.reader[:, rank:].mT)[index]
    else:
        terms = quadratics(along, num_fixed)
        growth = xp.exp((terms @ atlas.drift.log_growth)[index])
        move = move * growth + (terms @ atlas.drift.centre)[index]
        inverse = xp.einsum("t,ktij->kij", terms, atlas.drift.inverse)[index]
    return Guess(atlas.centre[index] + move, growth, inverse, squares)


def along_normals(atlas: Atlas, index: AnyArray, v: AnyArray) -> AnyArray:
    if len(v) > _MAX_UNROLLED:
        return (v @ atlas.normals)[index]
    return (v[:, None] * atlas.normals[index]).sum(axis=0)  # as a sum, it fuses


def beyond_axes(atlas: Atlas, index: AnyArray, noise: AnyArray) -> AnyArray:
    """Its part along none of a chart's axes or normals, in units of the spread."""
    rank, spread = atlas.axes.shape[1], atlas.spread[index]
    inside = (atlas.reader @ (spread * noise))[index]
    move = (inside[:rank] @ atlas.axes)[index] + along_normals(atlas, index, inside[rank:])
    return _over(spread * noise - move, spread)


def read(chart: Chart, position: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """The inverse of `placed`, for one chart: z, v, the growth and what it adds to the volume."""
    xp = array_module((chart, position))
    rank, num_fixed = len(chart.axes), chart.num_hyperparameters
    move, growth, log_volume = position - chart.centre, None, 0
    if chart.drift is not None:
        terms = quadratics(along := chart.reader[:num_fixed] @ move, num_fixed)
        log_growth = terms @ chart.drift.log_growth
        move = (move - terms @ chart.drift.centre) / (growth := xp.exp(log_growth))
        log_volume = log_growth.sum() + xp.log1p((_TAIL * along) ** 2).sum() / 2
    inside = chart.reader @ move
    z = inside[:rank]
    if num_fixed:
        z = xp.where(np.arange(rank) < num_fixed, xp.arcsinh(_TAIL * z) / _TAIL, z)
    if chart.spread is not None:
        rest = move - inside[:rank] @ chart.axes - inside[rank:] @ chart.normals
        z = xp.concatenate([z, _over(rest, chart.spread)])
    return z, inside[rank:], growth, log_volume


def log_tails(along: np.ndarray) -> np.ndarray:
    """The log density with which hyperparameters are drawn, over that of a standard normal."""
    z = np.arcsinh(_TAIL * along) / _TAIL
    return np.sum(along**2 - z**2 - np.log1p((_TAIL * along) ** 2), axis=-1) / 2


def width_from(uniform: Array, size: int, chance: Any = None) -> Array:
    """Of a draw of z: one, or now and then more, which keeps the weights bounded."""
    return jnp.where(uniform < (_wide_share(size) if chance is None else chance), _width(size), 1)


def log_density(z: Array, size: int) -> Array:
    """Of z, up to a constant. It ends at `farthest`, which spares solvers that raise."""
    narrow, wide = _log_parts(squares := inner(z, z), size)
    # `logaddexp` would compile to ten times the code.
    total = jnp.maximum(narrow, wide) + jnp.log(1 + jnp.exp(-jnp.abs(narrow - wide)))
    return jnp.where(squares <= farthest(size) ** 2, total, -jnp.inf)


def chance_of_wide(squares: Array, size: int) -> Array:
    narrow, wide = _log_parts(squares, size)
    return jax.nn.sigmoid(wide - narrow)


def farthest(size: int, beyond: float = 0.005) -> float:
    """The length of z that this share of the widened draws would exceed."""
    return _width(size) * float(special.chdtri(size, beyond)) ** 0.5


def log_normaliser(atlas: Atlas) -> float:
    """What the log weights leave out, of an integral over the latents in their own units."""
    log_units = 0.0
    if atlas.spread is None:  # a stored volume may be in the units of its fit, and no reader is
        log_units = -np.linalg.slogdet(atlas.reader[0].astype(float))[1] - atlas.log_volume[0]
    log_shares = special.logsumexp(atlas.log_share.astype(float))
    return float(log_units + log_shares + atlas.dimension / 2 * np.log(2 * np.pi))


def padded(atlas: Atlas) -> Atlas:
    """To the usual number of charts, so that the atlases of like problems share compiled code."""
    extra = max(USUAL_CHARTS - len(atlas.depth), 0) * atlas.is_plain
    whole = jax.tree.map(lambda leaf: np.concatenate([leaf, np.repeat(leaf[:1], extra, 0)]), atlas)
    whole.log_share[len(atlas.depth) :] = -np.inf
    return whole


class Claims(NamedTuple):
    """What each chart makes of one point."""

    z: Array
    log_densities: Array  # of proposing it, over det G
    log_claims: Array  # the same, faded where the point lies deeper than the chart's own do


def claims(atlas: Atlas, surface: Surface, position: Array, duals: Array) -> Claims:
    """Any rule of fading is exact. It keeps a chart from claiming a parallel branch."""
    scale = units(surface)
    z, v, growth, log_volume = jax.vmap(read, (0, None))(atlas, position * scale)
    log_densities = atlas.log_share - atlas.log_volume + log_density(z, atlas.dimension)
    log_densities -= 0 if growth is None else log_volume
    if not surface.num_rows:
        return Claims(z, log_densities, log_densities)
    # The duals are G⁻¹J, so this determinant is that of J·normals over det G.
    duals = duals / scale
    normals = atlas.normals if growth is None else atlas.normals * growth[:, None]
    log_densities += log_overlaps(duals, normals)
    fading = _FADING / 2 * jnp.log(jnp.maximum(1, inner(v, v) / atlas.depth**2))
    return Claims(z, log_densities, log_densities - fading)


def log_overlaps(duals: Array, normals: Array) -> Array:
    """log det(duals·normalsᵀ) for each chart, or −∞ if that is not positive."""
    # Not as a sum: JAX 0.10.2 gets that wrong in float32, for one chart of many latents.
    products = duals @ normals.mT
    if len(duals) <= FEW_ROWS:
        return jax.vmap(_log_positive_det)(products)
    signs, logs = lax.map(jnp.linalg.slogdet, products)
    return jnp.where((signs > 0) & jnp.isfinite(logs), logs, -jnp.inf)


def covers(atlas: Atlas, points: np.ndarray) -> np.ndarray:
    """Whether each lies where some chart usually proposes. The atlas may have further axes."""
    is_covered = np.zeros(len(points), bool)
    for index in np.argwhere(np.isfinite(atlas.log_share)):
        chart = jax.tree.map(lambda leaf, at=tuple(index): leaf[at], atlas)
        z, v = np.transpose([list(map(np.linalg.norm, read(chart, each)[:2])) for each in points])
        is_covered |= (z <= farthest(atlas.dimension)) & (v <= 2 * chart.depth)
    return is_covered


def _over(move: AnyArray, spread: AnyArray) -> AnyArray:
    return move / array_module(spread).where(spread > 0, spread, np.inf)


def _log_parts(squares: Array, size: int) -> tuple[Array, Array]:
    width, share = _width(size), _wide_share(size)
    narrow = float(np.log1p(-share)) - squares / 2
    return narrow, float(np.log(share) - size * np.log(width)) - squares / (2 * width**2)


def _width(size: int) -> float:
    return 1 + size**-0.5


def _wide_share(size: int) -> float:
    return _WIDE_SHARE * min(1, _WIDE_SIZE / size)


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
