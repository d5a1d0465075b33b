"""A real UM-Bridge server and a real Dask cluster, both on loopback, and their loss in a run."""

import os
import signal
import threading
from contextlib import contextmanager

import fem_darcy
import fem_dask
import fem_umbridge
import jax
import numpy as np
import psutil
import pytest
from distributed import Client
from served_models import Blocks, ServedRod
from support import chains_of, draws_of, reference

from benchmarks.numpy_darcy import Rod, model
from numpyro_coarea import CoCoS, ConstraintError, ConstraintWarning, diagnose, run_with_checkpoints
from numpyro_coarea.external import ExternalModel, workers

pytestmark = pytest.mark.slow
Y = np.array(reference("darcy1d_d8_0")["observed"])
MODELS = [
    ServedRod("adjoint", "vjp"),
    ServedRod("both", "vjp", "jvp"),
    ServedRod("plain"),
    Blocks("blocks"),
]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(workers, "_FIRST_PAUSE", 0.01)


@pytest.fixture(scope="module")
def url():
    with fem_umbridge.server(MODELS, port := fem_umbridge.free_port()) as process:
        assert listening_at(process.pid) == {"127.0.0.1"}
        yield f"http://127.0.0.1:{port}"


def listening_at(pid):
    sockets = psutil.Process(pid).net_connections()
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def short_run(solver, path):
    mcmc = chains_of(CoCoS(model, proposal="hmc"), draws=15, warmup=10)
    return run_with_checkpoints(mcmc, path, jax.random.key(0), solver, Y)


@contextmanager
def once_it_has_solved(solver, count, action):
    def watch():
        while not is_over.wait(0.002):
            if solver.calls.forward >= count:
                return action()
        return None

    is_over = threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    solver = Rod().wrapped("vjp")
    draws = draws_of(short_run(solver, tmp_path_factory.mktemp("run") / "run.npz"))["theta"]
    return draws, solver.calls.forward


def test_the_server_is_asked_what_it_supports(url):
    x = np.linspace(-1, 1, 8)
    both = ExternalModel.from_umbridge(url + "/", "both")
    np.testing.assert_allclose(jax.jacfwd(both)(x), Rod().jacobian(x), atol=1e-14)
    assert (both.calls.vjp, both.calls.jvp) == (3, 0)
    with pytest.warns(ConstraintWarning, match="finite differences"):
        plain = ExternalModel.from_umbridge(url, "plain")
    np.testing.assert_allclose(jax.jacfwd(plain)(x), Rod().jacobian(x), atol=1e-9)
    with pytest.raises(ConstraintError, match="takes 8 numbers"):
        both(np.ones(5))
    with pytest.raises(ConstraintError, match=r"Supported models are.*blocks"):
        ExternalModel.from_umbridge(url, "none")
    with pytest.raises(ConstraintError, match="its server is running"):
        ExternalModel.from_umbridge(f"http://127.0.0.1:{fem_umbridge.free_port()}")


def test_blocks_a_config_and_failures_on_the_server(url):
    solver = ExternalModel.from_umbridge(url, "blocks", config={"factor": 2})
    np.testing.assert_allclose(solver([3.0, 4.0, 5.0]), [24, 30, 3**0.5])
    assert max(solver.check([3.0, 4.0, 5.0]).values()) < 1e-7
    assert np.isnan(solver([-1.0, 1.0, 1.0])).all()
    assert "NaN" in solver.calls.first_failure
    assert np.isnan(solver([0.0, 1.0, 1.0])).all()
    assert solver.calls.failures == 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_run_whose_server_is_lost_resumes_to_the_same_draws(how, undisturbed, tmp_path):
    (draws, total), port, path = undisturbed, fem_umbridge.free_port(), tmp_path / "run.npz"
    options = {"url": f"http://127.0.0.1:{port}", "name": "adjoint", "timeout": 2, "retries": 1}
    with fem_umbridge.server(MODELS, port) as process:
        solver = ExternalModel.from_umbridge(**options)
        with (
            once_it_has_solved(solver, 2 * total // 3, lambda: os.kill(process.pid, how)),
            pytest.raises(ConstraintError, match="no answer"),
        ):
            short_run(solver, path)
    with fem_umbridge.server(MODELS, port):
        resumed = short_run(solver := ExternalModel.from_umbridge(**options), path)
    np.testing.assert_array_equal(draws_of(resumed)["theta"], draws)
    assert solver.calls.failures == 0
    assert total <= solver.calls.forward < 1.3 * total


def test_a_run_that_loses_a_worker_or_its_cluster_gives_the_same_draws(undisturbed, tmp_path):
    (draws, total), path = undisturbed, tmp_path / "run.npz"
    with fem_dask.local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        pids = list(client.run(os.getpid).values())
        assert set().union(*map(listening_at, [os.getpid(), *pids])) == {"127.0.0.1"}
        solver = Rod().wrapped("vjp", executor=client.get_executor())
        with (
            once_it_has_solved(solver, total // 3, lambda: os.kill(pids[0], signal.SIGKILL)),
            once_it_has_solved(solver, 2 * total // 3, client.close),
            pytest.raises(ConstraintError, match="no answer"),
        ):
            short_run(solver, path)
        assert not psutil.pid_exists(pids[0])
        with Client(cluster, set_as_default=False) as again:
            resumed = short_run(solver := Rod().wrapped("vjp", executor=again.get_executor()), path)
    np.testing.assert_array_equal(draws_of(resumed)["theta"], draws)
    assert solver.calls.failures == 0


def test_the_finite_element_example(tmp_path):
    mcmc = fem_darcy.main(tmp_path, num_samples=500)
    assert diagnose(mcmc).ok
    theta = draws_of(mcmc)["theta"][0]
    np.testing.assert_allclose(
        fem_darcy.forward(theta[-1]), fem_darcy.forward(fem_darcy.TRUTH), 1e-7
    )
    # The truth is a draw from the posterior, so it is as far from the mean as the others are.
    values, vectors = np.linalg.eigh(np.cov(theta.T))
    distances = (
        ((np.vstack([theta, fem_darcy.TRUTH]) - theta.mean(axis=0)) @ vectors) ** 2 / values
    ).sum(1)
    assert distances[-1] < distances[:-1].max()


def test_the_same_example_on_a_server_and_on_a_cluster(tmp_path):
    runs = [each.main(tmp_path, num_samples=5, num_warmup=5) for each in (fem_umbridge, fem_dask)]
    served, shared = (draws_of(mcmc)["theta"][0] for mcmc in runs)
    np.testing.assert_array_equal(served, shared)
    np.testing.assert_allclose(
        fem_darcy.forward(served[-1]), fem_darcy.forward(fem_darcy.TRUTH), 1e-6
    )
