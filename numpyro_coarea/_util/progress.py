"""What is shown of work that is done before the chains begin, or after they end."""

import io
import sys
import textwrap
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from tqdm import tqdm as plain_tqdm
from tqdm.auto import tqdm

DELAY = 3  # seconds of work before anything is shown
_IS_SHOWN = ContextVar("progress_bar", default=True)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def obeying_progress_bar(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Silent if the call, its first argument or that one's kernel has `progress_bar=False`."""

    @wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        first = args[0] if args else kwargs.get("mcmc")
        owners = first, getattr(first, "sampler", None)
        wishes = [getattr(each, "progress_bar", True) for each in owners]
        token = _IS_SHOWN.set(all([_IS_SHOWN.get(), kwargs.get("progress_bar", True), *wishes]))
        try:
            return fn(*args, **kwargs)
        finally:
            _IS_SHOWN.reset(token)

    return wrapper


def set_up_bar(label: str, total: int | None = None) -> tqdm:
    """It appears only if the work is long, and leaves no line behind."""
    if not _IS_SHOWN.get():
        return tqdm(disable=True)
    # The first step compiles, so an estimate of the time left would be far too long.
    form = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]" if total else None
    return tqdm(total=total, desc=label, delay=DELAY, leave=False, bar_format=form)


def announce(text: str, seconds: float) -> None:
    """A lasting line about work that took so long, if a bar would have been shown for it."""
    with plain_tqdm(file=io.StringIO()) as bar:  # in a notebook, the other would show a widget
        if _IS_SHOWN.get() and seconds >= DELAY and not bar.disable:
            tqdm.write(textwrap.fill(text, 96), file=sys.stderr)
