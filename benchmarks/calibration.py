"""Simulation-based calibration on Darcy 1-D: hard and lifted, with and without the log-determinant.

If the sampler is right, the rank of the truth among its draws is uniform. The ranks are taken of
each coefficient and of log √det G, and the smallest p-value is corrected for their number.
"""

import argparse
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.infer import MCMC
from scipy import stats
from tqdm import trange

from numpyro_coarea import CoCoS, problems
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.manifold.surface import Surface

LEVEL = 0.01
NUM_DRAWS, THINNING = 49, 10


class WithoutLogDeterminant(CoCoS):
    def _surface(self, problem: Problem) -> Surface:
        return replace(problem.surface, coarea=False)


def p_value(kernel: type[CoCoS], noise: float | None, num_sets: int) -> tuple[float, str]:
    """The corrected p-value, and the statistic that gave it."""
    problem = problems.darcy1d(noise=noise)

    def statistics(theta: Array) -> Array:
        jacobian = jax.jacrev(problem.forward)(theta)
        return jnp.append(theta, jnp.linalg.slogdet(jacobian @ jacobian.T)[1] / 2)

    @jax.jit
    def rank(key: Array) -> Array:
        data_key, chain_key = jax.random.split(key)
        truth, readings = problem.simulate(data_key)
        options = {"num_samples": NUM_DRAWS * THINNING, "thinning": THINNING, "progress_bar": False}
        mcmc = MCMC(kernel(problem), num_warmup=200, **options)
        mcmc.run(chain_key, readings)
        return jnp.sum(
            jax.vmap(statistics)(mcmc.get_samples()["theta"]) < statistics(truth), axis=0
        )

    ranks = np.array([rank(jax.random.key(seed)) for seed in trange(num_sets, leave=False)])
    levels = (ranks + np.random.default_rng(0).random(ranks.shape)) / (NUM_DRAWS + 1)
    p = stats.ks_1samp(levels, stats.uniform.cdf).pvalue
    names = [*(f"theta[{index}]" for index in range(problem.size)), "log √det G"]
    return min(1.0, len(p) * p.min()), names[p.argmin()]


def main(num_sets: int) -> bool:
    is_as_expected = True
    for noise in (None, 1e-3):
        for kernel in (CoCoS, WithoutLogDeterminant):
            p, worst = p_value(kernel, noise, num_sets)
            verdict = "uniform" if p > LEVEL else "not uniform"
            print(f"{kernel.__name__}, noise {noise}: p = {p:.2g} ({worst}), {verdict}", flush=True)
            is_as_expected &= (p > LEVEL) == (kernel is CoCoS)
    return is_as_expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    numpyro.enable_x64()
    sys.exit(not main(parser.parse_args().data_sets))
