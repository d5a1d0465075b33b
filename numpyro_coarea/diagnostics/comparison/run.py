"""A finished run of CoCoS, read for the comparison of models."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.replay import replay
from numpyro_coarea.diagnostics.report import diagnose, require_draws
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.chain import CoCoSState
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.model.traces import Trace

# Findings after which neither the draws nor the surface under them can be relied on.
_FATAL = ("lost", "off_surface", "singular", "stuck", "jacobian", "precision")


@dataclass(frozen=True)
class Run:
    mcmc: MCMC
    problem: Problem
    state: CoCoSState  # the last, in NumPy
    subject: str  # the function that was called

    @classmethod
    def of(cls, mcmc: Any, subject: str) -> "Run":
        kernel = getattr(mcmc, "sampler", None)
        if not isinstance(kernel, CoCoS) or type(kernel)._surface is not CoCoS._surface:
            raise ConstraintError(f"`{subject}` takes an MCMC object whose kernel is CoCoS.")
        require_draws(mcmc, subject)
        state = jax.device_get(mcmc.last_state._replace(rng_key=None))
        return cls(mcmc, kernel._problem(mcmc._args, mcmc._kwargs), state, subject)

    @property
    def plan(self) -> Plan:
        is_searched = self.problem.compiled.search.is_default
        plan = self.state.plan or Plan("nuts", is_searched=self.problem.request.init_params is None)
        return replace(plan, is_searched=plan.is_searched and is_searched)

    @cached_property
    def trace(self) -> Trace:
        """Of the model, at a point where its solver is known to work."""
        problem = self.problem
        latents = problem.surface.scale * problem.start[: problem.table.num_latents]
        return problem.request.model.trace_at(problem.table.own.unflatten(latents))

    @cached_property
    def latents(self) -> np.ndarray:
        """Unconstrained, with the chains one after another."""
        draws = replay(self.problem, self.mcmc.get_samples(group_by_chain=True))
        return np.concatenate(draws.latents)

    @property
    def scale(self) -> np.ndarray:
        """The model's own latents' unit of length, as warm-up left it."""
        variances = np.atleast_2d(self.state.adapt_state.inverse_mass_matrix).mean(axis=0)
        return np.sqrt(variances[: self.problem.table.own.num_latents])

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Those that new charts and chains may overcome. Any other is refused."""
        scout = None if self.state.jumps is not None else False
        found = diagnose(self.mcmc, scout=scout).findings
        for finding in found:
            # Jumps have already tried the charts that a new search would give.
            has_tried = self.state.jumps is not None and self.plan.is_searched
            if finding.kind in _FATAL or (finding.kind == "branches" and has_tried):
                raise ConstraintError(
                    f"`{self.subject}` cannot trust this run. {finding} CoCoSMC estimates the "
                    "evidence with no chain."
                )
        return found
