"""What a model's linear rows and bounds leave open: nothing, a face, or a region with room."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.polytope.interior import Interior, find_interior
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.ends import box_of
from numpyro_coarea.model.linear import LinearParts, crossed_bounds, far_ends, read_linear
from numpyro_coarea.model.pins import Pin, Pins, just_inside
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Message, Trace


@dataclass(frozen=True)
class Region:
    parts: LinearParts
    interior: Interior
    pins: Pins
    is_free: np.ndarray  # which of the latents' values are not pinned
    is_met: np.ndarray  # which of the linear rows read pinned latents alone

    @property
    def met_rows(self) -> dict[tuple[str, int], float]:
        """Their places, and how far from zero rounding may leave each."""
        if (point := self.interior.point) is None:
            return {}
        eps = jnp.finfo(jnp.result_type(float)).eps
        rounding = 64 * eps * (abs(self.parts.rows) @ np.abs(np.append(point, 1)))
        return {self.parts.row_places[row]: rounding[row] for row in np.flatnonzero(self.is_met)}


def read_region(model: BoundModel, table: SiteTable, trace: Trace) -> Region | None:
    """None if nothing is known of it. An empty one is refused."""
    for name, place in crossed_bounds(model, trace):
        raise ConstraintError(
            f"Site '{name}'{place.tolist() or ''}: `lower` is above `upper`, so no point satisfies "
            "it. Swap or correct the bounds."
        )
    if (parts := read_linear(model, table, trace)) is None or not parts.wall_places:
        return None
    eps = float(jnp.finfo(jnp.result_type(float)).eps)
    interior = find_interior(parts.rows, parts.walls, eps, parts.spreads)
    if interior.conflict is not None:
        raise _empty(table, parts, *interior.conflict)
    fixed = {pin[:2] for pin in table.pins.fixed}
    found = [pin for wall in interior.pinned if (pin := parts.wall_places[wall])[:2] not in fixed]
    opposite = set(far_ends(model, trace, set(found)))
    # Where fixed ends are both pinned, one says it all.
    entries = tuple({pin if pin in opposite else pin[:2]: pin for pin in sorted(found)}.values())
    pinned = tuple(sorted(entries + table.pins.fixed))
    if not (is_free := _is_free(parts, pinned)).any():
        raise ConstraintError(
            f"{table.site_names()}: no feasible point was found inside the bounds. The rows pin "
            f"every latent to one, {table.place_names(pinned)}, so nothing is left to sample."
        )
    for name in parts.shapes:
        _require_density(table, trace[name], [pin for pin in entries if pin.site == name])
    is_met = (abs(parts.rows[:, :-1]) @ is_free == 0) & bool(pinned)
    meet_every_row = bool(pinned and is_met.sum() == table.num_rows)
    pins = Pins(entries, meet_every_row, tuple(sorted(opposite - set(found))), table.pins.fixed)
    return Region(parts, interior, pins, is_free, is_met)


def _is_free(parts: LinearParts, pins: tuple[Pin, ...]) -> np.ndarray:
    is_free, columns = np.ones(len(parts.spreads), bool), parts.columns
    is_free[[columns[p.site].flat[p.entry] for p in pins if p.site in columns]] = False
    return is_free


def _empty(
    table: SiteTable, parts: LinearParts, rows: np.ndarray, walls: np.ndarray
) -> ConstraintError:
    places = [parts.wall_places[wall] for wall in walls]
    groups: dict[str, list] = {
        "the rows": [parts.row_places[row] for row in rows],
        "the lower bounds of": [place for place in places if not place.is_upper],
        "the upper bounds of": [place for place in places if place.is_upper],
    }
    listed = "; ".join(f"{kind} {table.place_names(each)}" for kind, each in groups.items() if each)
    return ConstraintError(
        f"{table.site_names()}: no feasible point was found, and there is none. These cannot all "
        f"hold: {listed}. Correct the data, widen a bound, or give a row `noise`."
    )


def _require_density(table: SiteTable, site: Message, pins: list[Pin]) -> None:
    """Only a finite, positive density at the bound makes pinning the limit of small noise."""
    if not pins:
        return
    value, entries = jnp.asarray(site["value"]), np.array([pin.entry for pin in pins])
    is_upper = np.array([pin.is_upper for pin in pins])
    lower, upper = (np.broadcast_to(end, value.shape) for end in box_of(site["fn"].support) or ())
    bounds = np.where(is_upper, upper.flat[entries], lower.flat[entries])

    def log_density(steps: float) -> np.ndarray:
        inside = value.ravel().at[entries].set(just_inside(bounds, is_upper, steps))
        return np.asarray(site["fn"].log_prob(inside.reshape(value.shape)))

    with np.errstate(invalid="ignore"):
        if not np.all(np.abs(log_density(1) - log_density(16)) < 0.01):
            raise ConstraintError(
                f"{table.site_names()}: no feasible point was found inside the bounds. The rows "
                f"pin {table.place_names(pins)} to one, where the prior's density is zero or "
                "infinite. Take those latents out of the model, or give them a prior that reaches "
                "its bound, such as Uniform, HalfNormal or Exponential."
            )
