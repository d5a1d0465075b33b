"""A remedy for errors that a solver raises inside `MCMC`'s compiled loop.

No frame of ours is on the stack then. But such errors come from host callbacks, so each callback
in the traced program is wrapped, after differentiation has added those of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from numpyro_coarea._util.tracing import THROW_REMEDY, gist
from numpyro_coarea.errors import ConstraintError


def throw_error(subject: str, error: BaseException) -> ConstraintError:
    return ConstraintError(
        f"{subject}: the model's solver throws an error ({gist(error)}). {THROW_REMEDY}"
    )


def explaining_throws(fn: Callable, subject: str) -> Callable:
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
        raise throw_error(subject, error) from None
