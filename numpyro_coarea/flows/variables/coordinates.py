"""Many draws at once, between unconstrained vectors and dicts of sites."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from numpyro_coarea._util.batching import if_long, in_batches
from numpyro_coarea._util.trees import num_rows
from numpyro_coarea.flows.variables.bridge import Bridge, Densities
from numpyro_coarea.flows.variables.schema import Schema

Sites = Bridge | Schema  # the model or, without it, the stored supports


def constrain(sites: Sites, latents: np.ndarray, data: np.ndarray) -> dict[str, np.ndarray]:
    return _for_each(sites, "constrain", latents, data)


def unconstrain(
    sites: Sites, values: Mapping[str, Any], data: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of latents, and the log-determinant of the way back from each."""
    return _for_each(sites, "unconstrain", values, data)


def densities(bridge: Bridge, latents: np.ndarray, data: np.ndarray) -> Densities:
    return _for_each(bridge, "densities", latents, data)


def _for_each(sites: Sites, method: str, draws: Any, data: np.ndarray) -> Any:
    """`data` is one data set, or one for each draw."""
    rows = draws, np.broadcast_to(data, (num_rows(draws), data.shape[-1]))
    label = if_long("evaluating the model", rows[1])
    return in_batches(partial(_batch, sites, method), rows, progress=label)


@eqx.filter_jit
def _batch(sites: Sites, method: str, rows: tuple) -> Any:
    return jax.vmap(getattr(sites, method))(*rows)
