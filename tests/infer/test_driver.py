"""The driver keeps what `MCMC` keeps."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.mcmc import MCMCKernel
from support import chains_of

from numpyro_coarea.infer.driver import run_chains
from numpyro_coarea.infer.run import Run, Settings, as_mcmc, run_of

KEY = jax.random.key(0)


class State(NamedTuple):
    i: Any
    z: Any
    rng_key: Any


class Walk(MCMCKernel):
    sample_field, default_fields = "z", ("z",)

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        x = jax.random.key_data(rng_key) / 2.0**32
        return State(jnp.zeros(rng_key.shape, int), {"x": x, "y": x}, rng_key)

    def sample(self, state, model_args, model_kwargs):
        return state._replace(i=state.i + 1, z={k: v + 1 for k, v in state.z.items()})

    def postprocess_fn(self, model_args, model_kwargs):
        return lambda z: z | {"x": z["x"].sum()}


@pytest.mark.parametrize(
    ("chains", "method"), [(1, "sequential"), (2, "sequential"), (3, "vectorized")]
)
def test_the_driver_keeps_what_mcmc_keeps(chains, method):
    settings, fields = Settings(3, 401, chains, 3, method), ("i", "z.x", "~z.y")
    plain = chains_of(Walk(), warmup=3, draws=401, chains=chains, thinning=3, chain_method=method)
    plain.run(KEY, extra_fields=fields)
    driven = as_mcmc(run_chains(Run(Walk(), settings, {}, None), KEY, extra_fields=fields))
    for part in (lambda m: run_of(m).fields, lambda m: m.last_state.z):
        jax.tree.map(partial(assert_allclose, atol=1e-12, strict=True), part(driven), part(plain))
