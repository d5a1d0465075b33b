"""A function of many rows, in batches of one size: it compiles once, and memory stays bounded."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from numpyro_coarea._util.precision import full_precision

BATCH = 256  # a batch waits for its slowest row, and a short one is filled up
_LONG = 2**15


def if_long(label: str, rows: Any) -> str | None:
    """A query of ordinary size shows no bar, though its first call compiles."""
    return label if len(rows) > _LONG else None


@full_precision
def in_batches(fn: Callable, rows: Any, size: int, progress: str | None = None) -> Any:
    """`fn` of a pytree of rows. `progress` labels a bar, which appears only if the work is long."""
    count = len(jax.tree.leaves(rows)[0])
    results = []
    with tqdm(total=count, desc=progress, disable=progress is None, delay=2) as bar:
        for start in range(0, count, size):
            # The last batch is filled up with its last row.
            index = np.minimum(np.arange(start, start + size), count - 1)
            results.append(jax.device_get(fn(jax.tree.map(lambda a, i=index: a[i], rows))))
            bar.update(min(size, count - start))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
