"""Store runs and flows with the release that is importable. From `tests/`:

    PYTHONPATH=<a checkout of the release> python -m release.write FOLDER [NAME ...]

Stored files are never written again: a later release gets a folder of its own. 010b5de takes no
names. The others take those of `cases.KERNELS` and "smc", "smc_oldest" and "unfinished". Write
those that end in "oldest" with the oldest JAX that is supported. dbb307b gets pickles, and any
later folder the files of `save`.
"""

import json
import pickle
import sys
from contextlib import suppress
from unittest import mock

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC
from release import cases
from release.cases import DATA, FOLDER, KEY

import numpyro_coarea
from numpyro_coarea import CoCoS, CoCoSMC, ManifoldConstraint, baselines, pde, problems
from numpyro_coarea._util import archive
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


def write_first_release():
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


def write_unfinished(path):
    """As a kill would leave it, thirty iterations into warm-up."""
    write, saves = archive.write, iter(range(31))
    with (
        mock.patch.object(archive, "write", lambda *args: (next(saves), write(*args))),
        suppress(StopIteration),
    ):
        numpyro_coarea.run_with_checkpoints(cases.unrun("oldest"), path, KEY, checkpoint_seconds=0)


def write_run(folder, name):
    """A finished run, its draws, and for chains a checkpoint from which they can go on."""
    folder.mkdir(exist_ok=True)
    if name == "unfinished":
        write_unfinished(folder / "unfinished_checkpoint.npz")
        return
    if name.startswith("smc"):
        run = CoCoSMC(cases.curve, num_particles=100, progress_bar=False)
        run.run(KEY)
    else:
        path = folder / f"{name}_checkpoint.npz"
        run = numpyro_coarea.run_with_checkpoints(cases.unrun(name), path, KEY)
    np.savez_compressed(folder / f"{name}_draws.npz", **run.get_samples())
    if name == "nuts":
        return
    if folder.name == "dbb307b":
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(run))
    else:
        numpyro_coarea.save(run, folder / f"{name}.npz")


if __name__ == "__main__":
    numpyro.enable_x64()
    # Later commits bear this version too, though they may trace a model otherwise.
    numpyro_coarea.__version__ += f"+{sys.argv[1]}"
    if sys.argv[1] == FOLDER.name:
        write_first_release()
    for each in sys.argv[2:]:
        write_run(FOLDER.with_name(sys.argv[1]), each)
