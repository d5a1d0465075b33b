"""A saved run is the run, and is refused for another model."""

import copy
import json
import tempfile
from contextlib import nullcontext
from functools import partial
from tempfile import mkdtemp

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_array_equal
from numpyro.infer import NUTS, init_to_value
from support import chains_of, normal, plane

import numpyro_coarea
from numpyro_coarea import (
    CoCoS,
    CoCoSMC,
    ConstraintError,
    baselines,
    constraint,
    diagnose,
    load,
    run_with_checkpoints,
    save,
)
from numpyro_coarea._util import archive
from numpyro_coarea.external import ExternalModel
from numpyro_coarea.infer.run import run_of
from numpyro_coarea.infer.storage import codec, identity
from numpyro_coarea.infer.storage.identity import Identity
from numpyro_coarea.infer.storage.kernels import kernel_from, options_of

KEY, TOTAL = jax.random.key(0), np.zeros(1)


def walled(total, k=0.1, edge=0.5):
    """The factor is zero near the start."""
    x = normal("x", 2)
    constraint("a/b.c", x.sum(keepdims=True), obs=total)
    numpyro.factor("wall", -k * jnp.maximum(x[0] - edge, 0) ** 2)
    numpyro.deterministic("header", 2 * x)


def unrun(model=walled, **options):
    kernel = CoCoS(model, **{"proposal": "hmc", **options})
    mcmc = chains_of(kernel, draws=41, warmup=40, chains=2, thinning=2, jit_model_args=True)
    mcmc.progress_bar = True  # or `MCMC` compiles for each run
    return mcmc


