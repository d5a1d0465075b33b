"""A finished run of CoCoS, read for the comparison of models."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.replay import replay
from numpyro_coarea.diagnostics.report import diagnose_chains, finished
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.run import Run
from numpyro_coarea.model.traces import Trace

# Findings after which neither the draws nor the surface under them can be relied on.
_FATAL = ("lost", "off_surface", "singular", "stuck", "jacobian", "precision")


@dataclass(frozen=True)
class Posterior:
    run: Run
    subject: str  # the function that was called

    @classmethod
    def of(cls, mcmc: Any, subject: str) -> "Posterior":
        run = finished(mcmc, subject)
        if run.sampler.law(run.prepared) is not run.prepared.surface:  # a baseline's
            raise ConstraintError(f"`{subject}` takes an MCMC object whose kernel is CoCoS.")
        return cls(run, subject)

    @property
    def prepared(self) -> Prepared:
        return self.run.prepared

    def refusal(self, sites: str, cause: str) -> ConstraintError:
        return ConstraintError(
            f"{sites}: `{self.subject}` is unreliable, because {cause}. Use CoCoSMC, whose "
            "`log_evidence` comes from sequential Monte Carlo."
        )

    @cached_property
    def trace(self) -> Trace:
        """Of the model, at a point where its solver is known to work."""
        prepared = self.prepared
        return prepared.model.trace_at(prepared.table.own.unflatten(prepared.own_latents))

    @cached_property
    def latents(self) -> np.ndarray:
        """Unconstrained, with the chains one after another."""
        draws = replay(self.prepared, self.run.samples)
        return np.concatenate(draws.latents)

    @property
    def scale(self) -> np.ndarray:
        """The model's own latents' unit of length, as warm-up left it."""
        variances = np.atleast_2d(self.run.last.adapt_state.inverse_mass_matrix).mean(axis=0)
        return np.sqrt(variances[: self.prepared.table.own.num_latents])

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Those that new charts and chains may overcome. Any other is refused."""
        has_moves = self.run.last.jumps is not None or self.run.state.plan.among_roots
        scout = None if has_moves else False
        found = diagnose_chains(self.run, scout).findings
        for finding in found:
            # Its moves have already tried what a new search would give.
            has_tried = has_moves and self.run.is_searched
            if finding.kind in _FATAL or (finding.kind == "branches" and has_tried):
                raise ConstraintError(
                    f"`{self.subject}` cannot trust this run. {finding} CoCoSMC estimates the "
                    "evidence with no chain."
                )
        return found
