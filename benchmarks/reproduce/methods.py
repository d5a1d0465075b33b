"""Each method of the paper on an instance, at the study's size."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from jax import Array
from numpyro.infer import HMC, MCMC
from numpyro.infer.mcmc import MCMCKernel

from benchmarks.reproduce.instances import Instance
from benchmarks.reproduce.study import Study
from numpyro_coarea import CoCoS, baselines, pde
from numpyro_coarea.baselines import Draws
from numpyro_coarea.baselines.comparison import error_table
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.diagnostics import w1

NUM_CHAINS = 16
NUM_HMC_CHAINS = 8
PENALTY_NOISE = 0.02


class _Sizes(NamedTuple):
    num_chains: int = NUM_CHAINS
    num_warmup: int = 300
    chain_length: int = 4000
    num_projected: int = 20_000


_QUICK = _Sizes(num_warmup=100, chain_length=200, num_projected=256)
# These solvers cost more.
_SIZES = {
    pde.Burgers1D: _Sizes(chain_length=2000, num_projected=8192),
    pde.Darcy2D: _Sizes(num_chains=4, num_warmup=150, chain_length=600, num_projected=2048),
}


def run(study: Study, instance: Instance, method: str) -> Draws:
    if method == "rejection":
        return arbiter(study, instance, instance.band)
    model = instance.model
    sizes = study.size(_SIZES.get(type(model.forward), _Sizes()), _QUICK)

    def chains(kernel: MCMCKernel, key: Array) -> Draws:
        mcmc = _mcmc(kernel, sizes.num_chains, sizes.num_warmup, sizes.chain_length)
        mcmc.run(key, instance.y)
        return from_chains(mcmc.get_samples(group_by_chain=True))

    def independent(baseline: Callable[..., Draws], **options: Any) -> Callable[[Array], Draws]:
        options = {"num_samples": sizes.num_projected, **options}
        return partial(baseline, model=model, model_args=(instance.y,), **options)

    soft = baselines.soft_penalty(model, noise=PENALTY_NOISE)
    samplers = {
        "CoCoS": partial(chains, CoCoS(model, proposal="hmc")),
        "Hausdorff": partial(chains, baselines.Hausdorff(model, proposal="hmc")),
        "soft penalty": partial(chains, CoCoS(soft, proposal="hmc")),
        "projection": independent(baselines.projection),
        "weighted projection": independent(baselines.projection, weighted=True),
        "guided Langevin": independent(
            baselines.guided_langevin, noise=PENALTY_NOISE, num_samples=study.size(4096, 256)
        ),
    }
    return study.draws(f"{instance.name} {method}", samplers[method])


def arbiter(study: Study, instance: Instance, band: float) -> Draws:
    is_costly = isinstance(instance.model.forward, pde.Darcy2D)
    sample = partial(
        baselines.rejection,
        model=instance.model,
        model_args=(instance.y,),
        band=band,
        num_samples=study.size(2048 if band < 0.003 or is_costly else 8000, 100),
        max_proposals=10**9,
        batch_size=256 if is_costly else 8192,
    )
    return study.draws(f"{instance.name} band {band:g}", sample)


def soft_hmc(study: Study, instance: Instance, noise: float, step_size: float) -> Draws:
    """The paper's unadapted HMC, started from the arbiter's draws."""

    def sample(key: Array) -> Draws:
        soft = baselines.soft_penalty(instance.model, noise=noise)
        kernel = HMC(
            soft,
            step_size=step_size,
            num_steps=20,
            trajectory_length=None,
            adapt_step_size=False,
            adapt_mass_matrix=False,
        )
        mcmc = _mcmc(kernel, NUM_HMC_CHAINS, *study.size((1000, 3000), (100, 300)))
        starts = {"theta": run(study, instance, "rejection").samples["theta"][:NUM_HMC_CHAINS]}
        mcmc.run(key, instance.y, init_params=starts, extra_fields=["accept_prob"])
        size = from_chains(mcmc.get_samples(group_by_chain=True)).effective_size
        return Draws(mcmc.get_samples(), size, mcmc.get_extra_fields()["accept_prob"].mean())

    return study.draws(f"{instance.name} HMC {noise:g}", sample)


def errors(study: Study, instance: Instance, methods: Iterable[str]) -> pd.DataFrame:
    """Errors against the exact posterior, and W1 to the band that the paper takes as the truth."""
    runs = {method: run(study, instance, method) for method in methods}
    table = error_table(runs, instance.reference)
    band = run(study, instance, "rejection").samples
    table.insert(2, "w1_to_band", [w1(each.samples, band) for each in runs.values()])
    return table


def _mcmc(kernel: MCMCKernel, num_chains: int, num_warmup: int, num_samples: int) -> MCMC:
    return MCMC(
        kernel,
        num_warmup=num_warmup,
        num_samples=num_samples,
        num_chains=num_chains,
        chain_method="vectorized",
    )
