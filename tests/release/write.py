"""Store runs and flows with the release that is importable. From `tests/`:

    PYTHONPATH=<a checkout of the release> python -m release.write

Stored files are never written again: a later release gets a folder of its own.
"""

import json
import pickle

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC
from release import cases
from release.cases import DATA, FOLDER, KEY

from numpyro_coarea import CoCoS, CoCoSMC, ManifoldConstraint, baselines, pde, problems
from numpyro_coarea.flows import CoCoFlow


def train(backbone):
    field = cases.FLOWS[backbone]
    options = {"objective": "mean_flow", "fields": {"theta": field}, "backbone": backbone}
    options |= {"width": 4, "depth": 2, "max_steps": 40, "batch_size": 8, "progress_bar": False}
    options |= {"centre": backbone == "mlp", "num_simulations": 600}
    if backbone == "fno":  # only a centred operator works in a subspace, and it is rarely of use
        options["centre"] = None
    return CoCoFlow.from_simulations(KEY, cases.field_model, (field,), **options)


def store(name, run, draws):
    (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(run))
    draws |= {f"{name}/{site}": values for site, values in run.get_samples().items()}


def main():
    draws, flows = {}, {name: train(name) for name in cases.FLOWS}
    for name, flow in flows.items():
        flow.save(FOLDER / f"{name}.npz")
        draws[f"{name}/theta"] = flow.sample(KEY, 4, DATA)["theta"]
    runs = {
        "darcy": (CoCoS(cases.pressures), pde.Darcy1D(), np.array([0.090, 0.134, 0.114])),
        "handler": (CoCoS(ManifoldConstraint(cases.recorded_curve, {"c": 1.0})),),
        "banded": (CoCoS(cases.banded, proposal="hmc"),),
        "blocks": (CoCoS(cases.blocks, proposal="random_walk"),),
        "tikhonov": (baselines.Tikhonov(problems.curve(), damping=0.1), 0.5),
        "learned_prior": (CoCoS(cases.learned_prior, max_tree_depth=3), flows["unet"]),
    }
    for name, (kernel, *args) in runs.items():
        mcmc = MCMC(kernel, num_warmup=200, num_samples=10, progress_bar=False)
        mcmc.run(KEY, *args)
        store(name, mcmc, draws)
    smc = CoCoSMC(cases.curve, num_particles=200, progress_bar=False)
    smc.run(KEY)
    store("smc", smc, draws)
    draws["smc_evidence"] = np.array([smc.log_evidence, smc.log_evidence_se])
    np.savez_compressed(FOLDER / "draws.npz", **jax.device_get(draws))
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in cases.exported().items()]
    (FOLDER / "exported.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
