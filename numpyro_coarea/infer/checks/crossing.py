"""Whether each hard row passes through zero at the surface, as an equation's residual does.

A row may instead be zero everywhere (a simplex's sum), on a region (a clip), or only touch zero (a
norm). Its Jacobian is then rounding or undefined, and the other checks would name a wrong cause.
"""

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.checks import refusals
from numpyro_coarea.manifold.probes import Line, spans
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.table import SiteTable


def is_doubtful(table: SiteTable, start: Start, lines: list[Line]) -> bool:
    """Whether `constant_rows` is worth the measurements that it needs."""
    return bool(np.any(_suspects(table, start, lines)))


def constant_rows(
    table: SiteTable, start: Start, lines: list[Line], elsewhere: np.ndarray
) -> dict[int, float]:
    """The rows that read 0 = 0, with their tolerances. Others that do not cross are refused.

    `lines` run through the start and past it. `elsewhere` holds the rows at many more points.
    """
    is_flat, is_folded = _suspects(table, start, lines)
    everywhere = np.vstack([*(line.residuals for line in lines), elsewhere])
    sizes = np.max([line.reading.row_sizes for line in lines], axis=0)
    is_flat &= sizes <= 10 * _extent(everywhere)  # or else an offset has swallowed a real slope
    jitter = np.maximum(spans(lines[-1].residuals)[2:].max(axis=0), sizes)
    is_constant = is_flat & (_extent(everywhere) <= 100 * jitter)
    if is_constant.any():
        tolerances = 100 * np.maximum(_extent(everywhere), jitter)
        _require_satisfied(table, rows := np.flatnonzero(is_constant), start.residual, tolerances)
        # Optimised code may round a − a to something, and only the rows around it tell how much.
        slopes = np.where(is_constant, 0, np.nan_to_num(sizes, posinf=0))
        around = [
            np.full_like(s, s.max(initial=0) or slopes.max())
            for s in table.by_site(slopes).values()
        ]
        tolerances += np.finfo(everywhere.dtype).eps ** 0.5 * np.concatenate(around)
        return {int(row): float(tolerances[row]) for row in rows}
    if np.any(is_flat & ~_is_stepwise(everywhere)):
        refusals.require_feasible(table, start)
    if len(rows := np.flatnonzero(is_flat | (is_folded & _has_one_sign(everywhere)))):
        raise ConstraintError(
            f"Row {table.row_names(rows)} does not pass through its data: it stays there, or "
            "turns back. In place of a norm or abs of differences, constrain the differences "
            "themselves. Clipping and rounding state an inequality, such as an interval about a "
            "reading: write that as inequality(name, value, lower, upper). Data at the end of a "
            "row's range, such as a share of 1, pin some latents to their bounds: take those out "
            "of the model."
        )
    return {}


def _require_satisfied(
    table: SiteTable, rows: np.ndarray, residual: np.ndarray, tolerances: np.ndarray
) -> None:
    if len(wrong := rows[np.abs(residual[rows]) > tolerances[rows]]):
        raise ConstraintError(
            f"Row {table.row_names(wrong)} depends on no latent site, and differs from its data by "
            f"{residual[wrong[0]]:.3g} wherever it was tried. Correct the data, or mask the row."
        )
    if len(rows) == table.num_rows:
        raise ConstraintError(
            f"Row {table.row_names(rows)} depends on no latent site: up to rounding in "
            f"{residual.dtype} it is the same wherever it was tried, as a simplex's sum is. So "
            "there is nothing to constrain. Remove the site, and sample the model with NUTS."
        )


def _is_stepwise(residuals: np.ndarray) -> np.ndarray:
    """Far fewer values than points, as rounding gives. A clip or an underflow has only one flat."""
    ordered = np.sort(residuals, axis=0)
    repeats = np.diff(ordered, axis=0) == 0
    num_flats = np.sum(np.diff(repeats.astype(int), axis=0, prepend=0) == 1, axis=0)
    return (num_flats >= 2) & (repeats.sum(axis=0) >= 0.9 * np.isfinite(residuals).sum(axis=0))


def _suspects(table: SiteTable, start: Start, lines: list[Line]) -> tuple[np.ndarray, ...]:
    """Which rows look flat, and which look folded."""
    is_hard = np.arange(table.num_rows) < table.num_hard
    return (
        is_hard & np.all([_is_flat(line) for line in lines], axis=0),
        is_hard & np.isfinite(start.potential) & _is_folded(lines[0].residuals),
    )


def _is_flat(line: Line) -> np.ndarray:
    """Long moves change the row no more than short ones, or only in steps."""
    long, _, short, *_ = spans(line.residuals)
    return (long <= 10 * short) | ((short == 0) & (line.reading.row_sizes == 0))


def _is_folded(residuals: np.ndarray) -> np.ndarray:
    """The row keeps its sign, and not because its gradient vanishes, which has its own message."""
    long, medium, *_ = spans(residuals)
    return _has_one_sign(residuals) & (long <= 30 * medium)


def _has_one_sign(residuals: np.ndarray) -> np.ndarray:
    return np.logical_not(np.any(residuals > 0, axis=0) & np.any(residuals < 0, axis=0))


def _extent(residuals: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(residuals).ptp(axis=0).filled(np.nan)
