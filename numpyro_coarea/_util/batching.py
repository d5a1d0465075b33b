"""A function of many rows: one after another, in batches of one size, or over the devices."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
from tqdm.auto import tqdm

from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.trees import num_rows

BATCH = 256  # a batch waits for its slowest row, and a short one is filled up
_LONG = 2**15


def map_rows(fn: Callable, rows: Any, size: int = BATCH, progress: str | None = None) -> Any:
    """`jax.vmap(fn)(rows)` in NumPy, with one compilation and in bounded memory."""
    return in_batches(jax.jit(jax.vmap(fn)), rows, min(size, num_rows(rows)), progress)


@full_precision
def in_batches(fn: Callable, rows: Any, size: int = BATCH, progress: str | None = None) -> Any:
    """`fn` takes a batch. `progress` labels a bar, which appears only if the work is long."""
    count, results = num_rows(rows), []
    with tqdm(total=count, desc=progress, disable=progress is None, delay=2) as bar:
        for start in range(0, count, size):
            # The last batch is filled up with its last row.
            index = np.minimum(np.arange(start, start + size), count - 1)
            results.append(jax.device_get(fn(jax.tree.map(itemgetter(index), rows))))
            bar.update(min(size, count - start))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def if_long(label: str, rows: Any) -> str | None:
    """A query of ordinary size shows no bar, though its first call compiles."""
    return label if len(rows) > _LONG else None


def over_devices(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`fn(shared, row)` for every row, compiled, with the results in NumPy."""

    def on_one(shared: Any, rows: Any) -> Any:
        size = largest_divisor(num_rows(rows), BATCH)
        batches = jax.tree.map(lambda a: a.reshape(len(a) // size, size, *a.shape[1:]), rows)
        # `lax.map` can batch by itself, but not when a result is empty, as a hard site's noise is.
        results = lax.map(jax.vmap(partial(fn, shared)), batches)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), results)

    @jax.jit
    @full_precision
    def on_all(shared: Any, rows: Any) -> Any:
        count = largest_divisor(num_rows(rows), jax.local_device_count())
        if count == 1:
            return on_one(shared, rows)
        mesh, split = Mesh(jax.local_devices()[:count], "devices"), PartitionSpec("devices")
        specs = {"in_specs": (PartitionSpec(), split), "out_specs": split, "check_vma": False}
        return jax.shard_map(on_one, mesh=mesh, **specs)(shared, rows)  # type: ignore[call-overload]

    return lambda shared, rows: jax.device_get(on_all(shared, rows))


def fast_key(key: Array) -> Array:
    """A Philox key from any key, for large batches: on a CPU the default generator is slow."""
    words = jax.random.key_data(key)
    words = words[:2] ^ words[2:].sum(dtype=words.dtype)
    try:
        return jax.random.wrap_key_data(words, impl="philox4x32")
    except ValueError:  # an older JAX has none, so its draws are others of the same law
        return jax.random.wrap_key_data(words, impl="threefry2x32")


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)
