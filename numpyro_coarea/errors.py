"""What the package raises. Every message names the site, the cause and the next step."""


class ConstraintError(ValueError):
    """A model or its data cannot be conditioned on as written."""


class ConstraintWarning(UserWarning):
    """Sampling goes on, but something about the model or the run needs attention."""
