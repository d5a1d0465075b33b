"""A model with some entries fixed at a bound, because its linear rows leave them no other value.

A pinned latent keeps its coordinate, which becomes an idle standard normal, so no shape changes. A
pinned entry of an inequality becomes an equation. Its other end, if latent, stays a bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_coarea.model.ends import ToSupport, WithEnds, box_of, entrywise, log_share
from numpyro_coarea.model.inequalities import Within
from numpyro_coarea.model.rewriting import Rewriting, add_rows
from numpyro_coarea.model.sites import Exact, unwrap
from numpyro_coarea.model.traces import Message, Trace, is_latent


class Pin(NamedTuple):
    site: str
    entry: int
    is_upper: bool


@dataclass(frozen=True)
class Pins:
    entries: tuple[Pin, ...] = ()
    meet_every_row: bool = False  # a surface needs a row, so it then gets one that always holds
    far_ends: tuple[Pin, ...] = ()
    fixed: tuple[Pin, ...] = ()  # whose ends the model itself gives as equal

    def __bool__(self) -> bool:
        """Whether the rows pin anything, so that the data have no density."""
        return bool(self.entries)

    def row_of(self, pin: Pin) -> tuple[str, int]:
        """The place of the equation that a pinned entry of an inequality becomes."""
        return f"{pin.site} (pinned)", [e for e in self.entries if e.site == pin.site].index(pin)


def just_inside(bound: Any, is_upper: Any, steps: float = 1) -> Array:
    """Where a density is read, since an open support gives none at the bound itself."""
    limits = jnp.finfo(jnp.result_type(float))
    step = steps * jnp.maximum(limits.eps * jnp.abs(bound), limits.tiny**0.5)
    return jnp.where(is_upper, bound - step, bound + step)


def log_density_of_pins(trace: Trace) -> Array:
    """The part of the prior's density that a draw from it does not account for."""
    fns = [site["fn"] for site in trace.values() if is_latent(site)]
    parts = [fn.log_density_at_bounds() for fn in fns if isinstance(fn, _PinnedPrior)]
    parts += [log_share(fn.prior if isinstance(fn, _PinnedPrior) else fn) for fn in fns]
    return sum(parts, jnp.zeros(()))


def own_prior(fn: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """As `unwrap` gives it, before any entry was pinned or any end was moved."""
    base, mask = unwrap(fn.prior if isinstance(fn, _PinnedPrior) else fn)
    while isinstance(base, WithEnds):
        base = base.prior
    return base, mask


def pinned(fn: Callable, pins: Pins) -> Callable:
    return _pinning.around(fn, pins)


class _pinning(Rewriting):
    def __init__(self, pins: Pins) -> None:
        super().__init__()
        self._pins = pins
        self.gaps: dict[str, Array] = {}
        self.rooms: dict[str, Array] = {}

    def add_sites(self) -> None:
        for name, gaps in self.gaps.items():
            add_rows(name := f"{name} (pinned)", Exact(gaps, name))
        for name, rooms in self.rooms.items():
            add_rows(name := f"{name} (other end)", Within.of(name, rooms, 0, None))
        if self._pins.meet_every_row:
            add_rows("(pinned)", Within.of("(pinned)", 0, -1, 1))

    def process_message(self, msg: Message) -> None:
        own = [pin for pin in self._pins.entries if pin.site == msg.get("name")]
        if msg["type"] != "sample" or not own:
            return
        fn, shape = msg["fn"], msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
        is_pinned, is_upper = np.zeros((2, math.prod(shape)), bool)
        is_pinned[[pin.entry for pin in own]] = True
        is_upper[[pin.entry for pin in own if pin.is_upper]] = True
        is_pinned, is_upper = is_pinned.reshape(shape), is_upper.reshape(shape)
        if is_latent(msg):
            msg["fn"] = _PinnedPrior(fn, is_pinned, is_upper)
            return
        base, _ = unwrap(fn)
        self.gaps[msg["name"]] = _rooms(base, own)
        if far := [end for end in self._pins.far_ends if end.site == msg["name"]]:
            self.rooms[msg["name"]] = _rooms(base, far)
        msg["fn"] = fn.mask(~is_pinned)


def _rooms(bound: Any, ends: list[Pin]) -> Array:
    """How far inside each of these ends the value is."""
    entries, is_upper = np.array([end.entry for end in ends]), np.array([e.is_upper for e in ends])
    loc, lower, upper = (jnp.ravel(a)[entries] for a in (bound.loc, bound.lower, bound.upper))
    return jnp.where(is_upper, -1, 1) * (loc - jnp.where(is_upper, upper, lower))


class _PinnedPrior(dist.Distribution):
    pytree_data_fields = ("prior", "is_pinned", "is_upper")

    def __init__(self, prior: dist.Distribution, is_pinned: Any, is_upper: Any) -> None:
        self.prior, self.is_pinned, self.is_upper = prior, is_pinned, is_upper
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        box = _PinnedBox(entrywise(self.prior.support), self.is_pinned, self._bounds)
        return constraints.independent(box, self.event_dim)

    @property
    def _bounds(self) -> Array:
        lower, upper = box_of(self.prior.support) or (-np.inf, np.inf)
        return jnp.where(self.is_pinned, jnp.where(self.is_upper, upper, lower), 0)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.where(self.is_pinned, self._bounds, self.prior.sample(key, sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        inside = just_inside(self._bounds, self.is_upper)
        return self.prior.log_prob(jnp.where(self.is_pinned, inside, value))

    def log_density_at_bounds(self) -> Array:
        inside = just_inside(self._bounds, self.is_upper)
        return jnp.sum(jnp.where(self.is_pinned, unwrap(self.prior)[0].log_prob(inside), 0))


class _PinnedBox(constraints.Constraint):
    def __init__(self, box: constraints.Constraint, is_pinned: Any, bounds: Array) -> None:
        self.box, self.is_pinned, self.bounds = box, is_pinned, bounds

    def __call__(self, value: Any) -> Array:
        return jnp.where(self.is_pinned, value == self.bounds, self.box(value))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.where(self.is_pinned, self.bounds, self.box.feasible_like(prototype))

    def tree_flatten(self) -> tuple:
        return (self.box, self.is_pinned, self.bounds), (("box", "is_pinned", "bounds"), {})


@biject_to.register(_PinnedBox)
class _ToPinnedBox(ToSupport):
    support: _PinnedBox

    def __call__(self, x: Any) -> Array:
        return jnp.where(self.support.is_pinned, self.support.bounds, self._free(x))

    def _inverse(self, y: Any) -> Array:
        return self._free.inv(jnp.where(self.support.is_pinned, self._free(0.0 * y), y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        stretch = self._free.log_abs_det_jacobian(x, self._free(x))
        return jnp.where(self.support.is_pinned, norm.logpdf(x), stretch)

    @property
    def _free(self) -> Transform:
        return biject_to(self.support.box)
