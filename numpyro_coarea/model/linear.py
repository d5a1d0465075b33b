"""The parts of a model that are linear in its latents' own values: rows, inequalities, supports."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from scipy import sparse

from numpyro_coarea._util.jaxprs import dependent_outputs, stepped_outputs
from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.ends import box_of
from numpyro_coarea.model.pins import Pin, own_prior
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Message, Trace

MAX_ENTRIES = 10_000_000  # of the rows and inequalities, by the latents


class _Part(NamedTuple):
    """Some entries of a hard site, or of one side of an inequality or of a support."""

    site: str
    is_upper: bool | None  # None for a hard site
    entries: np.ndarray


@dataclass(frozen=True)
class LinearParts:
    """Affine maps of the values, with the constant in the last column.

    Attributes:
        rows: which must be zero. `row_places` has their sites and entries.
        walls: which must not be negative. `wall_places` has theirs.
        is_whole: whether every hard row, inequality and support is among them.
        spreads: each value's under its prior, or NaN where that is flat or unknown.
    """

    model: BoundModel
    shapes: dict[str, tuple[int, ...]]  # of the values
    rows: sparse.csr_array
    row_places: list[tuple[str, int]]
    walls: sparse.csr_array
    wall_places: list[Pin]
    is_whole: bool
    spreads: np.ndarray

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """Where each latent site's entries are among the values."""
        return split_sites(np.arange(len(self.spreads)), self.shapes)

    def column_of(self, wall: int) -> int:
        """Of the latent whose support has this wall."""
        place = self.wall_places[wall]
        return int(self.columns[place.site].flat[place.entry])

    def flatten(self, trace: Trace) -> Array:
        return _values(trace, self.shapes)

    def potential(self, values: Array) -> Array:
        """Of the priors, the likelihoods and the noisy rows."""
        trace = self.model.trace_with(split_sites(values, self.shapes))
        sites = (site for site in trace.values() if site["type"] == "sample")
        kept = (s for s in sites if not (traces.is_hard(s) or traces.is_inequality(s)))
        return -sum(map(traces.log_density, kept), jnp.zeros(()))


def read_linear(model: BoundModel, table: SiteTable, trace: Trace) -> LinearParts | None:
    """None if the model is too large, or has no bound that a linear row could meet."""
    shapes = {site.name: np.shape(trace[site.name]["value"]) for site in table.latents}
    hard = [_Part(site.name, None, site.used.values) for site in table.hard if site.used]
    bounds = [part for site in table.lifted for part in sides_of(trace[site.name])]
    boxes = [part for name in shapes for part in sides_of(trace[name])]
    count, at = sum(len(part.entries) for part in hard + bounds), _values(trace, shapes)
    if not (bounds or (hard and boxes)) or count * len(at) > MAX_ENTRIES:
        return None

    def read(parts: list[_Part], values: Array) -> list[Array]:
        there = model.trace_with(split_sites(values, shapes))
        return [read_part(there[part.site], part.is_upper).ravel()[part.entries] for part in parts]

    def slopes(values: Array, move: Array) -> tuple[list[Array], list[Array]]:
        moved = jax.jvp(lambda x: read(hard + bounds, x), (values,), (move,))[1]
        there = model.trace_with(split_sites(values, shapes))
        return moved, [
            jnp.asarray(ends_of(there[part.site])[bool(part.is_upper)]) for part in boxes
        ]

    try:
        varies = dependent_outputs(jax.make_jaxpr(slopes)(at, at), [True, False])
        steps = stepped_outputs(jax.make_jaxpr(partial(read, hard + bounds))(at), [True])
        marked = zip(hard + bounds, varies, steps, strict=False)
        parts = [part for part, is_curved, has_step in marked if not (is_curved or has_step)]
        found = affine_maps(lambda values: read(parts, values), at) if parts else []
    except Exception:  # without a forward derivative nothing can be shown to be linear
        return None
    maps = [(part, each) for part, each in zip(parts, found, strict=True) if each is not None]
    if not maps:
        return None
    fixed = [part for part, bad in zip(boxes, varies[len(hard + bounds) :], strict=True) if not bad]
    maps += [(part, box_walls(trace[part.site], part, shapes)) for part in fixed]
    are_boxes = all(box_of(trace[name]["fn"].support) for name in shapes)
    are_plain = not any("_control_flow_done" in trace[name] for name in shapes)

    def gathered(are_walls: bool) -> tuple[sparse.csr_array, list]:
        own = [(part, each) for part, each in maps if (part.is_upper is not None) == are_walls]
        places = [Pin(p.site, int(entry), bool(p.is_upper)) for p, _ in own for entry in p.entries]
        none = sparse.csr_array((0, len(at) + 1))
        matrix = sparse.vstack([none, *(each for _, each in own)], format="csr")
        return matrix, places if are_walls else [place[:2] for place in places]

    is_whole = are_boxes and are_plain and len(maps) == len(varies)
    spreads = np.concatenate([_spreads(trace[name]).ravel() for name in shapes])
    return LinearParts(model, shapes, *gathered(False), *gathered(True), is_whole, spreads)


