"""What the measurements at a start rule out, each with its cause and a next step. NumPy only."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.manifold.probes import Line, Reading, rounding_error, slope_errors
from numpyro_coarea.manifold.slacks import Slacks
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE
from numpyro_coarea.model.table import SiteTable

# Relative errors of the Jacobian: adaptive solvers at loose tolerances reach the first.
DOUBTFUL_SLOPE, WRONG_SLOPE = 2e-3, 3e-2
BIASED = "It is part of the density, so its error biases the posterior."
FIX_JACOBIAN = "Check any custom derivative or stop_gradient, or tighten the solver's tolerances."


def require_representable(table: SiteTable, scale: np.ndarray, dtype: np.dtype) -> None:
    """The mass matrix holds the squares of the latents' scales."""
    low, high = np.sqrt([np.finfo(dtype).tiny, np.finfo(dtype).max])
    if len(beyond := np.flatnonzero((scale < low) | (scale > high))):
        raise ConstraintError(
            f"Latent {table.latent_name(beyond[0])} has a prior spread near "
            f"{scale[beyond[0]]:.0e}, whose square {dtype} cannot hold. Sample it in other units, "
            f"and multiply it by the unit in the model.{precision_hint(dtype)}"
        )


def require_finite(table: SiteTable, solvers: Collection[Meter], start: Start) -> None:
    if np.isfinite(start.distance):
        return
    failures = "".join(
        f" The solver '{each}' first failed in {each.calls.first_failure}."
        for each in solvers
        if each.calls.failures
    )
    culprit = "its value, or the model's log density,"
    if np.isfinite(start.residual).all():
        culprit = "its gradient"
    raise ConstraintError(
        f"{table.site_names()}: {culprit} is NaN or infinite at all initial values tried."
        f"{failures} Check the model's other inputs for NaN, or give initial values that work with "
        f"init_strategy=init_to_value(values=...).{precision_hint(start.distance.dtype)}"
    )


def rounding_of(table: SiteTable, lines: list[Line], advice: str = "") -> np.ndarray:
    """Each row's rounding error, once the Jacobian has passed a finite-difference check."""
    require_right_jacobian(table, slope_errors(lines), advice)
    residuals, reading = lines[0]
    return rounding_error(residuals, reading.slope).astype(residuals.dtype)


def require_right_jacobian(table: SiteTable, errors: np.ndarray, advice: str = "") -> None:
    message = f"{wrong_jacobian(table, errors)} {BIASED} {FIX_JACOBIAN}{advice}"
    if errors.max() > WRONG_SLOPE:
        raise ConstraintError(message)
    if errors.max() > DOUBTFUL_SLOPE:
        warn(message)


def wrong_jacobian(table: SiteTable, errors: np.ndarray, where: str = "") -> str:
    return (
        f"Row {table.row_names([int(np.argmax(errors))])}: the Jacobian differs from a finite "
        f"difference by {errors.max():.1%}{where}."
    )


def require_no_redundancy(table: SiteTable, redundant: Collection[int]) -> None:
    if redundant:
        raise ConstraintError(
            f"The rows {table.row_names(redundant, most=20)} are redundant, and cannot be "
            "dropped while an outer `jit` or `vmap` traces the data. Remove or mask them: each is "
            "constant or follows from the other hard rows."
        )


def require_freedom(table: SiteTable, allows_points: bool, may_drop_rows: bool = True) -> None:
    if table.num_hard >= table.num_latents + allows_points:
        kind = "independent hard rows"
        if not may_drop_rows:
            kind = "hard rows (redundant ones cannot be dropped under `jit` or `vmap`)"
        raise ConstraintError(
            f"{table.site_names()}: {table.num_hard} {kind} on "
            f"{table.num_latents} unknowns leave nothing for a chain to explore. Give the site "
            "`noise`, or use CoCoSMC, which weighs isolated solutions if there are no more rows "
            "than unknowns."
        )


