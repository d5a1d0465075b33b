"""A model's log density as a vector of terms, from which groups of latents can be read.

Its vector of *values* holds the unconstrained latents. But where a site's entries or bounds hang
on each other, as ordered ones do, it holds the site's own values, so that one can move alone.
"""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer.util import potential_energy

from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea._util.summands import summands
from numpyro_coarea._util.trees import joined
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.roots.groups import Terms
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.ends import entrywise
from numpyro_coarea.model.pins import own_prior
from numpyro_coarea.model.prior import why_not_drawn
from numpyro_coarea.model.program import flat
from numpyro_coarea.model.rows import collect_rows, read_rows, site_shape
from numpyro_coarea.model.sites import LIFTABLE, is_scaled, unwrap
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Message, Trace, transform_of

_ORDERED = dist.constraints.ordered_vector, dist.constraints.positive_ordered_vector
_READINGS = (*LIFTABLE, dist.Cauchy, dist.Laplace, dist.Logistic)


@dataclass(frozen=True)
class Roles:
    """Of the latent sites, by name.

    Attributes:
        by_value: those that the vector holds by their own values.
        unread: those on which no data depend. They add no terms, and are drawn last.
        followers: others whose entries can be drawn from a prior that depends on latents.
    """

    table: SiteTable
    by_value: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    followers: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: BoundModel, table: SiteTable, trace: Trace) -> "Roles":
        reach = _reach(model, table)
        sites = {site.name: trace[site.name] for site in table.latents}
        plain = [n for n, s in sites.items() if own_prior(s["fn"])[0] is unwrap(s["fn"])[0]]
        drawn = [name for name in plain if not why_not_drawn(sites[name])]
        unread: list[str] = []
        for name in reversed([name for name in trace if name in drawn]):
            if {other for kind, other in reach[name] if kind == "term"} <= {name, *unread}:
                unread.append(name)
        shapes = {site.name: site.shape for site in table.latents}
        movable = [
            name
            for name in plain
            if name not in unread and "_control_flow_done" not in sites[name]
            if shapes[name] == np.shape(sites[name]["value"])
            if unwrap(sites[name]["fn"])[1] is True and not is_scaled(sites[name])
        ]

        def hangs(kind: str, name: str) -> bool:
            return any((kind, name) in reach[other] for other in sites if other != name)

        by_value = [
            name
            for name in movable
            if hangs("value", name) or entrywise(sites[name]["fn"].support) in _ORDERED
        ]
        followers = [
            name
            for name in movable
            if name in drawn and hangs("term", name)
            if not unwrap(sites[name]["fn"])[0].event_shape
        ]
        return cls(table, tuple(by_value), tuple(unread), tuple(followers))

    def marks(self, names: tuple[str, ...]) -> np.ndarray:
        """The entries of these sites."""
        sites = self.table.latents
        return np.repeat([site.name in names for site in sites], [site.size for site in sites])

    def terms(self, model: BoundModel) -> Terms:
        like, key = flat(self.table.num_latents), jax.random.key(0)
        mask = np.zeros(like.shape, bool)
        return Terms(
            values_fn=model.staged(self._values, like),
            rows_fn=model.staged(self._rows, like),
            terms_fn=model.staged(self._terms, like),
            follow_fn=model.staged(self._followed, key, like, mask),
            latents_fn=model.staged(self._latents, key, like),
            followers=np.flatnonzero(self.marks(self.followers)).astype(np.int32),
        )

    def row_places(self, trace: Trace) -> list[tuple[str, int]]:
        """The site and flat entry of each entry of `rows_fn`."""
        sizes = {name: math.prod(site_shape(s)) for name, s in trace.items() if _is_reading(s)}
        readings = [(name, entry) for name, size in sizes.items() for entry in range(size)]
        return self.table.hard_places + readings

    def _own(self, site: Message, params: dict[str, Array]) -> Array:
        value = params[site["name"]]
        return value if site["name"] in self.by_value else transform_of(site)(value)

    def trace(self, model: BoundModel, values: Array) -> Trace:
        return model.trace(fill=partial(self._own, params=self.table.unflatten(values)))

    def _values(self, model: BoundModel, latents: Array) -> Array:
        trace = model.trace_at(params := self.table.unflatten(latents))
        return self.table.flatten(params | {name: trace[name]["value"] for name in self.by_value})

    def _latents(self, model: BoundModel, key: Array, values: Array) -> Array:
        params = self.table.unflatten(values)
        trace = model.trace(
            key, lambda s: None if s["name"] in self.unread else self._own(s, params)
        )
        found = traces.unconstrained(trace)
        return self.table.flatten(params | {n: found[n] for n in self.by_value + self.unread})

    def _followed(self, model: BoundModel, key: Array, values: Array, mask: Array) -> Array:
        params, masks = self.table.unflatten(values), self.table.unflatten(mask)

        def fill(site: Message) -> Array:
            if (name := site["name"]) in self.followers:
                fresh = site["fn"](**site["kwargs"])
                fresh = fresh if name in self.by_value else transform_of(site).inv(fresh)
                params[name] = jnp.where(masks[name], fresh, params[name])
            return self._own(site, params)

        model.trace(key, fill)
        return self.table.flatten(params)

    def _rows(self, model: BoundModel, values: Array) -> Array:
        trace = self.trace(model, values)
        hard = (read_rows(trace[s.name]).residual.ravel()[s.used.values] for s in self.table.hard)  # type: ignore[union-attr]
        readings = (read_rows(site) for site in trace.values() if _is_reading(site))
        errors = (jnp.ravel(each.residual / each.noise) for each in readings)
        return joined(values[:0], *(each.astype(values.dtype) for each in (*hard, *errors)))

    def _terms(self, model: BoundModel, values: Array) -> Array:
        trace, params, priors = self.trace(model, values), self.table.unflatten(values), []
        for name in self.followers:
            value, transform = trace[name]["value"], transform_of(trace[name])
            prior = unwrap(trace[name]["fn"])[0].log_prob(value)
            if name in self.by_value:
                priors.append(prior + _inside(trace[name]))
            else:
                priors.append(prior + transform.log_abs_det_jacobian(params[name], value))
        return joined(*map(jnp.ravel, priors), summands(partial(self._total, model), values))

    def _total(self, model: BoundModel, values: Array) -> Array:
        """NumPyro adds the transforms' Jacobians, which its masks and scales then apply to."""
        params, apart = self.table.unflatten(values), self.followers + self.unread

        def fill(site: Message) -> Array | None:
            is_own = traces.is_latent(site) and site["name"] in apart + self.by_value
            return self._own(site, params) if is_own else None

        collector = collect_rows(handlers.seed(model.fn, 0))
        recorder = handlers.trace(handlers.substitute(collector, substitute_fn=fill))
        others = {name: p for name, p in params.items() if name not in apart + self.by_value}
        potential_energy(recorder, model.args, model.kwargs, others)
        parts = [_of_rows(site) for site in collector.sites.values() if not traces.is_hard(site)]
        for name, site in recorder.trace.items():
            if name in self.by_value and name not in apart:
                fn = copy.copy(site["fn"])
                fn._validate_args = False  # its own check of the support would tie all its entries
                parts += [fn.log_prob(site["value"]), _inside(site)]
            elif site["type"] == "sample" and name not in apart and name not in collector.sites:
                parts.append(traces.log_density(site))
        return sum(map(jnp.sum, parts), jnp.zeros(()))


