"""A new process's time to 4,000 effective draws, beside an earlier commit's."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC

from benchmarks.reproduce import instances
from benchmarks.speed.rates import Measurement, Run
from numpyro_coarea import CoCoS

ESS = 4000
ROOT = Path(__file__).parents[2]


def cold(seeds: Sequence[int], baseline: str) -> Iterator[Measurement]:
    """Darcy 1-D through `MCMC`, with and without JAX's persistent cache."""
    with checked_out(baseline) as earlier, tempfile.TemporaryDirectory() as cache:
        # Each takes about as many draws as it needs.
        theirs = np.array([_in_a_process(earlier, seed, 4 * ESS) for seed in seeds])
        ours = np.array([_in_a_process(ROOT, seed, 2 * ESS) for seed in seeds])
        _, *cached = (_in_a_process(ROOT, seed, 2 * ESS, cache) for seed in (seeds[0], *seeds))
    work = f"Cold start to {ESS:,} effective draws"
    yield Measurement(work, "seconds", ours)
    yield Measurement(work, f"× the speed of `{baseline}`", theirs / ours)
    yield Measurement(work, "the same, with the persistent cache", theirs / np.array(cached))


@contextmanager
def checked_out(commit: str) -> Iterator[str]:
    """A folder that holds the package as it was then."""
    archive = subprocess.check_output(["git", "archive", commit, "numpyro_coarea"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield folder


def _in_a_process(package: str | Path, seed: int, num_samples: int, cache: str = "") -> float:
    """Python looks in the working directory first, and so finds the package there."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", __name__, str(seed), str(num_samples)]
    return float(subprocess.check_output(command, cwd=package, env=environment))


def _seconds(seed: int, num_samples: int) -> float:
    """A run that falls short is charged in proportion."""
    case, began = instances.darcy1d(), time.process_time()
    mcmc = MCMC(CoCoS(case.model), num_warmup=500, num_samples=num_samples, progress_bar=False)
    mcmc.run(jax.random.key(seed), case.y)
    draws = np.asarray(mcmc.get_samples(group_by_chain=True)["theta"])
    seconds = time.process_time() - began
    return seconds * max(1, ESS / Run(draws, seconds).ess)


if __name__ == "__main__":
    print(_seconds(*map(int, sys.argv[1:])))
