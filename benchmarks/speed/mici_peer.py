"""Mici's constrained NUTS on the same law, with every callback compiled."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mici
import numpy as np

from benchmarks.speed.rates import Run


def run_mici(
    forward: Callable,
    observed: np.ndarray,
    start: np.ndarray,
    seed: int,
    num_samples: int,
    num_warmup: int = 500,
) -> Run:
    """Mici cannot find a start, so it is given a feasible one for free."""
    system = _system(lambda theta: forward(theta) - observed, start)
    integrator = mici.integrators.ConstrainedLeapfrogIntegrator(system)
    sampler = mici.samplers.DynamicMultinomialHMC(system, integrator, np.random.default_rng(seed))
    options = {"n_worker": 1, "display_progress": False}
    warm, *_ = sampler.sample_chains(num_warmup, 0, [start], **options)
    warmed = time.process_time()
    _, traces, _ = sampler.sample_chains(0, num_samples, warm, adapters=[], **options)
    seconds = time.process_time() - warmed
    draws = np.asarray(traces["pos"])
    return Run(draws, seconds)


def _system(residual: Callable, example: np.ndarray) -> mici.systems.System:
    jacobian = jax.jacrev(residual)
    value = jax.jit(residual)
    value_and_jacobian = jax.jit(lambda theta: (jacobian(theta), residual(theta)))

    @jax.jit
    def hessian_product(theta: jax.Array, matrix: jax.Array) -> jax.Array:
        return jax.grad(lambda theta: jnp.sum(jacobian(theta) * matrix))(theta)

    def jacob_constr(theta: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(np.asarray, value_and_jacobian(theta)))

    def mhp_constr(theta: np.ndarray) -> tuple:
        return lambda matrix: np.asarray(hessian_product(theta, matrix)), *jacob_constr(theta)

    value(example)
    product, matrix, _ = mhp_constr(example)
    product(matrix)
    return mici.systems.DenseConstrainedEuclideanMetricSystem(
        neg_log_dens=lambda theta: theta @ theta / 2,
        grad_neg_log_dens=lambda theta: (theta, theta @ theta / 2),
        constr=lambda theta: np.asarray(value(theta)),
        jacob_constr=jacob_constr,
        mhp_constr=mhp_constr,
        dens_wrt_hausdorff=False,
    )
