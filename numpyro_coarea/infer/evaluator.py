"""A program as a surface: how its Jacobian is taken and stored, and its values at given points."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.jaxprs import equations
from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.infer.mass import Blocks, full_mass_factors, given_blocks
from numpyro_coarea.infer.strategy import Traits, candidate_layouts, traits_of, with_modes
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.jacobian.layout import DenseLayout, Layout
from numpyro_coarea.manifold.slacks import Slacks
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.program import Program
from numpyro_coarea.model.table import SiteTable

_FEW_HARD = 4  # rows, whose determinant cannot mislead a descent by much


@dataclass(frozen=True, eq=False)
class Evaluator:
    """It holds no compiled code. That is found by the surface's structure, whatever the data.

    Attributes:
        layouts: those that fit in memory, cheapest first.
        solvers: those outside JAX that the density or the rows call.
    """

    program: Program
    surface: Surface
    layouts: tuple[Layout, ...]
    solvers: tuple[Meter, ...]

    @property
    def table(self) -> SiteTable:
        return self.program.table

    @property
    def traits(self) -> Traits:
        return traits_of(self.surface)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.surface.layout, DenseLayout)

    def rows(self, positions: AnyArray) -> AnyArray:
        return fetch(quick_jit(_rows, like_sampler=True)(self.surface, positions))

    def probe(self, position: AnyArray, direction: AnyArray | None = None) -> probes.Reading:
        direction = position if direction is None else direction
        return fetch(quick_jit(probes.probe, like_sampler=True)(self.surface, position, direction))

    def with_surface(self, **changes: Any) -> "Evaluator":
        return replace(self, surface=replace(self.surface, **changes))

    def with_other_derivatives(self) -> Iterator["Evaluator"]:
        """The same, with each other layout or mode in which the Jacobian can be taken."""
        tried = [(self.surface.layout, self.surface.modes.jacobian)]
        while other := with_modes(self.surface, self.table, self.layouts, False, tuple(tried)):
            tried.append((other.layout, other.modes.jacobian))
            yield replace(self, surface=other)


def evaluator_of(
    program: Program, layouts: tuple[Layout, ...], prefer_forward: bool = False
) -> Evaluator:
    """At unit scale, and with no rounding measured yet."""
    surface, density = bare_surface(program), program.density.code.jaxpr
    if solvers := solvers_in(density):
        # A callback of the user's own may not allow batches.
        has_others = any("callback" in each.primitive.name for each in equations(density))
        has_workers = any(each.takes_batches for each in solvers) and not has_others
        surface = replace(surface, is_costly=True, has_workers=has_workers)
    chosen = with_modes(surface, program.table, layouts, prefer_forward)
    assert chosen is not None
    return Evaluator(program, chosen, layouts, solvers)


def layouts_of(
    program: Program, dense_mass: bool | Blocks | None = None, *, may_be_sparse: bool
) -> tuple[Layout, ...]:
    """A pattern is read from the program's constants, so they must be concrete."""
    surface = bare_surface(program, dense_mass)
    return tuple(candidate_layouts(surface, program.table, sparse=may_be_sparse))


def bare_surface(program: Program, dense_mass: bool | Blocks | None = None) -> Surface:
    """With `dense_mass`, its Jacobian has every entry that the chain's may have."""
    table, dtype = program.table, jax.numpy.result_type(float)
    dimension = table.num_latents - table.num_hard
    return Surface(
        **program.functions,
        scale=np.ones(table.num_latents, dtype),
        rounding=np.zeros(table.num_rows, dtype),
        layout=DenseLayout(table.num_rows, table.num_latents),
        num_lifted=table.num_lifted,
        slacks=Slacks.of(table.is_slack, dimension) if table.is_slack.any() else None,
        may_cancel_log_det=table.has_factor and table.num_hard > _FEW_HARD and not table.is_series,
        mass_factors=full_mass_factors(table, given_blocks(table, dense_mass)),
    )


def _rows(surface: Surface, positions: Any) -> Any:
    if surface.has_workers:
        return jax.vmap(surface.residual)(positions)
    return lax.map(surface.residual, positions)
