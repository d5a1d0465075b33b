"""States that earlier releases pickled, brought up to date as they are unpickled."""

from typing import Any

import jax
import numpy as np

from numpyro_coarea.infer.chain import state
from numpyro_coarea.infer.plan import Origin, Plan, Reason
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.jacobian.factors import Dense
from numpyro_coarea.manifold.surface import Point

_FIELDS = (
    *("i", "z", "energy", "num_steps", "accept_prob", "mean_accept_prob", "failure"),
    *("failure_counts", "num_solves", "num_stuck", "adapt_state", "point", "rounding", "rng_key"),
    *("longest_stay", "plan", "jumps", "atlas", "polytope"),  # the first release had none of these
)
# How the text of each reason began.
_REASONS = {each.text: each for each in Reason} | {
    "they give an effective draw": Reason.PAYING,
    "the search found several basins": Reason.BRANCHES,
    "local moves give an effective draw": Reason.NOT_PAYING,
    "charts seldom pay": Reason.TOO_LARGE,
    "the model has a long series": Reason.SERIES,
}


class CoCoSState:
    """Called with the fields of a released state, it returns the present one."""

    def __new__(cls, *values: Any) -> Any:
        old = dict(zip(_FIELDS, values, strict=False))
        if old.get("longest_stay") is None:
            old["longest_stay"] = np.array(old["num_stuck"])
        lengths = np.asarray(old["adapt_state"].lengths)
        if lengths.shape[-1] == 2:  # long trajectories were not counted
            lengths = np.concatenate([lengths, np.zeros_like(lengths[..., :1])], axis=-1)
            old["adapt_state"] = old["adapt_state"]._replace(lengths=lengths)
        if old.get("jumps") is not None:
            old["point"], old["jumps"] = _with_short_entries(old["point"], old["jumps"])
        old["plan"], old["origin"] = _split_plan(old.get("plan"), old["point"])
        statistics = state.Statistics._make(old.pop(name) for name in state.Statistics._fields)
        return state.CoCoSState(**old, statistics=statistics)


def _split_plan(plan: Plan | None, point: Point) -> tuple[Plan, Origin]:
    """It held its reason as text. The first release had none, and saw fewer patterns."""
    fields = dict(vars(plan or Plan(None, ignores_pattern=type(point.factor) is Dense)))
    text, shape = fields.pop("reason", Reason.ASKED_FOR.text), np.shape(point.potential)
    reason = next(each for start, each in _REASONS.items() if text.startswith(start))
    origin = Origin(
        np.full(shape, reason, np.int32), np.full(shape, fields.pop("is_searched", True))
    )
    return Plan(**fields), origin


def _with_short_entries(point: Point, jumps: JumpState) -> tuple[Point, JumpState]:
    """Each entry held a whole point, the running total of solves, and the failure."""
    entries, (leaves, structure) = np.asarray(jumps.entries), jax.tree.flatten(point)
    sizes = [np.size(leaf) // np.size(point.potential) for leaf in leaves]
    *columns, counts = np.split(entries, np.cumsum(sizes), axis=-1)
    each = jax.tree.unflatten(structure, columns)
    solves = np.diff(counts[..., :1], axis=-2, prepend=entries.dtype.type(0))
    kept = each.position, each.potential, each.plain_potential, solves, counts[..., 1:]
    first = jax.tree.map(
        lambda column, leaf: column[..., 0, :].reshape(leaf.shape).astype(leaf.dtype), each, point
    )
    unknown = np.full_like(first.guidance, np.nan)
    point = point._replace(factor=first.factor, tolerance=first.tolerance, guidance=unknown)
    short: Any = np.concatenate(kept, axis=-1)
    return point, jumps._replace(entries=short)
