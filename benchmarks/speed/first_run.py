"""A new process's first run, with its set-up and compilation, beside NUTS's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from benchmarks.reproduce import instances
from benchmarks.speed.rates import Measurement
from numpyro_coarea import CoCoS, constraint, pde, problems

ROOT = Path(__file__).parents[2]
NOISE = 1e-2  # for NUTS
WORKS = {
    "sequential": "A first run on Darcy 1-D, 8 modes",
    "vectorized": "A first run on Darcy 1-D, 16 modes, vectorized",
}


def first(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Four chains of 500 + 1,000 iterations through `MCMC`, with and without the bar."""
    for name, work in WORKS.items():
        ours, theirs = np.array(
            [[_cold(name, k, seed) for k in ("CoCoS", "NUTS")] for seed in seeds]
        ).T
        yield Measurement(work, "seconds", ours)
        yield Measurement(work, "NUTS at noise 1e-2: seconds", theirs)
        yield Measurement(work, "× the time of NUTS", ours / theirs)
        if name == "sequential":
            with tempfile.TemporaryDirectory() as cache:
                _, *cached = (_cold(name, "CoCoS", seed, cache) for seed in (seeds[0], *seeds))
            yield Measurement(work, "seconds, with the persistent cache", cached)


def _cold(name: str, kernel: str, seed: int, cache: str = "") -> float:
    hidden = ("CI", "JAX_COMPILATION_CACHE_DIR")  # the first hides NumPyro's bar
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", __name__, name, kernel, str(seed)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    return float(done.stdout)


def _seconds(name: str, kernel: str, seed: str) -> float:
    noise = NOISE if kernel == "NUTS" else None

    def rod(forward: Any, y: Any) -> None:
        theta = numpyro.sample("theta", dist.Normal().expand([8]).to_event(1))
        constraint("pressure", forward(theta), obs=y, noise=noise)

    model: Any = rod
    args: tuple = pde.Darcy1D(num_modes=8), np.array([0.090, 0.134, 0.114])
    options: dict[str, Any] = {"chain_method": "sequential"}
    if name == "vectorized":
        model, args = problems.darcy1d(16, noise=noise), (instances.darcy1d(16).y,)
        options = {"chain_method": "vectorized", "progress_bar": False}
    began, kind = time.process_time(), NUTS if kernel == "NUTS" else CoCoS
    mcmc = MCMC(kind(model), num_warmup=500, num_samples=1000, num_chains=4, **options)
    mcmc.run(jax.random.key(int(seed)), *args)
    jax.block_until_ready(mcmc.get_samples())
    return time.process_time() - began


if __name__ == "__main__":
    print(_seconds(*sys.argv[1:]))
