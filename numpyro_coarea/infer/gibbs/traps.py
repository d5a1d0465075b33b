"""Discrete values that `Gibbs` would neither reach nor leave.

A precise row or a narrow bound can forbid every single change, so that a chain keeps the values
that it began with, and looks well. Short tours of our own, from other values, find such traps.
"""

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
from numpyro_coarea.infer.gibbs.switches import Joint, Switches
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.search.starts import FIXED_KEY
from numpyro_coarea.manifold.start import search
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.transitions import RandomWalk, Tuning

TRAPPED = "The chains cannot mix over it, so the draws depend on their initial values."
_ITERATIONS, _BURN_IN = 200, 50
_MAX_TRIED, _REFITS = 256, 2  # values that a tour never took; rounds of refitting after taking one
_RANDOM_RESTARTS = 3
_NO_MASS = 15.0  # nats


class Tour(NamedTuple):
    path: Any  # the switches, by iteration
    end: Joint
    height: Any  # the mean log density


@dataclass(frozen=True, eq=False)
class Traps:
    switches: Switches
    prepared: Prepared

    def explore(self, start: Joint) -> Tour:
        tour = self._tour(start, self._none)[0]
        return tour._replace(path=tour.path[_BURN_IN:])

    def restarts(self, at: Joint) -> list[Tour]:
        """From the opposite values, and from random ones."""
        counts = self.switches.counts
        drawn = np.random.default_rng(0).integers(counts, size=(_RANDOM_RESTARTS, len(counts)))
        others = np.vstack([counts - 1 - at.switches, drawn]).astype(np.int32)
        fits = (self._relaxed(Joint(each, self._fitted(each, at.latents)[0])) for each in others)
        return [self.explore(start) for start in fits if start]

    def is_negligible(self, tour: Tour, beside: Tour) -> bool:
        """Each switch that is free on the one and not on the other may make up a nat."""
        return bool(
            tour.height < beside.height - _NO_MASS - np.ptp(tour.path, axis=0).astype(bool).sum()
        )

    def found(self, own: Tour, restarts: list[Tour]) -> str:
        """What traps a chain that goes where `own` did, if anything does."""
        entry, change = self._stuck(own) or self._apart(own, restarts) or (None, "")
        if entry is None:
            return ""
        return (
            f"{self.switches.name(entry)} is a discrete latent that Gibbs cannot move {change}: no "
            "series of single changes fits the precise rows, narrow bounds or priors on the way."
        )

    def _stuck(self, own: Tour) -> tuple[int, str] | None:
        """A value that an entry never took, and would keep."""
        counts, values = self.switches.counts, np.arange(self.switches.counts.max())
        is_taken = np.transpose([(own.path == value).any(axis=0) for value in values])
        untaken = np.random.default_rng(0).permutation(
            np.argwhere((values < counts[:, None]) & ~is_taken)
        )
        # The sites take turns, so that a large one does not crowd out the others.
        sites = self.switches.sites[untaken[:, 0]]
        turns = np.cumsum(sites[:, None] == np.arange(len(self.switches.shapes)), axis=0)
        untaken = untaken[
            np.argsort(turns[np.arange(len(sites)), sites], kind="stable")[:_MAX_TRIED]
        ]
        with set_up_bar("trying other discrete values", len(untaken)) as bar:
            for entry, value in untaken.tolist():
                is_entry = np.arange(len(counts)) == entry
                moved = own.end._replace(switches=np.where(is_entry, value, own.end.switches))
                there = self._relaxed(moved, entry)
                if there and not self._tour(there, is_taken & is_entry[:, None])[1]:
                    return entry, f"to {value} or back"
                bar.update()
        return None

    def _apart(self, own: Tour, restarts: list[Tour]) -> tuple[int, str] | None:
        """The first halves of two tours give a direction, along which the rest may not meet."""
        for other in (each for each in restarts if not self.is_negligible(each, own)):
            (first, rest), (theirs, later) = (np.array_split(t.path, 2) for t in (own, other))
            direction = first.mean(axis=0) - theirs.mean(axis=0)
            if direction.any() and (rest @ direction).min() > (later @ direction).max():
                return int(np.abs(direction).argmax()), "between two sets of values"
        return None

    def _relaxed(self, at: Joint, fixed: int = -1) -> Joint | None:
        """With all but one switch fitted to each other, if that is possible at all."""
        for turn in range(_REFITS):
            switches = self.switches.swept(turn, at, fixed)[0]
            latents, is_found = self._fitted(switches, at.latents)
            at = Joint(switches, latents)
        return at if is_found else None

    def _fitted(self, switches: np.ndarray, latents: np.ndarray) -> tuple[np.ndarray, bool]:
        return fetch(self._fit(switches, np.vstack([latents, self._draws[1:]])))

    def _tour(self, start: Joint, goal: np.ndarray) -> tuple[Tour, bool]:
        """And whether it stopped early, at a value in `goal`."""
        return fetch(self._run.optimised(start, goal))

    def _surface(self, switches: Array) -> Surface:
        program = self.prepared.program_for(self.switches.set_in(self.switches.model, switches))
        return replace(self.prepared.surface, **program.functions)

    @property
    def _none(self) -> np.ndarray:
        return np.zeros((len(self.switches.counts), self.switches.counts.max()), bool)

    @cached_property
    def _draws(self) -> np.ndarray:
        return self.prepared.search.prior_draws(FIXED_KEY)[0]

    @cached_property
    def _fit(self) -> Staged:
        def fit(switches: Array, candidates: Array) -> tuple[Array, Array]:
            surface = self._surface(switches)
            start = search(surface, candidates / surface.scale, jnp.bool_(True))
            return surface.unscaled(surface.split(start.position)[0]), start.potential < np.inf

        return staged(fit, self.switches.given, self._draws)

    @cached_property
    def _run(self) -> Staged:
        def step(state: tuple[Array, Tour]) -> tuple[Array, Tour]:
            i, (path, at, height) = state
            keys = jax.random.split(jax.random.fold_in(jax.random.key(0), i), 3)
            switches, log_density = self.switches.sweep(keys[0], at, -1)
            surface = self._surface(switches)
            point = surface.point(surface.lift(at.latents), with_force=False)
            step_size = 2 ** jax.random.uniform(keys[1], minval=-5, maxval=1)
            point = RandomWalk()(keys[2], surface, point, Tuning(step_size))[0]
            height += jnp.where(i >= _BURN_IN, log_density / (_ITERATIONS - _BURN_IN), 0)
            end = Joint(switches, surface.latents_of(point))
            return i + 1, Tour(path.at[i].set(switches), end, height)

        def run(start: Joint, goal: Array) -> tuple[Tour, Array]:
            def has_arrived(tour: Tour) -> Array:
                return goal[jnp.arange(len(goal)), tour.end.switches].any()

            path = jnp.zeros((_ITERATIONS, len(goal)), jnp.int32)
            tour = lax.while_loop(
                lambda state: (state[0] < _ITERATIONS) & ~has_arrived(state[1]),
                step,
                (jnp.int32(0), Tour(path, start, jnp.zeros(()))),
            )[1]
            return tour, has_arrived(tour)

        return staged(run, Joint(self.switches.given, self.prepared.own_latents), self._none)
