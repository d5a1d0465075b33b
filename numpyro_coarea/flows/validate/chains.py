"""Exact chains on a flow's model, compiled once for all its data sets."""

from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc
from numpyro.infer.util import potential_energy

from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.infer.driver import collector, drive
from numpyro_coarea.infer.flow_chains import FlowChains
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.run import Run, Settings, as_mcmc

_MAX_WARM_FLOWS = 4


def run_chains(
    key: Array,
    bridge: Bridge,
    data: np.ndarray,
    guesses: np.ndarray,
    settings: Settings,
    *,
    is_simulated: bool,
    bar: bool,
) -> MCMC:
    """`guesses` are rows of unconstrained latents. `is_simulated` is true of a flow's teacher."""
    chains = _compiled(bridge, is_simulated, settings.num_warmup, jax.numpy.result_type(float))
    data = data.astype(jax.numpy.result_type(float))
    fields, state = chains.run(key, data, guesses.astype(data.dtype), settings, bar)
    kernel = (CoCoS if bridge.has_constraints else NUTS)(bridge.conditioned(data).fn)
    return as_mcmc(Run(kernel, settings, fields, state, bridge.args, bridge.kwargs))


def _compiled(bridge: Bridge, is_simulated: bool, num_warmup: int, dtype: Any) -> Any:
    if bridge.has_constraints:
        return _flow_chains(bridge, is_simulated, dtype)
    return _plain(bridge, num_warmup, dtype)


@lru_cache(_MAX_WARM_FLOWS)
def _flow_chains(bridge: Bridge, is_simulated: bool, dtype: Any) -> FlowChains:
    return FlowChains(partial(_model, bridge), bridge.schema.split_latents, is_tame=is_simulated)


def _model(bridge: Bridge, data: Array) -> None:
    bridge.conditioned(data).fn(*bridge.args, **bridge.kwargs)


class _PlainChains:
    """NUTS, for a model with no constraint."""

    def __init__(self, bridge: Bridge, num_warmup: int, dtype: Any) -> None:
        def potential_at(data: Array) -> Any:
            return partial(potential_energy, partial(_model, bridge), (data,), {})

        def first(key: Array, latents: Array, variances: Array, data: Array) -> Any:
            params = bridge.schema.split_latents(latents)
            return init(
                params, num_warmup, inverse_mass_matrix=variances, model_args=(data,), rng_key=key
            )

        init, sample = hmc(potential_fn_gen=potential_at)
        self._first = jax.jit(jax.vmap(first, (0, 0, None, None)))
        self._step = jax.vmap(lambda data, state: sample(state, (data,)), (None, 0))
        self._constrain = lambda data, z: bridge.conditioned(data).constrain(z)

    def run(
        self, key: Array, data: np.ndarray, guesses: np.ndarray, settings: Settings, bar: bool
    ) -> tuple[dict[str, Any], Any]:
        variances = np.where(guesses.var(axis=0) > 0, guesses.var(axis=0), 1)
        starts = np.resize(guesses, (settings.num_chains, guesses.shape[1]))
        state = self._first(jax.random.split(key, settings.num_chains), starts, variances, data)
        shared = jax.device_put(data)
        collect = collector(("z", "diverging"), Partial(self._constrain, shared), settings)
        return drive(
            Partial(self._step, shared), [state], settings, collect=collect, progress_bar=bar
        )


_plain = lru_cache(_MAX_WARM_FLOWS)(_PlainChains)