def require_feasible(table: SiteTable, start: Start) -> None:
    if np.isfinite(start.potential):
        return
    worst = int(np.argmax(np.abs(start.residual)))
    if table.is_slack.any() and len(start.residual) == table.num_rows:
        raise _out_of_bounds(table, start)
    raise ConstraintError(
        f"{table.site_names()}: no feasible point was found. The best residual is "
        f"{start.residual[worst]:.3g}, at index {worst}, row {table.row_names([worst])}. Check "
        "that the priors' supports can reach the data, and not just approach them (positive terms "
        "never sum to zero). Otherwise give the site `noise`, or give initial values with "
        f"init_strategy=init_to_value(values=...).{precision_hint(start.distance.dtype)}"
    )


def _out_of_bounds(table: SiteTable, start: Start) -> ConstraintError:
    """The search ends with some rows unmet, and pressed against the bounds that are in the way."""
    misses = np.abs(start.residual)
    is_at_fault = misses >= 1e-3 * misses.max()
    weight = Slacks.of(table.is_slack, table.num_latents - table.num_hard).weight
    with np.errstate(over="ignore"):
        is_pressed = np.exp(start.position[table.num_latents :] / weight) < 1e-3 * misses.max()
    is_at_fault[table.num_hard :] |= table.is_slack & is_pressed
    return ConstraintError(
        f"{table.site_names()}: no feasible point was found. These could not all be met, with room "
        f"to spare, within the priors' supports: {table.row_names(np.flatnonzero(is_at_fault), 20)}"
        f". The best residual is {misses.max():.3g}. Widen a bound, or give initial values with "
        f"init_strategy=init_to_value(values=...).{precision_hint(start.distance.dtype)}"
    )


def require_regular(table: SiteTable, start: Start, here: Reading, nearby: Reading) -> None:
    """`nearby` is read a little off the surface."""
    if len(start.residual) == table.num_rows:
        require_feasible(table, start)
    dtype = here.residual.dtype
    with np.errstate(invalid="ignore", divide="ignore"):
        has_collapsed = not nearby.half_log_det - here.half_log_det < np.log(4)
        growth = np.nan_to_num(nearby.row_sizes / here.row_sizes, nan=1)
    has_collapsed &= bool(np.isfinite(nearby.half_log_det) or not np.isfinite(here.half_log_det))
    is_coarse = here.resolution > COARSEST_TOLERANCE
    if has_collapsed and not (is_coarse and dtype != np.float64):
        rows = np.flatnonzero((growth > 4) | (here.row_sizes == 0))
        subject = f"Row {table.row_names(rows)}" if len(rows) else table.site_names()
        cause = "the gradient vanishes" if len(rows) else "the rows' gradients become dependent"
        raise ConstraintError(
            f"{subject}: {cause} on the surface, so the Jacobian is rank deficient and the "
            "conditional is not defined. Write each row so that it changes sign across the surface "
            "(f = 0, not f**2 = 0), remove rows that others imply, or give the site `noise`."
        )
    if len(rows := np.flatnonzero(growth[: table.num_hard] < 1 / 4)) and not is_coarse:
        raise ConstraintError(
            f"Row {table.row_names(rows)}: the gradient is infinite on the surface, so the "
            "co-area factor is not defined. Take any root off the row (f = 0, not cbrt(f) = 0)."
        )
    if is_coarse:
        raise ConstraintError(
            f"{table.site_names()}: rounding in {dtype} locates the surface only to within "
            f"{here.resolution:.2g} of the latents' scale.{precision_hint(dtype)} Otherwise "
            "subtract large offsets from the latents and the rows, remove rows that nearly repeat "
            "others, tighten the solver's tolerances, or use a larger `noise`."
        )


def of_exact_readings(
    sites: Collection[str], error: ConstraintError, dtype: Any
) -> ConstraintError:
    cause = str(error).replace("the site `noise`", "the site a larger `noise`")
    hint = "" if "enable_x64" in cause else precision_hint(dtype)
    return ConstraintError(
        f"The noise of {', '.join(map(repr, sites))} is below the rounding in {dtype}, so those "
        f"readings are exact. {cause}{hint}"
    )


def precision_hint(dtype: Any = float) -> str:
    """Pass the dtype from a callback, whose thread may have other settings."""
    if (jnp.result_type(float) if dtype is float else dtype) == np.float64:
        return ""
    return " This is float32: call numpyro.enable_x64() before building the model."
