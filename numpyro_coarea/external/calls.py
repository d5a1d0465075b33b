"""What a solver has been asked to do."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Calls:
    """Counts since the `ExternalModel` was made. A point that was known already costs none.

    Attributes:
        forward: solves, those of finite differences included.
        failures: calls that raised an error, or gave NaN or infinity.
        rejections: the failures outside CoCoS's set-up, which looks far from the posterior.
        first_failure: the message of the first rejection, or else of the first failure.
        is_differenced: whether derivatives come from finite differences.
    """

    name: str
    is_differenced: bool
    forward: int = 0
    jacobian: int = 0
    vjp: int = 0
    jvp: int = 0
    failures: int = 0
    rejections: int = 0
    first_failure: str = ""

    def plus(self, later: "Calls") -> "Calls":
        names = ("forward", "jacobian", "vjp", "jvp", "failures", "rejections")
        sums = {name: getattr(self, name) + getattr(later, name) for name in names}
        return replace(self, **sums, first_failure=self.first_failure or later.first_failure)

    def __str__(self) -> str:
        others = {
            "Jacobians": self.jacobian,
            "adjoints": self.vjp,
            "tangents": self.jvp,
            "failed": self.failures,
        }
        parts = [f"{count:,} {what}" for what, count in others.items() if count]
        return ", ".join([f"{self.forward:,} solves", *parts])
