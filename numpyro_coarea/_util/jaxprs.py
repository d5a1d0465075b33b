"""Reading a traced program: the parts of its calls and loops, and what depends on what."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def called(equation: JaxprEqn) -> Any:
    """The program that an equation only calls, or None."""
    return equation.params.get(_CALLS.get(equation.primitive.name, ""))


def opened(program: Any) -> tuple[Any, list[Any]]:
    """The jaxpr and its constants, whether it came closed or not."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", [])


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def is_reference(atom: Any) -> bool:
    """Whether it may be mutable, as what `jax.new_ref` makes is."""
    return not isinstance(atom.aval, jax.core.ShapedArray)


def carried(scan: JaxprEqn) -> slice:
    """Which of a scan's operands are its carry. The constants come before, the series after."""
    body, _ = opened(scan.params["jaxpr"])

    def num_unstacked(outer: Sequence, inner: Sequence) -> int:
        return sum(shape_of(a) == shape_of(b) for a, b in zip(outer, inner, strict=True))

    end = num_unstacked(scan.invars, body.invars)
    return slice(end - num_unstacked(scan.outvars, body.outvars), end)


def dependent_outputs(program: Any, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs can depend on the marked inputs. A print or other effect links nothing."""
    jaxpr, _ = opened(program)
    marked = {atom for atom, is_marked in zip(jaxpr.invars, inputs, strict=True) if is_marked}

    def read(atoms: Sequence) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in marked for atom in atoms]

    for equation in jaxpr.eqns:
        if any(operands := read(equation.invars)):
            results = zip(equation.outvars, _through(equation, operands), strict=True)
            marked |= {atom for atom, is_marked in results if is_marked}
            marked |= set(filter(is_reference, equation.invars))
    return read(jaxpr.outvars)


def _through(equation: JaxprEqn, operands: list[bool]) -> list[bool]:
    name = equation.primitive.name
    if any(map(is_reference, equation.invars)):
        name = "reference"
    elif (program := called(equation)) is not None:
        return dependent_outputs(program, operands)
    if name == "cond" and not operands[0]:
        branches = (dependent_outputs(each, operands[1:]) for each in equation.params["branches"])
        return list(map(any, zip(*branches, strict=True)))
    if name != "scan":
        return [True] * len(equation.outvars)
    carry = carried(equation)
    while True:
        results = dependent_outputs(equation.params["jaxpr"], operands)
        grown = [old or new for old, new in zip(operands[carry], results, strict=False)]
        if grown == operands[carry]:
            return grown + results[len(grown) :]
        operands[carry] = grown