def crossed_bounds(model: BoundModel, trace: Trace) -> Iterator[tuple[str, np.ndarray]]:
    """The inequalities whose ends are the wrong way round whatever the latents, and where."""
    for name in (name for name, site in trace.items() if traces.is_inequality(site)):
        is_used = unwrap(trace[name]["fn"])[1]
        places = np.argwhere(np.greater(*ends_of(trace[name])) & np.asarray(is_used))
        if len(places) and not has_latent_ends(model, trace, name):
            yield name, places[0]


def far_ends(model: BoundModel, trace: Trace, pins: Collection[Pin]) -> list[Pin]:
    """The ends opposite pinned entries of inequalities, where they still bound some latents."""
    found = []
    for name in sorted({pin.site for pin in pins if traces.is_inequality(trace[pin.site])}):
        sides = sides_of(trace[name]) if has_latent_ends(model, trace, name) else ()
        ends = (Pin(name, int(i), bool(side.is_upper)) for side in sides for i in side.entries)
        found += [end for end in ends if end._replace(is_upper=not end.is_upper) in pins]
    return found


def has_latent_ends(model: BoundModel, trace: Trace, name: str) -> bool:
    latents = {key: site["value"] for key, site in trace.items() if traces.is_latent(site)}
    ends = jax.make_jaxpr(lambda values: ends_of(model.trace_with(values)[name]))(latents)
    return any(dependent_outputs(ends, [True] * len(latents)))


def _spreads(site: Message) -> np.ndarray:
    """A uniform prior's ends are among the walls, which allow for their being far."""
    (prior, mask), spreads = own_prior(site["fn"]), np.array(np.nan)
    if not isinstance(prior, dist.Uniform):
        with suppress(NotImplementedError, AttributeError):
            spreads = np.sqrt(np.where(mask, np.asarray(prior.variance, float), np.nan))
    return np.broadcast_to(np.where(np.isfinite(spreads), spreads, np.nan), shape_of(site))


def _values(trace: Trace, shapes: dict[str, tuple[int, ...]]) -> Array:
    return jnp.concatenate([jnp.ravel(trace[name]["value"]) for name in shapes]).astype(float)


def ends_of(site: Message) -> tuple[Any, Any]:
    if traces.is_inequality(site):
        return unwrap(site["fn"])[0].lower, unwrap(site["fn"])[0].upper
    # A support inside NumPyro's `scan` is out of reach of a handler that would pin it.
    is_plain = traces.is_latent(site) and "_control_flow_done" not in site
    return (is_plain and box_of(site["fn"].support)) or (-np.inf, np.inf)


def shape_of(site: Message) -> tuple[int, ...]:
    return np.shape(site["value"]) if traces.is_latent(site) else site["fn"].shape()


def sides_of(site: Message) -> Iterator[_Part]:
    is_used = unwrap(site["fn"])[1] if traces.is_inequality(site) else True
    for is_upper, end in zip((False, True), ends_of(site), strict=True):
        is_wall = np.broadcast_to(np.isfinite(end) & np.asarray(is_used), shape_of(site))
        if is_wall.any():
            yield _Part(site["name"], is_upper, np.flatnonzero(is_wall))


def read_part(site: Message, is_upper: bool | None) -> Array:
    if is_upper is None:
        return read_rows(site).residual
    fn = unwrap(site["fn"])[0]
    return jnp.broadcast_to(fn.upper - fn.loc if is_upper else fn.loc - fn.lower, shape_of(site))


def affine_maps(fn: Callable[[Array], list[Array]], at: Array) -> list[sparse.csr_array | None]:
    """None for a part that its constant slope does not explain, as a custom derivative may not."""

    def measure(points: Array) -> tuple[list[Array], list[Array]]:
        def column(index: Array) -> list[Array]:
            return jax.jvp(fn, (points[1],), (jax.nn.one_hot(index, len(at), dtype=at.dtype),))[1]

        return lax.map(fn, points), lax.map(column, jnp.arange(len(at)), batch_size=64)

    points = np.outer([0, 1, -7.3, 1e3], at).astype(at.dtype)
    results = []
    for values, columns in zip(*call_staged(measure, points), strict=True):
        columns, constant = columns.astype(float), values[0].astype(float)
        size = np.abs(points) @ np.abs(columns) + np.abs(constant)
        misses = np.abs(points @ columns + constant - values)
        is_affine = np.all(misses <= np.finfo(at.dtype).eps ** 0.6 * size)
        results.append(sparse.csr_array(np.c_[columns.T, constant]) if is_affine else None)
    return results


def box_walls(site: Message, part: _Part, shapes: dict[str, tuple[int, ...]]) -> sparse.csr_array:
    size = sum(int(np.prod(shape)) for shape in shapes.values())
    columns = split_sites(np.arange(size), shapes)[part.site].ravel()[part.entries]
    ends = np.broadcast_to(ends_of(site)[bool(part.is_upper)], shape_of(site)).ravel()[part.entries]
    walls = sparse.hstack([sparse.eye_array(size, format="csr")[columns], -ends[:, None] * 1.0])
    return sparse.csr_array(-walls if part.is_upper else walls)
