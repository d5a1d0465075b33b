"""CoCoS's tuning arguments: checked once, and turned into a transition and its adaptation."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.tracing import array_module
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.mass import Blocks, first_mass
from numpyro_coarea.manifold.adaptation import Adaptation
from numpyro_coarea.manifold.mass_factors import MassFactors
from numpyro_coarea.manifold.polytope.billiard import LENGTH, Billiard
from numpyro_coarea.manifold.transitions import Hamiltonian, NoUTurn, RandomWalk, Transition
from numpyro_coarea.model.table import SiteTable

_PROPOSALS = ("auto", "atlas", "nuts", "hmc", "random_walk")
# A split step of size h turns a unit Gaussian through asin(h), so h stays below one.
_MAX_SPLIT_STEP = 0.95


class _Default(int):
    """Tells an argument that was left out from the same number given."""


DEFAULT_DEPTH = _Default(10)


@dataclass(frozen=True)
class Options:
    proposal: str = "auto"
    step_size: float = 1.0
    inverse_mass_matrix: Any = None
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    target_accept_prob: float | None = None
    trajectory_length: float | None = None
    num_steps: int | None = None
    max_tree_depth: int = int(DEFAULT_DEPTH)
    may_stop_early: bool = True
    dense_mass: bool | Blocks | None = False  # None leaves it to "auto"
    may_cut: bool = False  # a kernel from an earlier release resumes on the surface that it knew

    def __post_init__(self) -> None:
        target, length, steps = self.target_accept_prob, self.trajectory_length, self.num_steps
        requirements = {
            "proposal": (self.proposal in _PROPOSALS, f"one of {_PROPOSALS}"),
            "step_size": (0 < self.step_size < np.inf, "positive"),
            "target_accept_prob": (target is None or 0 < target < 1, "between 0 and 1"),
            "max_tree_depth": (_is_count(self.max_tree_depth), "a positive integer"),
            "trajectory_length": (
                length is None or (self.proposal == "hmc" and 0 < length < np.inf),
                "positive, and used with proposal='hmc'",
            ),
            "dense_mass": (
                not self.dense_mass or self.proposal != "atlas",
                "left out with proposal='atlas', whose charts hold the correlations",
            ),
            "num_steps": (
                steps is None or (self.proposal == "hmc" and _is_count(steps) and length is None),
                "a positive integer, used with proposal='hmc' and no trajectory_length",
            ),
        }
        for name, (is_met, requirement) in requirements.items():
            if not is_met:
                raise ConstraintError(
                    f"`{name}` must be {requirement}: got {getattr(self, name)!r}."
                )

    @property
    def is_chosen(self) -> bool:
        """Whether the moves depend on the problem."""
        return self.proposal in ("auto", "atlas")

    @property
    def is_split(self) -> bool:
        """Splitting pays only if the scales are right, so it goes with their adaptation."""
        return self.adapt_mass_matrix and self.proposal != "random_walk"

    def transition(self, axis_name: str | None, is_series: bool = False) -> Transition:
        if self.proposal == "nuts":
            return NoUTurn(self.max_tree_depth, self.is_split, stops_at_return=is_series)
        if self.proposal == "hmc":
            length = self.trajectory_length or Hamiltonian.trajectory_length
            return Hamiltonian(length, self.num_steps, self.is_split, axis_name)
        return RandomWalk()

    def adaptation(self, axis_name: str | None, table: SiteTable) -> Adaptation:
        return Adaptation(
            target_acceptance=self.target_accept_prob or self.transition(None).target_acceptance,
            max_step_size=_MAX_SPLIT_STEP if self.is_split else np.inf,
            adapt_step_size=self.adapt_step_size,
            adapt_scale=self.adapt_mass_matrix,
            adapt_length=self.may_stop_early and (self.adapt_mass_matrix or self.adapt_step_size),
            axis_name=axis_name,
            path=Indices(np.flatnonzero(table.is_path)),
        )

    def billiard_adaptation(self, axis_name: str | None) -> Adaptation:
        """The polytope is round already, so only the step is learnt."""
        target = self.target_accept_prob or Billiard.target_acceptance
        return Adaptation(
            target, 2 * LENGTH, adapt_scale=False, adapt_length=False, axis_name=axis_name
        )

    def mass(
        self, table: SiteTable, blocks: Blocks, from_prior: Any
    ) -> tuple[Any, MassFactors | None]:
        """The latents' first scale and dense blocks. With no adaptation it is one, as in NUTS."""
        scale = array_module(from_prior).where(
            table.is_path | self.adapt_mass_matrix, from_prior, 1
        )
        return first_mass(table, blocks, self.inverse_mass_matrix, scale)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0
