"""Lifted CoCoS beside NumPyro's NUTS on real data: lynx-hare over seeds, and a soil ridge."""

import argparse
import signal
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from benchmarks import real_data
from numpyro_coarea import CoCoS, ManifoldConstraint, diagnose

# A chain whose step has collapsed would take several minutes. Healthy runs take a few seconds.
_PATIENCE, _PATIENCE_TO_COMPILE = 25, 90  # CPU seconds


def _give_up(*_: object) -> None:
    raise TimeoutError


def _mean_and_error(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)) / np.sqrt(effective_sample_size(draws))


def _outcome(mcmc: MCMC, seed: int, reference: pd.DataFrame) -> str:
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _PATIENCE if seed else _PATIENCE_TO_COMPILE)
    try:
        mcmc.run(jax.random.key(seed))
        draws = real_data.as_columns(mcmc.get_samples(group_by_chain=True), reference)
    except (RuntimeError, ValueError):
        return "crashed"
    except TimeoutError:
        return "stalled"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if np.all(draws == draws[:, :1]):
        return "froze"
    mean, error = _mean_and_error(draws)
    # Capped, so that a chain cannot match by mixing badly.
    allowed = np.minimum(4 * np.hypot(error, reference["published_mcse"]), reference["sd"] / 2)
    if np.all(np.abs(mean - reference["mean"]) < allowed):
        return "matched"
    return "flagged" if isinstance(mcmc.sampler, CoCoS) and not diagnose(mcmc).ok else "missed"


def lynx_hare(folder: Path, num_seeds: int) -> None:
    data, reference = real_data.read_posteriordb(folder)
    model = real_data.lynx_hare(data, real_data.by_diffrax)
    for kernel in (CoCoS(ManifoldConstraint(model, lift="y"), proposal="nuts"), NUTS(model)):
        mcmc = MCMC(kernel, num_warmup=200, num_samples=300)
        outcomes, began = [], time.process_time()
        for seed in range(num_seeds):
            outcomes.append(_outcome(mcmc, seed, reference))
            print(f"{type(kernel).__name__}, seed {seed}: {outcomes[-1]}", flush=True)
        print(f"{dict(Counter(outcomes))} in {time.process_time() - began:.0f} CPU seconds")


def soil(path: Path) -> None:
    model, estimates = real_data.soil(path), []
    kernels = (
        CoCoS(ManifoldConstraint(model, lift="y"), proposal="nuts"),
        NUTS(model, target_accept_prob=0.95),
    )
    for kernel, num_samples in zip(kernels, (5000, 10_000), strict=True):
        began = time.process_time()
        mcmc = MCMC(
            kernel,
            num_warmup=1000,
            num_samples=num_samples,
            num_chains=2,
            chain_method="sequential",
        )
        mcmc.run(jax.random.key(0))
        samples = mcmc.get_samples(group_by_chain=True)
        draws = np.log(np.concatenate([np.atleast_3d(samples[k]) for k in sorted(samples)], axis=2))
        squares = (draws - draws.mean(axis=(0, 1))) ** 2
        estimates.append(_mean_and_error(np.concatenate([draws, squares], axis=2)))
        print(
            f"{type(kernel).__name__}: smallest ESS {effective_sample_size(draws).min():.0f}, "
            f"{mcmc.get_extra_fields()['diverging'].sum()} divergences, "
            f"{time.process_time() - began:.0f} CPU seconds"
        )
    (ours, our_error), (theirs, their_error) = estimates
    gaps = np.abs(ours - theirs) / np.hypot(our_error, their_error)
    print(
        f"Means and variances of the logarithms differ by at most {gaps.max():.1f} standard errors"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lynx-hare", type=Path, help="the folder of data.json")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--soil", type=Path, nargs="*", default=[], help="tables of t and y_mean")
    arguments = parser.parse_args()
    if not (arguments.lynx_hare or arguments.soil):
        parser.error("give --lynx-hare or --soil")
    numpyro.enable_x64()
    for table in arguments.soil:
        soil(table)
    if arguments.lynx_hare:
        lynx_hare(arguments.lynx_hare, arguments.seeds)
