"""What training and sampling did, and what is known of the error that remains."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

TrainingStatus = Literal["criterion-met", "budget-exhausted", "optimizer-failed", "sampling-failed"]
SamplingStatus = Literal[
    "completed", "solver-failed", "field-regularity-failed", "sampling-failed", "data-refused"
]

# A draw's status is an index into this.
DRAW_STATUSES = ("success", "max-steps-reached", "non-finite", "model-failed")


@dataclass(frozen=True)
class ErrorTerm:
    """One source of error. `value` is None unless it was measured, and `note` gives its unit."""

    name: str
    status: Literal["measured", "unquantified", "not-applicable"]
    value: float | None
    note: str

    def __str__(self) -> str:
        size = self.status if self.value is None else f"{self.value:.3g}"
        return f"{self.name:<16}{size:<16}{self.note}"


@dataclass(frozen=True)
class Ledger:
    """Every term between a flow's draws and the posterior. Look one up by its name."""

    terms: tuple[ErrorTerm, ...]

    @classmethod
    def blank(cls) -> "Ledger":
        unknown = {
            "model": "how well the model describes the world",
            "forward-solver": "the tolerance of the model's own solver",
            "discretization": "the model's grid and basis",
            "kernel": "whether the training draws follow the posterior",
            "burn-in": "what the training draws remember of their start",
            "emulator": "",
            "statistical": "from a finite training set",
            "approximation": "from a network of finite size",
            "optimizer": "the distance to the best network of this size",
            "ode-solver": "the steps are controlled, but no bound is certified",
            "monte-carlo": "from a finite number of draws",
        }
        terms = tuple(ErrorTerm(name, "unquantified", None, note) for name, note in unknown.items())
        return cls(terms).not_applicable("emulator", "none stood in for the model's solver")

    def measured(self, name: str, value: float, note: str) -> "Ledger":
        return self._with(ErrorTerm(name, "measured", float(value), note))

    def unquantified(self, name: str, note: str) -> "Ledger":
        return self._with(ErrorTerm(name, "unquantified", None, note))

    def not_applicable(self, name: str, note: str) -> "Ledger":
        return self._with(ErrorTerm(name, "not-applicable", None, note))

    def __getitem__(self, name: str) -> ErrorTerm:
        return {term.name: term for term in self.terms}[name]

    def __str__(self) -> str:
        return "\n".join(map(str, self.terms))

    def _with(self, term: ErrorTerm) -> "Ledger":
        return replace(self, terms=tuple(term if t.name == term.name else t for t in self.terms))


@dataclass(frozen=True)
class Source:
    """Where a training set came from.

    Attributes:
        route: "simulations", "arrays", "mcmc", "projections" or "unweighted-projections".
        num_draws: how many were made or given.
        num_failed: how many of those were left out.
        effective_size: the effective sample size (ESS) of the rest, if that is known.
    """

    route: str
    num_draws: int
    num_failed: int
    effective_size: float | None


@dataclass(frozen=True)
class TrainingRecord:
    """How training ended. No status certifies that the flow is the posterior.

    Attributes:
        statistic: the stopping statistic, which is compared with `tolerance`: the share by which
            the validation loss fell in the last ten rounds, plus two standard errors.
        history: the step, the training loss and the validation loss after each round.
        training_loss: at the round whose weights were kept, like `validation_loss`.
        is_centred: whether the flow works on what a Gaussian fit to each posterior leaves.
    """

    status: TrainingStatus
    message: str
    source: Source
    ledger: Ledger
    max_steps: int
    tolerance: float
    num_steps: int = 0
    statistic: float | None = None
    training_loss: float | None = None
    validation_loss: float | None = None
    history: tuple[tuple[int, float, float], ...] = ()
    is_centred: bool = False

    @property
    def ok(self) -> bool:
        """Whether there is a fitted field."""
        return self.status in ("criterion-met", "budget-exhausted")

    def __str__(self) -> str:
        source = self.source
        lines = [
            f"{self.status} after {self.num_steps} of {self.max_steps} steps. {self.message}",
            f"{source.num_draws} draws from {source.route}, of which {source.num_failed} failed",
        ]
        if source.effective_size is not None:
            lines[-1] += f"; effective sample size {source.effective_size:.0f}"
        if self.ok:
            lines.append(f"loss {self.training_loss:.4f}, validation {self.validation_loss:.4f}")
        return "\n".join([*lines, str(self.ledger)])


@dataclass(frozen=True)
class Regularity:
    """Bounds on the field v at one data set, for all times and all normalised x and x′.

    Under diffusion the times end where the last step begins.

    Attributes:
        lipschitz: |v(x) − v(x′)| ≤ lipschitz·|x − x′|.
        growth: |v(0)| ≤ growth.
    """

    lipschitz: float
    growth: float

    @property
    def ok(self) -> bool:
        return bool(np.isfinite([self.lipschitz, self.growth]).all())


@dataclass(frozen=True, eq=False)
class SamplingRecord:
    """What became of each draw that was asked for.

    Attributes:
        draw_status: one of `DRAW_STATUSES` for each. Only the successes are returned,
            but in a batch the others keep their places, as NaN.
        num_steps: the solver's steps for each.
        is_in_domain: whether the data resemble those of the training set.
        message: in a batch, why this data set got no answer.
    """

    status: SamplingStatus
    draw_status: np.ndarray
    num_steps: np.ndarray
    regularity: Regularity
    is_in_domain: bool
    training: TrainingRecord
    ledger: Ledger
    message: str = ""

    @property
    def ok(self) -> bool:
        """Whether every draw succeeded."""
        return self.status == "completed"

    def __str__(self) -> str:
        if self.message:
            return f"{self.status}: {self.message}"
        names, counts = np.unique(self.draw_status, return_counts=True)
        draws = ", ".join(f"{count} {name}" for name, count in zip(names, counts, strict=True))
        return (
            f"{self.status}: {draws or 'no draws'}\n"
            f"Lipschitz bound {self.regularity.lipschitz:.3g}; the data lie "
            f"{'inside' if self.is_in_domain else 'OUTSIDE'} the training range\n{self.ledger}"
        )
