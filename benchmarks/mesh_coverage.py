"""How often intervals cover a truth that was drawn from the prior, on a small mesh.

The control weighs the same draws by √det G, which undoes the co-area factor.
"""

import argparse
import io
import sys
from contextlib import redirect_stderr
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import MCMC
from scipy import special, stats
from tqdm import trange

from benchmarks.wells import Wells
from numpyro_coarea import CoCoS, pde

LEVELS, SIGNIFICANCE = (0.5, 0.9), 0.01
NAMES = ["sd", "length", "ln k at the centre", "ln k in a corner", "an unread head", "outflow"]


def ranks(num_sets: int, num_draws: int) -> np.ndarray:
    """By data set, method and quantity: the share of the posterior that lies below the truth."""
    wells = Wells.of(144, 8)
    points = pde.PointSensors(wells.mesh, [[0.5, 0.5], [0.0, 1.0]])

    @jax.jit
    def quantities(draw: dict[str, Any]) -> tuple[Any, Any]:
        log_k, sides = wells.log_k(draw), {"boundary": [1.0, 0.0]}
        head = points(wells.aquifer(log_k, **sides))[0]
        flow = wells.aquifer.outflow("right", log_k, **sides)
        jacobian = jax.jacrev(lambda z: wells.heads(draw | {"z": z}))(draw["z"])
        found = jnp.hstack([draw["sd"], draw["length"], points(log_k), head, flow])
        return found, jnp.linalg.slogdet(jacobian @ jacobian.T)[1] / 2

    # With its bar `MCMC` keeps the compiled loop.
    mcmc = MCMC(CoCoS(wells.model), num_warmup=200, num_samples=num_draws, jit_model_args=True)
    mcmc.progress_bar, of_each, found = True, jax.jit(lambda d: jax.lax.map(quantities, d)), []
    for seed in trange(num_sets, leave=False):
        truth = wells.truth(seed)
        with redirect_stderr(io.StringIO()):
            mcmc.run(jax.random.key(seed), wells.heads(truth))
        drawn, log_dets = of_each(mcmc.get_samples())
        is_below = np.asarray(drawn < quantities(truth)[0])
        found.append([is_below.mean(axis=0), special.softmax(log_dets) @ is_below])
    return np.array(found)


def main(num_sets: int, num_draws: int) -> bool:
    found, verdicts = ranks(num_sets, num_draws), []
    for method, own in zip(("CoCoS", "without the factor"), found.swapaxes(0, 1), strict=True):
        counts = np.array([np.sum(np.abs(own - 0.5) < level / 2, axis=0) for level in LEVELS])
        tests = zip(counts, LEVELS, strict=True)
        p = [stats.binomtest(n, num_sets, level).pvalue for row, level in tests for n in row]
        table = pd.DataFrame(counts / num_sets, LEVELS, NAMES).round(2).to_string()
        print(f"{method}: p = {min(1, len(p) * min(p)):.2g}, corrected for {len(p)}\n{table}\n")
        verdicts.append(len(p) * min(p) > SIGNIFICANCE)
    return verdicts == [True, False]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--draws", type=int, default=256)
    arguments = parser.parse_args()
    numpyro.enable_x64()
    sys.exit(not main(arguments.data_sets, arguments.draws))
