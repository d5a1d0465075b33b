"""Effective draws per CPU second, with compilation and warm-up kept apart."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.mcmc import MCMCKernel


class Measurement(NamedTuple):
    work: str
    quantity: str
    values: Any  # one for each seed
    x: float = np.nan  # where the figure puts it


class Run(NamedTuple):
    draws: np.ndarray  # (chain, draw, coordinate)
    seconds: float  # of sampling alone
    start_seconds: float = np.nan  # before the first iteration: set-up and compilation
    num_steps: float = np.nan  # each takes one Jacobian, or one gradient
    num_solves: float = np.nan

    @property
    def ess(self) -> float:
        """The smallest over every coordinate's mean and variance."""
        squares = (self.draws - self.draws.mean(axis=(0, 1))) ** 2
        return min(effective_sample_size(each).min() for each in (self.draws, squares))

    @property
    def rate(self) -> float:
        return self.ess / self.seconds


class Timer:
    """Runs a NumPyro kernel as `MCMC` does, but compiles its loop once, ahead of the clock."""

    def __init__(
        self, kernel: MCMCKernel, args: tuple, *, num_chains: int = 1, chunk: int = 500
    ) -> None:
        self.kernel, self.args, self.num_chains, self.chunk = kernel, args, num_chains, chunk
        self.loop: Any = None
        self.start_seconds = np.nan
        self.state: Any = None  # the last

    def run(self, seed: int, num_chunks: int) -> Run:
        """Warm up for one chunk, and then draw."""
        began = time.process_time()
        key = jax.random.key(seed)
        keys = key if self.num_chains == 1 else jax.random.split(key, self.num_chains)
        state = self.kernel.init(keys, self.chunk, None, self.args, {})
        if self.loop is None:
            self.loop = jax.jit(self._advance).lower(state).compile()
            self.start_seconds = time.process_time() - began
        state, _ = jax.block_until_ready(self.loop(state))
        warmed, chunks = time.process_time(), []
        for _ in range(num_chunks):
            state, chunk = self.loop(state)
            chunks.append(chunk)
        jax.block_until_ready(chunks)
        seconds, self.state = time.process_time() - warmed, state
        draws, steps, solves = (np.concatenate(part) for part in zip(*chunks, strict=True))
        draws = draws.reshape(len(draws), self.num_chains, -1).swapaxes(0, 1)
        return Run(draws, seconds, self.start_seconds, steps.sum(), solves.sum())

    def _advance(self, state: Any) -> tuple[Any, tuple]:
        def step(state: Any, _: None) -> tuple[Any, tuple]:
            state = self.kernel.sample(state, self.args, {})
            values = [value.reshape(self.num_chains, -1) for value in state.z.values()]
            draw = jax.numpy.concatenate(values, axis=1)
            return state, (draw, state.num_steps, getattr(state, "num_solves", state.num_steps))

        return jax.lax.scan(step, state, length=self.chunk)


def in_a_new_process(fn: Callable, *args: Any) -> Any:
    """So that nothing is compiled or allocated beforehand."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def peak_memory() -> int:
    """Of this process, in bytes."""
    if (status := Path("/proc/self/status")).exists():  # `getrusage` includes the parent's peak
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)
