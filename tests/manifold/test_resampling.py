"""The path of a block whose every state is a draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_coarea.manifold.atlas.jumps import resampled


@pytest.mark.parametrize("size", [2, 3, 8])
def test_every_step_keeps_the_posterior(size):
    """Over all proposals of three states, of which one fails, and a fine grid of phases."""
    proposal, target = np.array([0.7, 0.1, 0.2]), np.array([0.25, 0.75, 0])
    blocks = np.array([each for each in np.ndindex((3,) * size) if each[0] < 2])
    chances = target[blocks[:, 0]] * proposal[blocks[:, 1:]].prod(axis=1)
    phases, log_weights = (np.arange(200) + 0.5) / 200, jnp.log(target / proposal)[blocks]
    paths = jax.jit(jax.vmap(jax.vmap(resampled, (None, 0)), (0, None)))(log_weights, phases)
    visited = np.take_along_axis(blocks[:, None], np.asarray(paths), axis=2)
    assert visited.max() < 2
    np.testing.assert_allclose(chances @ visited.mean(axis=1), 0.75, atol=1 / 200)
    assert chances @ (paths[..., -1] > 0).mean(axis=1) > 0.1


def test_visits_follow_the_weights_and_do_not_come_back():
    weights = np.random.default_rng(0).lognormal(size=128)
    path = np.asarray(resampled(jnp.log(weights), 0.9))
    assert np.all(np.diff(path) >= 0)
    expected = 127 * weights / (weights.sum() - weights.max())
    assert np.abs(np.bincount(path, minlength=128) - expected)[1 : path[-1]].max() < 1


def test_a_point_out_of_reach_stays():
    assert not resampled(jnp.array([jnp.inf, 3.0, -jnp.inf, 800.0]), 0.99).any()