def assert_same(ours, theirs):
    jax.tree.map(partial(assert_array_equal, strict=True), ours, theirs)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A finished run, and a folder with its checkpoint and its saved file."""
    folder = tmp_path_factory.mktemp("stored")
    mcmc = run_with_checkpoints(unrun(), folder / "checkpoint", KEY, TOTAL)
    save(mcmc, folder / "run")
    return mcmc, folder


def test_a_loaded_run_gives_the_same_draws_and_findings_and_resumes(stored, capsys):
    mcmc, loaded = copy.copy(stored[0]), load(stored[1] / "run", walled, total=TOTAL)
    assert run_of(loaded).settings == run_of(mcmc).settings
    assert run_of(loaded).attributes == run_of(mcmc).attributes
    assert_same(loaded.get_samples(True), mcmc.get_samples(True))
    assert_same(loaded.get_extra_fields(), mcmc.get_extra_fields())
    assert str(diagnose(loaded)) == str(diagnose(mcmc))
    assert az.from_numpyro(loaded, log_likelihood=False).posterior["x"].shape == (2, 20, 2)
    loaded.print_summary()
    assert "x[1]" in capsys.readouterr().out
    for each in (mcmc, loaded):
        each.post_warmup_state = each.last_state
        each.run(each.last_state.rng_key, TOTAL)
    assert_same(loaded.get_samples(), mcmc.get_samples())
    save(loaded, stored[1] / "warm")
    assert_array_equal(load(stored[1] / "warm", walled, TOTAL).post_warmup_state.i, [81, 81])


@pytest.mark.parametrize("is_later", [False, True])
def test_another_model_or_other_data_is_refused(stored, is_later, monkeypatch):
    def longer(total):
        constraint("a/b.c", normal("x", 3).sum(keepdims=True), obs=total)

    path = stored[1] / "run"
    if is_later:
        monkeypatch.setattr(numpyro_coarea, "__version__", "99")
        monkeypatch.setattr(identity, "portable_digest", lambda _: ("another", np.zeros(1)))
    load(path, walled, TOTAL)
    for model, args, cause in [
        (walled, (TOTAL + 1e-6,), "differ at site 'a/b.c'"),
        (lambda total: walled(total, 100.0), (TOTAL,), "differ at site 'wall'"),
        (longer, (TOTAL,), r"site 'x' has shape \(3,\)"),
    ]:
        with pytest.raises(ConstraintError, match=cause):
            load(path, model, *args)


def test_what_no_draw_shows_is_seen_in_the_arguments_or_the_program():
    def described(model, *args):
        return Identity(model, args, {}).describe({"x": np.zeros((1, 1, 2))}, {"x": np.zeros(2)})

    def refusal(stored, model, *args):
        with pytest.raises(ConstraintError) as caught:
            Identity(model, args, {}).require(stored, "file")
        return str(caught.value)

    near, far = described(walled, TOTAL), described(walled, TOTAL, 0.1, 1e3)
    assert "site 'wall'" in refusal(near, lambda total: walled(total, 100.0), TOTAL)
    assert "argument `k`" in refusal(far, walled, TOTAL, 100.0, 1e3)
    assert "program differs" in refusal(far, lambda total: walled(total, 100.0, 1e3), TOTAL)


def test_an_outside_solver_is_asked_little_and_may_fail():
    def model(solver):
        constraint("c", solver(normal("x", 2)), obs=1.0)

    def solver(factor):
        def forward(x):
            return factor * x[:1] if x[0] < 99 else np.full(1, np.nan)

        return ExternalModel(forward, 1, jacobian=lambda x: np.eye(1, 2))

    first, draws = solver(1.0), {"x": np.arange(200.0).reshape(1, 100, 2)}
    stored = Identity(model, (first,), {}).describe(draws, {"x": np.ones(2)})
    assert (first.calls.forward, first.calls.rejections) == (6, 0)
    Identity(model, (solver(1.0),), {}).require(stored, "file")
    with pytest.raises(ConstraintError, match="differ at site 'c'"):
        Identity(model, (solver(1.001),), {}).require(stored, "file")
    edited = solver(factor := np.ones(1))  # which still remembers its answers at these points
    stored = Identity(model, (edited,), {}).describe(draws, {"x": np.ones(2)})
    factor *= 1.001
    with pytest.raises(ConstraintError, match="differ at site 'c'"):
        Identity(model, (edited,), {}).require(stored, "file")


def test_a_checkpoint_is_refused_for_another_option_or_a_far_change(stored):
    path = stored[1] / "checkpoint"
    before = path.read_bytes()
    for mcmc, cause in [
        (unrun(proposal="nuts"), "its proposal is hmc, not nuts"),
        (unrun(inverse_mass_matrix=np.ones(2)), "its inverse_mass_matrix is None"),
        (unrun(partial(walled, k=100.0)), "differ at site 'wall'"),
    ]:
        with pytest.raises(ConstraintError, match=cause):
            run_with_checkpoints(mcmc, path, KEY, TOTAL)
    assert path.read_bytes() == before


def test_a_wrong_file_is_named_and_left_as_it_is(stored, tmp_path):
    def refused(path, cause, opening=lambda path: load(path, walled, TOTAL)):
        before = path.read_bytes()
        with pytest.raises(ConstraintError, match=cause):
            opening(path)
        assert path.read_bytes() == before

    def resume(path):
        run_with_checkpoints(unrun(), path, KEY, TOTAL)

    run, other = stored[1] / "run", tmp_path / "other"
    refused(stored[1] / "checkpoint", "sampling_checkpoint' file, not a run")
    refused(run, "run' file, not a sampling checkpoint", resume)
    with jax.enable_x64(False):
        refused(run, "its precision is float64, not float32")
    other.write_bytes(run.read_bytes()[:-100])
    refused(other, "is damaged")
    archive.write(other, "run", 3, {}, {})
    refused(other, "format version 3")
    foreign = {"precision": "float64", "contents": {"record": "Popen", "fields": {}}}
    archive.write(other, "run", 2, foreign, {})
    refused(other, "is damaged.*Popen")
    archive.write(other, "checkpoint", 1, {"run": "", "rounds": []}, {})  # as it was released
    assert archive.read(other, "training checkpoint", 1)[0]["rounds"] == []
    refused(other, "training_checkpoint' file, not a sampling checkpoint", resume)
    archive.write(other, "checkpoint", 1, {"kernel": "CoCoS"}, {})
    refused(other, "not a training", lambda path: archive.read(path, "training checkpoint", 1))


def test_what_cannot_be_saved_is_refused(stored, tmp_path):
    changed = load(stored[1] / "run", walled, total := np.array(TOTAL))
    total += 1
    for run, cause in [
        (chains_of(NUTS(walled)), "not NUTS"),
        (unrun(), "Call `run` first"),
        (CoCoSMC(walled), "Call `run` first"),
        ("run.npz", "The run comes first"),
        (changed, "have changed since this run"),
    ]:
        with pytest.raises(ConstraintError, match=cause):
            save(run, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_data_that_were_changed_in_place_are_not_saved_with_the_draws(tmp_path):
    def model(readings):
        constraint("c", normal("x", 2, 2).sum(1), obs=readings)

    mcmc, readings = chains_of(CoCoS(model, proposal="hmc"), draws=5, warmup=5), np.ones(2)
    mcmc.run(jax.random.key(0), readings)
    readings *= -1
    with pytest.raises(ConstraintError, match="have changed since this run"):
        save(mcmc, tmp_path / "run")


def test_a_link_and_a_mode_are_kept_and_the_draft_of_a_kill_goes(tmp_path, monkeypatch):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with monkeypatch.context() as patch:  # a killed process tidies nothing
        patch.setattr(tempfile, "TemporaryDirectory", lambda **k: nullcontext(mkdtemp(**k)))
        archive.write(link, "run", 2, {}, {})
    assert len(list(tmp_path.glob(".partial-*"))) == 1
    archive.write(link, "run", 2, {"a": 1}, {})
    assert sorted(tmp_path.iterdir()) == [link, target]
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert archive.read(target, "run", 2)[0]["a"] == 1


def test_any_name_and_every_kind_of_value_comes_back(tmp_path):
    names = ["header", "a/b", "a.b", "a_b", "../é\0", "array", "file", ""]
    contents = {"sites": {name: np.full(2, i) for i, name in enumerate(names)}}
    contents["others"] = {("a", "b"): [None, (np.inf, 1, "text", True)], ("c",): np.zeros((0, 2))}
    contents["key"] = jax.random.split(jax.random.key(1, impl="rbg"))
    codec.write(tmp_path / "file", "run", {}, contents)
    header, found = codec.read(tmp_path / "file", "run")
    assert (found.pop("key") == contents.pop("key")).all()
    assert_same(found, contents)
    json.dumps(header, allow_nan=False)
    assert all(codec.record_class(name).__name__ == name for name in codec.RECORDS)


@pytest.mark.parametrize(
    "kernel",
    [
        CoCoS(plane, max_tree_depth=10, forward_mode_differentiation=True),
        CoCoS(plane, dense_mass=[("x",)], inverse_mass_matrix={("x",): np.eye(3)}),
        CoCoS(plane, proposal="hmc", num_steps=3, init_strategy=init_to_value(values={"x": TOTAL})),
        baselines.Tikhonov(plane, damping=0.1, proposal="random_walk"),
        baselines.Hausdorff(plane),
    ],
)
def test_a_kernel_keeps_its_options(kernel):
    options = codec.decode(codec.encode(options_of(kernel), arrays := {}), arrays)
    again = kernel_from(type(kernel).__name__, options, plane)
    assert (type(again), again._max_tree_depth) == (type(kernel), kernel._max_tree_depth)
    assert codec.are_equal(options_of(again), options_of(kernel))
    assert options["init_strategy"] is not None


def test_particles_keep_their_evidence_in_float32(float32, tmp_path):
    smc = CoCoSMC(plane, num_particles=100, progress_bar=False)
    smc.run(KEY, 2.0)
    save(smc, tmp_path / "run")
    loaded = load(tmp_path / "run", plane, 2.0)
    assert_same(loaded.get_samples(), smc.get_samples())
    assert (loaded.log_evidence, loaded.log_evidence_se) == (smc.log_evidence, smc.log_evidence_se)
    assert str(diagnose(loaded)) == str(diagnose(smc))
    assert loaded.to_arviz().posterior["x"].shape == (1, 100, 3)
    with pytest.raises(ConstraintError, match="differ at site 'total'"):
        load(tmp_path / "run", plane, 2.01)
