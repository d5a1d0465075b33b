"""The parts of a trained flow, and what every query shares: its checks, draws and record."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import as_count, require_key
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.fingerprint import Fingerprint
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.networks.transport import DRAWS, Solver
from numpyro_coarea.flows.records import DRAW_STATUSES, SamplingRecord, TrainingRecord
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

    def require_regular(self, data: np.ndarray) -> None:
        if not self.fitted.regularity(data).ok:
            raise ConstraintError(IRREGULAR)

    def check_domain(self, data: np.ndarray) -> bool:
        fitted, schema = self.fitted, self.schema
        if fitted.has_seen(data):
            return True
        if fitted.domain.is_closed:
            raise ConstraintError(
                f"Site {schema.input_names}: this flow was taught by "
                f"{len(fitted.domain.landmarks)} data set(s), and knows nothing of any other. Pass "
                "the same data, or train on simulations or on runs over many data sets."
            )
        warn(
            f"Site {schema.input_names}: the data lie outside those that the flow was trained on, "
            "so its answer is a guess. Check their units and the prior, or use `correct` or CoCoS."
        )
        return False

    def draw(
        self, key: Array, count: int, data: np.ndarray, solver: Solver
    ) -> tuple[tuple[dict[str, np.ndarray], np.ndarray], SamplingRecord]:
        """The successful draws, by site and as unconstrained rows, and the record of all."""
        require_key(key)
        require_concrete(key, data)
        fitted, schema, training = self.fitted, self.schema, self.record
        regularity, ledger = fitted.regularity(data, solver.num_jumps), training.ledger
        if not regularity.ok:
            known = np.zeros(0, str), np.zeros(0, int), regularity, False, training, ledger
            failed = SamplingRecord("field-regularity-failed", *known)
            return ({}, np.zeros((0, schema.num_latents))), failed
        is_in_domain = self.check_domain(data)

        rows = np.broadcast_to(data, (count, len(data)))
        latents, codes, num_steps = fitted.draw(key, rows, solver)
        samples = constrain(self.sites, latents, data)
        values = np.hstack([samples[site.name].reshape(count, -1) for site in schema.latents])
        is_solved, is_finite = codes == 0, np.isfinite(values).all(axis=1)
        statuses = np.where(is_solved & ~is_finite, "model-failed", np.array(DRAW_STATUSES)[codes])
        kept = is_solved & is_finite

        if kept.sum() > 1:
            note = "the standard error of a mean, in standard deviations"
            ledger = ledger.measured("monte-carlo", kept.sum() ** -0.5, note)
        status: Any = "sampling-failed" if is_solved.all() else "solver-failed"
        details = statuses, num_steps, regularity, is_in_domain, training, ledger
        record = SamplingRecord("completed" if kept.all() else status, *details)
        return ({name: each[kept] for name, each in samples.items()}, latents[kept]), record


def checked(draws: Any, record: SamplingRecord) -> Any:
    """The draws, with their failures reported to a caller who will not see the record."""
    if not record.regularity.ok:
        raise ConstraintError(IRREGULAR)
    if record.ok:
        return draws
    is_lost = record.draw_status != "success"
    message = (
        f"{record.status}: {is_lost.sum()} of {len(is_lost)} draws failed "
        f"({', '.join(np.unique(record.draw_status[is_lost]))}), and leaving them out biases the "
        "rest. Pass return_record=True to `sample` for each status, or raise `max_steps`."
    )
    if is_lost.all():
        raise ConstraintError(message)
    warn(message)
    return draws


def require_concrete(*inputs: Any) -> None:
    if is_traced((*inputs, jax.device_put(0))):
        raise ConstraintError(
            "A flow checks its data and each draw, which it cannot do under jit, vmap or grad. It "
            "is compiled already, so call it in a plain loop. Inside a model, use `as_prior`."
        )
