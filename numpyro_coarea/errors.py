"""What the package raises. Every message names the site, the cause and the next step."""

import warnings
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack


class ConstraintError(ValueError):
    """A model or its data cannot be conditioned on as written.

    It is a `ValueError`. Its message names the site, the cause and a next step.
    """


class ConstraintWarning(UserWarning):
    """Sampling goes on, but something about the model or the run needs attention.

    It is a `UserWarning`.
    """


def warn(message: str) -> None:
    """Issue a `ConstraintWarning` at the user's own line, however deep the call."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    depth = sum(1 for _ in takewhile(lambda name: name.startswith("numpyro"), modules))
    warnings.warn(message, ConstraintWarning, stacklevel=depth + 1)
