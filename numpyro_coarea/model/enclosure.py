"""What the handlers around a constraint site are about to do to it.

A site without data is deterministic, which `condition` and `mask` pass by, and some handlers would
lose or garble a constraint without a sign. So the handlers in force are read first.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger, plate

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.sites import TAG, Exact, require_mask_fits

SUBSTITUTED = "_coarea_substituted"
# Where NumPyro's control flow keeps the functions that it runs behind a `block`.
_BODIES = {"scan_wrapper": (0,), "cond_wrapper": (1, 2)}


class Enclosure(NamedTuple):
    masks: list[Any]
    plates: list[plate]
    is_conditioned: bool  # these two are known only for a hard site without data
    is_substituted: bool

    @property
    def is_switched_off(self) -> bool:
        """As every site is under `Predictive`."""
        return any(mask is False for mask in self.masks)

    def require_fit(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse what NumPyro would broadcast or reject without a name, under any sampler."""
        for each in self.plates:
            if not _fits(each, shape):
                raise ConstraintError(
                    f"Site '{name}' has shape {shape}, which does not match plate '{each.name}' of "
                    f"size {each.subsample_size} at dim={each.dim}. Give each axis a plate."
                )
        if math.prod(shape) > 1:  # a scalar may stand in for data that a handler gives
            for mask in self.masks:
                require_mask_fits(name, mask, _in_plates(shape, self.plates))


def active_handlers() -> list[Messenger]:
    """From the outermost to the innermost."""
    return _PYRO_STACK


def read_enclosure(name: str, fn: dist.Distribution, stack: Sequence, has_data: bool) -> Enclosure:
    """Pass a stand-in for the site up through `stack`, and refuse what it must not meet."""
    site = {"type": "sample", "name": name, "fn": fn, "value": None, "is_observed": has_data}
    site |= {"args": (), "infer": {TAG: True}, "scale": None, "cond_indep_stack": []}
    is_recorded = isinstance(fn, Exact) and not has_data
    site["kwargs"] = {"rng_key": jax.random.key(0) if is_recorded else None, "sample_shape": ()}
    masks, plates, is_substituted = [], [], False
    for handler in reversed(stack):
        if isinstance(handler, handlers.block) and handler.hide_fn(site):
            break
        if isinstance(handler, handlers.scope):
            handler.process_message(site)
        elif isinstance(handler, handlers.mask):
            masks.append(handler.mask)
        elif isinstance(handler, plate):
            plates.append(handler)
        elif isinstance(handler, handlers.condition) and is_recorded:
            site["fn"] = fn.expand(_in_plates(fn.shape(), plates))
            handler.process_message(site)
        elif isinstance(handler, handlers.substitute) and is_recorded:
            # As if observed, so that only a value meant for this very site is found.
            handler.process_message(seen := {**site, "fn": fn, "value": None, "is_observed": True})
            is_substituted |= seen["value"] is not None
        else:
            _refuse_rewriting(handler, site)
    return Enclosure(masks, plates, site["value"] is not None, is_substituted)


def masks_inside(handler: Messenger, site: dict[str, Any]) -> Any:
    """The mask that lies between a handler and a deterministic site."""
    inner = _PYRO_STACK[_PYRO_STACK.index(handler) + 1 :]
    masks = [each.mask for each in inner if isinstance(each, handlers.mask)]
    return reduce(and_, [*masks, *site.get("args", ())], True)


class carry_masks_out(Messenger):
    """In the body of `scan` or `cond`, keep a deterministic site's mask where it is stacked too."""

    def __init__(self, fn: Callable, names: Collection[str]) -> None:
        super().__init__(fn)
        self._names = names

    @classmethod
    def of_bodies(cls, msg: dict[str, Any], names: Collection[str]) -> None:
        places, args = _BODIES.get(msg["fn"].__name__, ()), enumerate(msg["args"])
        msg["args"] = tuple(cls(each, names) if i in places else each for i, each in args)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self.of_bodies(msg, self._names)
        # A scope outside the loop has yet to add its prefix.
        is_named = msg["type"] == "deterministic" and any(
            n.endswith(msg["name"]) for n in self._names
        )
        if is_named and (mask := masks_inside(self, msg)) is not True:
            rank = max(jnp.ndim(msg["value"]), jnp.ndim(mask))
            msg["args"] = (jnp.array(mask, ndmin=rank),)


@contextmanager
def unweighted() -> Iterator[None]:
    """Sites that are made in here escape every mask and scale."""
    everything = _PYRO_STACK.copy()
    _PYRO_STACK[:] = [h for h in everything if not isinstance(h, handlers.mask | handlers.scale)]
    try:
        yield
    finally:
        _PYRO_STACK[:] = everything


def substitution_error(name: str) -> ConstraintError:
    return ConstraintError(
        f"Site '{name}' has no data, and numpyro.handlers.substitute or replay gives it a value, "
        "which conditions on nothing. Use numpyro.handlers.condition, or pass the value as `obs`."
    )


def _fits(each: plate, shape: tuple[int, ...]) -> bool:
    return len(shape) < -each.dim or shape[each.dim] in (1, each.subsample_size)


def _in_plates(shape: tuple[int, ...], plates: list[plate]) -> tuple[int, ...]:
    axes = [(p.subsample_size,) + (1,) * (-p.dim - 1) for p in plates if _fits(p, shape)]
    return jnp.broadcast_shapes(shape, *axes)


def _refuse_rewriting(handler: Messenger, site: dict[str, Any]) -> None:
    name = site["name"]
    if isinstance(handler, handlers.do) and name in (handler.data or ()):
        advice = "Intervene on a latent site, or give this one data with `condition`."
    elif isinstance(handler, handlers.collapse):
        advice = "Move the site out of it."
    elif isinstance(handler, handlers.reparam) and site["is_observed"]:
        config: Any = handler.config
        if (config(site) if callable(config) else config.get(name)) is None:
            return
        advice = "Reparametrise its latent sites instead."
    else:
        return
    raise ConstraintError(
        f"Site '{name}' is a constraint, and numpyro.handlers.{type(handler).__name__} has no "
        f"meaning for an equation. {advice}"
    )
