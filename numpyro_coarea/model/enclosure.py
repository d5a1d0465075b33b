"""What the handlers around a constraint site are about to do to it.

A site without data is deterministic, which `condition` and `mask` pass by, and some handlers would
lose or garble a constraint without a sign. So the handlers in force are read first.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger, plate

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.sites import TAG

SUBSTITUTED = "_coarea_substituted"
# Where NumPyro's control flow keeps the functions that it runs behind a `block`.
_BODIES = {"scan_wrapper": (0,), "cond_wrapper": (1, 2)}


class Enclosure(NamedTuple):
    data: Any  # that `condition` gives the site
    masks: list[Any]
    is_substituted: bool

    @property
    def is_switched_off(self) -> bool:
        """As every site is under `Predictive`."""
        return any(mask is False for mask in self.masks)


def active_handlers() -> list[Messenger]:
    """From the outermost to the innermost."""
    return _PYRO_STACK


def read_enclosure(name: str, fn: dist.Distribution, stack: Sequence, has_data: bool) -> Enclosure:
    """Pass a stand-in for the site up through `stack`, and refuse what it must not meet."""
    site = {"type": "sample", "name": name, "fn": fn, "value": None, "is_observed": has_data}
    site |= {"args": (), "kwargs": {"rng_key": None, "sample_shape": ()}, "infer": {TAG: True}}
    site |= {"scale": None, "intermediates": [], "cond_indep_stack": []}
    masks, is_substituted = [], False
    for handler in reversed(stack):
        if isinstance(handler, handlers.block) and handler.hide_fn(site):
            break
        if isinstance(handler, handlers.scope | handlers.condition):
            handler.process_message(site)
        elif isinstance(handler, handlers.mask):
            masks.append(handler.mask)
        elif isinstance(handler, plate):
            _require_plate_fits(handler, site["name"], fn.shape())
        elif isinstance(handler, handlers.substitute):
            handler.process_message(recorded := {**site, "type": "deterministic", "value": None})
            is_substituted |= recorded["value"] is not None
        else:
            _refuse_rewriting(handler, site)
    return Enclosure(site["value"], masks, is_substituted)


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


def _require_plate_fits(handler: plate, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) >= -handler.dim and shape[handler.dim] not in (1, handler.subsample_size):
        raise ConstraintError(
            f"Site '{name}' has shape {shape}, which does not match plate '{handler.name}' of size "
            f"{handler.subsample_size} at dim={handler.dim}. Give every axis a plate, or none."
        )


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
