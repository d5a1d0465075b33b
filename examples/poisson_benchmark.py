"""The benchmark of Aristoff and Bangerth (2023): 64 conductivities from 169 noisy readings.

python examples/poisson_benchmark.py DATA [--sampler nuts]

DATA is a folder with the benchmark's z_hat.txt, input.N.txt and output.N.z.txt, and with
posterior_mean.csv, whose columns are k, mean and two_sigma.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from numpyro_coarea import CoCoS, diagnostics, problems

# The other means are dominated by long tails, which no short run explores.
TIGHT = np.r_[2:7, 9, 10, 15:18, 23, 24, 31, 32, 39, 40, 47, 48, 55, 57:64]


def main(data: Path, sampler: str, num_warmup: int, num_samples: int, output: Path) -> pd.DataFrame:
    model = problems.poisson_benchmark()
    for case in (3, 8):
        readings = model.forward(np.log(np.loadtxt(data / f"input.{case}.txt")))
        error = np.abs(readings - np.loadtxt(data / f"output.{case}.z.txt")).max()
        print(f"Test vector {case}: largest error {error:.1e}")

    kernel = CoCoS(model) if sampler == "cocos" else NUTS(model)
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples)
    start = time.process_time()
    mcmc.run(jax.random.key(0), np.loadtxt(data / "z_hat.txt"), extra_fields=["num_steps"])
    theta = np.asarray(mcmc.get_samples()["theta"])
    seconds = time.process_time() - start

    conductivity = np.exp(theta[:, TIGHT])
    size = effective_sample_size(conductivity[None])
    table = pd.read_csv(data / "posterior_mean.csv", index_col="k").loc[TIGHT]
    table["ours"] = conductivity.mean(axis=0)
    table["error"] = np.hypot(conductivity.std(axis=0) / np.sqrt(size), table["two_sigma"] / 2)
    table["z"] = (table["ours"] - table["mean"]) / table["error"]
    print(table.to_string())
    print(f"z: largest {table['z'].abs().max():.2f}, rms {np.sqrt(np.mean(table['z'] ** 2)):.2f}")
    print(
        f"{seconds:.0f} CPU seconds, {mcmc.get_extra_fields()['num_steps'].mean():.0f} steps a draw"
    )
    print(
        f"Least ESS: {size.min():.0f} (tight), {effective_sample_size(theta[None]).min():.0f} (all)"
    )

    field = model.forward.field
    output.mkdir(parents=True, exist_ok=True)
    figure = diagnostics.plot_field(field.grid, jax.vmap(field)(theta))
    figure.savefig(output / f"poisson_benchmark_{sampler}.png")
    return table


if __name__ == "__main__":
    numpyro.enable_x64()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sampler", choices=["cocos", "nuts"], default="cocos")
    parser.add_argument("--num-warmup", type=int, default=200)
    parser.add_argument("--num-samples", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("output"))
    main(**vars(parser.parse_args()))
