"""Chains on several processes, gathered into one run."""

import copy
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from numpyro.infer import MCMC

from numpyro_coarea.infer.chain.state import SHARED_FIELDS
from numpyro_coarea.infer.run import as_mcmc, run_of


def run_distributed(mcmc: MCMC, rng_key: Array, *args: Any, **kwargs: Any) -> MCMC:
    """Run `mcmc` on every process of `jax.distributed`, and gather all their chains.

    Call it on every process with the same key and data. `mcmc` keeps its own process's chains, and
    can be resumed.

    Args:
        mcmc: with the number of chains that each process is to run.
        rng_key: a JAX random key.
        *args: the model's positional arguments.
        **kwargs: its keyword arguments, and those of `mcmc.run`.

    Returns:
        A copy that holds every chain, for `get_samples`, `diagnose` and `arviz.from_numpyro`.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> run_distributed(mcmc, jax.random.key(0), 3.0).num_chains == jax.process_count()
        True
    """
    mcmc.run(jax.random.fold_in(rng_key, jax.process_index()), *args, **kwargs)
    shared = {name: getattr(mcmc.last_state, name) for name in SHARED_FIELDS}
    last_state = jax.device_get(mcmc.last_state._replace(rng_key=None, **dict.fromkeys(shared)))
    if mcmc.num_chains == 1:
        last_state = jax.tree.map(lambda leaf: np.asarray(leaf)[None], last_state)

    def gather(leaf: np.ndarray) -> np.ndarray:
        if leaf.size == 0:
            return np.concatenate([leaf] * jax.process_count())
        return process_allgather(leaf, tiled=True)

    run = run_of(mcmc)
    fields, state = jax.tree.map(gather, (jax.device_get(run.fields), last_state))
    settings = replace(run.settings, num_chains=mcmc.num_chains * jax.process_count())
    gathered = replace(run, settings=settings, fields=fields, state=state._replace(**shared))
    return as_mcmc(gathered, copy.copy(mcmc))
