"""Calls on Python threads that last, and that do not keep Python alive.

A solver may keep things between calls that belong to its thread, as SciPy's sparse factors do. They
leak if that thread has gone, and XLA's own threads lose their Python state after each callback.
"""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

Late = list[futures.Future]

# With their inboxes. The latest is last, so that calls in turn share one thread.
_idle: list[tuple[threading.Thread, SimpleQueue]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def on_lasting_thread(fn: Callable[[], Any]) -> Any:
    return fn() if threading.current_thread() is threading.main_thread() else _handed_over(fn, None)


def within(timeout: float | None, fn: Callable[[], Any], late: Late | None = None) -> Any:
    """A call that never returns is left behind, with its thread.

    It joins `late`, and no call begins while one of those runs: they may share work arrays.
    """
    if timeout is None:
        return fn()
    if late and futures.wait(late, timeout).not_done:
        raise TimeoutError(f"a call took more than {timeout:g} seconds, and is still running")
    return _handed_over(fn, timeout, late)


def _handed_over(fn: Callable[[], Any], timeout: float | None, late: Late | None = None) -> Any:
    try:
        thread, inbox = _idle.pop()
    except IndexError:
        thread = threading.Thread(target=_serve, args=(inbox := SimpleQueue(),), daemon=True)
        thread.start()
    future: futures.Future = futures.Future()
    inbox.put((fn, future))
    if not futures.wait([future], timeout).done:
        if late is not None:
            late[:] = [future]
        raise TimeoutError(f"a call took more than {timeout:g} seconds")
    _idle.append((thread, inbox))
    return future.result()


def _serve(inbox: SimpleQueue) -> None:
    for fn, future in iter(inbox.get, None):
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _end_idle_threads() -> None:
    """If the interpreter has to clear their state instead, SciPy makes its exit fail."""
    while _idle:
        thread, inbox = _idle.pop()
        inbox.put(None)
        thread.join()
