"""The one model that all the ready problems share."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.handlers import constraint


@dataclass(frozen=True, eq=False)
class InverseProblem:
    """A NumPyro model with independent normal coefficients "theta" and readings "y".

    Attributes:
        forward: maps the coefficients to the readings.
        size: the number of coefficients.
        noise: the readings' standard deviation, or None if they are exact.
        prior_mean: of each coefficient.
        prior_sd: of each coefficient.

    Raises:
        ConstraintError: if `forward` cannot be called, or `size` or `prior_sd` is not positive.

    Examples:
        >>> model = problems.InverseProblem(lambda theta: theta[:2] * theta[2:], size=4, noise=0.01)
        >>> kernel = CoCoS(model)  # then mcmc.run(key, y)
    """

    forward: Any
    size: int
    _: KW_ONLY
    noise: Any = None
    prior_mean: float = 0.0
    prior_sd: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.forward):
            raise ConstraintError(f"`forward` must be callable: got {type(self.forward).__name__}.")
        require_counts(size=self.size)
        if not np.all(np.asarray(self.prior_sd) > 0):
            raise ConstraintError(f"`prior_sd` must be positive: got {self.prior_sd!r}.")

    def __call__(self, y: Any = None) -> None:
        """Run the model, as NumPyro does.

        Args:
            y: the readings. None conditions on nothing.
        """
        prior = dist.Normal(self.prior_mean, self.prior_sd).expand([self.size]).to_event(1)
        constraint("y", self.forward(numpyro.sample("theta", prior)), obs=y, noise=self.noise)

    def simulate(self, key: Array) -> tuple[Array, Array]:
        """Draw one data set. For many, use `jax.vmap`.

        Args:
            key: a JAX random key.

        Returns:
            Coefficients from the prior, and their readings.

        Examples:
            >>> theta, y = model.simulate(jax.random.key(0))
            >>> y.shape
            (2,)
        """
        trace = handlers.trace(handlers.seed(self, key)).get_trace()
        return trace["theta"]["value"], trace["y"]["value"]


def of_field(forward: Any, noise: Any) -> InverseProblem:
    """The problem whose unknowns are the coefficients of a forward model's field."""
    return InverseProblem(forward, forward.field.num_modes, noise=noise)
