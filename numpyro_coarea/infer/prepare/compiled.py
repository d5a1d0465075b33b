"""A request to sample, and the code that is traced and compiled for it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.jaxprs import equations
from numpyro_coarea._util.tracing import quick_jit
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.external.solver import Solver
from numpyro_coarea.infer.prepare.basins import BasinFinder
from numpyro_coarea.infer.prepare.mass import Blocks, full_mixing, given_blocks
from numpyro_coarea.infer.prepare.starts import StartSearch
from numpyro_coarea.infer.prepare.strategy import Traits, candidate_layouts, strategies, traits_of
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.atlas.fitting import Fitter
from numpyro_coarea.manifold.atlas.integral import Integrator
from numpyro_coarea.manifold.jacobian.layout import DenseLayout, Layout
from numpyro_coarea.manifold.slacks import Slacks
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, flat, trace_program
from numpyro_coarea.model.table import SiteTable


@dataclass(frozen=True)
class Request:
    """What is to be sampled, and the user's wishes about it."""

    model: BoundModel
    init_strategy: Callable = init_to_uniform
    init_params: Any = None  # of one chain
    prefer_forward: bool = False
    is_traced: bool = False  # whether the data are
    allows_points: bool = False  # whether a surface of isolated points will do
    may_cut: bool = False  # whether long series may get coordinates and rows of their own
    dense_mass: bool | Blocks | None = None
    compares_starts: bool = True  # whether to, even if the solver is costly
    reads_linear: bool = False  # whether linear rows may pin latents, and make a polytope
    is_dense: bool = False  # whether the Jacobian's pattern may change under the chain
    is_one_of_many: bool = False  # whether other data of this shape will follow
    has_fixed_pattern: bool = False  # whether they leave the Jacobian's pattern as it is


class CompiledModel:
    """Everything that is traced or compiled for one table, and the surface that it acts on."""

    def __init__(self, request: Request, table: SiteTable, *, sparse: bool) -> None:
        model = request.model
        # Only a dense program is reused for other data: an index array can change the structure.
        program = trace_program(model, table, takes_data=False)
        surface = patterned_surface(request, program, table)
        sparse &= not (request.is_traced or request.is_dense)
        layouts = candidate_layouts(surface, table, sparse=sparse)
        is_general = isinstance(layouts[0], DenseLayout) or request.has_fixed_pattern
        if is_general and not request.is_traced:
            # A model that needs its arguments concrete fails here, and keeps them as constants.
            with suppress(Exception):
                program = trace_program(model, table, takes_data=True)
        search = StartSearch(model, table, request.init_strategy)
        self._set_up(request, table, program, layouts, search)

    def _set_up(
        self,
        request: Request,
        table: SiteTable,
        program: Program,
        layouts: list[Layout],
        search: StartSearch,
    ) -> None:
        self.table, self.program, self._layouts, self.search = table, program, layouts, search
        self._surface, self.solvers = _with_solvers(
            _bare_surface(program.bind(request.model), table)
        )
        self._surface = next(self._strategies(request))
        self.basins, self._is_reused = BasinFinder(), request.is_one_of_many
        self._reduced: CompiledModel | None = None
        self._traits: Traits | None = None
        self._fitter: Fitter | None = None
        self._integrator: Integrator | None = None
        self.probe = quick_jit(probes.probe, like_sampler=True)
        self.residuals = quick_jit(_residuals, like_sampler=True)

    @property
    def is_dense(self) -> bool:
        return isinstance(self._surface.layout, DenseLayout)

    def surface(self, request: Request) -> Surface:
        return replace(self._surface, **self.program.bind(request.model))

    def program_for(self, model: BoundModel, table: SiteTable) -> Program:
        """For other data of the same structure, which may be traced."""
        return trace_program(model, table, takes_data=False)

    def reduced_to(self, request: Request, table: SiteTable) -> "CompiledModel":
        """With fewer rows. The last one is kept, if it can serve other data."""
        last = self._reduced
        if last is None or last.table != table or not last.program.takes_data:
            last = self._reduced = CompiledModel(request, table, sparse=True)
        return last

    def data(self, request: Request) -> list[Any]:
        return request.model.arrays if self.program.takes_data else []

    def traits(self, surface: Surface) -> Traits:
        self._traits = self._traits or traits_of(surface)
        return self._traits

    def fitter(self, surface: Surface) -> Fitter:
        is_batched = surface.has_workers or self.traits(surface).is_worth_batching
        self._fitter = self._fitter or Fitter(is_batched=is_batched, is_reused=self._is_reused)
        return self._fitter

    def integrator(self, surface: Surface) -> Integrator:
        is_batched = self.fitter(surface).is_batched
        self._integrator = self._integrator or Integrator(is_batched=is_batched)
        return self._integrator

    def free(self) -> None:
        """Let go of the compiled code, which is built again if it is called."""
        self._fitter = self._integrator = self._reduced = None
        for part in (self, self.search, self.basins):
            for each in vars(part).values():
                if isinstance(each, quick_jit):
                    each.clear_cache()

    def with_other_derivatives(self, request: Request) -> Iterator["CompiledModel"]:
        """The same, with each other layout or mode in which the Jacobian compiles."""
        for surface in self._strategies(request):
            if (surface.layout, surface.modes) != (self._surface.layout, self._surface.modes):
                other = copy.copy(self)
                other._surface = surface
                yield other

    def _strategies(self, request: Request) -> Iterator[Surface]:
        return strategies(self.surface(request), self.table, self._layouts, request.prefer_forward)


def _bare_surface(functions: dict[str, Any], table: SiteTable) -> Surface:
    """Before anything has been measured or chosen."""
    dtype, dimension = jax.numpy.result_type(float), table.num_latents - table.num_hard
    return Surface(
        **functions,
        scale=np.ones(table.num_latents, dtype),
        rounding=np.zeros(table.num_rows, dtype),
        layout=DenseLayout(table.num_rows, table.num_latents),
        num_lifted=table.num_lifted,
        slacks=Slacks.of(table.is_slack, dimension) if table.is_slack.any() else None,
    )


def _with_solvers(surface: Surface) -> tuple[Surface, tuple[Solver, ...]]:
    """A callback of the user's own may not allow batches."""

    def evaluate(position: Any) -> tuple:
        return surface.residual(position), surface.plain_potential(position)

    program = jax.make_jaxpr(evaluate)(flat(surface.num_latents + surface.num_lifted))
    if not (solvers := solvers_in(program)):
        return surface, ()
    has_others = any("callback" in each.primitive.name for each in equations(program))
    return replace(surface, is_costly=True, has_workers=not has_others), solvers


def _residuals(surface: Surface, points: Any) -> Any:
    if surface.has_workers:
        return jax.vmap(surface.residual)(points)
    return lax.map(surface.residual, points)


def patterned_surface(request: Request, program: Program, table: SiteTable) -> Surface:
    """One whose Jacobian has every entry that the chain's may have."""
    mixing = full_mixing(table, given_blocks(table, request.dense_mass))
    return replace(_bare_surface(program.bind(request.model), table), mixing=mixing)
