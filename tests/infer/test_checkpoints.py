"""A run in pieces gives the draws of a run in one."""

import os
import signal
import subprocess
import sys
import time

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from support import ROOT, chains_of, curve, draws_of, plane, slow_but

from numpyro_coarea import CoCoS, ConstraintError, constraint, diagnose, run_with_checkpoints
from numpyro_coarea._util import archive

KEY = jax.random.key(0)


def with_deterministic(total, noise=None):
    plane(total, noise)
    numpyro.deterministic("twice", 2.0 * total)


def interrupted(monkeypatch, num_saves):
    """As Ctrl-C would, just before a save. The one on the way out is left to fail too."""
    write, saves = archive.write, iter(range(num_saves))

    def failing(*args):
        if next(saves, None) is None:
            raise KeyboardInterrupt
        write(*args)

    monkeypatch.setattr(archive, "write", failing)


@pytest.mark.parametrize(
    ("kernel", "options"),
    slow_but(
        [0],
        [
            (lambda: CoCoS(with_deterministic, proposal="hmc"), {"thinning": 3}),
            (lambda: CoCoS(with_deterministic), {"chains": 2, "chain_method": "sequential"}),
            (lambda: CoCoS(with_deterministic), {"chains": 3}),
            (lambda: NUTS(with_deterministic), {"chains": 2}),
        ],
    ),
)
def test_interruptions_change_no_draw(kernel, options, tmp_path, monkeypatch):
    def fresh():
        return chains_of(kernel(), draws=50, warmup=60, **options)

    fields = {"extra_fields": ["energy", "adapt_state.step_size", "z.x"], "noise": 0.1}
    plain, path = fresh(), tmp_path / "run.npz"
    plain.run(KEY, 3.0, **fields)
    for num_saves in (25, 52):  # within warm-up, and then within a block of jumps
        with monkeypatch.context() as patch:
            interrupted(patch, num_saves)
            with pytest.raises(KeyboardInterrupt):
                run_with_checkpoints(fresh(), path, KEY, 3.0, checkpoint_seconds=0, **fields)
    resumed = run_with_checkpoints(fresh(), path, KEY, 3.0, **fields)
    whole = run_with_checkpoints(fresh(), tmp_path / "whole.npz", KEY, 3.0, **fields)
    jax.tree.map(np.testing.assert_array_equal, resumed._states, whole._states)
    # Another compiled loop rounds otherwise.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), whole._states, plain._states
    )
    assert az.from_numpyro(resumed).posterior["x"].shape == draws_of(plain)["x"].shape
    assert isinstance(plain.sampler, NUTS) or diagnose(resumed).sites["total"].num_rows == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["run.npz", "whole.npz"]


@pytest.mark.slow
def test_a_finished_run_is_extended_and_another_run_is_refused(tmp_path):
    def go(path=tmp_path / "run.npz", key=KEY, y=1.0, **options):
        mcmc = chains_of(CoCoS(curve), **{"draws": 20, "warmup": 10, **options})
        return draws_of(run_with_checkpoints(mcmc, path, key, y))["x"]

    first = go()
    np.testing.assert_array_equal(go(draws=40), go(tmp_path / "long.npz", draws=40))
    np.testing.assert_array_equal(go(), first)
    stored = (tmp_path / "run.npz").read_bytes()
    for change, message in [
        ({"y": 1.001}, "differ at site 'c'"),
        ({"key": jax.random.key(1)}, "its key is"),
        ({"warmup": 11}, "its num_warmup is 10, not 11"),
        ({"path": tmp_path / "no" / "run.npz"}, "Cannot write the sampling checkpoint"),
    ]:
        with pytest.raises(ConstraintError, match=message):
            go(**change)
    assert (tmp_path / "run.npz").read_bytes() == stored
    (tmp_path / "run.npz").write_bytes(stored[:-100])
    with pytest.raises(ConstraintError, match="is damaged"):
        go()


@pytest.mark.slow
def test_a_small_change_of_the_model_is_refused(tmp_path):
    def model(law=dist.Normal, weight=1.0, row=(1.0, -1, 0), y=0.3):
        x = numpyro.sample("x", law(0.0, 1.0).expand([3]))
        constraint("balance", np.array(row) @ x)
        with numpyro.handlers.scale(scale=weight):
            numpyro.sample("y", dist.Normal(x[:2], np.r_[1e9, 1]), obs=np.r_[2e9, y])

    def go(**change):
        mcmc = chains_of(CoCoS(model, proposal="hmc"), draws=5, warmup=5)
        path, start = tmp_path / "run.npz", {"x": np.zeros(3)}
        return run_with_checkpoints(mcmc, path, KEY, init_params=start, **change)

    go()
    for change, site in [
        ({"law": dist.Cauchy}, "x"),
        ({"weight": 100.0}, "y"),
        ({"row": (1.0, 0, -1)}, "balance"),
        ({"y": 0.31}, "y"),
    ]:
        with pytest.raises(ConstraintError, match=f"differ at site '{site}'"):
            go(**change)


SCRIPT = """
import sys, jax, numpy, numpyro_coarea, support
jax.config.update("jax_enable_x64", True)
mcmc = support.chains_of(numpyro_coarea.CoCoS(support.curve), draws=400, warmup=60)
numpyro_coarea.run_with_checkpoints(
    mcmc, sys.argv[1], jax.random.key(0), checkpoint_seconds=float(sys.argv[2])
)
print(numpy.asarray(mcmc.get_samples()["x"]).tolist())
"""


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_draws(tmp_path):
    def launch(path, seconds):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))}
        env["PYTHONHASHSEED"] = str(next(hash_seeds))
        command = [sys.executable, "-c", SCRIPT, path, str(seconds)]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    hash_seeds = iter([0, 1, 0])  # under which NumPyro orders a normal's parameters differently
    path, sizes = tmp_path / "run.npz", set()
    with launch(path, 0) as process:
        while len(sizes) < 10 and process.poll() is None:  # it grows with each draw
            time.sleep(0.005)
            sizes |= {path.stat().st_size} if path.exists() else set()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, whole = (launch(each, 60).communicate()[0] for each in (path, tmp_path / "whole.npz"))
    assert resumed == whole
    assert whole.count(",") == 399
