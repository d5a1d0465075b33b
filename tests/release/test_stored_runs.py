"""Pickles and checkpoints of dbb307b, and the files of `save` and checkpoints of later folders."""

import os
import pickle
import shutil
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from release import cases
from release.cases import KEY
from support import chains_of, slow_but

from numpyro_coarea import CoCoS, ConstraintError, diagnose, load, run_with_checkpoints
from numpyro_coarea._util import archive
from numpyro_coarea.infer.storage import codec, version1

PICKLED = cases.FOLDER.with_name("dbb307b")
CHECKPOINTS = sorted(PICKLED.parent.glob("*/*_checkpoint.npz"))
CHECKPOINTS.sort(key=lambda path: path != PICKLED / "oldest_checkpoint.npz")
SAVED = [path for name in (*cases.KERNELS, "smc") for path in PICKLED.parent.glob(f"*/{name}.npz")]
KIND = "sampling checkpoint"


def label(path):
    return f"{path.parent.name}-{path.stem}"


def assert_stored_draws(run, folder, name):
    with np.load(folder / f"{name}_draws.npz") as stored:
        assert run.get_samples().keys() == stored.keys()
        for site, values in run.get_samples(group_by_chain=True).items():
            before = stored[site].reshape(len(values), -1, *values.shape[2:])
            assert_array_equal(values[:, : before.shape[1]], before)


@pytest.mark.parametrize("path", sorted(PICKLED.glob("*.pkl")), ids=label)
def test_a_pickle_opens_under_this_jax_or_any_later_one(path):
    if "oldest" not in path.stem and jax.__version_info__ < (0, 10, 2):
        pytest.skip("JAX's own pickles do not go back")
    run = pickle.loads(pickle.dumps(pickle.loads(path.read_bytes())))
    assert_stored_draws(run, PICKLED, path.stem)
    if path.stem == "oldest":
        key = run.last_state.rng_key
        assert key.dtype == KEY.dtype
        assert jax.random.fold_in(key, 1) == jax.random.fold_in(KEY, 1)


@pytest.mark.parametrize("path", CHECKPOINTS, ids=label)
def test_every_checkpoint_is_read_whole(path):
    header, stored = codec.read(path, KIND)
    stored = version1.read(path, KIND, stored) if header["version"] == 1 else stored
    assert np.all(stored["states"][0].i == stored["num_done"])
    assert stored["states"][0].rng_key.dtype == KEY.dtype


@pytest.mark.parametrize("path", slow_but([0], CHECKPOINTS), ids=label)
def test_a_checkpoint_keeps_its_draws_and_goes_on(path, tmp_path):
    name, copy = path.stem.removesuffix("_checkpoint"), shutil.copy(path, tmp_path)
    mcmc = run_with_checkpoints(cases.unrun(name.replace("unfinished", "oldest"), 30), copy, KEY)
    if name != "unfinished":
        assert_stored_draws(mcmc, path.parent, name)
    assert all(np.ptp(v[:, 10:], axis=1).any() for v in mcmc.get_samples(True).values())
    assert codec.read(copy, KIND)[1]["num_done"] == 230
    if name != "nuts":
        assert diagnose(mcmc).sites["c"].max_residual < 1e-6


@pytest.mark.parametrize("path", SAVED, ids=label)
def test_a_saved_run_opens(path):
    model = cases.curve if path.stem == "smc" else cases.KERNELS[path.stem][0]().model
    assert_stored_draws(load(path, model), path.parent, path.stem)


def test_version_one_is_refused_for_a_change_that_only_its_draws_show(tmp_path):
    path = shutil.copy(PICKLED / "oldest_checkpoint.npz", tmp_path)
    for kernel, cause in [
        (CoCoS(partial(cases.walled, 100.0), proposal="hmc"), "differ at the kept draws"),
        (CoCoS(cases.walled, proposal="nuts"), "its proposal is hmc, not nuts"),
        (CoCoS(cases.noisy, proposal="hmc"), "differ at site 'c'"),
    ]:
        with pytest.raises(ConstraintError, match=cause):
            run_with_checkpoints(chains_of(kernel, draws=20, warmup=200), path, KEY)
    assert codec.read(path, KIND)[0]["version"] == 1


class Calling:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_pickle_that_would_make_a_folder_is_refused_and_makes_none(tmp_path):
    path, folder = tmp_path / "run.npz", str(tmp_path / "made")
    header, _ = archive.read(PICKLED / "oldest_checkpoint.npz", KIND, 1)
    rebuild = jax.device_put(0).__reduce__()[0]  # which calls its first argument
    for payload, cause in [
        (Calling(os.mkdir, (folder,)), "mkdir, which no checkpoint holds"),
        (Calling(rebuild, (os.mkdir, (folder,), (), {})), "mkdir, which no checkpoint holds"),
        (np.array([None]), "an array of object"),
    ]:
        stored = np.frombuffer(pickle.dumps({"states": payload}), np.uint8)
        archive.write(path, "checkpoint", 1, header, {"progress": stored})
        with pytest.raises(ConstraintError, match=cause):
            run_with_checkpoints(cases.unrun("oldest"), path, KEY)
    assert list(tmp_path.iterdir()) == [path]
