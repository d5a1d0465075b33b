"""The default models against numbers that were computed elsewhere."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_coarea import pde

FIXTURES = Path(__file__).parents[1] / "fixtures"
BENCHMARK = Path(__file__).parents[3] / "shared" / "data" / "poisson-benchmark"


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        *[(f"darcy1d_d{d}_{seed}", pde.Darcy1D(d)) for d in (8, 16) for seed in range(3)],
        ("burgers1d_d8_0", pde.Burgers1D()),
        ("burgers1d_d16_0", pde.Burgers1D(16)),
        ("darcy2d_d64_0", pde.Darcy2D()),
        ("darcy2d_d64_0", pde.Darcy2D(method="cg")),
    ],
)
def test_feasible_point_gives_the_observed_values(name, forward):
    reference = json.loads((FIXTURES / f"{name}.json").read_text())
    assert_allclose(forward(reference["feasible_point"]), reference["observed"], rtol=1e-11)


@pytest.mark.skipif(not BENCHMARK.is_dir(), reason="the benchmark's files are not distributed")
@pytest.mark.parametrize("case", [3, 8])
def test_poisson_benchmark_reproduces_the_published_vectors(case):
    def load(name):
        return np.loadtxt(BENCHMARK / name).ravel()

    readings = pde.PoissonBenchmark()(np.log(load(f"input.{case}.txt")))
    assert_allclose(readings, load(f"output.{case}.z.txt"), rtol=0, atol=1e-11)
    log_likelihood = -np.sum((readings - load("z_hat.txt")) ** 2) / (2 * 0.05**2)
    assert_allclose(log_likelihood, load(f"output.{case}.loglikelihood.txt"), rtol=1e-9)


def test_layered_darcy_has_the_stated_grid_source_and_sensors():
    forward = pde.Darcy2D.layered()
    source = np.repeat([1000, 2000, 3000], [43, 11, 11]) * np.ones((65, 1))
    assert forward.solver == pde.Darcy2D(num_cells=64, source=source).solver
    assert forward.field == pde.GaussianField(pde.Grid(64, ndim=2), 64, kappa=3, alpha=2)
    values = np.random.default_rng(0).normal(size=(65, 65))
    assert_allclose(forward.sensors(values), values[8:-1:8, 8:-1:8].ravel())
