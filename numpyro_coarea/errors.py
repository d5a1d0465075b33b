"""What the package raises. Every message names the site, the cause and the next step."""

import warnings
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack


class ConstraintError(ValueError):
    """A model or its data cannot be conditioned on as written.

    It is a `ValueError`. Its message names the site, the cause and a next step.

    Examples:
        >>> def model():
        ...     constraint("square", numpyro.sample("x", dist.Normal().expand([2]))[0] ** 2, obs=-1)
        >>> try:
        ...     MCMC(CoCoS(model), num_warmup=100, num_samples=100).run(jax.random.key(0))
        ... except ConstraintError as error:
        ...     "'square'" in str(error)
        True
    """


class ConstraintWarning(UserWarning):
    """Sampling goes on, but something about the model or the run needs attention.

    It is a `UserWarning`.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=ConstraintWarning):
        ...     diagnostics.data_worth(np.eye(20), np.arange(20.0))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        numpyro_coarea.errors.ConstraintWarning: The 20 draws of the forecast are too auto...
    """


def warn(message: str) -> None:
    """Issue a `ConstraintWarning` at the user's own line, however deep the call."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    depth = sum(1 for _ in takewhile(lambda name: name.startswith("numpyro"), modules))
    warnings.warn(message, ConstraintWarning, stacklevel=depth + 1)
