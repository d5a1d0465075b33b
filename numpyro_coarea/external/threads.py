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

# With their inboxes. The latest is last, so that calls in turn share one thread.
_idle: list[tuple[threading.Thread, SimpleQueue]] = []
_interrupted: list[futures.Future] = []  # the turn that nobody waits for any longer
_turn, _own = threading.RLock(), threading.local()


def in_turn(fn: Callable[[], Any]) -> Any:
    """XLA has threads of its own, and any two solvers of a process may share work arrays."""
    if hasattr(_own, "is_lasting"):  # a solver that calls another has its turn already
        return fn()
    with _turn:
        futures.wait(_interrupted)  # or this call would overlap that one
        _interrupted.clear()
        # Even from the main thread, or each change between the two would leak a factor.
        future = begin(fn)
        try:
            return future.result()
        finally:
            if not future.done():
                _interrupted.append(future)


def stop_if_interrupted() -> None:
    """Between the calls of a turn, since Ctrl-C reaches only the thread that waits for them."""
    if not all(future.done() for future in _interrupted):
        raise KeyboardInterrupt


def begin(fn: Callable[[], Any]) -> futures.Future:
    try:
        _, inbox = _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, args=(inbox := SimpleQueue(),), daemon=True).start()
    future: futures.Future = futures.Future()
    inbox.put((fn, future))
    return future


def _serve(inbox: SimpleQueue) -> None:
    _own.is_lasting = True
    for fn, future in iter(inbox.get, None):
        try:
            finish, outcome = future.set_result, fn()
        except BaseException as error:
            finish, outcome = future.set_exception, error
        _idle.append((threading.current_thread(), inbox))
        finish(outcome)


def _forget_parent() -> None:
    global _turn
    _turn = threading.RLock()
    _idle.clear()
    _interrupted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


@atexit.register
def _end_idle_threads() -> None:
    """If the interpreter has to clear their state instead, SciPy makes its exit fail."""
    while _idle:
        thread, inbox = _idle.pop()
        inbox.put(None)
        thread.join()
