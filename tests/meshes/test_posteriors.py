"""The sampler on the package's own solver and prior."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from mesh_cases import box
from numpyro.diagnostics import effective_sample_size
from scipy import special, stats
from support import assert_mean, draws_of, driven, normal, run

from benchmarks.wells import Wells
from numpyro_coarea import CoCoS, ConstraintError, constraint, diagnose, load, pde, save

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
PLACES = np.random.default_rng(0).uniform(0.1, 0.9, (8, 2))


def readings(mesh, z, sd, length):
    """Of an unknown source, in which they are linear."""
    source = pde.MaternField(mesh)(z, sd=sd, length=length)
    return pde.PointSensors(mesh, PLACES)(pde.Diffusion(mesh, "x0")(0.0, source))


def source_model(mesh, y):
    sd, length = (numpyro.sample(name, dist.LogNormal(-1.0, 0.5)) for name in ("sd", "length"))
    constraint("y", readings(mesh, normal("z", *mesh.shape), sd, length), obs=y)


def test_an_unknown_amplitude_and_length_meet_their_quadrature(tmp_path):
    mesh = box(11)
    y = np.asarray(readings(mesh, np.random.default_rng(1).normal(size=144), 0.8, 0.2))
    logs, heights, slopes = np.linspace(-4, 2, 61), [], jax.jit(jax.jacrev(readings, 1))
    for length in np.exp(logs):
        root = slopes(mesh, np.zeros(144), 1.0, length)
        misfit, log_det = y @ np.linalg.solve(root @ root.T, y), np.linalg.slogdet(root @ root.T)[1]
        heights.append(
            [-misfit / 2 * np.exp(-2 * logs) - c * (8 * logs + log_det / 2) for c in (1, 0)]
        )
    prior = stats.norm.logpdf(logs, -1, 0.5)
    weights = special.softmax(np.swapaxes(heights, 0, 1) + prior + prior[:, None], axis=(1, 2))
    exact, without_factor = np.column_stack([weights.sum(1) @ logs, weights.sum(2) @ logs])

    mcmc = run(source_model, mesh, y, draws=2000, warmup=200)
    draws = draws_of(mcmc)
    assert mcmc.last_state.plan.is_low_budget
    found = np.log(np.stack([draws["sd"], draws["length"]], axis=-1))
    assert_mean(found[..., 0], exact[0], unlike=without_factor[0])
    assert_mean(found[..., 1], exact[1])
    assert_mean((found[..., 0] - exact[0]) ** 2, weights[0].sum(0) @ (logs - exact[0]) ** 2)

    save(mcmc, path := tmp_path / "run.npz")
    assert load(path, source_model, pickle.loads(pickle.dumps(mesh)), y).num_samples == 2000
    with pytest.raises(ConstraintError, match="another run"):
        load(path, source_model, box(11, shake=0.2), y)


def test_ten_heads_on_a_coarse_mesh_at_their_price():
    wells = Wells.of(300, 10)
    heads, before = np.asarray(wells.heads(wells.truth(0))), wells.aquifer.calls.forward
    kernel = CoCoS(wells.model)
    mcmc = driven(kernel, jax.random.key(0), heads, draws=800, warmup=300)
    spent = wells.aquifer.calls.forward - before - kernel.budget.spent.solves
    np.testing.assert_allclose(spent, 800 * kernel.budget.per_draw.solves, rtol=0.2)
    assert spent < 40 * np.median(effective_sample_size(wells.quantities(mcmc.get_samples())[None]))
    assert diagnose(mcmc).ok
