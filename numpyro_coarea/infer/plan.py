"""What a chain does, as far as that changes its compiled code."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import register_static

from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.tracing import array_module
from numpyro_coarea.manifold.laplace.derivatives import with_dense_rows
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.manifold.unlifted import Combinations, combine_lifted, unlift
from numpyro_coarea.model.table import SiteTable

MIN_WARMUP = 50  # iterations, for "auto" to choose
# Iterations of warm-up in which a chain moves, if it jumps and they are costly. The charts
# have found the posterior, and only the local moves between batches remain to be tuned.
SHORT_WARMUP = 40
_LOW_BUDGET_SHARE, _LEAST_MOVING = 25, 4  # it moves in one of this many iterations, or that often


def num_moving(num_warmup: Any, *, is_low_budget: bool) -> Any:
    """The last iterations of a short warm-up. Those before them do nothing."""
    if not is_low_budget:
        return SHORT_WARMUP
    xp = array_module(num_warmup)
    return xp.minimum(
        num_warmup, xp.clip(num_warmup // _LOW_BUDGET_SHARE, _LEAST_MOVING, SHORT_WARMUP)
    )


class Reason(IntEnum):
    """Why there are jumps, or none. Stored runs hold the numbers, so new ones go at the end."""

    text: str

    ASKED_FOR = "it was asked for"
    PAYING = "importance sampling predicts fewer model evaluations than local moves take"
    BRANCHES = "the search found several modes, between which only jumps can move"
    NOT_PAYING = "local moves take fewer model evaluations for an effective draw"
    TOO_LARGE = "with so many rows or bounds, local moves cost less than charts"
    DENSE = "a dense mass matrix was asked for"
    SERIES = "the model has a long series, which is sampled by multiple shooting"
    FLAT = (
        "the rows are linear and the log density is quadratic, so paths can reflect off the bounds"
    )
    SOLVER_ERRORS = "the solver throws an error at some proposals"
    NO_CHART = "no chart could be fitted"
    NOT_ADAPTED = "adaptation is switched off"
    SHORT_WARMUP = f"there are fewer than {MIN_WARMUP} iterations of warm-up"
    TRACED = "the data are traced by an outer jit"
    GIBBS = "it is a block of Gibbs"
    FLOW = "the charts were fitted to a flow's draws"
    UNCHARTED = "the model is too large for charts, or none could be fitted"
    PRODUCT = "the groups' roots combine into more modes than charts could hold"

    def __new__(cls, text: str) -> "Reason":
        member = int.__new__(cls, len(cls.__members__))
        member._value_, member.text = int(member), text
        return member


class Origin(NamedTuple):
    """What `diagnose` needs to know of a plan. It is data in the state, so it compiles nothing.

    Attributes:
        is_searched: False if set-up looked for no basin but that of the start.
    """

    reason: AnyArray
    is_searched: AnyArray


@register_static
@dataclass(frozen=True)
class Plan:
    """It is part of the state's structure, so a compiled loop is never reused under another.

    Attributes:
        local: the kind of local move. None is the kernel's own `proposal`.
        unlifted: the noisy sites that are sampled as ordinary likelihoods.
        is_batched: whether the jumps of a batch are solved side by side.
        may_throw: whether the model has callbacks, through which solvers raise their errors.
        has_long_tails: whether NUTS must be left to run out its trajectories.
        dense: the latent sites in each dense block of the mass matrix.
        walls: a hash of what a polytope takes for granted: the slopes, and the latents' own ends.
        ignores_pattern: whether the Jacobian is stored whole, however sparse it is.
        among_roots: whether a step among each group's roots goes before each local move.
        has_short_moves: whether that step or the jumps draw every latent afresh, so that short
            trajectories will do.
        is_low_budget: whether solves are so expensive that warm-up makes no jumps, and few moves.
        combinations: those of the noisy rows that alone are lifted.
    """

    local: str | None
    unlifted: tuple[str, ...] = ()
    is_batched: bool = False
    may_throw: bool = False
    has_long_tails: bool = False
    dense: tuple[tuple[str, ...], ...] = ()
    walls: str = ""
    ignores_pattern: bool = False
    among_roots: bool = False
    has_short_moves: bool = False
    is_low_budget: bool = False
    combinations: Combinations | None = None

    @property
    def is_billiard(self) -> bool:
        return self.local == "billiard"

    def surface(self, table: SiteTable, lifted: Surface) -> Surface:
        if self.ignores_pattern:
            return with_dense_rows(lifted)
        if self.combinations is not None:
            return combine_lifted(lifted, self.combinations, is_guarded=self.may_throw)
        if not self.unlifted:
            return lifted
        return unlift(lifted, Indices(self._kept(table)), is_guarded=self.may_throw)

    def position(self, table: SiteTable, lifted: AnyArray) -> AnyArray:
        """Positions, along the last axis, without the noise of the sites that are not lifted."""
        if self.combinations is not None:
            latents, eta = lifted[..., : table.num_latents], lifted[..., table.num_latents :]
            kept = (eta @ self.combinations.matrix.T).astype(lifted.dtype)
            return array_module(lifted).concatenate([latents, kept], axis=-1)
        if not self.unlifted:
            return lifted
        return lifted[..., np.r_[: table.num_latents, table.num_latents + self._kept(table)]]

    def lifted_position(self, table: SiteTable, positions: np.ndarray) -> np.ndarray:
        """Those of which `position` gives these. The noise that it drops is zero."""
        lifted = np.zeros((len(positions), table.num_latents + table.num_lifted), positions.dtype)
        latents, eta = np.split(positions, [table.num_latents], axis=1)
        lifted[:, : table.num_latents] = latents
        if self.combinations is not None:
            lifted[:, table.num_latents :] = eta @ self.combinations.matrix
        else:
            lifted[:, table.num_latents + self._kept(table)] = eta
        return lifted

    def _kept(self, table: SiteTable) -> np.ndarray:
        is_kept = [site.name not in self.unlifted for site in table.lifted]
        return np.flatnonzero(np.repeat(is_kept, [site.size for site in table.lifted]))
