"""Arrays that a loop carries only to record its path in, as `fori_loop` must.

Such a carry is as long as the series, but a step touches a few entries. Running the loop once on
the entries' numbers shows where each read comes from, and then no step needs the array itself.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var

from numpyro_coarea._util.jaxprs import shape_of

_READS = ("dynamic_slice", "gather", "slice")
_UPDATES = {"dynamic_update_slice": 1, "scatter": 2}  # the operand that holds the new entries
_MIN_ROOM = 8  # times what a step writes


class Buffer(NamedTuple):
    """Its entries are numbered from one: the first contents, then each write's, step by step."""

    carry: int
    size: int
    reads: list[JaxprEqn]
    writes: list[JaxprEqn]
    length: int  # of the loop

    def first_numbers(self, contents: Array) -> Array:
        return jnp.arange(1, self.size + 1, dtype=contents.dtype).reshape(contents.shape)

    def numbered(self, write: JaxprEqn, operands: list[Any], step: Array) -> list[Any]:
        """The operands of a write, with numbers in place of the new entries."""
        earlier = sum(map(_written_size, self.writes[: self.writes.index(write)]))
        size, at = _written_size(write), _UPDATES[write.primitive.name]
        numbers = 1 + self.size + earlier * self.length + step * size + jnp.arange(size)
        new = numbers.astype(operands[0].dtype).reshape(jnp.shape(operands[at]))
        return [*operands[:at], new, *operands[at + 1 :]]

    def look_up(self, numbers: Array, contents: Array, written: Sequence[Array]) -> Array:
        """The entries with these numbers. A read out of bounds has the number NaN, and gives it."""
        parts = [jnp.full(1, jnp.nan, contents.dtype), contents, *written]
        return jnp.concatenate(list(map(jnp.ravel, parts)))[jnp.nan_to_num(numbers).astype(int)]


def written(write: JaxprEqn, operands: Sequence[Any]) -> Any:
    return operands[_UPDATES[write.primitive.name]]


def as_buffer(
    body: Any, carry: int, first: Var, length: int, moving: Collection[Var]
) -> Buffer | None:
    """None unless the carry is only read and written, at places that no latent decides."""
    versions, reads, writes = {first}, [], []
    for equation in body.eqns:
        operands = [atom if isinstance(atom, Var) else None for atom in equation.invars]
        if versions.isdisjoint(operands):
            continue
        name = equation.primitive.name
        places = [atom for i, atom in enumerate(operands) if i not in (0, _UPDATES.get(name))]
        if not versions.isdisjoint(operands[1:]) or any(atom in moving for atom in places):
            return None
        if name in _UPDATES:
            writes.append(equation)
            versions.add(equation.outvars[0])
        elif name in _READS and _fills_with_nan(equation):
            reads.append(equation)
        else:
            return None
    leaving = [
        i for i, atom in enumerate(body.outvars) if isinstance(atom, Var) and atom in versions
    ]
    size, per_step = math.prod(shape_of(first)), sum(map(_written_size, writes))
    can_number = size + length * per_step < 2 ** jnp.finfo(first.aval.dtype).nmant  # type: ignore[attr-defined]
    if leaving != [carry] or not writes or size < _MIN_ROOM * per_step or not can_number:
        return None
    return Buffer(carry, size, reads, writes, length)


def _written_size(write: JaxprEqn) -> int:
    return math.prod(shape_of(written(write, write.invars)))


def _fills_with_nan(read: JaxprEqn) -> bool:
    """Any other filling would be taken for an entry's number."""
    filling = read.params.get("fill_value")
    return filling is None or bool(np.isnan(filling))
