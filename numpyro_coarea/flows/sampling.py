"""One query: the regularity gate, the draws, and the record of what became of each."""

import warnings

import numpy as np
from jax import Array

from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.records import DRAW_STATUSES, SamplingRecord, TrainingRecord
from numpyro_coarea.flows.variables.coordinates import Sites, constrain
from numpyro_coarea.flows.variables.schema import Schema

IRREGULAR = (
    "field-regularity-failed: the field has no finite Lipschitz bound at these data, so its ODE "
    "may have no solution. Its weights or the data overflow: check the data, or train again."
)


def check_domain(fitted: Fitted, schema: Schema, data: np.ndarray) -> bool:
    if fitted.has_seen(data):
        return True
    if fitted.domain.is_closed:
        raise ConstraintError(
            f"Site {schema.input_names}: this flow was taught by {len(fitted.domain.landmarks)} "
            "data set(s), and knows nothing of any other. Pass the same data, or train on "
            "simulations or on runs over many data sets."
        )
    warnings.warn(
        f"Site {schema.input_names}: the data lie outside those that the flow was trained on, so "
        "its answer is a guess. Check their units and the prior, or use `correct` or CoCoS.",
        ConstraintWarning,
        stacklevel=3,
    )
    return False


def require_regular(fitted: Fitted, data: np.ndarray) -> None:
    if not fitted.regularity(data).ok:
        raise ConstraintError(IRREGULAR)


def draw(
    key: Array,
    fitted: Fitted,
    schema: Schema,
    sites: Sites,
    training: TrainingRecord,
    data: np.ndarray,
    count: int,
    solver: Solver,
) -> tuple[dict[str, np.ndarray], np.ndarray, SamplingRecord]:
    """The successful draws by site, the same as unconstrained rows, and the record of all."""
    regularity, ledger = fitted.regularity(data), training.ledger
    if not regularity.ok:
        nothing = np.zeros(0, str), np.zeros(0, int)
        failed = SamplingRecord(
            "field-regularity-failed", *nothing, regularity, False, training, ledger
        )
        return {}, np.zeros((0, schema.num_latents)), failed
    is_in_domain = check_domain(fitted, schema, data)

    rows = np.broadcast_to(data, (count, len(data)))
    latents, codes, num_steps = fitted.draw(key, rows, solver)
    samples = constrain(sites, latents, data)
    values = np.hstack([samples[site.name].reshape(count, -1) for site in schema.latents])
    is_solved, is_finite = codes == 0, np.isfinite(values).all(axis=1)
    statuses = np.where(is_solved & ~is_finite, "model-failed", np.array(DRAW_STATUSES)[codes])
    kept = is_solved & is_finite

    if kept.sum() > 1:
        note = "the standard error of a mean, in standard deviations"
        ledger = ledger.measured("monte-carlo", kept.sum() ** -0.5, note)
    record = SamplingRecord(
        "completed" if kept.all() else "sampling-failed" if is_solved.all() else "solver-failed",
        *(statuses, num_steps, regularity, is_in_domain, training, ledger),
    )
    return {name: each[kept] for name, each in samples.items()}, latents[kept], record


def report_failures(record: SamplingRecord) -> None:
    """For callers who will not see the record."""
    if not record.regularity.ok:
        raise ConstraintError(IRREGULAR)
    if record.ok:
        return
    is_lost = record.draw_status != "success"
    message = (
        f"{record.status}: {is_lost.sum()} of {len(is_lost)} draws failed "
        f"({', '.join(np.unique(record.draw_status[is_lost]))}), and leaving them out biases the "
        "rest. Pass return_record=True to `sample` for each status, or raise `max_steps`."
    )
    if is_lost.all():
        raise ConstraintError(message)
    warnings.warn(message, ConstraintWarning, stacklevel=3)
