"""The lowest point of U on the surface, by Gauss and Newton's method in the prior's own units.

A step solves the linearised rows and the prior at once, so no iterate need lie on the surface.
It takes one Jacobian and about one solve, and five to ten steps will do for a field.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import LbfgsInvHessProduct

from numpyro_coarea.manifold.laplace.derivatives import Derivatives, Plane

_MAX_STEPS, _MAX_HALVINGS, _MEMORY = 40, 8, 8
_NEAR = 0.3  # the distance from each row at which a projection may end
_FIRST_REACH = 4.0  # the most that a coordinate may move, in units of its spread


class Rest(NamedTuple):
    """Where a descent has ended."""

    position: np.ndarray
    log_mass: float  # Laplace's, given the fixed coordinates, as if the prior alone curved
    plane: Plane  # one short step before


def descended(
    derivatives: Derivatives,
    position: np.ndarray,
    small_step: float = 0.1,
    has_arrived: Callable[[np.ndarray], bool] = lambda _: False,
    *,
    projects_first: bool = False,
) -> Rest | None:
    """None if the model fails, the rows lose their rank or the steps do not shrink.

    From afar, a step along the surface may end on any branch. `projects_first` keeps the nearest.
    """
    spread, reach, last = derivatives.spread(position), _FIRST_REACH, None
    history: list[tuple[np.ndarray, np.ndarray]] = []
    if not np.isfinite(np.hstack(derivatives.values(position))).all():
        return None
    for _ in range(_MAX_STEPS):
        plane = Plane.of(here := derivatives.at(position), spread)
        if not (here.is_finite and np.isfinite(plane.half_log_det)):
            return None
        gradient, across = here.gradient * spread, plane.correction(here.residual)
        along = slope = plane.tangent(gradient)
        if last is not None:
            move, change = plane.tangent(np.stack([last[0], slope - last[1]]))
            # A move across the surface changes the slope too, which is no curvature along it.
            if move @ move > 0.8 * last[0] @ last[0] and move @ change > 0.05 * move @ move:
                history.append((move, change))
        if history:
            newton = LbfgsInvHessProduct(*np.swapaxes(history[-_MEMORY:], 0, 1)).matvec(slope)
            along = plane.tangent(newton)
        projects_first &= across @ across > _NEAR**2 * len(here.residual)
        step = -across if projects_first else -(across + along)
        end = position + spread * step
        is_small = max(np.linalg.norm(step), np.linalg.norm(slope)) < small_step
        if not projects_first and (is_small or has_arrived(end)):
            height = here.potential + gradient @ step + (across @ across + along @ slope) / 2
            log_mass = np.log(spread[spread > 0]).sum() - height - plane.half_log_det
            return Rest(end, float(log_mass), plane)
        first = min(1, reach / np.abs(step).max())
        if not (share := _share(derivatives, plane, first * step)):
            return None
        reach *= 2 if share == 1 and first < 1 else 1
        last = share * first * step, slope
        position = position + spread * last[0]
    return None


def _share(derivatives: Derivatives, plane: Plane, step: np.ndarray) -> float:
    """Of the step, the most that lowers an augmented Lagrangian. 0 if none does."""
    here = plane.at
    pull = here.gradient * plane.spread - plane.correction(here.residual)

    def merit(potential: float, residual: np.ndarray) -> float:
        miss = plane.correction(residual)
        return potential - pull @ miss + miss @ miss / 2

    height, share = merit(here.potential, here.residual), 1.0
    for _ in range(_MAX_HALVINGS):
        if merit(*derivatives.values(here.position + plane.spread * (share * step))) < height:
            return share
        share /= 3
    return 0.0
