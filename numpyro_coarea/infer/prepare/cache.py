"""Reuse of compiled code between runs, and the guard that keeps it from reusing old data.

`MCMC` finds its compiled loop by the identity of the arguments. An array or a container changed in
place, or data that the model closes over, would therefore go unnoticed. So each run re-evaluates
the model where earlier runs did, and compares.
"""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from numpyro.distributions.transforms import biject_to

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.problem import Problem, Request
from numpyro_coarea.model.table import is_latent, trace_model


class _Witness(NamedTuple):
    request: Request  # the user's own objects, which may have changed since
    identity: Hashable
    params: dict[str, Any]
    digest: bytes | None

    def has_changed(self) -> bool:
        now = identity(self.request), _digest(self.request, self.params)
        return now != (self.identity, self.digest)


class Workspace:
    """What a kernel remembers of its runs."""

    def __init__(self) -> None:
        self.problem: Problem | None = None
        self.has_compiled_for_any_data = False  # as with jit_model_args
        self._witnesses: list[_Witness] = []
        self._plans: dict[Hashable, tuple] = {}

    def problem_for(self, request: Request) -> Problem:
        last, self.problem = self.problem, None
        if not is_traced((request.args, request.kwargs)):
            try:
                # Parallel chains are traced, but their data can still be examined concretely.
                with jax.core.eval_context():
                    self.problem = self._concrete_problem(request, last)
                    return self.problem
            except jax.errors.UnexpectedTracerError:
                pass  # the model closes over traced data
        self.problem = prepare(replace(request, is_traced=True))
        return self.problem

    def _concrete_problem(self, request: Request, last: Problem | None) -> Problem:
        if last is not None and last.request.is_traced:
            last = None
        current = identity(request)
        # The latest witness speaks for what the model closes over, whatever the arguments.
        earlier = [each for each in self._witnesses[:-1] if identity(each.request) == current]
        if any(each.has_changed() for each in earlier + self._witnesses[-1:]):
            self._forget()
            last = None
        if last is not None and identity(last.request) == current:
            return last

        if is_traced(request.init_params):
            request = replace(request, init_params=None)
        can_reuse = last is not None and last.tools.program.takes_data
        can_reuse = (
            can_reuse and last is not None and _signature(last.request) == _signature(request)
        )
        problem = prepare(request, last.tools if can_reuse and last is not None else None)

        # A loop compiled for any data still has the rows and their structure built in.
        plan = problem.blueprint, problem.surface.layout, problem.surface.modes
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves((request.args, request.kwargs)))
        if self.has_compiled_for_any_data and self._plans.get(shapes, plan) != plan:
            self._forget()
        self._plans[shapes] = plan
        latents = problem.surface.scale * problem.start[: problem.blueprint.num_latents]
        params = problem.blueprint.unflatten(latents)
        # No loop that was compiled for any data holds the earlier ones, so they can go.
        kept = [] if self.has_compiled_for_any_data else self._witnesses
        latest = _Witness(request, current, params, _digest(request, params))
        self._witnesses = [*(each for each in kept if each.identity != current), latest]
        return problem

    def _forget(self) -> None:
        # The stale loop is in NumPyro's cache, which a kernel cannot reach in any other way.
        jax.clear_caches()
        self._witnesses.clear()
        self._plans.clear()


def identity(request: Request) -> Hashable:
    leaves, structure = jax.tree.flatten((request.args, request.kwargs))
    return structure, tuple(map(_identify, leaves))


def _signature(request: Request) -> Hashable:
    leaves, structure = jax.tree.flatten((request.args, request.kwargs))
    kinds = ((leaf.shape, leaf.dtype) if eqx.is_array(leaf) else _identify(leaf) for leaf in leaves)
    return structure, tuple(kinds)


def _identify(leaf: Any) -> Hashable:
    return ("value", leaf) if isinstance(leaf, int | float | str) else id(leaf)


def _digest(request: Request, params: dict[str, Any]) -> bytes | None:
    """A hash of every value and distribution in the model at one point, or None if it fails."""

    def fill(site: dict[str, Any]) -> Any:
        return biject_to(site["fn"].support)(params[site["name"]]) if is_latent(site) else None

    try:
        trace = trace_model(request.model, request.args, request.kwargs, 0, fill)
    except Exception:
        return None
    digest = hashlib.sha256()
    for site in trace.values():
        if site["type"] == "sample":
            for leaf in jax.tree.leaves((site["value"], site["fn"])):
                digest.update(np.asarray(leaf).tobytes())
        elif site["type"] == "deterministic":
            digest.update(b"".join(np.asarray(v).tobytes() for v in jax.tree.leaves(site["value"])))
    return digest.digest()
