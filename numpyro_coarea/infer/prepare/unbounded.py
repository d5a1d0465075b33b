"""Flat latents that nothing confines, so that the posterior is improper.

A verdict is a proof: a ray along which the program's structure shows that no row, density or
factor changes, and no bound comes nearer. Whatever reads a latent in a way that is not linear is
taken to confine it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from scipy import sparse

from numpyro_coarea._util.jaxprs import dependent_outputs, equations, stepped_outputs
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.jacobian.sparsity import sparsity_pattern
from numpyro_coarea.manifold.polytope.extent import endless
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.ends import box_of, entrywise
from numpyro_coarea.model.linear import (
    MAX_ENTRIES,
    affine_maps,
    box_walls,
    ends_of,
    read_part,
    sides_of,
)
from numpyro_coarea.model.pins import own_prior
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Message, Trace

Values = dict[str, Array]

_SHIFTING = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
_ORDERED = (constraints.ordered_vector, constraints.positive_ordered_vector)
# Their leaves are all that their density reads, which a user's own class need not ensure.
_PLAIN_MODULES = (dist.Normal.__module__, dist.Poisson.__module__)


def require_bounded(model: BoundModel, table: SiteTable, trace: Trace) -> None:
    is_flat = {site.name: _is_flat(trace[site.name]) for site in table.latents}
    if places := unconfined(model, trace, is_flat):
        raise improper(table.place_names(places))


def improper(names: str) -> ConstraintError:
    return ConstraintError(
        f"The posterior is improper: {names} can grow without end, since the prior is flat there "
        "and no row, bound or likelihood confines it. Give these unbounded latents a proper prior, "
        "or bound them with `inequality`."
    )


def flat_entries(table: SiteTable, trace: Trace) -> np.ndarray:
    """Among the coordinates, those of flat latents that are real or bounded on one side."""
    marks = [np.zeros(site.size, bool) for site in table.latents]
    for own, site in zip(marks, table.latents, strict=True):
        if not site.is_added and box_of(trace[site.name]["fn"].support):
            own[:] = np.ravel(_is_flat(trace[site.name]))
    return np.concatenate(marks)


def unconfined(
    model: BoundModel, trace: Trace, is_flat: Mapping[str, np.ndarray]
) -> list[tuple[str, int]]:
    """The flat entries that some such ray moves. `is_flat` has every latent site."""
    if not any(each.any() for each in is_flat.values()):
        return []
    shapes = {name: each.shape for name, each in is_flat.items()}
    values = {name: jnp.asarray(trace[name]["value"], float) for name in shapes}
    at = _flattened(values, shapes)

    def parts(values: Values) -> list[Array]:
        there = model.trace_with(values)
        found = [*_rooms(there, trace), *(p for n in trace for p in _parts(there[n], trace[n]))]
        return [jnp.ravel(jnp.asarray(each, float)) for each in found]

    def linear_parts(own: Array) -> list[Array]:
        found = parts(split_sites(at.at[moving].set(own), shapes))
        return [found[index] for index in linear]

    try:
        may_move = _with_followers(model, trace, values, is_flat)
        linear, is_read = _structure(parts, values, may_move)
        moving = np.flatnonzero(_flattened(may_move, shapes) & ~is_read)
        found = affine_maps(linear_parts, at[moving]) if linear and len(moving) else []
    except Exception:  # without a forward derivative nothing can be shown
        return []
    slopes = {i: each[:, :-1] for i, each in zip(linear, found, strict=False) if each is not None}
    if not len(moving) or len(slopes) < len(linear):
        return []
    count, none = len(_rooms(trace, trace)), sparse.csr_array((0, len(moving)))
    boxes = (box_walls(trace[n], side, shapes) for n in shapes for side in sides_of(trace[n]))
    walls = [
        none,
        *(each[:, moving] for each in boxes),
        *(s for i, s in slopes.items() if i < count),
    ]
    rows = [none, *(each for index, each in slopes.items() if index >= count)]
    loose = moving[endless(*(sparse.vstack(each, format="csr") for each in (rows, walls)))]
    is_loose = split_sites(np.isin(np.arange(len(at)), loose), shapes)
    return [(n, int(i)) for n in shapes for i in np.flatnonzero(is_loose[n] & is_flat[n])]


def _is_flat(site: Message) -> np.ndarray:
    (prior, mask), support = own_prior(site["fn"]), site["fn"].support
    is_flat = np.logical_or(isinstance(prior, dist.ImproperUniform), np.logical_not(mask))
    is_known = box_of(support) is not None or entrywise(support) in _ORDERED
    lower, upper = ends_of(site)
    is_open = ~(np.isfinite(lower) & np.isfinite(upper)) & ("_control_flow_done" not in site)
    return np.broadcast_to(is_flat & is_open & is_known, np.shape(site["value"]))


def _with_followers(
    model: BoundModel, trace: Trace, values: Values, is_flat: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A latent that is centred on a flat one can move along with it."""
    shifting = [name for name in trace if name in values and _is_shifting(trace[name])]

    def centres(values: Values) -> list[Array]:
        there = model.trace_with(values)
        return [jnp.asarray(unwrap(there[name]["fn"])[0].loc) for name in shifting]

    may_move = dict(is_flat)
    program = jax.make_jaxpr(centres)(values) if shifting else None
    for index, name in enumerate(shifting):
        marks = [bool(may_move[other].any()) for other in sorted(values)]
        may_move[name] = may_move[name] | dependent_outputs(program, marks)[index]
    return may_move