def _inside(site: Message) -> Array:
    return jnp.where(jnp.isfinite(transform_of(site).inv(site["value"])), 0, -np.inf)


def _of_rows(site: Message) -> Array:
    rows = read_rows(site)
    if traces.is_inequality(site):
        return jnp.where((rows.residual < 0) & (-rows.residual < rows.noise), 0, -np.inf)
    return rows.log_densities(-rows.residual / rows.noise) - jnp.log(rows.noise)


def _is_reading(site: Message) -> bool:
    if traces.is_observed(site) and type(unwrap(site["fn"])[0]) in _READINGS:
        with suppress(ConstraintError):  # an ordinary likelihood may broadcast as no row does
            return site_shape(site) is not None
    return False


def _reach(model: BoundModel, table: SiteTable) -> dict[str, set[tuple[str, str]]]:
    """For each latent site, the sites whose "value" or whose "term" depends on it."""
    names: list[tuple[str, str]] = []

    def read(*params: Array) -> list[Any]:
        trace = model.trace_at({s.name: p for s, p in zip(table.latents, params, strict=True)})
        sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        parts = {("value", name): site["value"] for name, site in sites.items()}
        for name, site in sites.items():
            is_row = traces.is_constraint(site)
            parts["term", name] = read_rows(site) if is_row else traces.log_density(site)
        leaves = [(name, a) for name, part in parts.items() for a in jax.tree.leaves(part)]
        traced = [(name, leaf) for name, leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        names.extend(name for name, _ in traced)
        return [leaf for _, leaf in traced]

    like = (jax.ShapeDtypeStruct(site.shape, jnp.result_type(float)) for site in table.latents)
    program = jax.make_jaxpr(read)(*like)
    return {
        site.name: {
            name
            for name, depends in zip(
                names, dependent_outputs(program, [s is site for s in table.latents]), strict=True
            )
            if depends
        }
        for site in table.latents
    }
