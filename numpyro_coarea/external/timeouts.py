"""Calls with a time limit. Python cannot stop one that passes it, so that one runs on, *late*.

It may write to work arrays that any other solver of its process uses: one that was made anew from
the same function, say. So no call begins in that process until it has returned.
"""

import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

from numpyro_coarea.external.threads import begin

_WAIT = 0.1  # seconds, after which another worker may take the call

_late: dict[futures.Future, tuple[str, float]] = {}  # with the solver's name and its timeout
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_late.clear)


class StillRunning(Exception):
    """Its arguments are the late solver's name and timeout."""

    def __str__(self) -> str:
        return "a call of '{}' took more than {:g} seconds, and is still running".format(*self.args)


def within(timeout: float | None, name: str, fn: Callable[[], Any]) -> Any:
    for future, (other, limit) in _late.copy().items():
        if futures.wait([future], min(limit, _WAIT)).not_done:
            raise StillRunning(other, limit)
    if timeout is None:
        return fn()
    future = begin(fn)
    try:
        is_done = bool(futures.wait([future], timeout).done)
    finally:  # Ctrl-C leaves it running too
        if not future.done():
            _late[future] = name, timeout
            future.add_done_callback(_late.pop)
    if not is_done:
        raise TimeoutError(f"a call took more than {timeout:g} seconds")
    return future.result()
