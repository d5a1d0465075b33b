"""Reading a traced program: the parts of its calls and loops, and what depends on what."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var

_PLAIN_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    "closed_call": "call_jaxpr",
}
_CALLS = {**_PLAIN_CALLS, **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr")}
_STEPS = ("floor", "ceil", "round", "sign", "rem", "stop_gradient")
_KINKS = (
    *("abs", "clamp", "max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "sort"),
    *("scatter-max", "scatter-min", "reduce_window_max", "reduce_window_min", "top_k"),
    *("while", "pure_callback", "io_callback", "ffi_call"),  # unread
)


class Closed(NamedTuple):
    jaxpr: Any
    consts: Sequence[Any]


def called(equation: JaxprEqn, *, or_derived: bool = True) -> Any:
    """The program that an equation only calls, or None. One may have a derivative of its own."""
    calls = _CALLS if or_derived else _PLAIN_CALLS
    return equation.params.get(calls.get(equation.primitive.name, ""))


def opened(program: Any) -> tuple[Any, list[Any]]:
    """The jaxpr and its constants, whether it came closed or not."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", [])


def parts(equation: JaxprEqn) -> list[Any]:
    """The programs inside an equation."""
    values = (v if type(v) is tuple else (v,) for v in equation.params.values())
    return [each for group in values for each in group if hasattr(opened(each)[0], "eqns")]


def equations(program: Any) -> Iterator[JaxprEqn]:
    """All of them, however deep."""
    for equation in opened(program)[0].eqns:
        yield equation
        for part in parts(equation):
            yield from equations(part)


def interpret(
    program: Any, inputs: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """A program's outputs, with `apply` in place of each operation."""
    jaxpr, consts = opened(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def evaluate(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    params: Any = primitive.get_bind_params(equation.params)
    if isinstance(params, tuple):  # before JAX 0.10, the functions that it calls come first
        operands, params = [*params[0], *operands], params[1]
    with equation.ctx.manager:
        results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def rescanned(scan: JaxprEqn, operands: Sequence[Any], apply: Callable) -> list[Any]:
    """The same loop, with `apply` in place of each operation of its body."""
    where, params = carried(scan), scan.params
    constants, first, series = operands[: where.start], operands[where], operands[where.stop :]

    def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = interpret(params["jaxpr"], [*constants, *carry, *inputs], apply)
        return results[: len(carry)], results[len(carry) :]

    options = params["length"], params["reverse"], params["unroll"]
    last, stacked = jax.lax.scan(step, list(first), list(series), *options)
    return [*last, *stacked]


def inlined(program: Any) -> Any:
    """The same program, with its plain calls written out."""

    def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        inner = called(equation, or_derived=False)
        return evaluate(equation, operands) if inner is None else interpret(inner, operands, apply)

    inputs = (jax.ShapeDtypeStruct(shape_of(a), a.aval.dtype) for a in opened(program)[0].invars)
    return jax.make_jaxpr(lambda *inputs: interpret(program, inputs, apply))(*inputs)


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


def among(atoms: Sequence, marked: Collection[Var]) -> list[bool]:
    return [isinstance(atom, Var) and atom in marked for atom in atoms]


def dependent_atoms(program: Any, inputs: Sequence[bool]) -> set[Var]:
    """What can depend on the marked inputs. A print or other effect links nothing."""
    jaxpr, _ = opened(program)
    marked = set(compress(jaxpr.invars, inputs))
    for equation in jaxpr.eqns:
        if any(operands := among(equation.invars, marked)):
            marked |= set(compress(equation.outvars, _through(equation, operands)))
            marked |= set(filter(is_reference, equation.invars))
    return marked


def dependent_outputs(program: Any, inputs: Sequence[bool]) -> list[bool]:
    return among(opened(program)[0].outvars, dependent_atoms(program, inputs))


def piecewise_outputs(program: Any, inputs: Sequence[bool]) -> list[bool]:
    """Which may follow the marked inputs by one formula here and by another there."""
    return stepped_outputs(program, inputs, _STEPS + _KINKS)


def stepped_outputs(program: Any, inputs: Sequence[bool], kinds: tuple = _STEPS) -> list[bool]:
    """Which may follow the marked inputs in a way that no derivative shows, as x > 0 does."""
    jaxpr, moving = opened(program)[0], dependent_atoms(program, inputs)
    stepped: set[Var] = set()
    for equation in jaxpr.eqns:
        if any(moves := among(equation.invars, moving)) and _has_step(equation, moves, kinds):
            stepped |= set(equation.outvars)
        elif any(operands := among(equation.invars, stepped)):
            stepped |= set(compress(equation.outvars, _through(equation, operands)))
    return among(jaxpr.outvars, stepped)


def needed_atoms(program: Any, outputs: Sequence[bool]) -> set[Var]:
    """What the marked outputs may depend on."""
    jaxpr, _ = opened(program)
    needed = {atom for atom in compress(jaxpr.outvars, outputs) if isinstance(atom, Var)}
    for equation in reversed(jaxpr.eqns):
        if any(among(equation.outvars, needed)):
            needed |= {atom for atom in equation.invars if isinstance(atom, Var)}
    return needed


def fixed_point_marks(body: Any, inputs: Sequence[bool], carry: slice) -> list[bool]:
    """The marks on a loop's inputs, with every carry that some step makes depend on them."""
    marks = list(inputs)
    while True:
        results = dependent_outputs(body, marks)
        grown = [old or new for old, new in zip(marks[carry], results, strict=False)]
        if grown == marks[carry]:
            return marks
        marks[carry] = grown


def _has_step(equation: JaxprEqn, moves: list[bool], kinds: tuple) -> bool:
    name = equation.primitive.name
    if (program := called(equation)) is not None:
        return any(stepped_outputs(program, moves, kinds))
    if name == "scan":
        body = equation.params["jaxpr"]
        return any(stepped_outputs(body, fixed_point_marks(body, moves, carried(equation)), kinds))
    if name == "cond":
        branches = equation.params["branches"]
        return any(any(stepped_outputs(each, moves[1:], kinds)) for each in branches)
    types = (getattr(atom.aval, "dtype", float) for atom in equation.outvars)
    is_discrete = not all(jax.numpy.issubdtype(kind, jax.numpy.inexact) for kind in types)
    return is_discrete or name in kinds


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
    body, carry = equation.params["jaxpr"], carried(equation)
    marks = fixed_point_marks(body, operands, carry)
    return marks[carry] + dependent_outputs(body, marks)[len(marks[carry]) :]
