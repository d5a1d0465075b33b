"""The user's functions behind one door, which remembers, counts and checks what passes."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.external.memory import Memory, is_sparse, key_of
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.external.workers import Arguments, Failed, Workers

_NUDGE, _UNCHANGED = 1e-12, 1e-6  # relative
_FAILED = np.array(np.nan)  # an answer of any shape
_log = logging.getLogger("numpyro_coarea")


class Solver(Meter):
    """`functions` has "forward", and any of "jacobian", "vjp" and "jvp"."""

    takes_batches = True

    def __init__(
        self,
        functions: dict[str, Callable],
        output_shape: tuple[int, ...],
        workers: Workers,
        difference_step: float,
    ) -> None:
        self.functions, self.output_shape, self.workers = functions, output_shape, workers
        self.difference_step = difference_step
        super().__init__(Calls(workers.name, is_differenced=len(functions) == 1))
        self._memory = Memory()

    @property
    def output_size(self) -> int:
        return math.prod(self.output_shape)

    @property
    def num_adjoints(self) -> int:
        """A Jacobian counts as one for each output."""
        return super().num_adjoints + self.output_size * self.calls.jacobian

    def ask(self, kind: str, calls: Sequence[Arguments]) -> np.ndarray:
        """The answers, stacked and flat. A call that holds NaN is not made, and gives NaN."""
        answers = np.empty((len(calls), math.prod(self._shape(kind, calls[0][0]))))
        for row, answer in zip(answers, self._answers(kind, calls), strict=True):
            row[:] = answer
        return answers

    def jacobians(self, points: np.ndarray) -> list[Any]:
        """Each is dense or sparse, as the solver gave it, or else None where that failed."""
        answers = self._answers("jacobian", [(x,) for x in points])
        return [each if each.ndim else None for each in answers]

    def forget(self) -> None:
        with self._lock:
            self._memory.clear()

    def end_set_up(self) -> None:
        super().end_set_up()
        with self._lock:  # the next set-up asks the same, perhaps of an edited solver
            self._memory.age()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**state, "workers": replace(self.workers, executor=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        super().__init__(self.calls)
        self._memory = Memory()

    def _answers(self, kind: str, calls: Sequence[Arguments]) -> list[Any]:
        live = [i for i, call in enumerate(calls) if all(np.isfinite(a).all() for a in call)]
        keys = {i: key_of(kind, calls[i]) for i in live}
        if kind == "forward":
            self._forget_if_changed({key: calls[i][0] for i, key in keys.items()})
        with self._lock:
            self._memory.num_requests += 1
            known = {key: self._memory.recall(key) for key in keys.values()}
        new = {key: calls[i] for i, key in keys.items() if known[key] is None}
        known.update(zip(new, fresh := self._run(kind, list(new.values())), strict=True))
        with self._lock:
            for key, answer in zip(new, fresh, strict=True):
                self._memory.keep(key, answer)
        return [known[keys[i]] if i in keys else _FAILED for i in range(len(calls))]

    def _run(self, kind: str, calls: list[Arguments]) -> list[np.ndarray]:
        results = self.workers.run(self.functions[kind], calls, lambda n: self.count(**{kind: n}))
        return [
            self._checked(kind, call[0], each) for call, each in zip(calls, results, strict=True)
        ]

    def _shape(self, kind: str, x: np.ndarray) -> tuple[int, ...]:
        shapes = {"jacobian": self.output_shape + x.shape, "vjp": x.shape}
        return shapes.get(kind, self.output_shape)

    def _checked(self, kind: str, x: np.ndarray, result: Any) -> Any:
        shape, matrix = self._shape(kind, x), (self.output_size, x.size)
        if not isinstance(result, Failed):
            allowed = [shape, matrix] if kind == "jacobian" else [shape]
            is_real = result.dtype.kind in "fiu"
            # A bare NaN is how many solvers say that they have failed.
            is_nan = is_real and not result.ndim and np.isnan(result)
            if not is_real or not (is_nan or _long_axes(result.shape) in map(_long_axes, allowed)):
                found = f"shape {result.shape}" if is_real else f"values of type {result.dtype}"
                raise ConstraintError(
                    f"The solver '{self}': `{kind}` returned {found}, but must return real numbers "
                    f"of shape {shape}, for an input of shape {x.shape} and an `output_shape` of "
                    f"{self.output_shape}."
                )
            if kind != "jacobian" and is_sparse(result):
                result = result.toarray()
            if np.isfinite(result.data if is_sparse(result) else result).all():
                return result.astype(float).reshape(matrix if kind == "jacobian" else -1)
            result = Failed("it returned NaN or infinity")
        self._count_failure(f"`{kind}`: {result.message}")
        return _FAILED

    def _count_failure(self, message: str) -> None:
        with self._lock:
            before, is_rejection = self.calls, not self._bars
            is_first = not (before.rejections if is_rejection else before.failures)
            self.calls = replace(
                before,
                failures=before.failures + 1,
                rejections=before.rejections + is_rejection,
                first_failure=message if is_first else before.first_failure,
            )
        if not before.failures:  # a warning could be made an error, inside compiled code
            _log.warning("The solver '%s' failed, and gives NaN there. %s", self, message)

    def _forget_if_changed(self, points: dict[bytes, np.ndarray]) -> None:
        """An old answer may be from an earlier run, since which the solver has been edited."""
        with self._lock:
            key = next(filter(self._memory.is_old, points), None)
            old = None if key is None else self._memory.recall(key)
        if key is None or old is None:
            return
        nudge = _NUDGE * np.random.default_rng(self._memory.num_requests).uniform(1, 2)
        (new,) = self._run("forward", [(points[key] * (1 + nudge),)])
        allowance = _UNCHANGED * np.abs(np.nan_to_num(old)).max()
        if not np.allclose(new, old, rtol=0, atol=allowance, equal_nan=True):
            self.forget()


def _long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
