"""Set-up for a block, at discrete values under which the bounds can be met.

A block cannot set the others' sites. So it starts where the bounds hold for values that it has
found, and the other blocks then move to those, since any that break a bound have no probability.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import jax
import numpy as np

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.gibbs.blocks import (
    BY_EVIDENCE,
    entering_sites,
    moving_ranges,
    other_values,
    with_values,
)
from numpyro_coarea.infer.gibbs.switches import Joint, Switches
from numpyro_coarea.infer.gibbs.traps import TRAPPED, Traps
from numpyro_coarea.infer.prepare.first_point import nearest_start
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.sides import with_split_ranges
from numpyro_coarea.model.table import split_sites

_ROUNDS, _SWEEPS, _TRIALS = 12, 4, 8


def prepare_block(request: Request, owned: Collection[str], prepare: Callable) -> Prepared:
    """Or refuse a block whose draws would be wrong."""
    names = entering_sites(request.model, owned)
    request, whole = replace(request, is_dense=bool(names)), with_values(request.model, {})
    if is_traced(whole.leaves):
        _require_no_switches(request.model, names)
        return prepare(request)
    with jax.core.eval_context():  # the chains' keys may be traced, and with them the other sites
        Ties(whole, trace := whole.first_trace()).require_none()
        drawn = {name: trace[name]["value"] for name in other_values(request.model)}
        model = with_values(whole, drawn) if is_traced(request.model.leaves) else request.model
        switches = Switches.of(model, names)
        if moving := moving_ranges(model):
            model = with_split_ranges(model, model.first_trace(), moving)
        if switches:
            return _with_switches(replace(request, model=model), switches, prepare)
    return prepare(replace(request, model=replace(request.model, fn=model.fn)))


def _require_no_switches(model: BoundModel, names: Collection[str]) -> None:
    trace = model.first_trace()
    if found := sorted(name for name in names if trace[name]["fn"].has_enumerate_support):
        raise ConstraintError(
            f"The discrete latents {found} enter rows or bounds, which may trap them. That cannot "
            "be checked while an outer `jit` or `vmap` traces the data, so run Gibbs outside it."
        )


def _with_switches(request: Request, switches: Switches, prepare: Callable) -> Prepared:
    def prepare_at(values: np.ndarray) -> Prepared:
        return prepare(replace(request, model=switches.set_in(request.model, values)))

    values = switches.given
    try:
        prepared = prepare(request)
    except ConstraintError:
        if (found := _feasible(request, switches)) is None:
            raise
        prepared = prepare_at(values := found)
        _require_way_in(switches, Joint(values, prepared.own_latents))
    traps = Traps(switches, prepared)
    first = traps.explore(Joint(values, prepared.own_latents))
    best = max(tours := [first, *traps.restarts(first.end)], key=lambda tour: tour.height)
    best = best if traps.is_negligible(first, best) else first
    if message := traps.found(best, tours):
        raise ConstraintError(f"{message} {TRAPPED} {BY_EVIDENCE}")
    return prepared if best is first else prepare_at(best.end.switches)


def _feasible(request: Request, switches: Switches) -> np.ndarray | None:
    """The latents and the switches take turns to come nearer. None if no others will do."""
    rng, values, tried = np.random.default_rng(0), switches.given, set()
    for turn in range(_ROUNDS):
        if values.tobytes() in tried:
            values = rng.integers(switches.counts, dtype=np.int32)
        if values.tobytes() in tried:
            continue
        tried.add(values.tobytes())
        latents, is_found = nearest_start(
            replace(request, model=switches.set_in(request.model, values))
        )
        if is_found:
            return values if turn else None
        values = _after_sweeps(switches, turn, Joint(values, latents))[0]
    return None


def _require_way_in(switches: Switches, goal: Joint) -> None:
    start = goal._replace(switches=switches.given)
    if not all(_after_sweeps(switches, seed, start)[1] for seed in range(_TRIALS)):
        values = {k: v.tolist() for k, v in split_sites(goal.switches, switches.shapes).items()}
        raise ConstraintError(
            f"The bounds cannot be met at the first values of the discrete latents {list(values)}, "
            "and Gibbs would not find others by changing one at a time. These will do: "
            f"mcmc.run(..., init_params={values}), with each as an array."
        )


def _after_sweeps(switches: Switches, seed: int, at: Joint) -> tuple[np.ndarray, bool]:
    for sweep in range(_SWEEPS):
        values, holds = switches.swept(_SWEEPS * seed + sweep, at)
        at = at._replace(switches=values)
    return values, holds
