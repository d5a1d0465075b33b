"""Chains on several processes, each with several devices, gathered into one ArviZ file.

Start it once on each machine, with the same coordinator and each one's own number:

    python examples/many_machines.py --coordinator HOST:PORT --processes 2 --process 0
"""

import argparse
from pathlib import Path

import arviz as az
import jax
import numpyro
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, diagnose, problems, run_distributed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", required=True, help="the address of process 0")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--output", type=Path, default=Path("output/many_machines.nc"))
    arguments = parser.parse_args()

    numpyro.enable_x64()
    numpyro.set_host_device_count(2)
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=arguments.coordinator,  # or it would listen on every interface
    )
    options = {"num_chains": jax.local_device_count(), "progress_bar": False}
    mcmc = MCMC(CoCoS(problems.quadric()), num_warmup=500, num_samples=1000, **options)
    everyone = run_distributed(mcmc, jax.random.key(0), 1.0)
    if jax.process_index() == 0:
        print(diagnose(everyone))
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        az.from_numpyro(everyone).to_netcdf(arguments.output)
    jax.distributed.shutdown()
