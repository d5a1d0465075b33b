"""A model with long series: whether to cut it, and what is then different about it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from numpyro_coarea.errors import warn
from numpyro_coarea.infer.evaluator import Evaluator, bare_surface, evaluator_of
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.search.path_starts import PathModeSearch, PathSearch
from numpyro_coarea.infer.strategy import MAX_FACTOR_SIZE, layout_by_pattern
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.series.cutting import MIN_STEPS
from numpyro_coarea.model.series.program import Series
from numpyro_coarea.model.series.rounding import jumps_with_rounding
from numpyro_coarea.model.solver_errors import ignoring_solver_errors
from numpyro_coarea.model.table import SiteTable

_FEW_LATENTS = 128  # with few rows too, charts and a search for basins serve better


def cut_series(request: Request, table: SiteTable) -> tuple[Evaluator, PathSearch] | None:
    """None unless the model has a long series, and cutting it makes the factor cheaper."""
    is_small = table.num_rows <= FEW_ROWS and table.num_latents <= _FEW_LATENTS
    has_room = table.num_latents >= max(MIN_STEPS, table.num_hard + 1)
    if not request.may_cut or is_small or not has_room:
        return None
    if (series := Series.of(request.model, table)) is None:
        return None
    surface = bare_surface(series.program, request.dense_mass)
    layout, _ = layout_by_pattern(surface, is_series=True)
    if layout is None or (size := layout.size(surface.num_lifted)) > MAX_FACTOR_SIZE:
        return None
    dense = DenseLayout(table.num_rows, table.num_latents).size(table.num_lifted)
    is_cheaper = size < dense and 2 * layout.num_passes < min(table.num_rows, table.num_latents)
    if not (is_cheaper or series.stepwise):
        return None
    search = PathSearch(series, request.init_strategy)
    if meets_a_threshold(search, search.some_latents):
        return None
    return evaluator_of(series.program, (layout,), request.prefer_forward), search


def meets_a_threshold(search: PathSearch, points: Callable[[], np.ndarray]) -> bool:
    """At eight values of the model's own latents. It warns if so."""
    with ignoring_solver_errors():
        if jumps_with_rounding(search.series, points()):
            warn(
                f"{search.table.site_names()}: a loop's state meets a threshold exactly, as a "
                "clock or an empty store does, so the loop cannot be cut for multiple shooting. "
                "It is sampled whole, which is slow if it is long. Carry a clock apart from the "
                "array of the state."
            )
            return True
    return False


class PreparedSeries(Prepared):
    """Its table has the coordinates and rows that `Series` adds."""

    search: PathSearch

    @cached_property
    def first_scale(self) -> np.ndarray:
        return self.search.metric_at(self.surface, self.start)

    @cached_property
    def mode_search(self) -> PathModeSearch:
        return PathModeSearch(self.search, self.all_rows, self.surface, self.start)

    def unlifted(self) -> Prepared:
        return self._whole

    @cached_property
    def _whole(self) -> Prepared:
        """With its loops as they were written. Its Jacobian must never be taken."""
        own, cut = self.table.own, self.surface
        program = trace_program(self.model, own)
        whole = Evaluator(program, bare_surface(program), (), self.solvers)
        whole = whole.with_surface(scale=cut.scale[: own.num_latents])
        start = np.delete(self.start, np.s_[own.num_latents : cut.num_latents])
        return Prepared(self.request, whole, self.all_rows, self.search, start)

    def program_for(self, model: BoundModel) -> Program:
        return self.search.series.for_data(self._pinned(model)).program

    def position_near(self, latents: np.ndarray) -> np.ndarray:
        states = (self.start[: self.table.num_latents] * self.surface.scale)[len(latents) :]
        return super().position_near(np.r_[latents, states])

    def row_sizes_at(self, latents: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Those at the start, since a draw does not hold the loops' states."""
        return self.all_rows.probe(self.start).row_sizes
