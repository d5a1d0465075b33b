"""A checkpoint that holds no chain yet, but the costly steps of set-up that are done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_coarea._util.journal import Journal, keeping
from numpyro_coarea.infer.storage import codec
from numpyro_coarea.infer.storage.identity import Identity
from numpyro_coarea.model import traces


@contextmanager
def saving_set_up(
    path: Path, kind: str, model: Identity | None, stored: dict[str, Any], seconds: float
) -> Iterator[None]:
    """Every so many seconds, and on an error."""
    entries: dict[str, Any] = {}
    saved_at, num_saved, num_failures = time.monotonic(), 0, 0
    if model is None:
        yield
        return
    if stored:
        model.require(stored["identity"], path)
        entries, num_saved = stored["journal"], len(stored["journal"])

    @cache
    def identity() -> dict[str, Any]:
        trace = model.model.first_trace()
        z = traces.unconstrained(trace)
        return model.describe({name: np.asarray(trace[name]["value"])[None, None] for name in z}, z)

    def save() -> None:
        nonlocal saved_at, num_saved
        if len(entries) > num_saved:
            codec.write(path, kind, {}, {"journal": entries, "identity": identity()})
        saved_at, num_saved = time.monotonic(), len(entries)

    def on_entry(key: str, is_costly: bool) -> None:
        nonlocal num_failures
        if is_costly:  # now, since a solver that has been lost could not be asked
            identity()
        # A solver that fails may be down, and what it then seems to say must not outlast that.
        before, num_failures = num_failures, sum(each.calls.failures for each in model.solvers)
        if num_failures > before:
            del entries[key]
        if time.monotonic() - saved_at >= seconds:
            save()

    try:
        with keeping(Journal(entries, on_entry)):
            yield
    except BaseException:
        if identity.cache_info().currsize:
            save()
        raise
