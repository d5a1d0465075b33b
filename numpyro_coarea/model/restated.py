"""A model whose bounds are restated where a coordinate or a slack could not run between them.

Equal ends are a point mass in a prior, and an equation in an inequality. A uniform prior's infinite
end is none. An entry that is constant and on its bound has no room for a slack: it is only checked.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.jaxprs import dependent_outputs, stepped_outputs
from numpyro_coarea._util.staging import call_staged
from numpyro_coarea._util.tracing import array_module, is_traced
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.ends import WithEnds, has_infinite_end, with_ends
from numpyro_coarea.model.linear import ends_of, has_latent_ends, shape_of
from numpyro_coarea.model.pins import Pin
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.rewriting import Rewriting, add_rows
from numpyro_coarea.model.sites import Exact, unwrap
from numpyro_coarea.model.solver_errors import ignoring_solver_errors
from numpyro_coarea.model.traces import Message, Trace, is_inequality, is_latent

_NUM_DRAWS = 12  # from the prior, and as many from NumPyro's box
_ROUNDING = 16  # in the last place, as of shares that add up to one


@dataclass(frozen=True, eq=False)
class Restatement:
    """Arrays are by site, with the site's shape.

    Attributes:
        equal: the entries of priors and of inequalities whose ends are equal.
        constant: the entries of inequalities that seem never to leave one of their ends.
        moved: the new ends of uniform priors, as `WithEnds` takes them.
        open: the uniform priors that have an infinite end.
    """

    equal: Mapping[str, np.ndarray] = field(default_factory=dict)
    constant: Mapping[str, np.ndarray] = field(default_factory=dict)
    moved: Mapping[str, np.ndarray] = field(default_factory=dict)
    open: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: BoundModel, trace: Trace) -> "Restatement":
        return cls(_equal(model, trace), _constant(model, trace), open=_open(model, trace))

    @classmethod
    def of_constants(cls, model: BoundModel) -> "Restatement":
        """Under an outer `jit`, which would otherwise trace even the bounds that are given."""
        with suppress(Exception):  # not every model can be run so
            with jax.ensure_compile_time_eval():
                trace = model.first_trace()
            return cls(_equal(model, trace), open=_open(model, trace))
        return cls()

    def __bool__(self) -> bool:
        return bool(self.sites)

    @property
    def sites(self) -> set[str]:
        return {*self.equal, *self.constant, *self.moved, *self.open}

    @property
    def fixed(self) -> tuple[Pin, ...]:
        places = ((name, np.flatnonzero(self.equal[name])) for name in sorted(self.equal))
        return tuple(Pin(name, int(entry), False) for name, each in places for entry in each)

    def applied_to(self, model: BoundModel) -> BoundModel:
        return replace(model, fn=_restating.around(model.fn, self)) if self else model


def equal_ends(trace: Trace) -> dict[str, Any]:
    """The entries whose ends are equal in this run and could be restated. They may be traced."""
    found = {}
    for name, site in trace.items():
        if not (is_latent(site) or is_inequality(site)):
            continue
        (lower, upper), (base, mask) = ends_of(site), unwrap(site["fn"])
        if base.event_dim and not isinstance(base, dist.ImproperUniform):
            continue
        xp = array_module((lower, upper, mask))
        is_equal = xp.equal(lower, upper) & xp.isfinite(lower)
        is_equal &= ~base.is_fixed if isinstance(base, WithEnds) else True
        found[name] = xp.broadcast_to(is_equal & (is_latent(site) or mask), shape_of(site))
    return found


def _equal(model: BoundModel, trace: Trace) -> dict[str, np.ndarray]:
    found = {name: each for name, each in equal_ends(trace).items() if not is_traced(each)}
    kept = {n: each & keeps_width(model, trace, n) for n, each in found.items() if each.any()}
    return {name: each for name, each in kept.items() if each.any()}


def _open(model: BoundModel, trace: Trace) -> tuple[str, ...]:
    def can_open(site: Message) -> bool:
        base = unwrap(site["fn"])[0]
        if not has_infinite_end(base.support) or "_control_flow_done" in site:
            return False
        if isinstance(base, dist.Uniform):  # as a flat prior it loses the widths from its density
            return not has_latent_ends(model, trace, site["name"])
        return isinstance(base, dist.ImproperUniform)

    return tuple(name for name, site in trace.items() if is_latent(site) and can_open(site))


def keeps_width(model: BoundModel, trace: Trace, name: str) -> Any:
    """Where the distance between a site's ends is provably the same at any latents."""
    latents = {key: site["value"] for key, site in trace.items() if is_latent(site)}
    marks = [True] * len(latents)

    def width(values: dict[str, Array]) -> Array:
        lower, upper = ends_of(model.trace_with(values)[name])
        return jnp.asarray(upper - lower, float)

    def slope(values: dict[str, Array], move: dict[str, Array]) -> Array:
        return jax.jvp(width, (values,), (move,))[1]

    if not any(dependent_outputs(program := jax.make_jaxpr(width)(latents), marks)):
        return True
    with suppress(Exception):  # without a forward derivative nothing can be shown
        slopes = jax.make_jaxpr(slope)(latents, latents)
        is_curved = dependent_outputs(slopes, marks + [False] * len(marks))
        if not any(is_curved + stepped_outputs(program, marks)):
            draw = np.random.default_rng(0).normal
            move = {key: jnp.asarray(draw(size=np.shape(each))) for key, each in latents.items()}
            return np.asarray(slope(latents, move) == 0)
    return False


