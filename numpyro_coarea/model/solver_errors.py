"""Errors that a user's solver raises, told apart from others and given a remedy.

Inside `MCMC`'s compiled loop no frame of ours is on the stack. But such errors come from host
callbacks, so each callback in the traced program is wrapped, after differentiation has added those
of its own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from numpyro_coarea.errors import ConstraintError

SOLVER_ERROR_REMEDY = (
    "Make the solver return NaN where it fails, which CoCoS treats as a rejected step: pass "
    "throw=False, and return jnp.where(solution.result == RESULTS.successful, value, jnp.nan)."
)


class SolverRaised(Exception):
    """The user's model raised an error while it was being executed."""


@contextmanager
def catching_solver_errors() -> Iterator[None]:
    """Tell an error raised by running the model from a mistake in writing it."""
    # JAX would log a traceback for each error that we go on to handle.
    log = logging.getLogger("jax._src.callback")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    except (RuntimeError, ValueError) as error:
        is_runtime = isinstance(error, jax.errors.JaxRuntimeError | eqx.EquinoxRuntimeError)
        if isinstance(error, ConstraintError) or not (is_runtime or "CpuCallback" in str(error)):
            raise
        # Outside `jit`, `vmap` runs the checks at once, and JAX wraps what they raise.
        _, is_ours, message = str(error).rpartition("ConstraintError: ")
        if is_ours:
            raise ConstraintError(message.strip()) from None
        raise SolverRaised(gist(error)) from error
    finally:
        log.disabled = was_disabled


@contextmanager
def ignoring_solver_errors() -> Iterator[None]:
    """Leave the block where a solver raises, for work that set-up can do without."""
    with suppress(SolverRaised), catching_solver_errors():
        yield


def gist(error: BaseException) -> str:
    """The line that says what went wrong, out of a message that may hold whole tracebacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    telling = [line for line in lines if "Error: " in line and "raise " not in line]
    return (telling[-1] if telling else lines[0]).split("Error: ")[-1][:300]


def solver_error(subject: str, error: BaseException) -> ConstraintError:
    return ConstraintError(
        f"{subject}: the model's solver throws an error ({gist(error)}). {SOLVER_ERROR_REMEDY}"
    )


def explaining_solver_errors(fn: Callable, subject: str) -> Callable:
    """`fn` of pytrees of arrays. JAX still raises an error of its own, which quotes ours."""

    def explained(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        jaxpr = _Rewriter(subject).value(program.jaxpr)
        results = jax.core.eval_jaxpr(jaxpr, program.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return explained


class _Rewriter:
    """Keeps what holds no callback, and what is shared, so that JAX lowers each part once."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.done: dict[int, tuple[Any, Any]] = {}

    def value(self, old: Any) -> Any:
        if id(old) not in self.done:
            self.done[id(old)] = old, self._rewritten(old)
        return self.done[id(old)][1]

    def _rewritten(self, old: Any) -> Any:
        if isinstance(old, JaxprEqn):
            params = {name: self.value(each) for name, each in old.params.items()}
            if old.primitive.name == "pure_callback":
                params["callback"] = partial(_call, self.subject, params["callback"])
            return (
                old if _same(params.values(), old.params.values()) else old.replace(params=params)
            )
        if isinstance(old, Jaxpr):
            equations = [self.value(each) for each in old.eqns]
            return old if _same(equations, old.eqns) else old.replace(eqns=equations)
        if isinstance(old, ClosedJaxpr):
            jaxpr = self.value(old.jaxpr)
            return old if jaxpr is old.jaxpr else old.replace(jaxpr=jaxpr)
        if type(old) is tuple:  # the branches of a `cond`
            parts = tuple(map(self.value, old))
            return old if _same(parts, old) else parts
        return old


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _call(subject: str, callback: Callable, *args: Any) -> Any:
    try:
        return callback(*args)
    except Exception as error:
        raise solver_error(subject, error) from None


def unless_raised(otherwise: Any, fn: Callable, *args: Any) -> Any:
    """`fn(*args)`, or a stand-in if a solver raises, which then spoils that one result alone."""
    with ignoring_solver_errors():
        return fn(*args)
    return otherwise
