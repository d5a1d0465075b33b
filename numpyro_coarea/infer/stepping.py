"""The loop of `MCMC`, compiled once for any data and any length."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel
from tqdm.auto import tqdm


class Sizes(NamedTuple):
    chains: int
    warmup: int
    samples: int

    def bar(self, is_shown: bool) -> tqdm:
        return tqdm(total=self.warmup + self.samples, disable=not is_shown, delay=2)


class Loop:
    """`step(shared, state)` moves vectorized chains. `fields` are attributes of their state."""

    def __init__(self, step: Callable[[Any, Any], Any], fields: tuple[str, ...]) -> None:
        def advance(shared: Any, state: Any) -> tuple[Any, dict[str, Any]]:
            state = step(shared, state)
            return state, {name: attrgetter(name)(state) for name in fields}

        # One step at a time: inside a further loop, JAX 0.10 miscompiles its calls to LAPACK.
        self._advance = jax.jit(advance, donate_argnums=1)

    def run(self, shared: Any, state: Any, count: int, bar: tqdm) -> tuple[Any, dict[str, Any]]:
        """The state after `count` iterations, and the fields by chain. The old state is spent."""
        kept = []
        for _ in range(count):
            state, found = self._advance(shared, state)
            kept.append(jax.tree.map(np.array, found))
            bar.update()
        return state, jax.tree.map(lambda *each: np.stack(each, axis=1), *kept)


def as_run(
    kernel: MCMCKernel, sizes: Sizes, fields: dict, state: Any, args: tuple, kwargs: dict
) -> MCMC:
    """An `MCMC` object as `run` would have left it."""
    mcmc = MCMC(
        kernel,
        num_warmup=sizes.warmup,
        num_samples=sizes.samples,
        num_chains=sizes.chains,
        chain_method="vectorized",
    )
    mcmc._states, mcmc._last_state = jax.device_put(fields), state
    mcmc._args, mcmc._kwargs = args, kwargs
    return mcmc
