import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flows.cases import BRIEF, DATA, KEY, VERSION_1, linear
from numpy.testing import assert_allclose, assert_array_equal

from numpyro_coarea import ConstraintError, constraint
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.flows.networks import transport
from numpyro_coarea.flows.networks.normalisers import DataNormaliser

NEW_PROCESS = """
import sys, jax, numpy
before = dict(jax.config.values)
from numpyro_coarea.flows import CoCoFlow
assert not {"arviz", "matplotlib"} & sys.modules.keys()
assert before.items() <= jax.config.values.items()
jax.config.update("jax_enable_x64", True)
draws = CoCoFlow.load(sys.argv[1]).sample(jax.random.key(0), 50, {"y": [0.8, -0.6]})
numpy.savez(sys.argv[2], **draws)
"""


def rewritten(folder, edit):
    with np.load(VERSION_1) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    edit(header, arrays)
    header = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(folder / "edited.npz", header=header, **arrays)
    return folder / "edited.npz"


@pytest.mark.slow
def test_a_saved_flow_gives_identical_draws_in_a_new_process(flow, tmp_path):
    paths = tmp_path / "flow", tmp_path / "draws.npz"
    flow.save(paths[0])
    subprocess.run([sys.executable, "-c", NEW_PROCESS, *paths], check=True)
    ours = flow.sample(KEY, 50, DATA)
    with np.load(paths[1]) as theirs:
        for name in ("level", "rate"):
            assert_array_equal(theirs[name], ours[name])
    assert CoCoFlow.load(paths[0]).record == flow.record


def test_the_file_of_version_1_means_what_it_meant(monkeypatch):
    def log_density(*args, original=transport.log_density):
        assert jax.config.jax_default_matmul_precision == "highest"  # or a GPU would round it
        return original(*args)

    monkeypatch.setattr(transport, "log_density", log_density)
    flow = CoCoFlow.load(VERSION_1, linear)
    then = json.loads(VERSION_1.with_suffix(".json").read_text())
    assert_allclose(flow.log_prob(then["samples"], DATA), then["log_prob"], atol=2e-3)
    assert flow.record.ok


def test_the_file_of_version_1_works_in_float32(float32):
    samples = CoCoFlow.load(VERSION_1, linear).sample(KEY, 10, DATA)
    assert samples["rate"].dtype == np.float32
    assert np.all(samples["rate"] > 0)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "flow").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(ConstraintError, match="No space"):
        CoCoFlow.load(VERSION_1).save(tmp_path / "flow")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[: len(raw) // 2],
        lambda raw: raw[:9000] + bytes([raw[9000] ^ 1]) + raw[9001:],
        lambda raw: b"a,b\n1,2\n",
    ],
    ids=["empty", "cut", "one bit", "text"],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    (tmp_path / "flow").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ConstraintError, match="damaged"):
        CoCoFlow.load(tmp_path / "flow")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header.update(version=2), "version 2.*Upgrade"),
        (lambda header, _: header.update(format="other"), "not a flow"),
        (lambda header, _: header["architecture"].update(objective="x"), "objective.*Upgrade"),
        (lambda header, _: header["architecture"].update(backbone="x"), "backbone.*Upgrade"),
        (lambda header, _: header["architecture"].update(width=7), "damaged"),
        (lambda _, arrays: arrays.pop("latents.scale"), "damaged"),
        (lambda _, arrays: arrays.update(extra=np.array([{}])), "allow_pickle"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(edit, message, tmp_path):
    with pytest.raises(ConstraintError, match=message):
        CoCoFlow.load(rewritten(tmp_path, edit))


def test_another_model_is_refused():
    with pytest.raises(ConstraintError, match="differ from those"):
        CoCoFlow.load(VERSION_1, linear, model_kwargs={"noise": 0.6})
    with pytest.raises(ConstraintError, match="has the sites"):
        CoCoFlow.load(VERSION_1, linear, (np.zeros((3, 2)),))
    with pytest.raises(ConstraintError, match="needs the flow's model"):
        CoCoFlow.load(VERSION_1).correct(KEY, DATA)


@pytest.mark.parametrize("units", [(1e-12, 1e-12), (1e12, 1e-12)], ids=["tiny", "mixed"])
def test_another_model_is_refused_in_any_units(units, tmp_path):
    def model(sign):
        x = numpyro.sample("x", dist.Normal().expand([2]).to_event(1))
        constraint("y", np.array(units) * jnp.stack([x[0], x[0] + sign * x[1]]), obs=None)

    flow = CoCoFlow.from_simulations(KEY, model, (1,), num_simulations=1000, **BRIEF)
    flow.save(tmp_path / "flow")
    assert CoCoFlow.load(tmp_path / "flow", model, (1,)).record == flow.record
    with pytest.raises(ConstraintError, match="differ from those"):
        CoCoFlow.load(tmp_path / "flow", model, (-1,))


def test_data_in_tiny_units_are_normalised():
    data = 1e-20 * np.random.default_rng(0).normal(size=(200, 2))
    assert_allclose(DataNormaliser.fit(data).encode(data).std(axis=0), 1, rtol=1e-6)
