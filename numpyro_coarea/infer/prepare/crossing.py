"""Whether each hard row passes through zero at the surface, as an equation's residual does.

A row may instead be zero everywhere (a simplex's sum), on a region (a clip), or only touch zero (a
norm). Its Jacobian is then rounding or undefined, and the other checks would name a wrong cause.
"""

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare import refusals
from numpyro_coarea.manifold.probes import Line, spans
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.table import SiteTable


def is_doubtful(table: SiteTable, start: Start, lines: list[Line]) -> bool:
    """Whether `require_crossing` is worth the measurements that it needs."""
    return bool(np.any(_suspects(table, start, lines)))


def require_crossing(
    table: SiteTable, start: Start, lines: list[Line], elsewhere: np.ndarray
) -> None:
    """`lines` run through the start and past it. `elsewhere` holds the rows at many more points."""
    is_flat, is_folded = _suspects(table, start, lines)
    everywhere = np.vstack([*(line.residuals for line in lines), elsewhere])
    sizes = np.max([line.reading.row_sizes for line in lines], axis=0)
    is_flat &= sizes <= 10 * _extent(everywhere)  # or else an offset has swallowed a real slope
    jitter = np.maximum(spans(lines[-1].residuals)[2:].max(axis=0), sizes)
    is_constant = is_flat & (_extent(everywhere) <= 100 * jitter)
    refusals.require_dependence(table, is_constant, everywhere.dtype)
    if is_flat.any():
        refusals.require_feasible(table, start)
    if len(rows := np.flatnonzero(is_flat | (is_folded & _has_one_sign(everywhere)))):
        raise ConstraintError(
            f"Row {table.row_names(rows)} does not pass through its data: it stays there, or "
            "turns back. In place of a norm or abs of differences, constrain the differences "
            "themselves. Clipping and rounding state an inequality: write that as a truncated "
            "prior or a numpyro.factor. Data at the end of a row's range, such as a share of 1, "
            "pin some latents to their bounds: take those out of the model."
        )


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
