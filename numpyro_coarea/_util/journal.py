"""The results of set-up's costly steps, which a checkpoint keeps so that none is paid for twice.

Set-up has fixed keys, so after an interruption it asks the same questions in the same order.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea._util.trees import is_key


@dataclass(frozen=True)
class Journal:
    entries: dict[str, Any]
    on_entry: Callable[[str, bool], None]  # told the key, and whether a solver is outside JAX


_OPEN: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextmanager
def keeping(journal: Journal) -> Iterator[None]:
    token = _OPEN.set(journal)
    try:
        yield
    finally:
        _OPEN.reset(token)


def recalled(step: str, surface: Any, inputs: Any, compute: Callable[[], Any]) -> Any:
    """`compute()`, unless the open journal has it. A named tuple may come back as a plain one.

    Every array of the surface and the `inputs` is part of the question.
    """
    if (journal := _OPEN.get()) is None or is_traced(inputs := (surface, inputs)):
        return compute()
    digest = hashlib.blake2b(digest_size=12)
    for leaf in jax.tree.leaves(inputs):
        digest.update(np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes())
    if (key := f"{step}_{digest.hexdigest()}") in journal.entries:
        return journal.entries[key]
    found = compute()
    journal.entries[key] = tuple(found) if isinstance(found, tuple) else found
    journal.on_entry(key, surface.is_costly)
    return found
