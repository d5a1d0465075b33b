"""A finished run as a value. Only the two functions here read or fill an `MCMC`'s private parts."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel

from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.sampler import Sampler
from numpyro_coarea.infer.search.roots import Ambiguity
from numpyro_coarea.manifold.atlas.charts import Atlas

_ATTRIBUTES = {
    "post_warmup_state": "post_warmup_state",
    "progress_bar": "progress_bar",
    "jit_model_args": "_jit_model_args",
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `MCMC` that decide which draws are made and kept."""

    num_warmup: int
    num_samples: int
    num_chains: int = 1
    thinning: int = 1
    chain_method: Any = "vectorized"

    @classmethod
    def of(cls, mcmc: MCMC) -> "Settings":
        return cls(*(getattr(mcmc, name) for name in cls.__annotations__))

    @property
    def is_vectorized(self) -> bool:
        return self.num_chains > 1 and self.chain_method == "vectorized"


@dataclass(frozen=True, eq=False)
class Run:
    """What diagnostics and flows read, and what is stored.

    Attributes:
        fields: the draws, under the kernel's `sample_field`, and the statistics, by chain and draw.
        state: the last of each chain, as `mcmc.last_state` has it.
        attributes: what else an `MCMC` was told, by the names in `_ATTRIBUTES`.
    """

    kernel: MCMCKernel
    settings: Settings
    fields: dict[str, Any]
    state: Any
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def samples(self) -> dict[str, Any]:
        return self.fields[self.kernel.sample_field]

    @cached_property
    def last(self) -> Any:
        """The state in NumPy, without its key."""
        return jax.device_get(self.state._replace(rng_key=None))

    # The rest is of a run of CoCoS alone.

    @cached_property
    def sampler(self) -> Sampler:
        return self.kernel._sampler(self.args, self.kwargs, self.state)  # type: ignore[attr-defined]

    @property
    def prepared(self) -> Prepared:
        return self.sampler.prepared

    @property
    def is_searched(self) -> bool:
        """False if set-up looked for no basin but that of the start."""
        return bool(self.last.origin.is_searched.all()) and self.prepared.may_search

    @property
    def ambiguity(self) -> Ambiguity | None:
        """The groups among whose roots the chains have stepped."""
        return self.prepared.mode_search.ambiguity if self.state.plan.among_roots else None

    @property
    def words(self) -> np.ndarray:
        """A key for checks, which follows from the run's own and is none of set-up's."""
        words = np.ravel(self.last.point.position).view(np.uint32)  # a gathered run has no key
        if self.state.rng_key is not None:
            words = np.asarray(jax.random.key_data(self.state.rng_key))
        return np.array([1, np.bitwise_xor.reduce(words.ravel())], np.uint32)

    @property
    def atlas(self) -> Atlas | None:
        return self.shared.atlas

    @property
    def shared(self) -> Any:
        """The last state, with one of each field that chains share."""
        state = self.last
        atlas, slope = state.atlas, state.slope  # only vectorized chains hold them once
        if atlas is not None and atlas.depth.ndim > 1:
            atlas = jax.tree.map(lambda leaf: leaf[0], atlas)
        return state._replace(atlas=atlas, slope=None if slope is None else np.atleast_2d(slope)[0])


def run_of(mcmc: MCMC) -> Run:
    """Before `mcmc.run`, its state is None."""
    args, kwargs = getattr(mcmc, "_args", ()), getattr(mcmc, "_kwargs", {})
    attributes = {name: getattr(mcmc, own) for name, own in _ATTRIBUTES.items()}
    fields, state = mcmc._states or {}, mcmc.last_state
    return Run(mcmc.sampler, Settings.of(mcmc), fields, state, args, kwargs, attributes)


def as_mcmc(run: Run, into: MCMC | None = None) -> MCMC:
    """An `MCMC` as `mcmc.run` would have left it: a new one, or else `into`."""
    mcmc = MCMC(run.kernel, **asdict(run.settings)) if into is None else into
    mcmc.num_chains = run.settings.num_chains
    mcmc._states, mcmc._states_flat = jax.device_put(run.fields), None
    mcmc._last_state, mcmc._args, mcmc._kwargs = run.state, run.args, run.kwargs
    for name, value in run.attributes.items():
        setattr(mcmc, _ATTRIBUTES[name], value)
    return mcmc
