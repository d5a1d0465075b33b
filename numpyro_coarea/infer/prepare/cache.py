"""Reuse of compiled code between runs, and the guard that keeps it from reusing old data.

`MCMC` finds its compiled loop by the identity of the arguments. An array or a container changed in
place, or data that the model closes over, would therefore go unnoticed. So each run re-evaluates
the model where earlier runs did, and compares.
"""

import hashlib
import warnings
import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintWarning
from numpyro_coarea.infer.prepare.compiled import Request
from numpyro_coarea.infer.prepare.loops import forget_loops, free_spent_loops
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.model.bound import BoundModel

_NEAR = 1e-3  # of the latents' scale
_MAX_WARM_KERNELS = 2
_recent: list[weakref.ref] = []  # the caches that keep their code for set-up, the latest last


class _Snapshot(NamedTuple):
    model: BoundModel  # the user's own objects, which may have changed since
    identity: Hashable
    params: dict[str, Any]
    digest: bytes | None

    @classmethod
    def of(cls, model: BoundModel, problem: Problem) -> "_Snapshot":
        """Beside the start, if the model runs there: at a start of zeros a matrix does not show."""
        start = problem.start[: problem.table.num_latents]
        for point in (start + _NEAR * generic_direction(len(start)).astype(start.dtype), start):
            params = problem.table.unflatten(problem.surface.scale * point)
            if (digest := _digest(model, params)) is not None:
                break
        return cls(model, model.identity, params, digest)

    def has_changed(self) -> bool:
        now = self.model.identity, _digest(self.model, self.params)
        return now != (self.identity, self.digest)


class ProblemCache:
    """What a kernel remembers of its runs."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.problem: Problem | None = None
        self.has_compiled_for_any_data = False  # as with jit_model_args
        self._snapshots: list[_Snapshot] = []
        self._plans: dict[Hashable, tuple] = {}

    def problem_for(self, request: Request) -> Problem:
        self._free_idle_kernels()
        last, self.problem = self.problem, None
        if not is_traced(request.model.arrays):
            try:
                # Parallel chains are traced, but their data can still be examined concretely.
                with jax.core.eval_context():
                    self.problem = self._concrete_problem(request, last)
                    return self.problem
            except jax.errors.UnexpectedTracerError:
                pass  # the model closes over traced data
        self.problem = prepare(replace(request, is_traced=True))
        return self.problem

    def problem_of_run(self, request: Request) -> Problem:
        """That of a finished run. It is prepared again, quietly, if the kernel was pickled."""
        if self.problem and self.problem.request.model.identity == request.model.identity:
            return self.problem
        with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
            return self.problem_for(request)

    def _concrete_problem(self, request: Request, last: Problem | None) -> Problem:
        if last is not None and last.request.is_traced:
            last = None
        current = request.model.identity
        # The latest snapshot speaks for what the model closes over, whatever the arguments.
        earlier = [each for each in self._snapshots[:-1] if each.model.identity == current]
        if any(each.has_changed() for each in earlier + self._snapshots[-1:]):
            self._forget()
            last = None
        if last is not None and last.request.model.identity == current:
            return last

        if is_traced(request.init_params):
            request = replace(request, init_params=None)
        reusable = None
        if last is not None and last.request.model.signature == request.model.signature:
            reusable = last.compiled if last.compiled.program.takes_data else None
        problem = prepare(request, reusable)

        # A loop compiled for any data still has the rows, their structure and any polytope in it.
        plan = problem.table, problem.surface.layout, problem.surface.modes, _hash(problem.polytope)
        shapes = tuple(map(np.shape, request.model.arrays))
        if self.has_compiled_for_any_data and self._plans.get(shapes, plan) != plan:
            self._forget()
        self._plans[shapes] = plan
        # No loop that was compiled for any data holds the earlier ones, so they can go.
        kept = [] if self.has_compiled_for_any_data else self._snapshots
        latest = _Snapshot.of(request.model, problem)
        self._snapshots = [*(each for each in kept if each.identity != current), latest]
        return problem

    def _free_idle_kernels(self) -> None:
        """NumPyro's caches keep a kernel alive after its `MCMC` has gone, and we cannot tell."""
        free_spent_loops()
        _recent[:] = [each for each in _recent if each() not in (None, self)] + [weakref.ref(self)]
        while len(_recent) > _MAX_WARM_KERNELS:
            if (idle := _recent.pop(0)()) and idle.problem:
                idle.problem.compiled.free()
                for function in idle._kernel._functions.values():
                    function.clear_cache()

    def _forget(self) -> None:
        forget_loops(self._kernel)
        self._snapshots.clear()
        self._plans.clear()


def _digest(model: BoundModel, params: dict[str, Any]) -> bytes | None:
    """A hash of every value and distribution in the model at one point, or None if it fails."""
    try:
        return _hash(model.arrays_at(params))
    except Exception:
        return None


def _hash(arrays: Any) -> bytes:
    return hashlib.sha256(b"".join(each.tobytes() for each in jax.tree.leaves(arrays))).digest()
