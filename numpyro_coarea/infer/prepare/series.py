"""A model with long series: whether to cut it, and where its chains start."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_coarea.errors import warn
from numpyro_coarea.infer.prepare.basins import Basin
from numpyro_coarea.infer.prepare.compiled import CompiledModel, Request, patterned_surface
from numpyro_coarea.infer.prepare.path_starts import SAME_DEPTH, PathSearch
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.infer.prepare.strategy import MAX_FACTOR_SIZE, layout_by_pattern
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program
from numpyro_coarea.model.series.cutting import MIN_STEPS
from numpyro_coarea.model.series.program import Series
from numpyro_coarea.model.series.rounding import jumps_with_rounding
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_FEW_LATENTS = 128  # with few rows too, charts and a search for basins serve better


class CompiledSeries(CompiledModel):
    """Its table has the coordinates and rows that `Series` adds."""

    search: PathSearch

    def __init__(self, request: Request, series: Series, layout: SparseLayout) -> None:
        self.series = series
        search = PathSearch(request.model, series, request.init_strategy)
        self._set_up(request, series.table, series.program, [layout], search)

    def program_for(self, model: BoundModel, table: SiteTable) -> Program:
        if not table.is_series:
            return super().program_for(model, table)
        return self.series.for_data(model).program


def compiled_series(request: Request, table: SiteTable) -> CompiledSeries | None:
    """None unless the model has a long series, and cutting it makes the factor cheaper."""
    is_small = table.num_rows <= FEW_ROWS and table.num_latents <= _FEW_LATENTS
    has_room = table.num_latents >= max(MIN_STEPS, table.num_hard + 1)
    if not request.may_cut or request.is_traced or is_small or not has_room:
        return None
    series = Series.of(request.model, table)
    if series is None:
        return None
    surface = patterned_surface(request, series.program, series.table)
    layout, _ = layout_by_pattern(surface, is_series=True)
    if layout is None or (size := layout.size(surface.num_lifted)) > MAX_FACTOR_SIZE:
        return None
    dense = DenseLayout(table.num_rows, table.num_latents).size(table.num_lifted)
    is_cheaper = size < dense and 2 * layout.num_passes < min(table.num_rows, table.num_latents)
    if not (is_cheaper or series.stepwise):
        return None
    compiled = CompiledSeries(request, series, layout)
    with suppress(SolverThrew), catching_throws():
        if jumps_with_rounding(series, compiled.search.some_latents()):
            warn(
                f"{table.site_names()}: a loop's state meets a threshold exactly, as a clock or an "
                "empty store does, so the loop cannot be cut into pieces. It is sampled whole, "
                "which is slow if it is long. Carry a clock apart from the array of the state."
            )
            return None
    return compiled


class SeriesProblem(Problem):
    """Its basins are told apart by depth alone: grouping them would cost thousands of steps."""

    compiled: CompiledSeries

    @cached_property
    def first_scale(self) -> np.ndarray:
        return self.compiled.search.metric_at(self.surface, self.start)

    def unlifted(self) -> Problem:
        return self._whole

    @cached_property
    def _whole(self) -> Problem:
        """With its loops as they were written. Its Jacobian must never be taken."""
        own, cut = self.table.own, self.surface
        program = self.compiled.program_for(self.request.model, own)
        whole = patterned_surface(self.request, program, own)
        surface = replace(whole, scale=cut.scale[: own.num_latents], mixing=None)
        start = np.delete(self.start, np.s_[own.num_latents : cut.num_latents])
        return Problem(self.request, own, surface, start, self.compiled, self.search_surface)

    def series_for(self, model: BoundModel) -> Series:
        is_same = model.identity == self.request.model.identity
        return self.compiled.series if is_same else self.compiled.series.for_data(model)

    def rivals(self, has_jumps: bool) -> tuple[Start, list[Basin]]:
        return _deepest(self._attempts(2)), []

    def position_near(self, latents: np.ndarray) -> np.ndarray:
        states = (self.start[: self.table.num_latents] * self.surface.scale)[len(latents) :]
        return super().position_near(np.r_[latents, states])

    def row_sizes_at(self, latents: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Those at the start, since a draw does not hold the loops' states."""
        reading = self.compiled.probe(self.search_surface, self.start, self.start)
        return np.asarray(reading.row_sizes)

    def _weighted_starts(self, given: Any) -> tuple[np.ndarray, np.ndarray] | None:
        if given is not None or not self.compiled.search.is_default:
            return None
        with jax.core.eval_context():  # the chains' keys may be traced
            starts = _deepest(self._attempts(1)).position
        return (starts, np.ones(len(starts))) if len(starts) else (self.start[None], np.ones(1))


def _deepest(found: Start) -> Start:
    is_deep = found.potential < found.potential.min() + SAME_DEPTH
    return jax.tree.map(lambda leaf: leaf[is_deep], found)
