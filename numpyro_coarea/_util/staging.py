"""A function traced once, with its constants turned into arguments.

Two that differ only in those constants have equal code, and so share all that is compiled from it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import register_dataclass

from numpyro_coarea._util import jaxprs
from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.digests import Digest


@dataclass(frozen=True)
class Code:
    """`jaxpr` takes the constants first."""

    jaxpr: Any = field(compare=False, repr=False)
    digest: Digest
    results: Any  # their tree structure


@register_dataclass
@dataclass(frozen=True, eq=False)
class Staged:
    """A callable pytree, whose leaves are the constants."""

    code: Code = field(metadata={"static": True})
    constants: list[Any]

    def __call__(self, *args: Any) -> Any:
        return quick_jit(Staged.evaluate)(self, *args)

    def optimised(self, *args: Any) -> Any:
        """The same, for work that repays a longer compilation."""
        return shared_jit(Staged.evaluate)(self, *args)

    def evaluate(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.code.results, results)

    def part(self, pick: Callable[[Any], Any]) -> "Staged":
        """`pick` of its results, without the work and the constants that only the rest need."""
        whole = self.code.jaxpr
        places = jax.tree.unflatten(self.code.results, range(len(whole.outvars)))
        kept, results = jax.tree.flatten(pick(places))
        chosen = whole.replace(outvars=[whole.outvars[place] for place in kept])
        is_argument = [place >= len(self.constants) for place in range(len(whole.invars))]
        jaxpr, is_used = dce_jaxpr(chosen, [True] * len(kept), instantiate=is_argument)
        code = Code(jaxpr, Digest(self.code.digest, kept), results)
        return Staged(code, list(compress(self.constants, is_used)))

    def with_rules(self, pick: Callable[[Any], Any]) -> "Staged":
        """A custom rule may close over other constants. `pick` is what will be differentiated."""
        part, rules = self.part(pick), []
        if part.uses("custom_jvp", "custom_vjp"):
            rules.append(part._traced_by(_reverse, _forward))
        if self.uses("custom_vmap"):
            rules.append(self._traced_by(_batched))
        code = replace(self.code, digest=Digest(self.code.digest, rules))
        return Staged(code, self.constants)

    def uses(self, *names: str) -> bool:
        return any(e.primitive.name.startswith(names) for e in jaxprs.equations(self.code.jaxpr))

    def _traced_by(self, *transformations: Callable) -> Any:
        """The first that works. Failing all, something that equals nothing else."""
        atoms = self.code.jaxpr.invars[len(self.constants) :]
        args = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in atoms]
        for transformation in transformations:
            with suppress(Exception):  # a solver may refuse in any way
                # A new function, or JAX would recall its trace of equal code with other rules.
                return jax.make_jaxpr(partial(transformation))(self, *args)
        return object()


def staged(fn: Callable, *like: Any) -> Staged:
    """`fn`, for arguments with these shapes."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*like)
    if any(each.primitive.name == "scan" for each in traced.jaxpr.eqns):
        whole = partial(jaxprs.interpret, traced, apply=_with_open_loops)
        traced = jax.make_jaxpr(whole)(jax.tree.leaves(like))
    jaxpr, consts = jaxprs.opened(traced)
    inputs, constants = list(jaxpr.constvars), list(consts)

    def hoisted(atoms: Sequence[Any]) -> list:
        atoms = list(atoms)
        for place, atom in enumerate(atoms):
            if isinstance(atom, Literal) and _is_data(atom.aval):
                atoms[place] = Var(atom.aval)
                inputs.append(atoms[place])
                constants.append(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
        return atoms

    equations = [each.replace(invars=hoisted(each.invars)) for each in jaxpr.eqns]
    outputs = hoisted(jaxpr.outvars)
    jaxpr = jaxpr.replace(
        constvars=[], invars=[*inputs, *jaxpr.invars], eqns=equations, outvars=outputs
    )
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(outputs), instantiate=True)
    code = Code(jaxpr, Digest(jaxpr), jax.tree.structure(shapes))
    return Staged(code, list(map(_snapshot, constants))).part(lambda results: results)


def call_staged(fn: Callable, *args: Any) -> Any:
    """`fn(*args)` in NumPy. It is traced each time, but a like closure compiles only once."""
    return jax.device_get(staged(fn, *args)(*args))


def _with_open_loops(equation: JaxprEqn, operands: list[Any], is_inner: bool = False) -> list[Any]:
    """A number in the body of a scan is a literal there. As an array, JAX hands it to the top."""
    if is_inner:
        operands = [
            jnp.squeeze(np.array([value], cast(Any, atom.aval).dtype), 0)
            if isinstance(atom, Literal) and _is_data(atom.aval)
            else value
            for atom, value in zip(cast(list[Any], equation.invars), operands, strict=True)
        ]
    if equation.primitive.name != "scan":
        return jaxprs.evaluate(equation, operands)
    return jaxprs.rescanned(equation, operands, partial(_with_open_loops, is_inner=True))


def _is_data(aval: Any) -> bool:
    """A single integer is more likely an axis or a count."""
    return bool(aval.shape) or jnp.issubdtype(aval.dtype, jnp.inexact)


def _snapshot(constant: Any) -> Any:
    """The user may go on to change a NumPy array in place."""
    if isinstance(constant, jax.Array) or not hasattr(constant, "__array__"):
        return constant
    with jax.core.eval_context():
        return jax.device_put(np.array(constant))


def _reverse(fn: Staged, *args: Any) -> Any:
    value, pull_back = jax.vjp(fn.evaluate, *args)
    return pull_back(value)


def _forward(fn: Staged, *args: Any) -> Any:
    return jax.jvp(fn.evaluate, args, args)


def _batched(fn: Staged, *args: Any) -> Any:
    return jax.vmap(fn.evaluate)(*(jnp.stack([each, each]) for each in args))
