"""How one operation hands on the links from latents to entries.

A value is a concrete array, None if it is unknown but has no tangent, or `Links`: a boolean matrix
with a row for each entry and a column for each latent.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from scipy import sparse

from numpyro_coarea._util.jaxprs import evaluate, shape_of

_MAX_LINKS = 20_000_000

Links: TypeAlias = sparse.csr_array

_ELEMENTWISE = frozenset(
    """abs add add_any clamp complex conj convert_element_type copy div imag max min mul neg real
    reduce_precision select_n stop_gradient sub
    acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma eq
    eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac integer_pow is_finite le le_to
    lgamma log log1p logistic lt lt_to ne nextafter not or pow regularized_incomplete_beta rem
    round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square tan
    tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    """argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum""".split()  # noqa: SIM905
)
_IDENTITIES = frozenset(
    """device_put name nonbatchable nondifferentiable_backward optimization_barrier
    sharding_constraint""".split()  # noqa: SIM905
)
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


class TooFull(Exception):
    """The pattern is not worth following any further."""


def is_linked(value: Any) -> bool:
    return isinstance(value, sparse.csr_array)


def is_known(value: Any) -> bool:
    return value is not None and not is_linked(value)


def through(equation: JaxprEqn, operands: list[Any], width: int) -> list[Any]:
    """The results of an operation that holds no program, and has some linked operand."""
    name, shapes = equation.primitive.name, [shape_of(atom) for atom in equation.invars]
    out_shapes = [shape_of(atom) for atom in equation.outvars]
    linked = [index for index, operand in enumerate(operands) if is_linked(operand)]
    if name in _IDENTITIES and shapes == out_shapes:
        return operands
    if name in _ELEMENTWISE:
        places = (np.broadcast_to(_numbered(shapes[i]), out_shapes[0]).ravel() for i in linked)
        return [union(_select(operands[i], at) for i, at in zip(linked, places, strict=True))]
    if name in _MOVES and all(map(is_known, operands[len(operands[_MOVES[name]]) :])):
        return _move(equation, operands, len(operands[_MOVES[name]]), width)
    if name == "dot_general":
        return [union(_product(equation, operands, side) for side in linked)]
    if name.startswith("scatter") and is_known(operands[1]):
        return [_scatter(equation, operands, width)]
    if (
        name == "conv_general_dilated"
        and linked == [0]
        and equation.params["batch_group_count"] == 1
    ):
        return [_convolution(equation, operands[0])]
    inner, outer = _separate_axes(equation)
    groups = [(merged(operands[i], shapes[i], inner[i]), outer if inner[i] else ()) for i in linked]
    return [
        union(_select(each, _groups(shape, axes)) for each, axes in groups) for shape in out_shapes
    ]


def merged(value: Any, shape: tuple[int, ...], kept: Sequence[int]) -> Any:
    """The links of all the entries that agree along the `kept` axes, together."""
    if not is_linked(value):
        return None
    size = math.prod(shape[axis] for axis in kept)
    return _route(_groups(shape, kept), np.arange(math.prod(shape)), size, value)


def spread(value: Any, shape: tuple[int, ...], axes: Sequence[int]) -> Any:
    """Links that vary along these axes of a shape, repeated along the others."""
    return _select(value, _groups(shape, axes)) if is_linked(value) else None


def tiled(value: Any, count: int) -> Any:
    return _select(value, np.tile(np.arange(value.shape[0]), count)) if is_linked(value) else None


def row(value: Any, index: int, count: int) -> Any:
    """One of the `count` slices along a value's first axis."""
    if not is_linked(value):
        return None if value is None else lax.index_in_dim(value, index, keepdims=False)
    size = value.shape[0] // count
    return value[index * size : (index + 1) * size]


def stacked(values: Sequence[Any], shape: tuple[int, ...], width: int) -> Any:
    if any(map(is_linked, values)):
        return sparse.vstack([as_links(each, shape, width) for each in values], format="csr")
    return jnp.stack(values) if all(map(is_known, values)) else None


def chosen(which: Any, cases: Sequence[Any], shape: tuple[int, ...], width: int) -> Links:
    size = math.prod(shape)
    places = size * np.broadcast_to(which, shape).ravel().astype(int) + np.arange(size)
    return _select(stacked(cases, shape, width), places)


def union(values: Iterable[Any]) -> Any:
    parts = list(filter(is_linked, values))
    return sum(parts[1:], start=parts[0]) if parts else None


def as_links(value: Any, shape: tuple[int, ...], width: int) -> Links:
    return value if is_linked(value) else Links((math.prod(shape), width), dtype=bool)


def _separate_axes(equation: JaxprEqn) -> tuple[list[Sequence[int]], Sequence[int]]:
    """The axes along which an operation mixes nothing: each operand's, and the results'."""
    name, params = equation.primitive.name, equation.params
    count, rank = len(equation.invars), len(shape_of(equation.invars[0]) if equation.invars else ())
    if name in _REDUCTIONS:
        kept = [axis for axis in range(rank) if axis not in params["axes"]]
        return [kept], range(len(kept))
    if name == "gather":  # at unknown indices
        numbers, out_rank = params["dimension_numbers"], len(shape_of(equation.outvars[0]))
        batch = [axis for axis in range(out_rank) if axis not in numbers.offset_dims]
        outer = [batch[axis] for axis in numbers.start_indices_batching_dims]
        return [numbers.operand_batching_dims, ()], outer
    if name == "vprim" and "__batch_axes" in params:  # how equinox batches lineax's solve
        return [() if axis is None else (axis,) for axis in params["__batch_axes"]], (0,)
    axes: Sequence[int] = ()
    if name == "cumsum":
        axes = [axis for axis in range(rank) if axis != params["axis"]]
    elif name == "fft":
        axes = range(rank - len(params["fft_lengths"]))
    elif name in ("triangular_solve", "tridiagonal_solve"):
        axes = range(len(shape_of(equation.outvars[0])) - 2)
    return [axes] * count, axes


