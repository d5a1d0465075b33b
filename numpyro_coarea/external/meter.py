"""What all solvers outside JAX have in common: their calls are counted, and shown in set-up."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.external.calls import Calls


class Meter:
    """A solver, as far as planning a run needs to know it."""

    is_costly = True  # whether every call counts, so that a run should be planned to spare it
    takes_batches = False  # whether it gains by being asked for many points at once

    def __init__(self, calls: Calls) -> None:
        self.calls, self._lock = calls, threading.Lock()
        self._bars: list[Any] = []

    @property
    def num_adjoints(self) -> int:
        """A tangent counts as one."""
        return self.calls.vjp + self.calls.jvp

    def count(self, **numbers: int) -> None:
        with self._lock:
            sums = {kind: getattr(self.calls, kind) + more for kind, more in numbers.items()}
            self.calls = replace(self.calls, **sums)
        for bar in self._bars:
            bar.update(sum(numbers.values()))

    def end_set_up(self) -> None:
        self._bars.pop()

    def __repr__(self) -> str:
        return self.calls.name


@contextmanager
def setting_up(solvers: Sequence[Meter]) -> Iterator[None]:
    """Show the calls as they are spent, and count no failure as a rejection."""
    with set_up_bar("solver calls") if solvers else nullcontext() as bar:
        for solver in solvers:
            solver._bars.append(bar)
        try:
            yield
        finally:
            for solver in solvers:
                solver.end_set_up()


def spent_by(solvers: Sequence[Meter]) -> np.ndarray:
    """Their solves and adjoints."""
    return np.sum([(0, 0), *((each.calls.forward, each.num_adjoints) for each in solvers)], axis=0)
