"""A large solver on one core, with JAX's defaults: python one_core.py PRECISION PART..."""

# ruff: noqa: E402
import os
import sys

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC
from scipy import sparse

jax.config.update("jax_enable_x64", sys.argv[1] == "float64")
assert len(jax.devices()) == 1  # which starts JAX before the package is imported

from numpyro_coarea import CoCoS, constraint
from numpyro_coarea.external import ExternalModel

SIZE = 200_000
WAVES = np.cos(np.outer([1, 2], np.arange(SIZE))) / SIZE**0.5


def forward(x):
    return np.sinh(WAVES @ x)


def adjoint(x, w):
    return w * np.cosh(WAVES @ x) @ WAVES


def pending(x):
    """A program whose input is not ready runs on one of XLA's threads, and not on the caller's."""
    return jax.jit(lambda x: x + 0 * jnp.sin(jnp.outer(x, np.arange(30))).sum(axis=1))(x)


def called():
    x, narrow = np.linspace(-1, 1, SIZE), ExternalModel(forward, 2, vjp=adjoint)
    by_adjoint = ExternalModel(np.sin, SIZE, vjp=lambda x, w: w * np.cos(x))
    by_matrix = ExternalModel(np.sin, SIZE, jacobian=lambda x: sparse.diags_array(np.cos(x)))
    for fn, right in [
        (narrow, forward(x)),
        (jax.jacobian(narrow), [adjoint(x, w) for w in np.eye(2)]),
        (jax.grad(lambda x: by_adjoint(x).sum()), np.cos(x)),
        (jax.grad(lambda x: by_matrix(x).sum()), np.cos(x)),
        (lambda x: jax.vmap(by_adjoint)(jnp.stack([x, -x])), np.sin([x, -x])),
    ]:
        assert_allclose(jax.jit(fn)(pending(x)), right, atol=1e-6)


def in_local_precision():
    """The context does not reach XLA's threads."""
    with jax.enable_x64(True):
        x, solver = np.linspace(-1, 1, SIZE), ExternalModel(forward, 2, vjp=adjoint)
        assert_array_equal(jax.jit(solver)(pending(x)), forward(x))


def model(solver, y):
    x = numpyro.sample("x", dist.Normal().expand([SIZE]).to_event(1))
    constraint("y", solver(x), obs=y)


def sampled():
    y, start = np.array([0.5, -0.2]), np.random.default_rng(0).normal(size=SIZE)
    mcmc = MCMC(CoCoS(model), num_warmup=2, num_samples=4, progress_bar=False)
    # A start spares the search for basins, which is thousands of solves.
    mcmc.run(jax.random.key(0), ExternalModel(forward, 2, vjp=adjoint), y, init_params={"x": start})
    draws = np.asarray(mcmc.get_samples()["x"], float)
    assert_allclose([forward(x) for x in draws], [y] * 4, atol=1e-2)
    assert np.ptp(draws, axis=0).any()


for part in sys.argv[2:]:
    globals()[part]()
# `getrusage` would give the peak of the process that started this one.
print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024)
