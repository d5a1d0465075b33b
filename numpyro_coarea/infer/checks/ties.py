"""Whether an inequality's value rests exactly on its bound, as a clipped or rounded one does.

A slack covers only what lies strictly inside, so a chain would never enter such a region, and no
draw would show it. A smooth value has none. For any other, walks set out from given points, along
rays and towards the bound, and look for the edge of a plateau.
"""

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
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.sites import known, unwrap
from numpyro_coarea.model.table import split_sites
from numpyro_coarea.model.throws import SolverThrew, catching_throws
from numpyro_coarea.model.traces import (
    Message,
    Trace,
    is_inequality,
    is_latent,
    transform_of,
    unconstrained,
)

ADVICE = (
    "Bound what is inside the clip or the rounding, and make a bound that cannot be broken None or "
    "infinite."
)
_DRAWS, _COSTLY_DRAWS = 128, 8
_COMMON = 0.05  # of the prior's draws; a rarer tie may be an underflow, far out in a vague prior
_WALKS, _COSTLY_WALKS = 8, 2  # for each side of a site
_STRIDES, _COSTLY_STRIDES = 2.0 ** np.arange(-5, 7), 4.0 ** np.arange(-1, 3)  # in prior spreads
_OVERSHOOTS = np.array([1.001, 1.1, 2.3, 4.7])  # of Newton's step, for ever flatter approaches
_HALVINGS, _WIDTHS = 18, 2.0 ** np.array([-4, -9, -14])  # of the stride that met the edge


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
        is_tied = xp.mean(margins == 0, axis=0) >= (_COMMON if near is None else 2)
        if not len(targets := self._targets):
            return is_tied
        typical = xp.median(xp.nan_to_num(xp.abs(margins), posinf=0), axis=0)
        low, high = xp.quantile(xp.nan_to_num(latents), np.array([0.1, 0.9]), axis=0)
        centres = latents if near is None else near

        def walk(turn: Any) -> Any:
            places = xp.asarray(centres)[turn // 2 % len(centres)], (high - low) / 2, typical
            inputs = (xp.asarray(place, latents.dtype) for place in places)
            return _or(False & is_tied, self._walk, turn, xp.asarray(targets)[turn], *inputs)

        return is_tied | each(walk, _turns(len(targets))).any(axis=0)

    def message(self, is_tied: np.ndarray) -> str:
        shapes = {name: (2, *self.trace[name]["fn"].shape()) for name in self._names}
        name, ends = next((n, e) for n, e in split_sites(is_tied, shapes).items() if e.any())
        return (
            f"Site '{name}'{np.argwhere(ends)[0, 1:].tolist() or ''} equals its bound exactly over "
            "a whole region, as a clipped, rounded or switched-off value does. Only values "
            "strictly inside are sampled, so that region would be left out."
        )

    def refuse(self, is_tied: np.ndarray) -> None:
        if is_tied.any():
            raise ConstraintError(f"{self.message(is_tied)} {ADVICE}")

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
        has_switches = len(self._shapes) < sum(map(is_latent, self.trace.values()))
        found, offset = [], 0
        for name in self._names:
            (bound, is_used), shape = unwrap(self.trace[name]["fn"]), self.trace[name]["fn"].shape()
            for end in (bound.lower, bound.upper):
                is_bound = np.broadcast_to(np.isfinite(known(end, 0)) & known(is_used, True), shape)
                found.append((name, offset + np.flatnonzero(is_bound | has_switches)))
                offset += is_bound.size
        return [(name, places) for name, places in found if len(places)]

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
        return np.zeros(
            sum(int(np.prod(each)) for each in self._shapes.values()), jnp.result_type(float)
        )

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
        like = np.int32(0), np.int32(0), self._zero, self._zero, self._prior[1][0]
        if not self._is_costly:
            with suppress(Exception):  # a solver may have no reverse derivative
                return staged(partial(self._walked, True), *like)
        return staged(partial(self._walked, False), *like)

    def _walked(
        self,
        has_slope: bool,
        turn: Array,
        target: Array,
        centre: Array,
        spread: Array,
        typical: Array,
    ) -> Array:
        """Pairs of walks go in opposite ways. Every other pair takes Newton's steps, if it can."""
        key = jax.random.fold_in(jax.random.key(1), turn // 2)
        ray = jax.random.normal(key, centre.shape, centre.dtype) * (1 - 2 * (turn % 2))

        def margins(position: Array) -> Array:
            return self._joined(self._trace_at(key, centre + spread * position))

        def stride(position: Array, sizes: Array) -> tuple[Array, tuple[Array, Array]]:
            step = sizes[0] * ray
            if not has_slope:
                return position + step, (position, margins(position))
            values, pull_back = jax.vjp(margins, position)
            (slope,) = pull_back(jax.nn.one_hot(target, len(values), dtype=values.dtype))
            newton = -sizes[1] * values[target] * slope / (slope @ slope)
            newton *= jnp.minimum(1, _STRIDES[-1] / jnp.abs(newton).max(initial=0))
            step = jnp.where((turn % 4 >= 2) & jnp.isfinite(newton).all(), newton, step)
            return position + step, (position, values)

        strides = np.append(_COSTLY_STRIDES if self._is_costly else _STRIDES, 0)
        sizes = np.c_[strides, np.resize(_OVERSHOOTS, len(strides))].astype(centre.dtype)
        positions, values = lax.scan(stride, 0 * centre, sizes)[1]
        # Of the strides that reach a bound, those that begin or end on it come first.
        is_on, sizes = values == 0, jnp.abs(values[1:] + values[:-1])
        crosses = (values[1:] * jnp.sign(values[:-1]) < 0) & (jnp.arange(len(typical)) == target)
        merit = jnp.where(is_on[1:] != is_on[:-1], 2 + jnp.minimum(sizes / typical, 1), crosses)
        merit = jnp.where(jnp.isfinite(sizes), merit, 0)
        step, entry = jnp.unravel_index(merit.argmax(), merit.shape)
        is_back = is_on[step, entry]
        first, last = positions[step + is_back], positions[step + ~is_back]

        def margin(share: Array) -> Array:
            return margins(first + share * (last - first))[entry]

        sign = jnp.where(merit.max() > 1, 0, jnp.sign(values[step, entry]))
        eps, ends = jnp.finfo(typical.dtype).eps, self._joined(self._trace_at(key, centre), _ends)
        edge = partial(_is_edge, margin, sign, eps**0.45 * typical[entry] + eps**0.7 * ends[entry])
        is_tied = lax.cond(merit.max() > 0, edge, lambda: jnp.bool_(False))
        return is_tied & (jnp.arange(len(typical)) == entry)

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


def _is_edge(margin: Callable[[Array], Array], sign: Array, rounding: Array) -> Array:
    """Whether a margin comes to rest at zero between 0 and 1, from well above its rounding.

    An underflow comes to rest too, but only after it has all but vanished. `sign` is the margin's
    at 0 if it has the other at 1, and zero if it rests there.
    """

    def halve(_: Array, ends: Array) -> Array:
        middle = margin(ends.mean())
        return ends.at[jnp.int32((middle == 0) | (sign * middle < 0))].set(ends.mean())

    edge = lax.fori_loop(0, _HALVINGS, halve, jnp.array([0, 1], rounding.dtype))[1]
    widths = np.outer([-1, 1, 2], _WIDTHS).astype(rounding.dtype)
    before, *after = lax.map(margin, edge + widths.ravel()).reshape(widths.shape)
    return jnp.any((jnp.abs(before) > rounding) & (after[0] == 0) & (after[1] == 0))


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
    """A solver that throws spoils one walk, and not the others."""
    with suppress(SolverThrew), catching_throws():
        return fetch(fn(*args))
    return otherwise
