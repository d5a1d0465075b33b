"""Which latents each row can depend on, read from the program rather than from its values.

Zeros of a Jacobian at a few points prove nothing about the next point. Here each tangent is
followed through the program of the forward derivative, where custom rules have been expanded and
indices and predicates carry none. An operation without a rule links all its outputs to all its
inputs, and an effect ends the search. So the pattern may be too full, but never too empty.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from scipy import sparse

from numpyro_coarea._util.jaxprs import (
    called,
    carried,
    evaluate,
    interpret,
    is_reference,
    opened,
    shape_of,
)
from numpyro_coarea.manifold.jacobian import links
from numpyro_coarea.manifold.jacobian.links import Links, TooFull, is_known, is_linked

_MAX_SWEEPS = 16  # of a loop's body, while the links of its carry still spread
_MAX_UNROLLED = 64  # steps


class Pattern(NamedTuple):
    links: Links | None  # covers the Jacobian everywhere; None if it is too full to follow
    cause: str  # the primitive that did most to fill it


def sparsity_pattern(fn: Callable[[Array], Array], x: Array, *, is_fine: bool = False) -> Pattern:
    """A fine one follows counters and masks too. Stored runs hold factors of the other kind."""
    try:
        program = jax.make_jaxpr(lambda x, tangent: jax.jvp(fn, (x,), (tangent,))[1])(x, x)
    except Exception:  # a solver may refuse in any way; reverse mode is tried later
        return Pattern(None, "one with no forward-mode derivative")
    reader = Reader(len(x), is_fine)
    try:
        (result,) = reader.run(program, [None, sparse.eye_array(len(x), dtype=bool, format="csr")])
    except TooFull:
        return Pattern(None, reader.cause)
    return Pattern(reader.as_links(result, program.jaxpr.outvars[0]), reader.cause)


class Reader:
    """Runs a program on links, on concrete arrays, and on None for other values."""

    def __init__(self, width: int, is_fine: bool) -> None:
        self._is_fine = is_fine
        self.width, self.cause, self._growth = width, "none in particular", 1.0

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        return interpret(program, inputs, self._apply)

    def as_links(self, value: Any, atom: Any) -> Links:
        return links.as_links(value, shape_of(atom), self.width)

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if (program := called(equation)) is not None:
            return self.run(program, operands)
        is_pure = not equation.effects and not any(map(is_reference, equation.outvars))
        if is_pure and all(map(is_known, operands)):
            return evaluate(equation, operands)
        if not any(map(is_linked, operands)):
            return [None] * len(equation.outvars)
        name = equation.primitive.name
        try:
            results = self._linked(equation, operands, is_pure)
        except TooFull:
            self._blame(name, np.sqrt(self.width))  # unless an earlier one filled far more
            raise
        self._blame(name, _widest(results) / _widest(operands))
        return results

    def _linked(self, equation: JaxprEqn, operands: list[Any], is_pure: bool) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if any(map(is_reference, [*equation.invars, *equation.outvars])):
            raise TooFull
        if name == "cond":
            branches = (self.run(each, operands[1:]) for each in params["branches"])
            return [links.union(each) for each in zip(*branches, strict=True)]
        if name == "select_n" and self._is_fine and is_known(operands[0]):
            return [
                links.chosen(operands[0], operands[1:], shape_of(equation.outvars[0]), self.width)
            ]
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            inputs = operands[params["cond_nconsts"] :]
            carry = slice(params["body_nconsts"], len(inputs))
            return self._sweep(params["body_jaxpr"], inputs, carry, np.inf)
        if name == "custom_linear_solve":
            sizes = params["const_lengths"]
            start, end = sizes.matvec + sizes.vecmat, sum(sizes)
            if not any(map(is_linked, operands[:end])):
                inputs = operands[start : start + sizes.solve] + operands[end:]
                return self.run(params["jaxprs"].solve, inputs)
        if not is_pure and equation.outvars:
            raise TooFull
        return links.through(equation, operands, self.width)

    def _scan(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        body, length, carry = equation.params["jaxpr"], equation.params["length"], carried(equation)
        counters = (each for each in operands[carry.start :] if is_known(each))
        if self._is_fine and 0 < length <= _MAX_UNROLLED and any(map(_is_index, counters)):
            return self._step_through(equation, operands)
        series = zip(operands[carry.stop :], equation.invars[carry.stop :], strict=True)
        any_step = [links.merged(each, shape_of(atom), _later_axes(atom)) for each, atom in series]
        results = self._sweep(body, operands[: carry.stop] + any_step, carry, length)
        count = carry.stop - carry.start
        is_carried, is_stacked = (
            any(map(is_linked, r)) for r in (results[:count], results[count:])
        )
        if is_carried or not is_stacked or equation.effects:
            return results[:count] + [links.tiled(each, length) for each in results[count:]]
        # The steps hand no tangent on, so they are a `vmap`, as those of `lax.map` are.
        jaxpr, consts = opened(body)
        axes = [None] * carry.stop + [0] * len(any_step)
        steps = jax.vmap(lambda *args: jax.core.eval_jaxpr(jaxpr, consts, *args)[count:], axes)
        shapes = [jax.ShapeDtypeStruct(shape_of(atom), atom.aval.dtype) for atom in equation.invars]  # type: ignore[attr-defined]
        try:
            program = jax.make_jaxpr(steps)(*shapes)
        except Exception as error:  # a primitive that cannot be batched
            raise TooFull from error
        inputs = operands[: carry.start] + [None] * count + operands[carry.stop :]
        return [None] * count + self.run(program, inputs)

    def _step_through(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """A short scan that picks entries by a counter or a mask. Merged, its steps pick any."""
        body, length, carry = equation.params["jaxpr"], equation.params["length"], carried(equation)
        state, outputs = operands[carry], {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            series = [links.row(each, step, length) for each in operands[carry.stop :]]
            results = self.run(body, operands[: carry.start] + state + series)
            state, outputs[step] = results[: len(state)], results[len(state) :]
        stacked = zip(*(outputs[step] for step in range(length)), strict=True)
        atoms = opened(body)[0].outvars[len(state) :]
        return state + [
            links.stacked(steps, shape_of(atom), self.width)
            for steps, atom in zip(stacked, atoms, strict=True)
        ]

    def _sweep(self, body: Any, inputs: list[Any], carry: slice, length: float) -> list[Any]:
        """A loop's results, with the links of all its steps together."""
        state = [links.union([each]) for each in inputs[carry]]
        for sweep in range(1, _MAX_SWEEPS + 1):
            results = self.run(body, inputs[: carry.start] + state + inputs[carry.stop :])
            before, state = state, [links.union(pair) for pair in zip(state, results, strict=False)]
            if sweep >= length or _count(state) == _count(before):
                return state + results[len(state) :]
        raise TooFull

    def _blame(self, name: str, growth: float) -> None:
        if growth >= self._growth and growth > 1:
            self.cause, self._growth = f"`{name}`", growth


def _is_index(value: Any) -> bool:
    return (
        jax.numpy.issubdtype(jax.typeof(value).dtype, np.integer) or jax.typeof(value).dtype == bool
    )


def _later_axes(atom: Any) -> range:
    return range(1, len(shape_of(atom)))


def _count(values: list[Any]) -> int:
    return sum(each.nnz for each in filter(is_linked, values))


def _widest(values: list[Any]) -> int:
    return max([1, *(np.diff(each.indptr).max(initial=1) for each in filter(is_linked, values))])
