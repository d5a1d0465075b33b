"""When training ends, and which round's weights it keeps.

A plateau within the validation loss's Monte Carlo error is no reason to stop or to go back: the
falling learning rate still improves a flow by more than that loss can show.
"""

from typing import Any, NamedTuple

import numpy as np

from numpyro_coarea.flows.fit.options import Budget

_PATIENCE = 10  # rounds
_DIVERGED = 10  # times the first validation loss


class Round(NamedTuple):
    step: int
    loss: float
    by_batch: list[float]  # the validation loss, on the same batches in every round

    @property
    def validation(self) -> float:
        return float(np.mean(self.by_batch))


def verdict(rounds: list[Round], budget: Budget) -> dict[str, Any] | None:
    """The status and message of a `TrainingRecord`, or None if training goes on."""
    losses = rounds[-1].loss, rounds[-1].validation
    if not all(loss <= _DIVERGED * rounds[0].validation < np.inf for loss in losses):
        message = f"The loss diverged to {np.max(losses):.3g}. Lower `learning_rate`."
        return {"status": "optimizer-failed", "message": message}
    if progress(rounds) <= budget.tolerance:
        return {"status": "criterion-met", "message": "The validation loss has stopped falling."}
    if rounds[-1].step == budget.max_steps:
        return {"status": "budget-exhausted", "message": "A larger `max_steps` may do better."}
    return None


def kept(rounds: list[Round]) -> Round:
    """The last round that is not significantly worse than the best."""
    return next((each for each in reversed(rounds) if _gain(each, rounds) >= 0), rounds[0])


def progress(rounds: list[Round]) -> float:
    """The share by which the validation loss may have fallen lately. At first it is one."""
    earlier, recent = rounds[:-_PATIENCE], rounds[-_PATIENCE:]
    return max(_gain(each, earlier) for each in recent) if earlier else 1.0


def _gain(candidate: Round, rounds: list[Round]) -> float:
    """Over the best of `rounds`, as a share of its loss, plus two standard errors."""
    best = min(rounds, key=lambda each: each.validation)
    with np.errstate(invalid="ignore", divide="ignore"):
        gains = np.subtract(best.by_batch, candidate.by_batch) / best.validation
        return float(gains.mean() + 2 * gains.std(ddof=1) / len(gains) ** 0.5)
