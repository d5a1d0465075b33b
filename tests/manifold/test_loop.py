"""The parts that keep the sampling loop small."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_coarea._util.noise import key_at, normals_and_uniforms
from numpyro_coarea.manifold.algorithms import plain_surface
from numpyro_coarea.manifold.reprojection import reproject_and_move, stale_point
from numpyro_coarea.manifold.transitions import Hamiltonian, NoUTurn, RandomWalk, Tuning


@pytest.mark.parametrize(
    ("seeded", "dtype"),
    [
        (jax.random.key, "float64"),
        (jax.random.PRNGKey, "float32"),
        (lambda seed: jax.random.key(seed, impl="rbg"), "float64"),
    ],
)
def test_noise_is_independent_across_iterations_and_neighbouring_seeds(seeded, dtype):
    @jax.jit
    def draws(key):
        def draw(i):
            normals, uniforms = normals_and_uniforms(key_at(key, i), 3, 2, dtype)
            return jnp.append(normals, jax.scipy.special.ndtri(uniforms))

        return jax.lax.map(draw, jnp.arange(20_001, dtype=jnp.int32))

    first, second = (np.asarray(draws(seeded(seed))) for seed in (0, 1))
    assert first.dtype == dtype
    assert not set(map(tuple, first)) & set(map(tuple, second))
    assert stats.kstest(first.ravel(), "norm").pvalue > 1e-4
    together = np.hstack([first[1:], first[:-1], second[1:]])
    for each in (together, together**2):
        np.testing.assert_allclose(np.corrcoef(each.T), np.eye(15), atol=5 / len(each) ** 0.5)


@pytest.mark.parametrize(
    "transition",
    [
        RandomWalk(),
        pytest.param(Hamiltonian(num_steps=2), marks=pytest.mark.slow),
        pytest.param(NoUTurn(), marks=pytest.mark.slow),
    ],
)
def test_a_transition_reprojects_each_lane_before_it_moves(transition):
    """The lanes begin on the circle, off it, where only the fallback helps, and with no way."""
    starts = jnp.array([[1.0, 0], [0, 3], [0, 0], [0, 0]])
    fallbacks = starts.at[2, 0].set(-1)
    surface = plain_surface(lambda x: x[0], lambda x: x @ x - 1, starts[0])

    def move(start, fallback):
        point = jax.tree.map(jnp.asarray, stale_point(surface, start))
        noise, tuning = transition.draw(jax.random.key(0), point), Tuning(jnp.array(1e-4), 1e-3)
        return reproject_and_move(
            transition, noise, surface, point, tuning, jnp.bool_(True), fallback
        )

    points, info = jax.jit(jax.vmap(move))(starts, fallbacks)
    np.testing.assert_allclose(points.position, [[1, 0], [0, 1], [-1, 0], [0, 0]], atol=0.02)
    np.testing.assert_allclose(points.plain_potential, -points.position[:, 0])
    assert list(info.acceptance_rate > 0.9) == [True, True, True, False]
