"""Whether an inequality's value rests exactly on its bound, as a clipped or rounded one does.

A slack covers only what lies strictly inside, so a chain would never enter such a region, and no
draw would show it. A smooth value has none. For any other, walks set out from given points, along
rays and towards the bound, and look for the edge of a plateau.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.jaxprs import piecewise_outputs
from numpyro_coarea._util.staging import Staged, staged
from numpyro_coarea._util.tracing import array_module, each, fetch
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.infer.checks.plateaus import Walk
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.sites import known, unwrap
from numpyro_coarea.model.solver_errors import unless_raised
from numpyro_coarea.model.table import split_sites
from numpyro_coarea.model.traces import (
    Message,
    Trace,
    is_inequality,
    is_latent,
    transform_of,
    unconstrained,
)

EFFECT = "Only values strictly inside are sampled, so that region would be left out."
ADVICE = (
    "Bound what is inside the clip or the rounding, and make a bound that cannot be broken None or "
    "infinite."
)
_DRAWS, _COSTLY_DRAWS = 512, 8
_COMMON = 0.05  # of the prior's draws; a rarer tie may be an underflow, far out in a vague prior
_SHRINKS = (1.0, 2.0**-10, 2.0**-20)
_WALKS, _COSTLY_WALKS = 8, 2  # for each side of a site
_STRIDES, _COSTLY_STRIDES = 2.0 ** np.arange(-5, 7), 4.0 ** np.arange(-1, 3)  # in prior spreads


@dataclass(frozen=True, eq=False)
class Ties:
    """The search, for one model. Its discrete latents may take any of their values."""

    model: BoundModel
    trace: Trace

    def require_none(self, near: Any = None) -> None:
        self.refuse(self.found(near))

    def found(self, near: Any = None) -> Any:
        """For each end of each inequality's entries, whether a value rests on it.

        `near` holds unconstrained latents, by row. Without it, the prior's draws serve.
        """
        if not self._names:
            return np.zeros(0, bool)
        latents, margins = self._prior
        xp = array_module(margins)
        # No walk crosses from one discrete value to another, so there one draw is enough.
        least = 1 if self._has_switches else _COMMON * len(margins)
        is_tied = xp.sum(margins == 0, axis=0) >= least
        if not len(targets := self._targets):
            return is_tied
        typical = xp.median(xp.nan_to_num(xp.abs(margins), posinf=0), axis=0)
        low, high = xp.quantile(xp.nan_to_num(latents), np.array([0.1, 0.9]), axis=0)
        centres = latents if near is None else near

        def walk(shrink: float, turn: Any) -> Any:
            places = (
                xp.asarray(centres)[turn // 2 % len(centres)],
                shrink * (high - low) / 2,
                typical,
            )
            inputs = (xp.asarray(place, latents.dtype) for place in places)
            target, is_local = xp.asarray(targets)[turn], np.bool_(near is not None)
            return _or(False & is_tied, self._walk, turn, target, is_local, *inputs)

        # Under a vague prior the posterior is narrower by any factor.
        for shrink in (1.0,) if near is None or self._is_costly else _SHRINKS:
            is_tied |= each(partial(walk, shrink), _turns(len(targets))).any(axis=0)
        return is_tied

    def message(self, is_tied: np.ndarray) -> str:
        shapes = {name: (2, *self.trace[name]["fn"].shape()) for name in self._names}
        name, ends = next((n, e) for n, e in split_sites(is_tied, shapes).items() if e.any())
        return (
            f"Site '{name}'{np.argwhere(ends)[0, 1:].tolist() or ''} equals its bound exactly over "
            "a whole region, as a clipped, rounded or switched-off value does."
        )

    def refuse(self, is_tied: np.ndarray) -> None:
        if is_tied.any():
            raise ConstraintError(f"{self.message(is_tied)} {EFFECT} {ADVICE}")

    @cached_property
    def _names(self) -> list[str]:
        return [name for name, site in self.trace.items() if is_inequality(site)]

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the continuous latents, unconstrained."""
        sites = (self.trace[name] for name in sorted(self.trace) if is_latent(self.trace[name]))
        kept = (site for site in sites if not site["fn"].support.is_discrete)
        return {s["name"]: transform_of(s).inverse_shape(np.shape(s["value"])) for s in kept}

    @cached_property
    def _sides(self) -> list[tuple[str, np.ndarray]]:
        """The places, among all the margins, of each side of a site that has a bound."""
        found, offset = [], 0
        for name in self._names:
            (bound, is_used), shape = unwrap(self.trace[name]["fn"]), self.trace[name]["fn"].shape()
            for end in (bound.lower, bound.upper):
                is_bound = np.broadcast_to(np.isfinite(known(end, 0)) & known(is_used, True), shape)
                found.append((name, offset + np.flatnonzero(is_bound | self._has_switches)))
                offset += is_bound.size
        return [(name, places) for name, places in found if len(places)]

    @cached_property
    def _has_switches(self) -> bool:
        return len(self._shapes) < sum(map(is_latent, self.trace.values()))

    @cached_property
    def _is_costly(self) -> bool:
        return bool(solvers_in(self._program))

    @cached_property
    def _program(self) -> Any:
        def margins(latents: Array) -> list[Array]:
            trace = self._trace_at(jax.random.key(0), latents)
            return [_margins(trace[name]) for name in self._names]

        return jax.make_jaxpr(margins)(self._zero)

    @cached_property
    def _zero(self) -> np.ndarray:
        return np.zeros(sum(map(math.prod, self._shapes.values())), jnp.result_type(float))

    @cached_property
    def _targets(self) -> np.ndarray:
        """The margin that each walk makes for."""
        is_piecewise = dict(zip(self._names, piecewise_outputs(self._program, [True]), strict=True))
        rng, count = np.random.default_rng(0), _COSTLY_WALKS if self._is_costly else _WALKS
        sides = (places for name, places in self._sides if is_piecewise[name] or self._is_costly)
        return np.array([place for each in sides for place in rng.choice(each, count)], np.int32)

    @cached_property
    def _prior(self) -> tuple[Any, Any]:
        """Draws of the latents, and the margins there."""

        def draw(turn: Array) -> tuple[Array, Array]:
            trace = self.model.trace(jax.random.fold_in(jax.random.key(0), turn), _any_value)
            latents = unconstrained({name: trace[name] for name in self._shapes}).values()
            return jnp.concatenate([self._zero[:0], *map(jnp.ravel, latents)]), self._joined(trace)

        one, count = staged(draw, np.int32(0)), _COSTLY_DRAWS if self._is_costly else _DRAWS
        failed = jax.tree.map(
            lambda a: np.full(a.shape, np.nan, a.dtype), jax.eval_shape(one, np.int32(0))
        )
        return each(partial(_or, failed, one), _turns(count))

    @cached_property
    def _walk(self) -> Staged:
        like = np.int32(0), np.int32(0), np.False_, self._zero, self._zero, self._prior[1][0]
        if not self._is_costly:
            with suppress(Exception):  # a solver may have no reverse derivative
                return staged(partial(self._walked, True), *like)
        return staged(partial(self._walked, False), *like)

    def _walked(
        self,
        has_slope: bool,
        turn: Array,
        target: Array,
        is_local: Array,
        centre: Array,
        spread: Array,
        typical: Array,
    ) -> Array:
        """Pairs of walks go in opposite ways. Every other pair takes Newton's steps, if it can."""
        key = jax.random.fold_in(jax.random.key(1), turn // 2)
        ray = jax.random.normal(key, centre.shape, centre.dtype) * (1 - 2 * (turn % 2))

        def margins(position: Array) -> Array:
            return self._joined(self._trace_at(key, centre + spread * position))

        ends = self._joined(self._trace_at(key, centre), _ends)
        nearby = jnp.nanmax(jnp.abs(lax.map(margins, jnp.outer(np.arange(-1, 2), ray))), axis=0)
        typical = jnp.where(is_local, jnp.fmin(typical, nearby), typical)
        walk = Walk(margins, typical, ends, _COSTLY_STRIDES if self._is_costly else _STRIDES)
        return walk.found(ray, target, turn % 4 >= 2 if has_slope else None)

    def _trace_at(self, key: Array, latents: Array) -> Trace:
        params = split_sites(latents, self._shapes)

        def fill(site: Message) -> Any:
            name = site["name"]
            return transform_of(site)(params[name]) if name in params else _any_value(site)

        return self.model.trace(key, fill)

    def _joined(self, trace: Trace, read: Callable | None = None) -> Array:
        return jnp.concatenate([(read or _margins)(trace[name]).ravel() for name in self._names])


def _margins(site: Message) -> Array:
    """How far each value is inside its lower end, and its upper one."""
    (bound, is_used), shape = unwrap(site["fn"]), site["fn"].shape()
    is_used = is_used & (bound.lower < bound.upper)
    rooms = []
    for end, sign in ((bound.lower, 1), (bound.upper, -1)):
        is_bound = is_used & jnp.isfinite(end)
        room = sign * (bound.loc - jnp.where(is_bound, end, 0))
        rooms.append(jnp.broadcast_to(jnp.where(is_bound, room, np.inf), shape))
    return jnp.stack(rooms)


def _ends(site: Message) -> Array:
    bound, shape = unwrap(site["fn"])[0], site["fn"].shape()
    return jnp.abs(jnp.stack([jnp.broadcast_to(end, shape) for end in (bound.lower, bound.upper)]))


def _any_value(site: Message) -> Any:
    """From the prior, but a discrete latent's rare values as often as its usual ones."""
    fn, shape = site["fn"], site["fn"].shape(site["kwargs"]["sample_shape"])
    if not fn.has_enumerate_support:
        return from_prior(site)
    key, other = jax.random.split(site["kwargs"]["rng_key"])
    values = jax.random.choice(key, fn.enumerate_support(False).ravel(), shape)
    return jnp.where(jax.random.bernoulli(other), values, values.ravel()[0])  # all off, or all on


def _turns(count: int) -> Any:
    """Traced under an outer `jit`, so that `each` makes a loop of them."""
    return fetch(jax.device_put(np.arange(count, dtype=np.int32)))


def _or(otherwise: Any, fn: Staged, *args: Any) -> Any:
    return unless_raised(otherwise, lambda: fetch(fn(*args)))
