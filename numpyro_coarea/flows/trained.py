"""The parts of a trained flow, and what every query shares: its checks, draws and record."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import as_count, require_key
from numpyro_coarea._util.tracing import require_untraced
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.fingerprint import Fingerprint
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.networks.transport import DRAWS, Solver
from numpyro_coarea.flows.records import (
    DRAW_STATUSES,
    Regularity,
    SamplingRecord,
    SamplingStatus,
    TrainingRecord,
)
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import Sites, constrain
from numpyro_coarea.flows.variables.schema import Schema

Data = Mapping[str, Any]

IRREGULAR = (
    "field-regularity-failed: the field has no finite Lipschitz bound at these data, so its ODE "
    "may have no solution. Its weights or the data overflow: check the data, or train again."
)


class Trained(NamedTuple):
    outcome: Fitted | None  # None if training failed
    schema: Schema
    record: TrainingRecord
    fingerprint: Fingerprint | None
    bridge: Bridge | None

    @property
    def fitted(self) -> Fitted:
        if self.outcome is None:
            ending = f"Training ended as {self.record.status}, so this flow has no field."
            raise ConstraintError(f"{ending} {self.record.message}")
        return self.outcome

    @property
    def sites(self) -> Sites:
        return self.bridge or self.schema

    def model_for(self, method: str) -> Bridge:
        if self.bridge is None:
            raise ConstraintError(
                f"`{method}` needs the flow's model. Pass `model` to `load` or `from_arrays`."
            )
        return self.bridge

    def solver(self, num_steps: int | None = None, *limits: Any) -> Solver:
        """`limits` are the adaptive solver's, where they are not the default."""
        jumps = self.fitted.field.default_steps
        jumps = jumps if num_steps is None else as_count("num_steps", num_steps)
        return (Solver.of(*limits) if limits else DRAWS)._replace(num_jumps=jumps)

    def read(self, data: Data | None) -> Any:
        domain = self.fitted.domain
        if data is None and domain.is_closed and len(domain.landmarks) == 1:
            return domain.landmarks[0]
        return self.schema.read_data(data)

    def read_batch(self, data: Data | None) -> np.ndarray | None:
        return None if data is None else self.schema.read_batch(data)

    def require_regular(self, data: np.ndarray) -> None:
        if not self.fitted.regularity(data).ok:
            raise ConstraintError(IRREGULAR)

    @property
    def unseen_message(self) -> str:
        return (
            f"Site {self.schema.input_names}: the data lie outside those that the flow was trained "
            "on, so its answer is a guess. Check their units and the prior, or use `correct` or "
            "CoCoS."
        )

    def has_seen(self, data: np.ndarray) -> bool:
        """A flow that was trained on a few data sets refuses any other."""
        fitted = self.fitted
        if not (is_seen := fitted.has_seen(data)) and fitted.domain.is_closed:
            raise ConstraintError(
                f"Site {self.schema.input_names}: this flow was trained on "
                f"{len(fitted.domain.landmarks)} data set(s), and knows nothing of any other. Pass "
                "the same data, or train on simulations or on runs over many data sets."
            )
        return is_seen

    def check_domain(self, data: np.ndarray) -> bool:
        if not (is_seen := self.has_seen(data)):
            warn(self.unseen_message)
        return is_seen

    def draw(
        self, key: Array, count: int, data: np.ndarray, solver: Solver, *, is_final: bool = True
    ) -> tuple[tuple[dict[str, np.ndarray], np.ndarray], SamplingRecord]:
        """The successful draws, by site and as unconstrained rows, and the record of all.

        Unusual data are no cause for a warning unless these draws are the final answer.
        """
        require_key(key)
        require_concrete(key, data)
        regularity = self.fitted.regularity(data, solver.num_jumps)
        if not regularity.ok:
            failed = self.blank_record("field-regularity-failed", regularity, False)
            return ({}, np.zeros((0, self.schema.num_latents))), failed
        is_in_domain = self.check_domain(data) if is_final else self.has_seen(data)
        rows = np.broadcast_to(data, (count, len(data)))
        latents, codes, num_steps = self.fitted.draw(key, rows, solver)
        samples = constrain(self.sites, latents, data)
        blank = self.blank_record("completed", regularity, is_in_domain)
        record = self.with_draws(blank, samples, codes, num_steps)
        kept = record.draw_status == "success"
        return ({name: each[kept] for name, each in samples.items()}, latents[kept]), record

    def blank_record(
        self, status: SamplingStatus, regularity: Regularity, is_in_domain: bool
    ) -> SamplingRecord:
        known = regularity, is_in_domain, self.record, self.record.ledger
        return SamplingRecord(status, np.zeros(0, str), np.zeros(0, int), *known)

    def with_draws(
        self, record: SamplingRecord, samples: Data, codes: np.ndarray, num_steps: np.ndarray
    ) -> SamplingRecord:
        """`codes` are the solver's."""
        values = np.hstack([samples[s.name].reshape(len(codes), -1) for s in self.schema.latents])
        is_solved, is_finite = codes == 0, np.isfinite(values).all(axis=1)
        statuses = np.where(is_solved & ~is_finite, "model-failed", np.array(DRAW_STATUSES)[codes])
        kept, ledger = is_solved & is_finite, record.ledger
        if kept.sum() > 1:
            note = "the standard error of a mean, in standard deviations"
            ledger = ledger.measured("monte-carlo", kept.sum() ** -0.5, note)
        status: SamplingStatus = "sampling-failed" if is_solved.all() else "solver-failed"
        status = "completed" if kept.all() else status
        return replace(
            record, status=status, draw_status=statuses, num_steps=num_steps, ledger=ledger
        )


def checked(draws: Any, record: SamplingRecord) -> Any:
    """The draws, with their failures reported to a caller who will not see the record."""
    if not record.regularity.ok:
        raise ConstraintError(IRREGULAR)
    if record.ok:
        return draws
    if np.all(record.draw_status != "success"):
        raise ConstraintError(losses(record))
    warn(losses(record))
    return draws


def losses(record: SamplingRecord) -> str:
    is_lost = record.draw_status != "success"
    return (
        f"{record.status}: {is_lost.sum()} of {len(is_lost)} draws failed "
        f"({', '.join(np.unique(record.draw_status[is_lost]))}), and leaving them out biases the "
        "rest. Pass return_record=True to `sample` for each status, or raise `max_steps`."
    )


def require_concrete(*inputs: Any) -> None:
    require_untraced(
        inputs,
        "A flow checks its data and each draw, which it cannot do under jit, vmap or grad. It is "
        "compiled already, so call it in a plain loop. Inside a model, use `as_prior`.",
    )
