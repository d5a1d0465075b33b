"""The discrete latents of other blocks, which `Gibbs` changes one at a time with all else held.

A precise row or a narrow bound can forbid every such change, so that a chain keeps the values that
it began with, and looks well. Short runs of our own find such traps.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.staging import Staged, staged
from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.infer.gibbs.blocks import other_values, with_values
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.search.starts import FIXED_KEY
from numpyro_coarea.manifold.start import search
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.transitions import RandomWalk, Tuning
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.inequalities import BROKEN
from numpyro_coarea.model.table import Site, SiteTable, split_sites
from numpyro_coarea.model.traces import is_hard, log_density

_ITERATIONS, _BURN_IN = 200, 50
_MAX_TRIED, _REFITS = 12, 2  # values that a run never took; rounds to settle after taking one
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

    def set_in(self, model: BoundModel, switches: Any) -> BoundModel:
        old, new = other_values(model), split_sites(switches, self.shapes)
        typed = {name: jnp.asarray(each, jnp.result_type(old[name])) for name, each in new.items()}
        return with_values(model, old | typed)

    def name(self, entry: int) -> str:
        sites = tuple(Site(name, shape) for name, shape in self.shapes.items())
        return SiteTable(sites, (), ()).latent_name(entry)

    def swept(self, seed: int, at: Joint, held: int = -1) -> tuple[np.ndarray, bool]:
        """Each entry but `held` drawn from its conditional, and whether the bounds then hold."""
        return fetch(self._swept(np.int32(seed), at, np.int32(held)))

    def sweep(self, key: Array, at: Joint, held: Any) -> tuple[Array, Array]:
        values = np.arange(self.counts.max(), dtype=np.int32)
        noise = jax.random.gumbel(key, (len(self.counts), len(values)))

        def draw(switches: Array, entry: Array) -> tuple[Array, Array]:
            is_open = jnp.where(entry == held, values == switches[entry], True)
            is_open &= values < jnp.asarray(self.counts)[entry]
            options = jax.vmap(switches.at[entry].set)(jnp.where(is_open, values, switches[entry]))
            heights = lax.map(lambda each: self._log_density(Joint(each, at.latents)), options)
            heights = jnp.where(is_open & ~jnp.isnan(heights), heights, -jnp.inf)
            best = jnp.argmax(heights - heights.max() + noise[entry])
            return options[best], heights[best]

        switches, heights = lax.scan(draw, jnp.asarray(at.switches), jnp.arange(len(self.counts)))
        return switches, heights[-1] > -BROKEN

    @cached_property
    def _swept(self) -> Staged:
        like = Joint(self.given, np.zeros(self.table.num_latents, jnp.result_type(float)))
        return staged(
            lambda seed, *rest: self.sweep(jax.random.key(seed), *rest), _NONE, like, _NONE
        )

    def _log_density(self, at: Joint) -> Array:
        trace = self.set_in(self.model, at.switches).trace_at(self.table.unflatten(at.latents))
        sites = (site for site in trace.values() if site["type"] == "sample" and not is_hard(site))
        return sum(map(log_density, sites), jnp.zeros(()))


@dataclass(frozen=True, eq=False)
class Traps:
    """Values of a switch that a chain would neither reach nor leave."""

    switches: Switches
    prepared: Prepared

    def explore(self, start: Joint) -> tuple[Joint, np.ndarray]:
        """Where a short run ends, and which values each entry took on the way."""
        return fetch(self._run.optimised(start, self._none))

    def found(self, at: Joint, is_taken: np.ndarray) -> tuple[int, int] | None:
        """An entry and such a value, for a run that ended `at`."""
        exists = np.arange(is_taken.shape[1]) < self.switches.counts[:, None]
        untaken = np.random.default_rng(0).permutation(np.argwhere(exists & ~is_taken))[:_MAX_TRIED]
        with set_up_bar("trying other discrete values", len(untaken)) as bar:
            for entry, value in untaken.tolist():
                way_back = is_taken & (np.arange(len(is_taken)) == entry)[:, None]
                there = self._settled(at, entry, value)
                if there and not np.any(fetch(self._run.optimised(there, way_back))[1] & way_back):
                    return entry, value
                bar.update()
        return None

    def message(self, entry: int, value: int) -> str:
        return (
            f"{self.switches.name(entry)} is a discrete latent that Gibbs cannot move to {value} "
            "or back: no change of it alone fits the precise rows, narrow bounds or priors that it "
            "enters. So the draws would keep whichever values they began with."
        )

    def _settled(self, at: Joint, entry: int, value: int) -> Joint | None:
        """With all else fitted to that value, if it is possible at all."""
        at = at._replace(
            switches=np.where(np.arange(len(at.switches)) == entry, value, at.switches)
        )
        draws = self.prepared.search.prior_draws(FIXED_KEY)[0]
        for turn in range(_REFITS):
            switches = self.switches.swept(turn, at, entry)[0]
            latents, is_found = fetch(self._fit(switches, np.vstack([at.latents, draws[1:]])))
            at = Joint(switches, latents)
        return at if is_found else None

    def _surface(self, switches: Array) -> Surface:
        program = self.prepared.program_for(self.switches.set_in(self.switches.model, switches))
        return replace(self.prepared.surface, **program.functions)

    @property
    def _none(self) -> np.ndarray:
        return np.zeros((len(self.switches.counts), self.switches.counts.max()), bool)

    @cached_property
    def _fit(self) -> Staged:
        def fit(switches: Array, candidates: Array) -> tuple[Array, Array]:
            surface = self._surface(switches)
            start = search(surface, candidates / surface.scale, jnp.bool_(True))
            return surface.unscaled(surface.split(start.position)[0]), start.potential < np.inf

        return staged(fit, self.switches.given, self.prepared.search.prior_draws(FIXED_KEY)[0])

    @cached_property
    def _run(self) -> Staged:
        def step(state: tuple[Array, Joint, Array], goal: Array) -> tuple[Array, Joint, Array]:
            i, at, is_taken = state
            keys = jax.random.split(jax.random.fold_in(jax.random.key(0), i), 3)
            surface = self._surface(switches := self.switches.sweep(keys[0], at, _NONE)[0])
            point = surface.point(surface.lift(at.latents), with_force=False)
            step_size = 2 ** jax.random.uniform(keys[1], minval=-5, maxval=1)
            point = RandomWalk()(keys[2], surface, point, Tuning(step_size))[0]
            is_now = switches[:, None] == np.arange(is_taken.shape[1])
            is_taken |= is_now & (goal.any() | (i >= _BURN_IN))
            return i + 1, Joint(switches, surface.latents_of(point)), is_taken

        def run(start: Joint, goal: Array) -> tuple[Joint, Array]:
            """It stops at any value in `goal`."""
            return lax.while_loop(
                lambda state: (state[0] < _ITERATIONS) & ~jnp.any(state[2] & goal),
                lambda state: step(state, goal),
                (jnp.int32(0), start, jnp.asarray(self._none)),
            )[1:]

        return staged(run, Joint(self.switches.given, self.prepared.own_latents), self._none)
