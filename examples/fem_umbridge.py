"""The solver of `fem_darcy.py` behind a UM-Bridge server. Needs scikit-fem and umbridge."""

import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import fem_darcy
import jax
import numpy as np
import numpyro
import umbridge
from aiohttp import web
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, diagnose, run_with_checkpoints
from numpyro_coarea.external import ExternalModel


class ServedPlate(umbridge.Model):
    def get_input_sizes(self, config: dict) -> list[int]:
        return [len(fem_darcy.WAVES)]

    def get_output_sizes(self, config: dict) -> list[int]:
        return [len(fem_darcy.GAUGES)]

    def __call__(self, parameters: list, config: dict) -> list:
        return [fem_darcy.forward(np.array(parameters[0])).tolist()]

    def gradient(
        self, out_wrt: int, in_wrt: int, parameters: list, sens: list, config: dict
    ) -> list:
        return fem_darcy.adjoint(np.array(parameters[0]), np.array(sens)).tolist()

    def supports_evaluate(self) -> bool:
        return True

    def supports_gradient(self) -> bool:
        return True


def serve(models: list[umbridge.Model], port: int) -> None:
    # umbridge has no argument for the host, and would listen on every interface.
    web.run_app = partial(web.run_app, host="127.0.0.1", print=None)
    umbridge.serve_models(models, port)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(models: list[umbridge.Model], port: int) -> Iterator[multiprocessing.Process]:
    """In a process of its own, once it is listening."""
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(models, port))
    process.start()
    try:
        while process.is_alive() and not _is_listening(port):
            time.sleep(0.1)
        yield process
    finally:
        process.kill()
        process.join()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(output: Path = Path("output"), num_samples: int = 1000, num_warmup: int = 100) -> MCMC:
    output.mkdir(parents=True, exist_ok=True)
    mcmc = MCMC(CoCoS(fem_darcy.model), num_warmup=num_warmup, num_samples=num_samples)
    with server([ServedPlate("plate")], port := free_port()):
        solver = ExternalModel.from_umbridge(f"http://127.0.0.1:{port}", "plate")
        readings = solver(fem_darcy.TRUTH)
        # Stop this at any time. The next run goes on from the file.
        run_with_checkpoints(mcmc, output / "fem_umbridge.npz", jax.random.key(0), solver, readings)
        print(diagnose(mcmc))
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
