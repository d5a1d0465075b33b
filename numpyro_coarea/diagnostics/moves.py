"""Which moves a run made and why, and how far its jumps can be trusted."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np

from numpyro_coarea._util.weights import effective_count, pareto_smoothed
from numpyro_coarea.infer.chain.state import CoCoSState
from numpyro_coarea.infer.plan import Reason
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.schedule import JumpState

_MIN_WEIGHTS = 50


@dataclass(frozen=True)
class Jumps:
    """The independence proposals since warm-up. All chains share their charts, which blunts R-hat.

    Attributes:
        per_draw: how many were proposed for each iteration.
        accepted: their share.
        pareto_k: of the latest importance weights. Past 0.7 the charts' tails may be too light.
        efficiency: the effective sample size of those weights, as a share of their number.
        out_of_reach: the share of the posterior that only local moves can enter or leave.
        correlation: of a proposal with the chain's point, in the chart. 0 if they are independent.
        unsolved: the share of the latest proposals that found no point of the posterior.
    """

    num_charts: int
    per_draw: float
    accepted: float
    pareto_k: float
    efficiency: float
    out_of_reach: float
    correlation: float = 0.0
    unsolved: float = 0.0


@dataclass(frozen=True)
class Moves:
    """What the chains did.

    Attributes:
        local: the kind of local move, as a name of a `proposal`.
        num_local: how many were made since warm-up.
        num_iterations: how many iterations that was.
        unlifted: the noisy sites that were sampled as ordinary likelihoods.
        reason: why there were jumps, or none.
        longest_stay: the most iterations in a row that a chain spent at one point.
        dense: the latent sites in each dense block of the mass matrix.
        num_groups: the groups of latents with several roots, among which each local move stepped.
        num_combinations: of the noisy readings, that alone were lifted, or 0.
    """

    local: str
    num_local: int
    num_iterations: int
    unlifted: tuple[str, ...]
    reason: str
    longest_stay: int
    jumps: Jumps | None
    dense: tuple[tuple[str, ...], ...] = ()
    num_groups: int = 0
    num_combinations: int = 0

    def __str__(self) -> str:
        if (jumps := self.jumps) is None:
            sentences = [f"Local moves ({self.local}) and no jumps, since {self.reason}."]
        else:
            sentences = [
                f"Jumps through {jumps.num_charts} chart{'s' * (jumps.num_charts > 1)} (proposals "
                f"from Gaussian approximations), with local moves ({self.local}) between them, "
                f"since {self.reason}.",
                f"There were {jumps.per_draw:.2g} for each draw, and {jumps.accepted:.0%} were "
                "accepted.",
                f"Pareto k of their importance weights is {jumps.pareto_k:.2f}, and "
                f"{jumps.out_of_reach:.1%} of the posterior is never proposed.",
                f"No chain spent more than {self.longest_stay} iterations at one point.",
                "A mode that the search never found gets no chart.",
            ]
            if jumps.correlation:
                sentences.insert(
                    2, f"They were autoregressive, with correlation {jumps.correlation:.2g}."
                )
        if count := self.num_combinations:
            sentences.append(
                f"Of the noisy readings, {count} combinations were lifted (sampled as equations)."
            )
        if count := self.num_groups:
            groups = f"{count} group{'s' * (count > 1)} of latents"
            sentences.append(f"Before each local move, a Gibbs step among the roots of {groups}.")
        if self.unlifted:
            names = ", ".join(map(repr, self.unlifted))
            sentences.append(
                f"Not lifted, but ordinary likelihoods, as the noise is large: {names}."
            )
        for sites in self.dense:
            sentences.append(f"The mass matrix is dense in {', '.join(map(repr, sites))}.")
        return textwrap.fill(" ".join(sentences), 96)


def moves_of(state: CoCoSState, proposal: str, prepared: Prepared) -> Moves:
    """`state` is the last of each chain, in NumPy."""
    plan, iterations = state.plan, np.sum(state.failure_counts, axis=-1)
    longest = 1 + int(np.max(state.longest_stay))
    num_local, jumps = iterations, None
    if state.jumps is not None and state.atlas is not None:
        num_local = np.where(state.jumps.is_sparse, iterations, state.jumps.tally.batches)
        jumps = _jumps(state.jumps, state.atlas, int(iterations.sum()))
    counts = int(num_local.sum()), int(iterations.sum())
    reason = Reason(np.max(state.origin.reason)).text
    ambiguity = prepared.mode_search.ambiguity if plan.among_roots else None
    num_groups = int(np.sum(ambiguity.fit.num_roots > 1)) if ambiguity else 0
    local = plan.local or proposal
    moves = Moves(local, *counts, plan.unlifted, reason, longest, jumps, plan.dense, num_groups)
    return replace(
        moves, num_combinations=len(plan.combinations.matrix) if plan.combinations else 0
    )


def _jumps(state: JumpState, atlas: Atlas, num_iterations: int) -> Jumps:
    batches = np.sum(state.tally.batches)
    by_chain = np.reshape(state.log_weights, (np.size(state.stride), -1)).astype(float)
    # Each chain's weights are in the units of its own mass matrix.
    solved = [each[np.isfinite(each)] for each in by_chain]
    log_weights = np.concatenate([[], *(each - np.median(each) for each in solved if len(each))])
    pareto_k = efficiency = np.nan
    if len(log_weights) >= _MIN_WEIGHTS:
        pareto_k = pareto_smoothed(log_weights)[1]
        efficiency = effective_count(np.exp(log_weights - log_weights.max()))
        efficiency /= np.sum(~np.isnan(by_chain))
    with np.errstate(invalid="ignore"):
        return Jumps(
            num_charts=int(np.isfinite(atlas.log_share).sum(axis=-1).max()),
            per_draw=float(batches * (state.size - 1) / num_iterations),
            accepted=float(np.sum(state.tally.accepted) / batches),
            pareto_k=pareto_k,
            efficiency=float(efficiency),
            out_of_reach=float(1 - np.sum(state.tally.within_reach) / batches),
            correlation=0.0 if state.correlation is None else float(np.max(state.correlation)),
            unsolved=float(np.sum(by_chain == -np.inf) / np.sum(~np.isnan(by_chain))),
        )
