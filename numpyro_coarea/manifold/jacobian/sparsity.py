"""Which latents each row can depend on, read from the program rather than from its values.

Zeros of a Jacobian at a few points prove nothing about the next point. Here dependence is carried
through the jaxpr, and an operation without a rule links all its outputs to all its inputs. So the
pattern may be too full, but never too empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from scipy import sparse

_MAX_LINKS = 20_000_000

# A value is a concrete array, or a matrix with a row for each entry and a column for each latent.
Links: TypeAlias = sparse.csr_array

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge
    gt igamma igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or pow rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan
    tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or"))
_CUMULATIVE = frozenset(f"cum{kind}" for kind in ("sum", "prod", "max", "min", "logsumexp"))
# Operations that only move entries, and which of their operands hold the entries.
_MOVES = {
    **dict.fromkeys(
        ("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
        slice(None),
    ),
    **dict.fromkeys(("stack", "tile", "transpose", "unstack"), slice(None)),
    "dynamic_slice": slice(1),
    "gather": slice(1),
    "dynamic_update_slice": slice(2),
}
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class _TooFull(Exception):
    """The pattern is not worth following any further."""


def sparsity_pattern(fn: Callable[[Array], Array], x: Array) -> Links | None:
    """A boolean matrix that covers the Jacobian of `fn` everywhere, or None if it is too full."""
    program = jax.make_jaxpr(fn)(x)
    try:
        (result,) = _run(program, [sparse.eye_array(len(x), dtype=bool, format="csr")], len(x))
    except _TooFull:
        return None
    return _as_links(result, len(x))


def _run(program: Any, inputs: Sequence[Any], width: int) -> list[Any]:
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars], width)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[Any], width: int) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _run(params[_CALLS[name]], operands, width)
    is_known = [not isinstance(operand, sparse.csr_array) for operand in operands]
    if all(is_known):
        return _evaluate(equation, operands)
    shapes = [_shape(atom) for atom in equation.invars]
    out_shape = _shape(equation.outvars[0]) if equation.outvars else ()
    if name in _ELEMENTWISE:
        parts = (
            operand[np.broadcast_to(_numbered(shape), out_shape).ravel()]
            for operand, shape in zip(operands, shapes, strict=True)
            if isinstance(operand, sparse.csr_array)
        )
        return [_union(parts)]
    if name in _MOVES and all(is_known[len(operands[_MOVES[name]]) :]):
        return _move(equation, operands, len(operands[_MOVES[name]]), width)
    if name in _REDUCTIONS or name in _CUMULATIVE:
        axes = params["axes"] if name in _REDUCTIONS else (params["axis"],)
        kept = [1 if axis in axes else size for axis, size in enumerate(shapes[0])]
        groups = np.broadcast_to(_numbered(kept), shapes[0]).ravel()
        merged = _route(groups, np.arange(groups.size), math.prod(kept), operands[0])
        return [merged if name in _REDUCTIONS else _select(merged, groups)]
    if name == "dot_general":
        return [_union(_product(equation, operands, side) for side in (0, 1) if not is_known[side])]
    if name.startswith("scatter") and is_known[1]:
        return [_scatter(equation, operands, width)]
    everything = sparse.vstack([_as_links(operand, width) for operand in operands], format="csr")
    merged = Links(everything.sum(axis=0)[None] > 0)
    return [_select(merged, np.zeros(math.prod(_shape(out)), int)) for out in equation.outvars]


def _move(equation: JaxprEqn, operands: list[Any], num_moved: int, width: int) -> list[Links]:
    """Run the operation on the entries' numbers, to see where each one goes."""
    sources, numbers = [Links((1, width), dtype=bool)], []
    for operand, atom in zip(operands[:num_moved], equation.invars, strict=False):
        offset = sum(source.shape[0] for source in sources)
        numbers.append(_numbered(_shape(atom)) + np.int32(offset))
        sources.append(_as_links(operand, width))
    if "fill_value" in equation.params:
        equation = equation.replace(params={**equation.params, "fill_value": 0})
    stacked = sparse.vstack(sources, format="csr")
    moved = _evaluate(equation, [*numbers, *operands[num_moved:]])
    return [_select(stacked, np.ravel(result)) for result in moved]


def _product(equation: JaxprEqn, operands: list[Any], side: int) -> Links:
    """The links through one side of a product, except where the other side is a constant zero."""
    contracted, batch = equation.params["dimension_numbers"]

    def as_batch_free_contracted(array: np.ndarray, side: int) -> np.ndarray:
        groups = [batch[side], contracted[side]]
        groups.insert(1, [a for a in range(array.ndim) if a not in (*groups[0], *groups[1])])
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(sizes)

    own_shape, other_shape = _shape(equation.invars[side]), _shape(equation.invars[1 - side])
    other = operands[1 - side]
    is_live = (
        np.ones(other_shape, bool)
        if isinstance(other, sparse.csr_array)
        else np.asarray(other) != 0
    )
    own = as_batch_free_contracted(_numbered(own_shape), side)
    _require_room(np.count_nonzero(is_live) * own.shape[1])
    is_live = as_batch_free_contracted(is_live, 1 - side)
    in_batch, free, summed = np.nonzero(is_live)
    sizes = [own.shape[1], is_live.shape[1]]
    targets = _numbered([len(own), *(sizes[::-1] if side else sizes)])
    reached = targets[in_batch, free, :] if side else targets[in_batch, :, free]
    return _route(reached.ravel(), own[in_batch, :, summed].ravel(), targets.size, operands[side])


def _scatter(equation: JaxprEqn, operands: list[Any], width: int) -> Links:
    shape, _, update_shape = (_shape(atom) for atom in equation.invars)
    options = {key: equation.params[key] for key in ("dimension_numbers", "mode")}
    if math.prod(shape) >= 2**24:  # past this float32 cannot number the entries
        raise _TooFull

    def scatter(updates: Array) -> Array:
        return lax.scatter_add(jnp.zeros(shape, "float32"), operands[1], updates, **options)

    _, gather = jax.vjp(scatter, np.zeros(update_shape, "float32"))
    targets = np.ravel(gather(_numbered(shape).astype("float32") + 1)[0]).astype(int) - 1
    (landed,) = np.nonzero(targets >= 0)
    updates = _route(targets[landed], landed, math.prod(shape), _as_links(operands[2], width))
    return updates + _as_links(operands[0], width)


def _route(targets: np.ndarray, sources: np.ndarray, size: int, links: Links) -> Links:
    _require_room(np.diff(links.indptr)[sources].sum())
    routes = (np.ones(len(targets), bool), (targets, sources))
    return Links(routes, shape=(size, links.shape[0])) @ links


def _select(links: Links, rows: np.ndarray) -> Links:
    _require_room(np.diff(links.indptr)[rows].sum())
    return links[rows]


def _union(parts: Any) -> Links:
    first, *rest = parts
    return sum(rest, start=first)


def _evaluate(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    results = equation.primitive.bind(*operands, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def _as_links(value: Any, width: int) -> Links:
    return (
        value if isinstance(value, sparse.csr_array) else Links((np.size(value), width), dtype=bool)
    )


def _numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _require_room(num_links: int) -> None:
    if num_links > _MAX_LINKS:
        raise _TooFull
