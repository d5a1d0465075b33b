"""The solver of `fem_darcy.py` on a Dask cluster. Needs scikit-fem and dask[distributed].

For many machines, give `Client` the address of their scheduler, and install the solver on each.
"""

from pathlib import Path

import fem_darcy
import jax
import numpyro
from distributed import Client, LocalCluster
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, diagnose, run_with_checkpoints
from numpyro_coarea.external import ExternalModel


def local_cluster(num_workers: int) -> LocalCluster:
    # Without these, the scheduler and its web pages could listen on every interface.
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=num_workers, threads_per_worker=1, **addresses)


def main(output: Path = Path("output"), num_samples: int = 1000, num_warmup: int = 100) -> MCMC:
    output.mkdir(parents=True, exist_ok=True)
    mcmc = MCMC(CoCoS(fem_darcy.model), num_warmup=num_warmup, num_samples=num_samples)
    with local_cluster(num_workers=2) as cluster, Client(cluster) as client:
        solver = ExternalModel(
            fem_darcy.forward,
            len(fem_darcy.GAUGES),
            vjp=fem_darcy.adjoint,
            executor=client.get_executor(),
            timeout=60,
        )
        readings = solver(fem_darcy.TRUTH)
        # Stop this at any time. The next run goes on from the file.
        run_with_checkpoints(mcmc, output / "fem_dask.npz", jax.random.key(0), solver, readings)
        print(diagnose(mcmc))
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