def _is_shifting(site: Message) -> bool:
    return type(unwrap(site["fn"])[0]) in _SHIFTING


def _rooms(run: Trace, first: Trace) -> list[Any]:
    """What must not fall along a ray, but for a box's own. `first` is a run that is not traced."""
    found = []
    for name, site in first.items():
        if traces.is_inequality(site):
            found += [read_part(run[name], s.is_upper).ravel()[s.entries] for s in sides_of(site)]
        elif traces.is_latent(site) and (support := entrywise(site["fn"].support)) in _ORDERED:
            zero = 0.0 if support is constraints.positive_ordered_vector else None
            found.append(jnp.diff(run[name]["value"], prepend=zero))
    return found


def _parts(site: Message, first: Message) -> list[Any]:
    """All that its density depends on, which must not change along a ray."""
    if site["type"] != "sample" or traces.is_inequality(site):
        return []
    if traces.is_hard(site):
        return [read_part(site, None)]
    (base, mask), is_latent = unwrap(site["fn"]), traces.is_latent(site)
    parts = jax.tree.leaves((mask, site["scale"], site["fn"].support if is_latent else None))
    is_level = isinstance(own_prior(site["fn"])[0], dist.ImproperUniform | dist.Uniform)
    if not np.any(unwrap(first["fn"])[1]) or (is_level and is_latent):
        return parts
    if type(base).__module__ not in _PLAIN_MODULES or base.event_dim:
        return [*parts, site["fn"].log_prob(site["value"])]
    read = [site["value"], *jax.tree.leaves(base)]
    if _is_shifting(site):
        read = [site["value"] - base.loc, base.scale, getattr(base, "df", 0)]
    return [*parts, *(each if mask is True else jnp.where(mask, each, 0) for each in read)]


def _structure(
    parts: Callable[[Values], list[Array]], values: Values, is_flat: Mapping[str, np.ndarray]
) -> tuple[list[int], np.ndarray]:
    """The parts that are linear in the flat entries, and the entries that the others may read."""
    moving = [name for name in sorted(values) if is_flat[name].any()]

    def slopes(values: Values, moves: Values) -> list[Array]:
        own = {name: values[name] for name in moving}
        return jax.jvp(lambda own: parts(values | own), (own,), (moves,))[1]

    program = jax.make_jaxpr(parts)(values)
    marks = {name: [name == other for other in sorted(values)] for name in moving}
    reads = np.array([dependent_outputs(program, each) for each in marks.values()])
    steps = np.array([stepped_outputs(program, each) for each in marks.values()])
    if any(each.primitive.name == "while" for each in equations(program)):
        steps = reads  # how long it runs has no derivative
    derivative = jax.make_jaxpr(slopes)(values, {name: values[name] for name in moving})
    is_curved = np.array(
        dependent_outputs(derivative, [True] * len(values) + [False] * len(moving))
    )
    count = sum(each.sum() for each in is_flat.values())
    is_large = np.array([each.size * count > MAX_ENTRIES for each in program.out_avals])
    is_linear = ~(is_curved | steps.any(axis=0) | is_large)

    shapes = {name: each.shape for name, each in is_flat.items()}
    is_read = np.zeros(sum(each.size for each in is_flat.values()), bool)
    if len(others := np.flatnonzero(reads.any(axis=0) & ~is_linear)):

        def curved(at: Array) -> Array:
            found = parts(split_sites(at, shapes))
            return jnp.concatenate([found[index] for index in others])

        links = sparsity_pattern(curved, _flattened(values, shapes), is_fine=True).links
        if links is None:
            steps = reads & ~is_linear
        else:
            is_read[links.nonzero()[1]] = True
    for name, is_stepped in zip(moving, steps, strict=True):
        split_sites(is_read, shapes)[name] |= is_stepped.any()
    return np.flatnonzero(reads.any(axis=0) & is_linear).tolist(), is_read


def _flattened(values: Mapping[str, Any], names: Iterable[str]) -> Array:
    return jnp.concatenate([jnp.ravel(values[name]) for name in names])
