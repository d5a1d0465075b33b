"""How often the diffusion's 90% intervals cover the truth, over many simulated series."""

import argparse

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC
from scipy import stats

from examples import hidden_diffusion as diffusion
from numpyro_coarea import CoCoS


def main(num_sets: int, num_readings: int) -> None:
    mcmc = MCMC(CoCoS(diffusion.model), num_warmup=150, num_samples=500, jit_model_args=True)
    covered = []
    for seed in range(num_sets):
        voltage, recovery = diffusion.simulate(num_readings, seed)
        mcmc.run(jax.random.key(seed), voltage)
        truth, shares = {**diffusion.TRUTH, "recovery": recovery}, {}
        for name, value in truth.items():
            low, high = np.quantile(mcmc.get_samples()[name], [0.05, 0.95], axis=0)
            shares[name] = float(np.mean((low < value) & (value < high)))
        print(f"set {seed}: {shares}", flush=True)
        covered.append(list(shares.values()))
    print("covered:", dict(zip(truth, np.mean(covered, axis=0).round(3).tolist(), strict=True)))
    hits = np.array(covered)[:, :-1]
    test = stats.binomtest(int(hits.sum()), hits.size, 0.9)
    print(f"parameters: {test.k} of {test.n}; p = {test.pvalue:.2f} if they were independent")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--readings", type=int, default=200)
    arguments = parser.parse_args()
    numpyro.enable_x64()
    main(arguments.sets, arguments.readings)
