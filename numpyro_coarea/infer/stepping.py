"""The loop of `MCMC`, compiled once for any data and any length."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel
from tqdm.auto import tqdm

_CHUNK = 10  # iterations between reports of progress


class Sizes(NamedTuple):
    chains: int
    warmup: int
    samples: int

    def bar(self, is_shown: bool) -> tqdm:
        return tqdm(total=self.warmup + self.samples, disable=not is_shown, delay=2)


class Loop:
    """`step(shared, state)` moves vectorized chains. `fields` are attributes of their state."""

    def __init__(self, step: Callable[[Any, Any], Any], fields: tuple[str, ...]) -> None:
        def read(state: Any) -> dict[str, Any]:
            return {name: attrgetter(name)(state) for name in fields}

        def advance(shared: Any, state: Any, count: Array) -> tuple[Any, dict[str, Any]]:
            def turn(index: Array, carry: tuple) -> tuple:
                state = step(shared, carry[0])
                return state, jax.tree.map(lambda a, b: a.at[index].set(b), carry[1], read(state))

            blank = jax.tree.map(lambda leaf: jnp.stack([leaf] * _CHUNK), read(state))
            return lax.fori_loop(0, count, turn, (state, blank))

        self._advance = jax.jit(advance)

    def run(self, shared: Any, state: Any, count: int, bar: tqdm) -> tuple[Any, dict[str, Any]]:
        """The state after `count` iterations, and the fields by chain and iteration."""
        parts = []
        for size in np.diff([*range(0, count, _CHUNK), count]):
            state, found = self._advance(shared, state, np.int32(size))
            parts.append(jax.tree.map(itemgetter(slice(size)), jax.device_get(found)))
            bar.update(size)
        return state, jax.tree.map(lambda *each: np.concatenate(each).swapaxes(0, 1), *parts)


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
