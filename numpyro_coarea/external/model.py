"""`ExternalModel`, the face of a solver outside JAX."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_count, as_fixed_array, as_positive, as_shaped
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.external.derivatives import derivative_errors
from numpyro_coarea.external.meter import setting_up
from numpyro_coarea.external.primitives import solve
from numpyro_coarea.external.solver import Solver
from numpyro_coarea.external.umbridge_server import ServedModel
from numpyro_coarea.external.workers import Workers


@jax.tree_util.register_static
class ExternalModel:
    """A solver outside JAX, as a function that JAX can compile, batch and differentiate once.

    The solver must depend on its input alone, since its answers are remembered. Where it raises an
    error or returns NaN, the result is NaN, which samplers reject.

    Args:
        forward: takes one float64 NumPy array `x`, and returns one of `output_shape`.
        output_shape: a tuple, or a length.
        jacobian: `jacobian(x)`, as a dense or SciPy sparse matrix with a row for each output.
        vjp: `vjp(x, w)`, the adjoint's Jᵀw, in the shape of `x`.
        jvp: `jvp(x, v)`, the tangent's Jv, in the shape of the output.
        executor: any `concurrent.futures.Executor`, to share out each batch of calls. It is left
            behind when the model is pickled.
        retries: how often to send a call again when its server or worker is lost, after pauses of
            1, 2, 4 and more seconds. Then the run stops.
        timeout: the seconds after which a call counts as lost. No other call begins in its process
            until it returns.
        difference_step: of the central differences that serve if no derivative is given. Use
            about the cube root of the solver's relative error.
        name: for messages. By default it is that of `forward`.

    Raises:
        ConstraintError: when called, if a function returns the wrong shape or the solver is lost.

    Examples:
        >>> import numpy as np
        >>> from numpyro_coarea.external import ExternalModel
        >>> square = ExternalModel(np.square, 2, jacobian=lambda x: np.diag(2 * x))
        >>> jax.grad(lambda x: square(x).sum())(np.array([1.0, 3.0])).tolist()
        [2.0, 6.0]
        >>> print(square.calls)
        1 solves, 1 Jacobians
    """

    def __init__(
        self,
        forward: Callable[[np.ndarray], ArrayLike],
        output_shape: int | Sequence[int],
        *,
        jacobian: Callable[[np.ndarray], Any] | None = None,
        vjp: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
        jvp: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
        executor: Executor | None = None,
        retries: int = 3,
        timeout: float | None = None,
        difference_step: float = 6e-6,
        name: str | None = None,
    ) -> None:
        derivatives = {"jacobian": jacobian, "vjp": vjp, "jvp": jvp}
        functions: dict[str, Callable] = {"forward": forward}
        functions |= {kind: fn for kind, fn in derivatives.items() if fn is not None}
        for kind, fn in functions.items():
            if not callable(fn):
                raise ConstraintError(f"`{kind}` must be a function, not {type(fn).__name__}.")
        if executor is not None and not isinstance(executor, Executor):
            raise ConstraintError(
                f"`executor` must be a concurrent.futures.Executor, not {type(executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )
        lengths = output_shape if isinstance(output_shape, Sequence) else [output_shape]
        workers = Workers(
            name or getattr(forward, "__name__", type(forward).__name__),
            executor,
            as_count("retries", retries, minimum=0),
            None if timeout is None else as_positive("timeout", timeout),
        )
        self._solver = Solver(
            functions,
            tuple(as_count("Each length of output_shape", length) for length in lengths),
            workers,
            as_positive("difference_step", difference_step),
        )
        if self.calls.is_differenced:
            warn(
                f"The solver '{workers.name}' has no derivative, so finite differences stand in. "
                "A Jacobian then costs two solves for each input, and a constrained posterior is "
                "exact only to their error. Give `jacobian`, `vjp` or `jvp` if you can."
            )

    @classmethod
    def from_umbridge(
        cls,
        url: str,
        name: str = "forward",
        *,
        config: Mapping[str, Any] | None = None,
        timeout: float | None = 3600,
        **options: Any,
    ) -> Self:
        """A model on a UM-Bridge server, with whichever derivatives it supports.

        Args:
            url: the server's, such as "http://127.0.0.1:4242".
            name: the model's name there.
            config: sent with every request.
            timeout: the seconds after which a request counts as lost.
            **options: `executor`, `retries` and `difference_step`. Threads suit a server.

        Returns:
            A model from one vector to another. Several blocks of either are joined, in order.

        Raises:
            ConstraintError: if the server cannot be reached, or has no such model.

        Examples:
            >>> forward = ExternalModel.from_umbridge("http://127.0.0.1:4242")  # doctest: +SKIP
        """
        timeout = None if timeout is None else as_positive("timeout", timeout)
        served = ServedModel.at(url, name, dict(config or {}), timeout)
        options = {**served.derivatives(), **options}
        model = cls(served.forward, sum(served.output_sizes), name=name, timeout=timeout, **options)
        model._solver.workers = replace(model._solver.workers, is_served=True)
        return model

    def __call__(self, x: ArrayLike) -> Array:
        """The solver's output at one input. For many, use `jax.vmap`.

        Args:
            x: an array of any shape, the same at every call.

        Returns:
            An array of `output_shape`, which is NaN if the solver failed.

        Examples:
            >>> square([2.0, 4.0]).tolist()
            [4.0, 16.0]
        """
        x = jnp.asarray(x)
        return solve(self._solver, as_shaped("input", x, x.shape))

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of what it returns."""
        return self._solver.output_shape

    @property
    def calls(self) -> Calls:
        """The counts so far: `forward`, `jacobian`, `vjp`, `jvp` and `failures`."""
        return self._solver.calls

    def check(self, x: ArrayLike, tolerance: float = 1e-4) -> dict[str, float]:
        """Compare each derivative with finite differences at `x`, for 13 solves.

        Args:
            x: an input at which the solver works.
            tolerance: the largest relative error to pass.

        Returns:
            The relative error of each, by its name.

        Raises:
            ConstraintError: if one is past `tolerance`, or the solver fails there.

        Examples:
            >>> import numpy as np
            >>> sine = ExternalModel(np.sin, 3, vjp=lambda x, w: w * np.cos(x))
            >>> sine.check([0.1, 0.2, 0.3])["vjp"] < 1e-8
            True
        """
        solver, x = self._solver, as_fixed_array("x", x)
        solver.forget()  # a derivative may have been corrected since the last check
        with setting_up([solver]):
            is_solved = np.isfinite(solver.ask("forward", [(x,)])).all()
            errors = derivative_errors(solver, x) if is_solved else {"forward": np.nan}
        for kind, error in errors.items():
            if np.isnan(error):
                raise ConstraintError(
                    f"The solver '{solver}' fails at this point. Its first failure was in "
                    f"{self.calls.first_failure}"
                )
            if error > tolerance:
                raise ConstraintError(
                    f"The solver '{solver}': `{kind}` differs from a finite difference by "
                    f"{error:.2g} of its size. Look for a sign, a transpose or a missing term, or "
                    "tighten the solver's tolerances."
                )
        return errors

    def __repr__(self) -> str:
        return f"ExternalModel('{self._solver}', output_shape={self.output_shape})"
