"""A latent site's support as plain data, so that a saved flow respects it without the model."""

from dataclasses import dataclass

import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

_WITHOUT_BOUNDS = (
    "real",
    "simplex",
    "ordered_vector",
    "positive_ordered_vector",
    "corr_cholesky",
    "corr_matrix",
    "lower_cholesky",
    "scaled_unit_lower_cholesky",
    "softplus_lower_cholesky",
    "softplus_positive",
    "positive_definite",
    "l1_ball",
)
_BOUNDS = {
    "interval": ("lower_bound", "upper_bound"),
    "greater_than": ("lower_bound",),
    "less_than": ("upper_bound",),
}
SUPPORT_NAMES = (*_WITHOUT_BOUNDS, *_BOUNDS, "zero_sum")


@dataclass(frozen=True)
class Support:
    """A member of `numpyro.distributions.constraints`, and its arguments as nested tuples."""

    name: str
    arguments: tuple = ()

    @classmethod
    def of(cls, constraint: constraints.Constraint) -> "Support | None":
        """None for a constraint that is not NumPyro's own."""
        while isinstance(constraint, constraints.independent):
            constraint = constraint.base_constraint
        if type(constraint).__module__ != constraints.__name__:
            return None
        for name in _WITHOUT_BOUNDS:
            if type(constraint) is type(getattr(constraints, name, None)):
                return cls(name)
        for name, bounds in _BOUNDS.items():
            if isinstance(constraint, getattr(constraints, name)):
                values = [np.asarray(getattr(constraint, each), float).tolist() for each in bounds]
                return cls(name, as_tuples(values))
        if isinstance(constraint, constraints.zero_sum):
            return cls("zero_sum", (constraint.event_dim,))
        return None

    def transform(self) -> Transform:
        constraint = getattr(constraints, self.name)
        arguments = [np.asarray(each) if self.name in _BOUNDS else each for each in self.arguments]
        return biject_to(constraint(*arguments) if arguments else constraint)


def as_tuples(nested: list) -> tuple:
    return tuple(as_tuples(each) if isinstance(each, list) else each for each in nested)
