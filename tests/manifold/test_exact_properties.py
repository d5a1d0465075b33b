"""What must hold to rounding, with no statistics involved."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_mean, reference, slow_but

from numpyro_coarea import manifold, pde
from numpyro_coarea.manifold import Failure, projection
from numpyro_coarea.manifold.algorithms import plain_surface
from numpyro_coarea.manifold.integrator import rattle

DARCY = reference("darcy1d_d8_0")


def standard_normal(x):
    return -x @ x / 2


@pytest.fixture(scope="module")
def darcy():
    """A surface at an uneven scale, a point on it, and a tangent momentum."""
    forward, theta = pde.Darcy1D(), jnp.array(DARCY["feasible_point"])
    surface = plain_surface(standard_normal, lambda x: forward(x) - forward(theta), theta)
    surface = replace(surface, scale=jnp.linspace(0.5, 1.5, 8))
    point = jax.jit(surface.point)(theta / surface.scale)
    return surface, point, point.factor.tangent(jnp.cos(jnp.arange(8.0) ** 2))


@pytest.fixture(scope="module")
def step():
    return jax.jit(rattle, static_argnames="split")


@pytest.mark.parametrize("split", [False, True])
def test_a_step_is_reversible_and_stays_tangent(darcy, step, split):
    surface, point, momentum = darcy
    there = step(surface, point, momentum, 0.4, split=split)
    back = step(surface, there.point, -there.momentum, 0.4, split=split)
    assert there.failure == back.failure == Failure.NONE
    assert jnp.linalg.norm(there.point.position - point.position) > 0.1
    np.testing.assert_allclose(back.point.position, point.position, atol=1e-8)
    np.testing.assert_allclose(back.momentum, -momentum, atol=1e-8)
    residual, change = jax.jvp(surface.residual, (there.point.position,), (there.momentum,))
    np.testing.assert_allclose(residual, 0, atol=1e-10)
    np.testing.assert_allclose(change, 0, atol=1e-14)


def test_a_step_conserves_energy_to_third_order(darcy, step):
    surface, point, momentum = darcy

    def error(size):
        end = step(surface, point, momentum, size, split=False)
        assert end.failure == Failure.NONE
        kinetic = (end.momentum @ end.momentum - momentum @ momentum) / 2
        return abs(end.point.potential - point.potential + kinetic)

    assert np.log2(error(0.02) / error(0.01)) == pytest.approx(3, abs=0.2)


def test_splitting_is_exact_on_a_conditioned_unit_gaussian(step):
    surface = plain_surface(standard_normal, lambda x: x.sum() - 3, jnp.ones(3))
    point, momentum = surface.point(jnp.array([2.0, 0, 1])), jnp.array([1.0, 1, -2])
    end = step(surface, point, momentum, 0.9, split=True)
    assert end.failure == Failure.NONE
    assert end.point.potential + end.momentum @ end.momentum / 2 == pytest.approx(
        point.potential + 3
    )


def test_the_potential_and_its_gradient(darcy):
    surface, point, _ = darcy

    @jax.jit
    def potential(q):
        jacobian = jax.jacfwd(surface.residual)(q)
        return (
            -standard_normal(q * surface.scale) + jnp.linalg.slogdet(jacobian @ jacobian.T)[1] / 2
        )

    q, shifts = point.position, 1e-5 * np.eye(8)
    differences = [(potential(q + h) - potential(q - h)) / 2e-5 for h in shifts]
    assert point.potential == pytest.approx(potential(q))
    np.testing.assert_allclose(point.gradient, differences, atol=1e-7)


def test_limited_memory_is_the_same_iteration(darcy, monkeypatch):
    surface, point, momentum = darcy
    explicit = projection.project(surface, point, 0.3 * momentum, point.tolerance, False)
    monkeypatch.setattr(projection, "_MAX_EXPLICIT_ENTRIES", 0)
    limited = projection.project(surface, point, 0.3 * momentum, point.tolerance, False)
    assert explicit.failure == limited.failure == Failure.NONE
    assert 3 < explicit.num_solves == limited.num_solves
    np.testing.assert_allclose(explicit.move, limited.move, atol=1e-13)


@pytest.mark.parametrize(
    ("row", "speed", "cause"),
    [
        (lambda x: x @ x - 1, 2.0, Failure.PROJECTION),
        (lambda x: x[0] - 1 + 0 * jnp.sqrt(1 - x[1]), 2.0, Failure.NON_FINITE),
        (lambda x: x[0] - 1, 100.0, Failure.DIVERGENCE),
        # The way back overshoots the flank of the bump, and lands on the other side of it.
        (lambda x: x[0] - jnp.exp(-8 * x[1] ** 2), 0.55, Failure.REVERSE),
    ],
    ids=["projection", "non-finite", "divergence", "reverse"],
)
def test_each_failure_has_its_own_code(step, row, speed, cause):
    surface = plain_surface(lambda x: 0.0 * x[0], row, jnp.ones(2))
    point = surface.point(jnp.array([1.0, 0]))
    assert step(surface, point, jnp.array([0, speed]), 1.0, split=False).failure == cause


@pytest.mark.parametrize(
    "algorithm", slow_but([1], [manifold.nuts, manifold.hmc, manifold.random_walk])
)
def test_blackjax_interface(algorithm):
    sampler = algorithm(standard_normal, lambda x: x[1] * jnp.exp(x[0]) - 1, 0.6)

    def advance(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 8000)
    _, positions = jax.lax.scan(advance, sampler.init([3.0, -1.0]), keys)
    assert_mean(positions[None, 200:, 0], 0.2014, unlike=0.5063)
