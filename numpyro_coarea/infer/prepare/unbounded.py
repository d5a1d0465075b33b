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
from scipy import sparse

from numpyro_coarea._util.jaxprs import dependent_outputs, equations, stepped_outputs
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.jacobian.sparsity import sparsity_pattern
from numpyro_coarea.manifold.polytope.extent import endless
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.linear import (
    MAX_ENTRIES,
    affine_maps,
    box_walls,
    ends_of,
    read_part,
    sides_of,
)
from numpyro_coarea.model.pins import box_of, own_prior
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Message, Trace

Values = dict[str, Array]

# Their parameters are all that their density reads, which a user's own class need not ensure.
_PLAIN = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.LogNormal, dist.Logistic)


def require_bounded(model: BoundModel, table: SiteTable, trace: Trace) -> None:
    is_flat = {site.name: _is_flat(trace[site.name]) for site in table.latents}
    if places := unconfined(model, trace, is_flat):
        raise ConstraintError(
            f"The posterior is improper: {table.place_names(places)} can grow without end, since "
            "the prior is flat there and no row, bound or likelihood confines it. Give these "
            "unbounded latents a proper prior, or bound them with `inequality`."
        )


def unconfined(
    model: BoundModel, trace: Trace, is_flat: Mapping[str, np.ndarray]
) -> list[tuple[str, int]]:
    """The flat entries that some such ray moves. `is_flat` has every latent site."""
    if not any(each.any() for each in is_flat.values()):
        return []
    shapes = {name: each.shape for name, each in is_flat.items()}
    values = {name: jnp.asarray(trace[name]["value"], float) for name in shapes}
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    sides = [side for s in sites.values() if traces.is_inequality(s) for side in sides_of(s)]

    def parts(values: Values) -> list[Array]:
        """What must not fall along a ray, and then what must not change."""
        there = model.trace_with(values)
        rooms = [read_part(there[s.site], s.is_upper).ravel()[s.entries] for s in sides]
        rest = (part for name, site in sites.items() for part in _parts(there[name], site))
        return rooms + [jnp.ravel(jnp.asarray(part, float)) for part in rest]

    def linear_parts(own: Array) -> list[Array]:
        found = parts(split_sites(at.at[flat].set(own), shapes))
        return [found[index] for index in linear]

    try:
        linear, is_read = _structure(parts, values, is_flat)
        at, flat = (
            _flattened(values, shapes),
            np.flatnonzero(_flattened(is_flat, shapes) & ~is_read),
        )
        found = affine_maps(linear_parts, at[flat]) if linear and len(flat) else []
    except Exception:  # without a forward derivative nothing can be shown
        return []
    maps = {index: each for index, each in zip(linear, found, strict=False) if each is not None}
    if not len(flat) or len(maps) < len(linear):
        return []
    own = (
        box_walls(trace[name], side, shapes) for name in shapes for side in sides_of(trace[name])
    )
    walls = [each[:, flat] for each in own] + [m[:, :-1] for i, m in maps.items() if i < len(sides)]
    rows = [each[:, :-1] for index, each in maps.items() if index >= len(sides)]
    none = sparse.csr_array((0, len(flat)))
    loose = flat[endless(*(sparse.vstack([none, *each], format="csr") for each in (rows, walls)))]
    is_loose = split_sites(np.isin(np.arange(len(at)), loose), shapes)
    return [(name, int(i)) for name, each in is_loose.items() for i in np.flatnonzero(each)]


def _is_flat(site: Message) -> np.ndarray:
    prior, mask = own_prior(site["fn"])
    is_flat = np.logical_or(isinstance(prior, dist.ImproperUniform), np.logical_not(mask))
    is_plain = box_of(site["fn"].support) is not None and "_control_flow_done" not in site
    lower, upper = ends_of(site)
    is_open = ~(np.isfinite(lower) & np.isfinite(upper))
    return np.broadcast_to(is_flat & is_open & is_plain, np.shape(site["value"]))


def _parts(site: Message, first: Message) -> list[Any]:
    """All that its density depends on. `first` is the same site in a run that is not traced."""
    (base, mask), scale = unwrap(site["fn"]), [] if site["scale"] is None else [site["scale"]]
    if traces.is_inequality(site):
        return []
    if traces.is_hard(site):
        return [read_part(site, None)]
    parts = [mask, *scale, *jax.tree.leaves(site["fn"].support if traces.is_latent(site) else ())]
    is_level = isinstance(own_prior(site["fn"])[0], dist.ImproperUniform | dist.Uniform)
    if not np.any(unwrap(first["fn"])[1]) or (is_level and traces.is_latent(site)):
        return parts
    if type(base) in _PLAIN:
        parameters = [getattr(base, name) for name in base.arg_constraints]
        return [*parts, *(jnp.where(mask, each, 0) for each in (*parameters, site["value"]))]
    return [*parts, site["fn"].log_prob(site["value"])]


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
    for name, is_stepped in zip(moving, steps.any(axis=1), strict=True):
        split_sites(is_read, shapes)[name] |= is_stepped
    return np.flatnonzero(reads.any(axis=0) & is_linear).tolist(), is_read


def _flattened(values: Mapping[str, Any], names: Iterable[str]) -> Array:
    return jnp.concatenate([jnp.ravel(values[name]) for name in names])
