"""A traced program with its long loops cut, so that every row depends on a few coordinates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_coarea._util import jaxprs
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.model.series.loop import Loop

MIN_STEPS = 32
_MIN_PIECES = 8
_LATENTS_PER_STATE = 4
_RUNNING = {"cumsum": (jnp.add, 0), "cumprod": (jnp.multiply, 1)}


class Cutter:
    """Runs a program once, piece by piece.

    Its pieces begin at `given`, which is flat. Without that they begin where the loops pass.

    Attributes:
        states: those that it used, each with the pieces along its first axis.
        joins: in the same shapes.
        num_cut: how many loops it cut, apart from those whose steps were independent already.
    """

    def __init__(self, num_latents: int, given: Array | None = None) -> None:
        self._num_latents, self._given = num_latents, given
        self.states: list[Array] = []
        self.joins: list[Array] = []
        self.num_cut = 0

    def run(
        self, program: Any, inputs: Sequence[Any], is_moving: Sequence[bool], is_row: Sequence[bool]
    ) -> list[Any]:
        """Cut the loops between the inputs that are moving and the outputs that are rows."""
        moving = jaxprs.dependent_atoms(program, is_moving)
        needed = jaxprs.needed_atoms(program, is_row)

        def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            if not equation.effects and not is_traced(operands):
                # Counters and places become constants, in which the sparsity can be read.
                with jax.core.eval_context():
                    return jaxprs.evaluate(equation, operands)
            moves, needs = (
                jaxprs.among(equation.invars, moving),
                jaxprs.among(equation.outvars, needed),
            )
            results = (
                self._cut(equation, operands, moves, needs) if any(moves) and any(needs) else None
            )
            return jaxprs.evaluate(equation, operands) if results is None else results

        return jaxprs.interpret(program, inputs, apply)

    def _cut(
        self, equation: JaxprEqn, operands: list[Any], moves: list[bool], needs: list[bool]
    ) -> list[Any] | None:
        name, params = equation.primitive.name, equation.params
        if num_steps([equation]) < MIN_STEPS:
            return None
        if (program := jaxprs.called(equation, or_derived=False)) is not None:
            return self.run(program, operands, moves, needs)
        if name in _RUNNING:
            length = operands[0].shape[params["axis"]]
            if length / self._stride(operands[0].size) < _MIN_PIECES:
                return None
            as_scan = partial(_as_scan, *_RUNNING[name], params["axis"], params["reverse"])
            return self._call(as_scan, operands, moves, needs)
        if name != "scan" or equation.effects:
            return None
        if not (loop := Loop(equation, moves)).can_be_cut(operands):
            return None
        stride = self._stride(loop.width * loop.length)
        is_outer = stride == 1 and num_steps([equation]) >= MIN_STEPS * loop.length
        if loop.length / stride < _MIN_PIECES and not is_outer:
            return None
        self.num_cut += not loop.is_map
        states, structure = jax.tree.flatten(self._states(partial(loop.states, stride), operands))

        def pieces(*inputs: Any) -> list[Any]:
            own, cut = (
                inputs[: len(operands)],
                jax.tree.unflatten(structure, inputs[len(operands) :]),
            )
            results, joins = loop.pieces(stride, list(own), cut)
            return [*results, *jax.tree.leaves(joins)]

        # The pieces may hold long loops of their own, whose states come after these.
        place, ones = len(self.joins), [True] * len(states)
        self.states += states
        results = self._call(pieces, operands + states, moves + ones, needs + ones)
        self.joins[place:place] = results[len(needs) :]
        return results[: len(needs)]

    def _stride(self, num_carried: int) -> int:
        """Steps to a piece. Longer ones need fewer states, but more passes for a Jacobian."""
        return max(1, math.ceil(_LATENTS_PER_STATE * num_carried / self._num_latents))

    def _states(self, passed: Callable, operands: list[Any]) -> Any:
        if self._given is None:
            return passed(operands)

        def take(like: jax.ShapeDtypeStruct) -> Array:
            assert self._given is not None
            taken, self._given = jnp.split(self._given, [like.size])
            return taken.reshape(like.shape)

        return jax.tree.map(take, jax.eval_shape(passed, operands))

    def _call(
        self, fn: Callable, inputs: list[Any], moves: list[bool], needs: list[bool]
    ) -> list[Any]:
        traced = jax.make_jaxpr(fn)(*inputs)
        pruned, _ = dce_jaxpr(traced.jaxpr, [True] * len(needs), instantiate=True)
        return self.run(jaxprs.Closed(pruned, traced.consts), inputs, moves, needs)


def num_steps(equations: Sequence[JaxprEqn]) -> int:
    """Of the longest loop, with those inside it."""

    def steps(equation: JaxprEqn) -> int:
        name, params = equation.primitive.name, equation.params
        if name in _RUNNING:
            return jaxprs.shape_of(equation.invars[0])[params["axis"]]
        program = params["jaxpr"] if name == "scan" else jaxprs.called(equation, or_derived=False)
        inner = 1 if program is None else num_steps(jaxprs.opened(program)[0].eqns)
        return inner * (params["length"] if name == "scan" else 1)

    return max(map(steps, equations), default=1)


def _as_scan(combine: Callable, unit: int, axis: int, reverse: bool, terms: Array) -> list[Array]:
    terms = jnp.moveaxis(terms, axis, 0)
    first = jnp.full(terms.shape[1:], unit, terms.dtype)
    _, totals = lax.scan(
        lambda total, term: (combine(total, term),) * 2, first, terms, reverse=reverse
    )
    return [jnp.moveaxis(totals, 0, axis)]
