"""Ranges whose two ends get a slack each.

One slack serves a range of fixed width. If the width can close, that slack leads down a funnel, and
if the lower end is far off, as −10²⁰ is, a slack that is measured from it rounds the value away.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_coarea._util.tracing import array_module
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.inequalities import Within
from numpyro_coarea.model.restated import keeps_width
from numpyro_coarea.model.rewriting import Rewriting, add_rows
from numpyro_coarea.model.sites import known, unwrap
from numpyro_coarea.model.traces import Message, Trace, is_inequality

UPPER_END = " (upper end)"  # after a site's name


def with_split_ranges(model: BoundModel, trace: Trace, moving: Collection[str] = ()) -> BoundModel:
    """The same object, if no range needs it. The ends of `moving` sites may be others later."""
    names = [name for name, site in trace.items() if is_inequality(site)]
    found = {
        name: np.ones(trace[name]["fn"].shape(), bool)
        if name in moving
        else _to_split(model, trace, name)
        for name in names
    }
    if not (entries := {name: each for name, each in found.items() if each.any()}):
        return model
    return replace(model, fn=_splitting.around(model.fn, entries))


def _to_split(model: BoundModel, trace: Trace, name: str) -> np.ndarray:
    """An end that is traced may be far."""
    bound, is_used = unwrap(trace[name]["fn"])
    lower, upper, value = known(bound.lower, -1e30), known(bound.upper, 0.0), known(bound.loc, 0.0)
    is_range = np.isfinite(lower) & np.isfinite(upper) & known(is_used, True)
    if not np.any(is_range):
        return np.zeros((), bool)
    is_far = np.finfo(bound.loc.dtype).eps ** 0.5 * -lower > np.fmax(np.abs(upper), np.abs(value))
    may_close = np.logical_not(keeps_width(model, trace, name))
    return np.broadcast_to(is_range & (is_far | may_close), trace[name]["fn"].shape())


class _splitting(Rewriting):
    def __init__(self, entries: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._entries = entries
        self.upper_ends: dict[str, Any] = {}

    def add_sites(self) -> None:
        for name, fn in self.upper_ends.items():
            add_rows(name + UPPER_END, fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or (is_split := self._entries.get(msg["name"])) is None:
            return
        bound, mask = unwrap(msg["fn"])
        parts = bound.loc, bound.lower, bound.upper, mask
        value, lower, upper, mask = (array_module(a).broadcast_to(a, is_split.shape) for a in parts)
        none = np.full(is_split.sum(), -np.inf, value.dtype)
        far_side = Within(value[is_split], none, upper[is_split])
        self.upper_ends[msg["name"]] = far_side.mask(mask[is_split])
        upper = array_module(upper).where(is_split, np.inf, upper)
        msg["fn"] = Within(value, lower, upper).mask(mask)
