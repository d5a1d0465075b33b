import ipaddress
import os
import socket
import subprocess
import sys

import arviz as az
import pytest
from support import ROOT, assert_mean, reference


def hostname_is_loopback():
    try:
        addresses = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in addresses)


@pytest.mark.slow
def test_two_processes_give_one_arviz_object(tmp_path):
    if not hostname_is_loopback():
        pytest.skip("the collectives listen on the host's name, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, ROOT / "examples" / "many_machines.py", "--coordinator", address]
    command += ["--processes", "2", "--output", tmp_path / "all.nc", "--process"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([*command, str(i)], env=environment) for i in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    theta = az.from_netcdf(tmp_path / "all.nc").posterior["theta"].values
    assert theta.shape == (4, 1000, 4)
    assert len(set(theta[:, 0, 0])) == 4
    assert_mean(theta, reference("quadric")["mean"], error=0.001)
