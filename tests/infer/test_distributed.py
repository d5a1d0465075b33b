import ipaddress
import os
import socket
import subprocess
import sys

import arviz as az
import jax
import pytest
from numpyro.infer import NUTS
from support import ROOT, assert_mean, chains_of, plane, reference

from numpyro_coarea import ConstraintError, run_distributed


def hostname_is_loopback():
    try:
        addresses = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in addresses)


def run_two(script, *options):
    """Each process gets the options, the coordinator's address and its own number."""
    if not hostname_is_loopback():
        pytest.skip("the collectives listen on the host's name, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, script, *options, "--coordinator", address, "--process"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([*command, str(i)], env=environment) for i in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_another_kernel_is_refused_before_it_samples():
    mcmc = chains_of(NUTS(plane))
    with pytest.raises(ConstraintError, match="with CoCoS, not NUTS"):
        run_distributed(mcmc, jax.random.key(0), 3.0, 0.1)
    assert mcmc.last_state is None


@pytest.mark.slow
def test_processes_that_differ_fail_or_end_apart():
    run_two(ROOT / "tests" / "infer" / "uneven_processes.py")


@pytest.mark.slow
def test_two_processes_give_one_arviz_object(tmp_path):
    options = "--processes", "2", "--output", tmp_path / "all.nc"
    run_two(ROOT / "examples" / "many_machines.py", *options)
    theta = az.from_netcdf(tmp_path / "all.nc").posterior["theta"].values
    assert theta.shape == (4, 1000, 4)
    assert len(set(theta[:, 0, 0])) == 4
    assert_mean(theta, reference("quadric")["mean"], error=0.001)
