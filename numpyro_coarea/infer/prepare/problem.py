"""A request to sample, the code that is compiled for it, and the problem that it becomes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.batching import each
from numpyro_coarea._util.tracing import array_module, is_traced, quick_jit
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.starts import StartSearch
from numpyro_coarea.infer.prepare.strategy import candidate_layouts, with_strategy
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_SEARCH_BATCH = 1024  # chains


@dataclass(frozen=True)
class Request:
    """What is to be sampled, and the user's wishes about it."""

    model: BoundModel
    init_strategy: Callable = init_to_uniform
    init_params: Any = None  # of one chain
    prefer_forward: bool = False
    is_traced: bool = False  # whether the data are
    allows_points: bool = False  # whether a surface of isolated points will do


class CompiledModel:
    """Everything that is traced or compiled for one table, and the surface that it acts on."""

    def __init__(self, request: Request, table: SiteTable, *, sparse: bool) -> None:
        model, self.table = request.model, table
        # Only a dense program is reused for other data: an index array can change the structure.
        self.program = trace_program(model, table, takes_data=False)
        dtype = jax.numpy.result_type(float)
        surface = Surface(
            *self.program.bind(model),
            scale=np.ones(table.num_latents, dtype),
            rounding=np.zeros(table.num_rows, dtype),
            layout=DenseLayout(table.num_rows, table.num_latents),
            num_lifted=table.num_lifted,
        )
        layouts = candidate_layouts(surface, table, sparse=sparse and not request.is_traced)
        if isinstance(layouts[0], DenseLayout) and not request.is_traced:
            # A model that needs its arguments concrete fails here, and keeps them as constants.
            with suppress(Exception):
                self.program = trace_program(model, table, takes_data=True)
        self._surface = surface
        self._surface = with_strategy(
            self.surface(request), table, layouts, prefer_forward=request.prefer_forward
        )
        self.search = StartSearch(model, table, request.init_strategy)
        self.probe = quick_jit(probes.probe)
        self.residuals = quick_jit(lambda surface, points: lax.map(surface.residual, points))

    @property
    def is_dense(self) -> bool:
        return isinstance(self._surface.layout, DenseLayout)

    def surface(self, request: Request) -> Surface:
        potential_fn, rows_fn = self.program.bind(request.model)
        return replace(self._surface, potential_fn=potential_fn, rows_fn=rows_fn)

    def data(self, request: Request) -> list[Any]:
        return request.model.arrays if self.program.takes_data else []


@dataclass(frozen=True)
class Problem:
    request: Request
    table: SiteTable  # without its redundant rows
    surface: Surface
    start: Array
    row_sizes: Array  # of the Jacobian at the start, with the redundant rows
    compiled: CompiledModel  # for all the rows, redundant ones included
    search_surface: Surface

    def start_of_chain(self, key: Array, given: Any) -> Array:
        """A start of this chain's own, or the shared one if its search fails."""
        search, data = self.compiled.search, self.compiled.data(self.request)
        found = search.find(key, self.search_surface, data, given, max_attempts=16)
        is_found = found.potential < np.inf
        return array_module((found, self.start)).where(is_found, found.position, self.start)

    def starts_of_chains(self, keys: Array, given: Any) -> Array:
        """`start_of_chain` for each key. Many chains first search side by side, to the same end."""

        def start(pair: tuple[Array, Any]) -> Array:
            return self.start_of_chain(*pair)

        inputs = keys, given
        if is_traced((inputs, self.start)) or len(keys) < _min_side_by_side():
            return each(start, inputs)
        search = jax.jit(partial(lax.map, start, batch_size=_SEARCH_BATCH))
        try:
            with catching_throws():
                positions = np.array(search(inputs))
        except (SolverThrew, ConstraintError):  # only a lone search can step around a throw
            return each(start, inputs)
        for chain in np.flatnonzero((positions == self.start).all(axis=1)):  # needs more rounds
            positions[chain] = start(jax.tree.map(itemgetter(chain), inputs))
        return jax.numpy.asarray(positions)

    def row_sizes_at(self, latents: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """`row_sizes` at other latents, for moves that are at least as large as `spread`."""
        surface = self.search_surface
        with np.errstate(over="ignore", invalid="ignore"):
            scale = np.fmax(surface.scale, spread).astype(surface.scale.dtype)
            position = np.pad(latents / scale, (0, surface.num_lifted)).astype(scale.dtype)
        reading = self.compiled.probe(replace(surface, scale=scale), position, position)
        return np.asarray(reading.row_sizes)

    def rival_starts(self, key: Array, known: np.ndarray) -> np.ndarray:
        """Unconstrained latents where further chains could start, given one chain's latents."""
        surface, data = self.search_surface, self.compiled.data(self.request)
        positions = self.compiled.search.rivals(key, surface, data, known)
        return positions[:, : surface.num_latents] * surface.scale


def _min_side_by_side() -> int:
    """Chains that repay the compilation. An accelerator gains nothing on one small search."""
    return _SEARCH_BATCH if jax.default_backend() == "cpu" else 64
