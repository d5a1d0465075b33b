"""Keep costly operations out of the lanes of a `vmap` that have no use for them.

Under `vmap` a loop turns for every lane until the last has finished, and every branch is taken.
So before it is mapped, a function is rewritten to know at each operation whether its result counts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

from numpyro_coarea._util import jaxprs

IDLE_AT_NAN: set[Primitive] = set()  # those that cost nothing if their first operand is NaN


def sparing_dead_lanes(fn: Callable) -> Callable:
    """`fn` of pytrees of arrays, which is not to be differentiated again."""

    def spared(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = _run(program, jnp.bool_(True), *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return spared


def _run(program: Any, is_live: Array, *inputs: Any) -> list[Any]:
    return jaxprs.interpret(program, inputs, partial(_apply, is_live))


def _apply(is_live: Array, equation: JaxprEqn, operands: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    inner = (each for part in jaxprs.parts(equation) for each in jaxprs.equations(part))
    if equation.primitive in IDLE_AT_NAN:
        operands = [jnp.where(is_live, operands[0], jnp.nan), *operands[1:]]
    elif any(each.primitive in IDLE_AT_NAN for each in inner):
        if (program := jaxprs.called(equation)) is not None:
            return _run(program, is_live, *operands)
        if name == "cond":
            index, *rest = operands
            branches = enumerate(params["branches"])
            return lax.switch(
                index, [partial(_run, each, is_live & (index == i)) for i, each in branches], *rest
            )
        if name == "scan":
            return jaxprs.rescanned(equation, operands, partial(_apply, is_live))
        # A test with an axis is that of an inner `vmap`.
        if name == "while" and not jaxprs.shape_of(
            jaxprs.opened(params["cond_jaxpr"])[0].outvars[0]
        ):
            return _while(is_live, params, operands)
    return jaxprs.evaluate(equation, operands)


def _while(is_live: Array, params: dict[str, Any], operands: list[Any]) -> list[Any]:
    split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def tested(is_live: Array, carry: list[Any]) -> tuple[Array, list[Any]]:
        return is_live & _run(params["cond_jaxpr"], is_live, *operands[:split], *carry)[0], carry

    def turn(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        return tested(
            state[0], _run(params["body_jaxpr"], state[0], *operands[split:end], *state[1])
        )

    return lax.while_loop(lambda state: state[0], turn, tested(is_live, operands[end:]))[1]
