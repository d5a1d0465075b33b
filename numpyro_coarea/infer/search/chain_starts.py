"""Where each chain of a run begins."""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.staging import staged
from numpyro_coarea._util.tracing import each, fetch
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.search.mode_search import ModeSearch
from numpyro_coarea.manifold.surface import AnyArray
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors

_MAX_ATTEMPTS = 16
_SEARCH_BATCH = 1024  # chains


def drawn_by_mass(keys: Array, starts: np.ndarray, masses: np.ndarray) -> AnyArray:
    return fetch(quick_jit(_drawn)(keys, starts, masses / masses.sum()))


def searched(mode_search: ModeSearch, keys: np.ndarray, given: Any) -> np.ndarray:
    """From a search of each chain's own. Many first search side by side, to the same end."""
    search, surface = mode_search.search, mode_search.all_rows.surface

    def alone(pair: tuple[np.ndarray, Any]) -> np.ndarray:
        found = search.find(pair[0], surface, pair[1], _MAX_ATTEMPTS, [])
        return found.position if found.potential < np.inf else mode_search.start

    inputs = keys, given
    if len(keys) < _min_side_by_side():
        return each(alone, inputs)
    together = staged(partial(searched_once, mode_search, batch_size=_SEARCH_BATCH), *inputs)
    try:
        with catching_solver_errors():
            positions = np.array(together.optimised(*inputs))
    except (SolverRaised, ConstraintError):  # only a single search can avoid an error
        return each(alone, inputs)
    for chain in np.flatnonzero((positions == mode_search.start).all(axis=1)):  # needs more rounds
        positions[chain] = alone(jax.tree.map(itemgetter(chain), inputs))
    return positions


def searched_once(
    mode_search: ModeSearch, keys: Array, given: Any, batch_size: int | None = None
) -> Array:
    """The same with one round of attempts, as compiled code can make it."""

    def start(pair: tuple[Array, Any]) -> Array:
        found = mode_search.search.find_in_one_round(pair[0], mode_search.all_rows.surface, pair[1])
        return jnp.where(found.potential < np.inf, found.position, mode_search.start)

    return lax.map(start, (keys, given), batch_size=batch_size)


def _drawn(keys: Array, starts: Array, shares: Array) -> Array:
    def draw(words: Array) -> Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.choice(jax.random.fold_in(key, 0), starts, p=shares)

    return jax.vmap(draw)(keys)


def _min_side_by_side() -> int:
    """Chains that repay the compilation. An accelerator gains nothing on one small search."""
    return _SEARCH_BATCH if jax.default_backend() == "cpu" else 64