def _constant(model: BoundModel, trace: Trace) -> dict[str, np.ndarray]:
    """A few draws prove nothing, so these entries are still checked at every point."""
    sites = (site for site in trace.values() if is_inequality(site))
    if not (names := [site["name"] for site in sites if _is_on_end(site).any()]):
        return {}

    def on_ends(key: Array) -> list[Array]:
        runs = [model.trace(key, strategy) for strategy in (from_prior, init_to_uniform)]
        return [_is_on_end(runs[0][n], True) & _is_on_end(runs[1][n], True) for n in names]

    with ignoring_solver_errors():
        keys = jax.random.split(jax.random.key(0), _NUM_DRAWS)
        drawn = zip(names, call_staged(lambda: lax.map(on_ends, keys)), strict=True)
        found = {name: each.all(axis=0) & _is_on_end(trace[name]) for name, each in drawn}
        return {name: each for name, each in found.items() if each.any()}
    return {}


def _is_on_end(site: Message, or_failed: bool = False) -> Any:
    bound, is_used = unwrap(site["fn"])
    xp = array_module(site["fn"])
    value, lower, upper = map(xp.asarray, (bound.loc, bound.lower, bound.upper))
    with np.errstate(invalid="ignore"):
        is_on = [xp.abs(value - end) <= _rounding(end) for end in (lower, upper)]
    is_on_end = (is_on[0] | is_on[1]) & (lower < upper) | (or_failed & xp.isnan(value))
    return xp.broadcast_to(is_on_end & is_used, shape_of(site))


def _rounding(end: Any) -> Any:
    xp = array_module(end)
    return _ROUNDING * np.finfo(end.dtype).eps * xp.abs(xp.where(xp.isfinite(end), end, 0))


class _restating(Rewriting):
    def __init__(self, restatement: Restatement) -> None:
        super().__init__()
        self._restatement = restatement
        self.gaps: dict[str, Array] = {}
        self.holds: dict[str, Array] = {}

    def add_sites(self) -> None:
        for name, gaps in self.gaps.items():
            add_rows(name := f"{name} (equal ends)", Exact(gaps, name))
        for name, holds in self.holds.items():
            numpyro.factor(f"{name} (constant)", jnp.where(holds, 0.0, -jnp.inf))

    def process_message(self, msg: Message) -> None:
        name, said = msg.get("name"), self._restatement
        if msg["type"] != "sample" or name not in said.sites:
            return
        fn, shape = msg["fn"], msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
        is_equal, is_constant = (
            s.get(name, np.zeros(shape, bool)) for s in (said.equal, said.constant)
        )
        if is_latent(msg):
            moved = said.moved.get(name, np.full((2, *shape), np.nan))
            moved = moved.astype(jnp.result_type(float))
            msg["fn"] = with_ends(fn, shape, is_equal, moved, name in said.open)
            msg["kwargs"] = {**msg["kwargs"], "sample_shape": ()}
            return
        bound = unwrap(fn)[0]
        parts = [jnp.broadcast_to(a, shape).ravel() for a in (bound.loc, bound.lower, bound.upper)]
        if len(entries := np.flatnonzero(is_equal)):
            self.gaps[name] = parts[0][entries] - parts[1][entries]
        if len(entries := np.flatnonzero(is_constant)):
            value, lower, upper = (each[entries] for each in parts)
            is_inside = (lower - _rounding(lower) <= value) & (value <= upper + _rounding(upper))
            self.holds[name] = is_inside.all()
        msg["fn"] = fn.mask(~(is_equal | is_constant))
