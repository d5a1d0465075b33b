"""What a run has asked of its solvers, and what its draws are predicted to ask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numpyro_coarea.external.meter import Meter, spent_by
from numpyro_coarea.infer.plan import num_moving
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.manifold.atlas.jumps import GROUP
from numpyro_coarea.manifold.laplace.derivatives import Derivatives
from numpyro_coarea.manifold.probes import generic_direction

# Measured on the reference problems: a local step in proposals, for its solves and its adjoints,
_STEP, _STALE = np.array([2.4, 1.0]), np.array([0.1, 1.0])
_STEPS = 4, 8  # in a move of HMC and of NUTS
_WORST = 1.3  # the least of many effective sample sizes, beside their median


class Cost(NamedTuple):
    """A Jacobian counts as an adjoint for each output, and a tangent as an adjoint."""

    solves: float
    adjoints: float

    def __str__(self) -> str:
        return f"{self.solves:,.0f} solves and {self.adjoints:,.0f} adjoints"


@dataclass(frozen=True)
class Budget:
    """The cost of a run on an `ExternalModel` or a `pde.Diffusion`, as `CoCoS.budget` gives it.

    Attributes:
        spent: on set-up, as a pair of `solves` and `adjoints`.
        warm_up: predicted for all its iterations. This and the rest are None unless jumps make most
            of the draws, since the cost of local moves is not known in advance.
        per_draw: for each iteration after that, which is a kept draw unless it is thinned out.
        per_effective_draw: the same, for the quantity that mixes worst.
    """

    spent: Cost
    warm_up: Cost | None = None
    per_draw: Cost | None = None
    per_effective_draw: Cost | None = None

    def __str__(self) -> str:
        text = f"Set-up took {self.spent}."
        if self.per_draw is None:
            return f"{text} The cost of local moves cannot be predicted: see the progress bar."
        return (
            f"{text} Warm-up should take {self.warm_up}, each draw {self.per_draw}, and an "
            f"effective draw {self.per_effective_draw}."
        )


def predicted_budget(spent: np.ndarray, choice: Choice, num_warmup: int) -> Budget:
    plan, proposal = choice.plan, choice.proposal
    if proposal is None or not plan.is_low_budget or plan.among_roots:
        return Budget(Cost(*map(float, spent)))
    local = _STEP * (1 if plan.has_short_moves else _STEPS[plan.local == "nuts"]) + _STALE
    each = proposal + (local * proposal + proposal) / (choice.batch_size - 1)
    count = _proposals_for_an_effective_draw(choice)
    moves = 0 if choice.is_tuned else num_moving(num_warmup, is_low_budget=True)
    costs = spent, moves * local * proposal, choice.stride * each, count * each
    return Budget(*(Cost(*map(float, cost)) for cost in costs))


def _proposals_for_an_effective_draw(choice: Choice) -> float:
    assert choice.atlas is not None
    if choice.atlas.is_refitted:  # hundreds of weights have measured the worst coordinate
        return max(choice.inefficiency, _WORST * choice.stride)
    # A pilot misses the weights' tail, and resampling makes up for that.
    inefficiency, rho = choice.inefficiency, choice.correlation
    if rho:  # a jump then goes a shorter way, but is accepted more often
        inefficiency = inefficiency**0.5 * GROUP * (1 + rho) / (1 - rho)
    return _WORST * max(inefficiency, choice.stride)


def proposal_cost(
    solvers: Sequence[Meter], derivatives: Derivatives, position: np.ndarray, num_solves: float
) -> np.ndarray:
    """From what the solvers count for one evaluation of the rows, and for one Jacobian."""

    def cost_of(fn: Callable, seed: int) -> np.ndarray:
        before = spent_by(solvers)
        # A point that no earlier set-up has asked for, or its answer would be remembered.
        fn(position + 1e-3 * generic_direction(len(position), seed + int(before[0])))
        return spent_by(solvers) - before

    # In a batch, a derivative is not at the last point that was solved, and so takes a solve.
    return (num_solves + 1) * cost_of(derivatives.values, 0) + cost_of(derivatives.at, 1)
