"""What was stored with a release opens, and programs written against it keep working."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from release import cases
from release.cases import DATA, FOLDER, KEY
from support import assert_mean, chains_of, draws_of

from numpyro_coarea import CoCoS, diagnose, run_with_checkpoints
from numpyro_coarea.flows import CoCoFlow

DRAWS = dict(np.load(FOLDER / "draws.npz"))
# JAX's own pickles, and its fast generator, do not go back to releases before the one that wrote.
needs_their_jax = pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="an older JAX")


def unpickled(name):
    run = pickle.loads((FOLDER / f"{name}.pkl").read_bytes())
    stored = {path.split("/")[1]: DRAWS[path] for path in DRAWS if path.startswith(f"{name}/")}
    assert run.get_samples().keys() == stored.keys()
    for site, values in stored.items():
        assert_array_equal(run.get_samples()[site], values)
    return run


def resumed(name, count):
    mcmc = unpickled(name)
    mcmc.post_warmup_state, mcmc.num_samples = mcmc.last_state, count
    mcmc.run(mcmc.last_state.rng_key, *mcmc._args)
    assert mcmc.last_state.i == 210 + count
    return mcmc


def test_every_exported_name_still_takes_its_arguments():
    now = cases.exported()
    for name, before in json.loads((FOLDER / "exported.json").read_text()).items():
        assert name in now
        if before is None:
            continue
        before = [each for each in before if each[0][0] != "_"]
        after = [each for each in now[name] if each[0][0] != "_"]
        if name == "numpyro_coarea.CoCoS":  # the same law, by moves that it chooses
            before = [[*e[:2], "'auto'"] if e[0] == "proposal" else e for e in before]
        ordered = [each for each in before if each[1].startswith("POSITIONAL")]
        assert after[: len(ordered)] == ordered, name
        assert all(each in after for each in before), name
        assert all(len(each) == 3 for each in after if each not in before), name


@pytest.mark.parametrize("name", cases.RUNS)
@needs_their_jax
def test_a_pickled_run_opens_and_pickles_again(name):
    mcmc = pickle.loads(pickle.dumps(unpickled(name)))
    assert mcmc.get_extra_fields()["half_log_det"].shape == (10,)


@needs_their_jax
def test_a_pickled_run_resumes_on_its_posterior():
    assert_mean(draws_of(resumed("handler", 4000))["x"], 0.2014, unlike=0.5063)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.RUNS)
@needs_their_jax
def test_every_pickled_run_resumes_on_its_surface(name):
    mcmc = resumed(name, 20)
    assert all(site.max_residual < 1e-6 for site in diagnose(mcmc).sites.values())
    assert all(np.ptp(values, axis=0).any() for values in mcmc.get_samples().values())


@pytest.mark.slow
def test_a_checkpoint_of_version_one_keeps_its_draws_and_goes_on(tmp_path):
    path = shutil.copy(FOLDER.parent / "checkpoint_1.npz", tmp_path)
    stored, longer = (chains_of(CoCoS(cases.curve), draws=n, warmup=100) for n in (10, 3000))
    before = draws_of(run_with_checkpoints(stored, path, KEY))["x"]
    assert_array_equal(before[0], np.load(FOLDER.parent / "checkpoint_1_draws.npy"))
    after = draws_of(run_with_checkpoints(longer, path, KEY))["x"]
    assert_array_equal(after[:, :10], before)
    assert_mean(after, 0.2014, unlike=0.5063)


def test_pickled_particles_open_and_are_diagnosed():
    smc = unpickled("smc")
    assert_array_equal([smc.log_evidence, smc.log_evidence_se], DRAWS["smc_evidence"])
    assert diagnose(smc).sites["c"].max_residual < 1e-8


@pytest.mark.parametrize("name", cases.FLOWS)
def test_a_saved_flow_gives_its_draws_and_is_saved_as_it_was(name, tmp_path):
    flow = CoCoFlow.load(FOLDER / f"{name}.npz", cases.field_model, (cases.FLOWS[name],))
    drawn = flow.sample(KEY, 4, DATA)["theta"]
    assert drawn.shape == DRAWS[f"{name}/theta"].shape
    if not needs_their_jax.args[0]:
        assert_allclose(drawn, DRAWS[f"{name}/theta"], atol=1e-4)
    flow.save(tmp_path / "again.npz")
    with np.load(FOLDER / f"{name}.npz") as before, np.load(tmp_path / "again.npz") as after:
        assert before.keys() == after.keys()
        for entry in before:
            assert_array_equal(after[entry], before[entry])


@needs_their_jax
def test_a_flow_inside_a_pickled_run_gives_its_draws():
    (flow,) = unpickled("learned_prior")._args
    assert_allclose(flow.sample(KEY, 4, DATA)["theta"], DRAWS["unet/theta"], atol=1e-4)
