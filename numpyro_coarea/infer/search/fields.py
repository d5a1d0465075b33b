"""Whether a model is a field, and then its hyperparameters and its modes.

A field has too many latents for a square matrix of them, or has hyperparameters and many rows.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from numpyro_coarea._util.journal import recalled
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.laplace import curvature, hyperparameters
from numpyro_coarea.manifold.laplace.derivatives import FEW_COORDINATES, Derivatives, Priors
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.program import Program
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

_SOME_ROWS = 8  # with fewer, a field hardly follows its hyperparameters
_SMALL_JACOBIAN = 2**20  # entries


def fits_charts(surface: Surface, few_rows: int = FEW_ROWS) -> bool:
    """A chart's algebra is dense in the rows, so it loses to a sparse factor. Bounds defy it."""
    if surface.num_rows <= few_rows:
        return True
    entries = surface.num_rows * (surface.num_latents + surface.num_lifted)
    num_bounds = len(surface.slacks.rows) if surface.slacks else 0
    return num_bounds <= few_rows and entries <= 2 * surface.layout.size(surface.num_lifted)


@dataclass(frozen=True, eq=False)
class Field:
    """Positions are on the prepared surface, with every noisy row lifted."""

    program: Program
    surface: Surface
    start: np.ndarray
    _modes: dict[bytes, Mode | None] = field(default_factory=dict, init=False)

    @property
    def is_dense(self) -> bool:
        """Whether its Jacobian may be handled as a whole matrix."""
        surface = self.surface
        is_small = surface.num_rows * len(self.start) <= _SMALL_JACOBIAN
        is_read = isinstance(surface.layout, DenseLayout) and is_small and not surface.slacks
        return not self.program.table.is_series and (is_read or fits_charts(surface))

    @cached_property
    def is_field(self) -> bool:
        has_some = len(hyperparameters.candidates(self._sizes)) > 0
        is_led = has_some and self.surface.num_rows >= _SOME_ROWS
        return self.is_dense and (self.surface.num_latents > FEW_COORDINATES or is_led)

    @property
    def priors(self) -> Priors | None:
        """A small model does without, which spares it a trace and a compilation."""
        is_large = self.is_field or self.surface.num_latents > FEW_COORDINATES
        if not is_large or self.surface.modes.gradient == "forward":
            return None
        counts = [site.size for site in self.program.table.latents]
        return Priors(self.program.prior_fn, self._sizes, np.repeat(range(len(counts)), counts))

    @cached_property
    def derivatives(self) -> Derivatives:
        """With the hyperparameters fixed."""
        plain, start = Derivatives(self.surface, self.priors), self.start.astype(float)
        if not self.is_field:
            return plain
        with ignoring_solver_errors(), np.errstate(all="ignore"):
            return hyperparameters.holding_hyperparameters(plain, start)
        return plain

    def mode_near(self, position: np.ndarray) -> Mode | None:
        """None if the descent from there fails. A mode that is known leads to itself."""

        def found() -> Mode | None:
            with ignoring_solver_errors(), np.errstate(all="ignore"):
                return hyperparameters.marginal_mode(self.derivatives, position.astype(float))
            return None

        if (key := position.tobytes()) not in self._modes:
            parts = recalled("mode", self.surface, position, found)
            self._modes[key] = mode = parts and Mode(*parts)
            if mode:
                self._modes[mode.position.astype(position.dtype).tobytes()] = mode
        return self._modes[key]

    @cached_property
    def frozen_slope(self) -> np.ndarray | None:
        """`Surface.slope`, where forces lack second derivatives and hyperparameters need it."""
        surface = self.surface
        has_some = len(hyperparameters.candidates(self._sizes)) > 0
        if surface.modes.curvature or not (has_some and self.is_field):
            return None
        if not len(self.derivatives.fixed) or (mode := self.mode_near(self.start)) is None:
            return None
        with ignoring_solver_errors(), np.errstate(all="ignore"):
            slope = curvature.coarea_slope(self.derivatives, self.derivatives.plane(mode.position))
            return slope[: surface.num_latents] / surface.scale
        return None

    @cached_property
    def _sizes(self) -> np.ndarray:
        counts = [site.size for site in self.program.table.latents]
        return np.repeat(counts, counts)
