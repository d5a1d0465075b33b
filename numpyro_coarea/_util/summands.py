"""The terms of a sum, read from the program that adds them up."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from numpyro_coarea._util import jaxprs
from numpyro_coarea._util.trees import joined

_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy neg reduce_sum reshape rev slice squeeze stack
    sub transpose""".split()  # noqa: SIM905
)


def summands(fn: Callable[[Array], Array], x: Array) -> Array:
    """A vector that adds up to `fn(x)`. Its first entry is the part that is constant."""
    program = jaxprs.inlined(jax.make_jaxpr(fn)(x))
    jaxpr, seen = program.jaxpr, dict[Any, Any]()  # values by variable, and operands by equation

    def record(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        results = jaxprs.evaluate(equation, operands)
        seen.update(zip(equation.outvars, results, strict=True))
        seen[id(equation)] = operands
        return results

    (total,) = jaxprs.interpret(program, [x], record)
    moving, sums = jaxprs.dependent_atoms(program, [True]), set[Var]()
    for equation in jaxpr.eqns:
        is_sum = equation.primitive.name == "reduce_sum" or any(jaxprs.among(equation.invars, sums))
        if is_sum and _is_linear(equation, jaxprs.among(equation.invars, moving)):
            sums.add(equation.outvars[0])
    (result,) = jaxpr.outvars
    if not jaxprs.among([result], moving)[0]:
        return jnp.asarray(total, x.dtype)[None]

    # Backwards, each value gets the factor with which it enters the total.
    factors, offset = {result: jnp.ones_like(total)}, jnp.zeros((), x.dtype)
    for equation in reversed(jaxpr.eqns):
        if not (
            equation.outvars and equation.outvars[0] in sums and equation.outvars[0] in factors
        ):
            continue
        moves, factor = jaxprs.among(equation.invars, moving), factors.pop(equation.outvars[0])
        rest, shares = _transposed(equation, seen[id(equation)], moves, factor)
        offset += jnp.sum(_times(factor, rest))
        for atom, share in zip(compress(equation.invars, moves), shares, strict=True):
            factors[atom] = factors[atom] + share if atom in factors else share
    terms = (_times(factor, seen.get(atom, x)).ravel() for atom, factor in factors.items())
    return joined(*(each.astype(x.dtype) for each in (offset[None], *terms)))


def _is_linear(equation: JaxprEqn, moves: list[bool]) -> bool:
    name, atoms = equation.primitive.name, compress(equation.invars, moves)
    if not any(moves) or not all(jnp.issubdtype(a.aval.dtype, jnp.floating) for a in atoms):  # type: ignore[attr-defined]
        return False
    if name == "convert_element_type":
        return jnp.issubdtype(equation.params["new_dtype"], jnp.floating)
    scales = (name == "mul" and not all(moves)) or (name == "div" and not moves[1])
    return name in _LINEAR or name == "select_n" or scales


def _transposed(
    equation: JaxprEqn, operands: list[Any], moves: list[bool], factor: Array
) -> tuple[Array, tuple]:
    """Its value where the moving operands are zero, and their factors."""

    def apply(*moving: Array) -> Array:
        supply = iter(moving)
        inputs = [next(supply) if m else a for a, m in zip(operands, moves, strict=True)]
        return jaxprs.evaluate(equation, inputs)[0]

    rest, pull_back = jax.vjp(apply, *map(jnp.zeros_like, compress(operands, moves)))
    return rest, pull_back(factor.astype(rest.dtype))


def _times(factor: Array, value: Array) -> Array:
    """What a mask leaves out may be NaN."""
    return jnp.where(factor != 0, factor * value, 0)
