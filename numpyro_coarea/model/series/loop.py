"""One `scan`, as pieces that run side by side.

Each piece begins at a state of its own, and a join is where it ends minus where the next begins.
Once all joins are zero the pieces are the loop. A join's derivative in its own state is −1, and it
depends on no later one, so conditioning on the joins leaves the law of all else unchanged.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from numpyro_coarea._util import jaxprs
from numpyro_coarea._util.jaxprs import shape_of
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.model.series.buffers import Buffer, as_buffer, written

_MAX_HISTORY = 20_000_000  # numbers
_MANY_SERIES, _MAX_COPIED = 16, 8  # numbers in a state; constants for each of them

Carries = dict[int, Any]


class States(NamedTuple):
    starts: Carries  # of every piece but the first
    copies: dict[int, Array]  # of constants, for the same pieces
    writes: list[list[Array]]  # by buffer; none for one that is never read


class _Inputs(NamedTuple):
    """Of each step, along the first axis."""

    carries: Carries  # those that are known without the steps before
    series: list[Array]
    reads: list[list[Array]]


class Loop:
    """`is_moving` marks the operands that depend on a latent.

    Only the `recurrent` carries need states. A `fixed` one depends on no latent, as a counter
    does, and a `lagged` one only on the inputs of a few steps before.

    Many series that run side by side may each have parameters of their own. As constants, each
    would be a dense column, so they are `copied` from piece to piece.
    """

    def __init__(self, scan: JaxprEqn, is_moving: Sequence[bool]) -> None:
        self.length, self._is_reversed = scan.params["length"], scan.params["reverse"]
        self._body, self._carry = jaxprs.inlined(scan.params["jaxpr"]), jaxprs.carried(scan)
        body = self._body.jaxpr
        self._is_moving = jaxprs.fixed_point_marks(body, is_moving, self._carry)
        self._atoms, moves = body.invars[self._carry], self._is_moving[self._carry]
        self._fixed = [j for j, is_moving in enumerate(moves) if not is_moving]
        moving = jaxprs.dependent_atoms(body, self._is_moving)
        found = (
            as_buffer(body, j, atom, self.length, moving)
            for j, atom in enumerate(self._atoms)
            if moves[j] and _is_float(atom)
        )
        self._buffers: list[Buffer] = [each for each in found if each is not None]
        self._lagged: list[int] = []
        self._recurrent = sorted(
            set(range(len(moves))) - set(self._fixed) - {each.carry for each in self._buffers}
        )
        while free := self._free_of(self._recurrent):
            self._lagged += free
            self._recurrent = [j for j in self._recurrent if j not in free]
        carried = self._size(self._recurrent)
        self._copied = {
            i: size
            for i, atom in enumerate(body.invars[: self._carry.start])
            if self._is_moving[i] and _is_float(atom) and carried >= _MANY_SERIES
            if _MANY_SERIES <= (size := math.prod(shape_of(atom))) <= _MAX_COPIED * carried
            if size < self.length or self.length not in shape_of(atom)  # or else it holds shocks
        }
        self.width = carried + sum(self._copied.values())

    @property
    def is_map(self) -> bool:
        return len(self._fixed) == len(self._atoms)

    def can_be_cut(self, operands: list[Any]) -> bool:
        """A state must be a real number: no integer regime, and no minimum that begins at ∞."""
        history = self.length * self._size(self._fixed + self._lagged + self._recurrent)
        if history > _MAX_HISTORY or not all(_is_float(self._atoms[j]) for j in self._recurrent):
            return False
        first = (operands[self._carry][j] for j in self._recurrent)
        return all(is_traced(each) or np.isfinite(each).all() for each in first)

    def states(self, stride: int, operands: list[Any]) -> States:
        """Where the whole loop passes, with `stride` steps to a piece."""
        consts, first, series = self._parts(operands)

        def step(carries: Carries, series: list[Array]) -> tuple[Carries, Any]:
            after, _, writes = self._step(consts, carries, _Inputs({}, series, []))
            return after, (_only(carries, self._recurrent), writes)

        _, (before, writes) = lax.scan(step, first, series, self.length)
        starts = jax.tree.map(lambda history: history[stride::stride], before)
        count = math.ceil(self.length / stride) - 1
        copies = {i: jnp.broadcast_to(consts[i], (count, *consts[i].shape)) for i in self._copied}
        return States(starts, copies, self._if_read(writes))

    def pieces(self, stride: int, operands: list[Any], states: States) -> tuple[list[Any], States]:
        """The scan's results, and the joins."""
        consts, first, series = self._parts(operands)
        last, history, numbers = self._run_fixed(operands)
        reads = [
            [buffer.look_up(each, first[buffer.carry], writes) for each in places]
            for buffer, places, writes in zip(self._buffers, numbers, states.writes, strict=True)
        ]
        for j in self._lagged:
            each_step = jax.vmap(partial(self._step, consts, {}), axis_size=self.length)
            after = each_step(_Inputs(history, series, reads))[0][j]
            history[j], last[j] = _after(first[j], after[:-1]), after[-1]

        def step(consts: list[Any], carries: Carries, inputs: _Inputs) -> tuple[Carries, Any]:
            after, results, writes = self._step(consts, carries, inputs)
            return _only(after, self._recurrent), (_only(after, self._recurrent), results, writes)

        def piece(start: Carries, copies: dict, inputs: _Inputs) -> tuple[Carries, Any]:
            own = [copies.get(i, const) for i, const in enumerate(consts)]
            if stride > 1:
                return lax.scan(partial(step, own), start, inputs, stride)
            end, results = step(own, start, jax.tree.map(lambda leaf: leaf[0], inputs))
            return end, jax.tree.map(lambda leaf: leaf[None], results)

        count = math.ceil(self.length / stride)
        inputs = jax.tree.map(partial(_grouped, count, stride), _Inputs(history, series, reads))
        starts = {j: _after(first[j], states.starts[j]) for j in self._recurrent}
        copies = {i: _after(consts[i], states.copies[i]) for i in self._copied}
        ends, by_piece = jax.vmap(piece, axis_size=count)(starts, copies, inputs)
        after, results, writes = jax.tree.map(
            lambda a: lax.collapse(a, 0, 2)[: self.length], by_piece
        )
        last |= {j: after[j][-1] for j in self._recurrent}
        for buffer, new in zip(self._buffers, writes, strict=True):
            last[buffer.carry] = buffer.look_up(last[buffer.carry], first[buffer.carry], new)
        ends, copies = jax.tree.map(lambda a: a[:-1], (ends, copies))
        reached = States(ends, copies, self._if_read(writes))
        results = [*(last[j] for j in sorted(last)), *map(self._in_order, results)]
        return results, jax.tree.map(jnp.subtract, reached, states)

    def _step(
        self, consts: list[Any], carries: Carries, inputs: _Inputs
    ) -> tuple[Carries, Any, Any]:
        """The next carries, the results and the writes. A carry that is left out is not needed."""
        reads: dict[JaxprEqn, Array] = {}
        writes = {}
        for buffer, values in zip(self._buffers, inputs.reads, strict=False):
            reads |= dict(zip(buffer.reads, values, strict=True))

        def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            if any(equation in buffer.writes for buffer in self._buffers):
                writes[equation] = jnp.asarray(written(equation, operands))
            return [reads[equation]] if equation in reads else jaxprs.evaluate(equation, operands)

        after, results = self._run(consts, carries | inputs.carries, inputs.series, apply)
        return after, results, [[writes[each] for each in b.writes] for b in self._buffers]

    def _run_fixed(self, operands: list[Any]) -> tuple[Carries, Carries, list[list[Array]]]:
        """What no latent affects: the last carries, their history, the numbers that are read."""
        blanked = zip(operands, self._is_moving, strict=True)
        consts, first, series = self._parts([jnp.zeros_like(a) if m else a for a, m in blanked])
        carries = _only(first, self._fixed)
        carries |= {each.carry: each.first_numbers(first[each.carry]) for each in self._buffers}

        def step(carries: Carries, inputs: tuple[Array, list[Array]]) -> tuple[Carries, Any]:
            seen = {}

            def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
                for buffer in self._buffers:
                    if equation in buffer.writes:
                        operands = buffer.numbered(equation, operands, inputs[0])
                seen[equation] = jaxprs.evaluate(equation, operands)
                return seen[equation]

            after, _ = self._run(consts, carries, inputs[1], apply)
            numbers = [[seen[each][0] for each in buffer.reads] for buffer in self._buffers]
            return _only(after, list(carries)), (_only(carries, self._fixed), numbers)

        last, (history, numbers) = lax.scan(step, carries, (jnp.arange(self.length), series))
        return last, history, numbers

    def _run(self, consts: list[Any], carries: Carries, series: list[Any], apply: Any) -> tuple:
        blanks = (partial(jnp.zeros, shape_of(atom), atom.aval.dtype) for atom in self._atoms)
        whole = [carries[j] if j in carries else blank() for j, blank in enumerate(blanks)]
        outputs = jaxprs.interpret(self._body, [*consts, *whole, *series], apply)
        outputs = list(map(jnp.asarray, outputs))
        return dict(enumerate(outputs[: len(whole)])), outputs[len(whole) :]

    def _free_of(self, carries: list[int]) -> list[int]:
        """Those of the carries whose next values depend on none of them."""
        marks = [i - self._carry.start in carries for i in range(len(self._is_moving))]
        depends = jaxprs.dependent_outputs(self._body, marks)
        return [j for j in carries if not depends[j]]

    def _parts(self, operands: list[Any]) -> tuple[list[Any], Carries, list[Any]]:
        series = list(map(self._in_order, operands[self._carry.stop :]))
        return operands[: self._carry.start], dict(enumerate(operands[self._carry])), series

    def _in_order(self, series: Array) -> Array:
        return series[::-1] if self._is_reversed else series

    def _if_read(self, writes: list[list[Array]]) -> list[list[Array]]:
        return [new if each.reads else [] for each, new in zip(self._buffers, writes, strict=True)]

    def _size(self, carries: list[int]) -> int:
        return sum(math.prod(shape_of(self._atoms[j])) for j in carries)


def _only(carries: Carries, wanted: list[int]) -> Carries:
    return {j: carries[j] for j in wanted}


def _after(first: Array, later: Array) -> Array:
    return jnp.concatenate([jnp.asarray(first)[None], later])


def _grouped(count: int, stride: int, series: Array) -> Array:
    """The last piece is filled up with the last step."""
    if (missing := count * stride - len(series)) > 0:
        series = jnp.concatenate([series, *[series[-1:]] * missing])
    return series.reshape(count, stride, *series.shape[1:])


def _is_float(atom: Any) -> bool:
    return atom.aval.dtype == jnp.result_type(float)
