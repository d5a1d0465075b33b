"""The sampling loops that NumPyro has compiled, and the guard that keeps them from old data.

`MCMC` finds its loop by the identity of the arguments, or by their shapes if it traces them. An
array that is changed in place, or anything that the model closes over, would go unnoticed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro import util

from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program


@dataclass
class LoopGuard:
    """What one kernel's loops hold as constants, by the types of the arguments that they trace."""

    kernel: Any
    _seen: dict[tuple, tuple] = field(default_factory=dict)

    def note(
        self,
        model: BoundModel,
        marks: list[bool],
        prepared: Prepared,
        program: Program | None,
        holds_roots: bool,
    ) -> None:
        """While a loop is traced. `marks` are on the tracers; prepared data have no `program`."""
        leaves, structure = jax.tree.flatten((model.args, model.kwargs))
        types = tuple(jax.typeof(a) if t else None for a, t in zip(leaves, marks, strict=True))
        constants = _constants(prepared, None if holds_roots else program)  # roots follow the data
        self._seen[structure, types] = constants, None if holds_roots else program and program.table

    def check(self, model: BoundModel, prepared: Prepared) -> None:
        """Before a run. Loops that its arguments could find, and that would be wrong, must go."""
        _free_spent_loops()
        leaves, structure = jax.tree.flatten((model.args, model.kwargs))
        for (seen_structure, types), (constants, table) in self._seen.items():
            pairs = zip(leaves, types, strict=False)
            if seen_structure == structure and any(t and t.shape != np.shape(a) for a, t in pairs):
                continue
            now = prepared if table is None or table.is_series else prepared.unlifted()
            if seen_structure != structure or constants != _constants(
                prepared, table and _retraced(now.program_for, model, types)
            ):
                self._seen.clear()
                return forget_loops(self.kernel)
        return None


def forget_loops(kernel: Any) -> None:
    """Make `MCMC` trace this kernel again, and no other. A loop is kept by its body."""
    loops = getattr(util.fori_collect, "_cache", {})
    for key in list(loops):
        sampler = getattr(key[0], "keywords", {}).get("sampler")
        attributes = getattr(sampler, "__dict__", {}).values()  # `Gibbs` has its blocks there
        blocks = (each for group in attributes if isinstance(group, list | tuple) for each in group)
        if any(each is kernel for each in (sampler, *blocks)):
            del loops[key]


def _constants(prepared: Prepared, program: Program | None) -> tuple:
    surface = prepared.surface
    identity = program.identity if program else prepared.identity
    return identity, prepared.table, surface.layout, surface.modes, prepared.walls


def _retraced(trace: Callable[[BoundModel], Program], model: BoundModel, types: tuple) -> Any:
    """With tracers for the leaves that have a type. None if the model no longer allows that."""
    found = []

    def with_tracers(*tracers: Any) -> None:
        leaves = [a if t is None else t for a, t in zip(model.leaves, tracers, strict=True)]
        found.append(trace(model.with_leaves(leaves)))

    like = [t and jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    try:
        jax.eval_shape(with_tracers, *like)
    except Exception:
        return None
    return found[0]


def _free_spent_loops() -> None:
    """Without a progress bar each run compiles a loop that is never looked up again."""
    if loop := getattr(util, "_fori_collect_loop", None):
        as_numpyro_jits_it: Any = jax.jit(loop, static_argnums=(0, 1), donate_argnums=3)
        as_numpyro_jits_it.clear_cache()