def _groups(shape: tuple[int, ...], axes: Sequence[int]) -> np.ndarray:
    """Each entry's number, counting along these axes alone."""
    places, group = np.indices(shape, sparse=True), np.zeros(shape, int)
    for axis in axes:
        group = group * shape[axis] + places[axis]
    return group.ravel()


def _convolution(equation: JaxprEqn, signal: Links) -> Links:
    """Cut the entries' numbers into the windows that the outputs see."""
    (shape, kernel), params = map(shape_of, equation.invars), equation.params
    out_shape, (_, kernel_axes, out_axes) = (
        shape_of(equation.outvars[0]),
        params["dimension_numbers"],
    )
    window = [kernel[axis] for axis in kernel_axes[2:]]
    _require_room(math.prod(shape) * math.prod(window))
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
    numbers = _float_numbered(shape)
    options = {name: params[name] for name in names}
    patches = lax.conv_general_dilated_patches(
        numbers, window, precision=lax.Precision.HIGHEST, **options
    )
    places = [axis for axis in range(len(out_shape)) if axis != out_axes[1]]
    sources, size = (
        np.ravel(patches).round().astype(int) - 1,
        math.prod(out_shape[a] for a in places),
    )
    seen = _route(_groups(patches.shape, places)[sources >= 0], sources[sources >= 0], size, signal)
    return _select(seen, _groups(out_shape, places))


def _move(equation: JaxprEqn, operands: list[Any], num_moved: int, width: int) -> list[Links]:
    """Run the operation on the entries' numbers, to see where each one goes."""
    sources, numbers = [Links((1, width), dtype=bool)], []
    for operand, atom in zip(operands[:num_moved], equation.invars, strict=False):
        offset = sum(source.shape[0] for source in sources)
        numbers.append(_numbered(shape_of(atom)) + np.int32(offset))
        sources.append(as_links(operand, shape_of(atom), width))
    if "fill_value" in equation.params:
        equation = equation.replace(params={**equation.params, "fill_value": 0})
    stacked = sparse.vstack(sources, format="csr")
    moved = evaluate(equation, [*numbers, *operands[num_moved:]])
    return [_select(stacked, np.ravel(result)) for result in moved]


def _product(equation: JaxprEqn, operands: list[Any], side: int) -> Links:
    """The links through one side of a product, except where the other side is a constant zero."""
    contracted, batch = equation.params["dimension_numbers"]

    def as_batch_free_contracted(array: np.ndarray, side: int) -> np.ndarray:
        groups = [batch[side], contracted[side]]
        groups.insert(1, [a for a in range(array.ndim) if a not in (*groups[0], *groups[1])])
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(sizes)

    own_shape, other_shape = shape_of(equation.invars[side]), shape_of(equation.invars[1 - side])
    other = operands[1 - side]
    is_live = np.asarray(other) != 0 if is_known(other) else np.ones(other_shape, bool)
    own = as_batch_free_contracted(_numbered(own_shape), side)
    _require_room(np.count_nonzero(is_live) * own.shape[1])
    is_live = as_batch_free_contracted(is_live, 1 - side)
    in_batch, free, summed = np.nonzero(is_live)
    sizes = [own.shape[1], is_live.shape[1]]
    targets = _numbered([len(own), *(sizes[::-1] if side else sizes)])
    reached = targets[in_batch, free, :] if side else targets[in_batch, :, free]
    return _route(reached.ravel(), own[in_batch, :, summed].ravel(), targets.size, operands[side])


def _scatter(equation: JaxprEqn, operands: list[Any], width: int) -> Links:
    shape, _, update_shape = (shape_of(atom) for atom in equation.invars)
    options = {key: equation.params[key] for key in ("dimension_numbers", "mode")}

    def scatter(updates: Array) -> Array:
        return lax.scatter_add(jnp.zeros(shape, "float32"), operands[1], updates, **options)

    _, gather = jax.vjp(scatter, np.zeros(update_shape, "float32"))
    targets = np.ravel(gather(_float_numbered(shape))[0]).astype(int) - 1
    (landed,) = np.nonzero(targets >= 0)
    updates = _route(
        targets[landed], landed, math.prod(shape), as_links(operands[2], update_shape, width)
    )
    return updates + as_links(operands[0], shape, width)


def _route(targets: np.ndarray, sources: np.ndarray, size: int, links: Links) -> Links:
    _require_room(np.diff(links.indptr)[sources].sum())
    routes = (np.ones(len(targets), bool), (targets, sources))
    return Links(routes, shape=(size, links.shape[0])) @ links


def _select(links: Links, rows: np.ndarray) -> Links:
    _require_room(np.diff(links.indptr)[rows].sum())
    return links[rows]


def _numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _float_numbered(shape: Sequence[int]) -> np.ndarray:
    """From one, for operations that take no integers."""
    if math.prod(shape) >= 2**24:  # past this float32 cannot number the entries
        raise TooFull
    return _numbered(shape).astype("float32") + 1


def _require_room(num_links: int) -> None:
    if num_links > _MAX_LINKS:
        raise TooFull
