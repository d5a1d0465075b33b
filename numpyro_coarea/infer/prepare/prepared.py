"""A surface that has been checked, and a point on it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.digests import Digest, are_alike, portable_digest
from numpyro_coarea._util.jaxprs import Closed
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.infer.checks import redundancy
from numpyro_coarea.infer.checks.ties import Ties
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.search.mode_search import ModeSearch
from numpyro_coarea.infer.search.starts import StartSearch
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, trace_program
from numpyro_coarea.model.table import SiteTable


@dataclass(frozen=True, eq=False)
class Prepared:
    """All its keys are fixed, so the same request always gives the same one.

    Attributes:
        evaluator: without the redundant rows.
        all_rows: with every row that is not constant, which a search needs to find the surface.
        walls: a hash of the polytope's slopes, its pins and the latents' own ends.
        identity: of the model as the user gave it, with its arguments.
        ties: the search for values that rest on a bound, to be made again at the draws.
        spent: the solves and adjoints that it asked of solvers outside JAX.
    """

    request: Request
    evaluator: Evaluator
    all_rows: Evaluator
    search: StartSearch
    start: AnyArray
    polytope: Polytope | None = None
    walls: str = ""
    identity: Digest | None = None
    ties: Ties | None = None
    spent: AnyArray = 0

    @property
    def model(self) -> BoundModel:
        """With its pins."""
        return self.request.model

    @property
    def table(self) -> SiteTable:
        return self.evaluator.table

    @property
    def surface(self) -> Surface:
        return self.evaluator.surface

    @property
    def solvers(self) -> tuple[Meter, ...]:
        return self.evaluator.solvers

    @property
    def first_scale(self) -> AnyArray:
        """That of a chain, until warm-up learns a better one."""
        return self.surface.scale

    @property
    def own_latents(self) -> AnyArray:
        """The model's, at the start."""
        size = self.table.own.num_latents
        return self.start[:size] * self.surface.scale[:size]

    @cached_property
    def mode_search(self) -> ModeSearch:
        """It searches only as far as it is asked, since many runs need none of it."""
        known = self.search, self.all_rows, self.surface, self.start, self.is_chosen
        if (guesses := self.request.guesses) is None or is_traced(self.start):
            return ModeSearch(*known)
        return ModeSearch(
            *known, [*map(self.position_near, guesses.latents(self.model, self.table))]
        )

    @property
    def is_chosen(self) -> bool:
        """Whether the user said where to start."""
        return not self.request.is_default

    @property
    def may_search(self) -> bool:
        """A start is often chosen because a solver does not end elsewhere."""
        return not (self.is_chosen and self.evaluator.traits.may_hang)

    def unlifted(self) -> "Prepared":
        """The one whose noisy sites a plan turns back into likelihoods."""
        return self

    def program_for(self, model: BoundModel) -> Program:
        """With the same sites and rows, on other data, which may be traced."""
        return trace_program(self._pinned(model), self.table)

    def require_density(self) -> None:
        if pins := self.table.pins.entries:
            raise ConstraintError(
                f"{self.table.site_names()}: the rows pin {self.table.place_names(pins)} to a "
                "bound, and such data have no density, under CoCoSMC either. Take those latents "
                "out of the model."
            )

    def has_changed(self) -> bool:
        """Whether the model is another by now, since its data were changed in place."""
        programs = self.evaluator.program, self.program_for(self.model)
        # Their identities may differ all the same, by a callback that is made anew for each trace.
        old, new = (Closed(each.whole.code.jaxpr, each.whole.constants) for each in programs)
        is_alike = are_alike(portable_digest(old), portable_digest(new))
        return not is_alike or Digest(old.consts) != Digest(new.consts)

    def lift(self, latents: np.ndarray) -> np.ndarray:
        """The position of unconstrained latents, with the noise that their rows call for."""
        return np.asarray(quick_jit(Surface.lift)(self.surface, latents.astype(self.start.dtype)))

    def _pinned(self, model: BoundModel) -> BoundModel:
        return replace(self.model, args=model.args, kwargs=model.kwargs)

    def position_near(self, latents: np.ndarray) -> np.ndarray:
        """A position, from the latents of a draw."""
        scale = self.surface.scale
        return np.pad(latents / scale, (0, self.surface.num_lifted)).astype(scale.dtype)

    def unequally_implied(self, positions: Iterable[np.ndarray]) -> str:
        """Why the redundant rows may not be dropped, if these points of the surface show it."""
        if self.all_rows.table.num_hard == self.table.num_hard:
            return ""
        jacobians = [self.all_rows.probe(position).entries for position in positions]
        return redundancy.unequally_implied(self.all_rows.table, self.table, jacobians)

    def row_sizes_at(self, latents: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The slopes of all the rows, for moves that are at least as large as `spread`."""
        surface = self.surface
        with np.errstate(over="ignore", invalid="ignore"):
            scale = np.fmax(surface.scale, spread).astype(surface.scale.dtype)
            position = np.pad(latents / scale, (0, surface.num_lifted)).astype(scale.dtype)
        return self.all_rows.with_surface(scale=scale).probe(position).row_sizes
