"""The discrete latents of other blocks, which `Gibbs` changes one at a time with all else fixed."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.staging import Staged, staged
from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.infer.gibbs.blocks import other_values, with_values
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.inequalities import BROKEN
from numpyro_coarea.model.table import Site, SiteTable, split_sites
from numpyro_coarea.model.traces import is_hard, log_density

_NONE = np.int32(-1)


class Joint(NamedTuple):
    switches: Any  # their values, flat
    latents: Any  # the block's own, unconstrained


@dataclass(frozen=True, eq=False)
class Switches:
    """`model` is the block's, and `table` has its latents."""

    model: BoundModel
    table: SiteTable
    shapes: dict[str, tuple[int, ...]]
    counts: np.ndarray  # of each entry's values, which run from zero

    @classmethod
    def of(cls, model: BoundModel, names: Collection[str]) -> "Switches | None":
        """Those of these sites that have a few values."""
        trace = model.first_trace()
        sites = [trace[name] for name in sorted(names) if trace[name]["fn"].has_enumerate_support]
        if not sites:
            return None
        shapes = {site["name"]: np.shape(site["value"]) for site in sites}
        counts = [len(site["fn"].enumerate_support(False)) for site in sites]
        sizes = [np.size(site["value"]) for site in sites]
        return cls(model, SiteTable.of(trace), shapes, np.repeat(counts, sizes))

    def flatten(self, values: dict[str, Any]) -> np.ndarray:
        """Axes before a site's own are kept."""
        parts = [(np.asarray(values[name]), len(shape)) for name, shape in self.shapes.items()]
        flat = (each.reshape(*each.shape[: each.ndim - rank], -1) for each, rank in parts)
        return np.concatenate(list(flat), axis=-1).astype(np.int32)

    @property
    def given(self) -> np.ndarray:
        return self.flatten(other_values(self.model))

    @property
    def sites(self) -> np.ndarray:
        """Each entry's, by number."""
        return np.repeat(np.arange(len(self.shapes)), list(map(math.prod, self.shapes.values())))

    def set_in(self, model: BoundModel, switches: Any) -> BoundModel:
        old, new = other_values(model), split_sites(switches, self.shapes)
        typed = {name: jnp.asarray(each, jnp.result_type(old[name])) for name, each in new.items()}
        return with_values(model, old | typed)

    def name(self, entry: int) -> str:
        sites = tuple(Site(name, shape) for name, shape in self.shapes.items())
        return SiteTable(sites, (), ()).latent_name(entry)

    def swept(self, seed: int, at: Joint, fixed: int = -1) -> tuple[np.ndarray, bool]:
        """Each entry but `fixed` drawn from its conditional, and whether the bounds then hold."""
        switches, log_density = fetch(self._swept(np.int32(seed), at, np.int32(fixed)))
        return switches, log_density > -BROKEN

    def sweep(self, key: Array, at: Joint, fixed: Any) -> tuple[Array, Array]:
        values = np.arange(self.counts.max(), dtype=np.int32)
        noise = jax.random.gumbel(key, (len(self.counts), len(values)))

        def draw(switches: Array, entry: Array) -> tuple[Array, Array]:
            is_open = jnp.where(entry == fixed, values == switches[entry], True)
            is_open &= values < jnp.asarray(self.counts)[entry]
            options = jax.vmap(switches.at[entry].set)(jnp.where(is_open, values, switches[entry]))
            heights = lax.map(lambda each: self.log_density_at(Joint(each, at.latents)), options)
            heights = jnp.where(is_open & ~jnp.isnan(heights), heights, -jnp.inf)
            best = jnp.argmax(heights - heights.max() + noise[entry])
            return options[best], heights[best]

        switches, heights = lax.scan(draw, jnp.asarray(at.switches), jnp.arange(len(self.counts)))
        return switches, heights[-1]

    @cached_property
    def _swept(self) -> Staged:
        like = Joint(self.given, np.zeros(self.table.num_latents, jnp.result_type(float)))
        return staged(
            lambda seed, *rest: self.sweep(jax.random.key(seed), *rest), _NONE, like, _NONE
        )

    def log_density_at(self, at: Joint) -> Array:
        trace = self.set_in(self.model, at.switches).trace_at(self.table.unflatten(at.latents))
        sites = (site for site in trace.values() if site["type"] == "sample" and not is_hard(site))
        return sum(map(log_density, sites), jnp.zeros(()))
