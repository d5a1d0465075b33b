"""The step among roots keeps its target, and the terms and groups that it rests on are right."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial
from scipy import sparse, stats

from numpyro_coarea._util.summands import summands
from numpyro_coarea.manifold.jacobian.dependence import dependence
from numpyro_coarea.manifold.roots import fitting, groups, step, structure

COUNT = 20_000
EDGES = np.array([-np.inf, -1.3, -0.8, 0, 0.8, 1.3, np.inf])


def rows(values):
    """A hard cubic, with one root or three in x, and a precise reading with two in z."""
    x, y, z = values
    return jnp.stack([x**3 - 2 * x + y, (z**2 - 2 - x / 2) / 0.1])


def terms(values):
    return -jnp.append((values - np.array([0.3, 0, 0.4])) ** 2, rows(values)[1] ** 2) / 2


@pytest.fixture(scope="module")
def exact():
    """Independent draws, by rejection. Solving for y leaves no determinant to know."""
    rng = np.random.default_rng(0)
    x, error = rng.normal(0.3, 1, 40 * COUNT), rng.normal(size=40 * COUNT)
    square = np.maximum(2 + x / 2 + 0.1 * error, 1e-9)
    z = rng.choice([-1, 1], len(x)) * square**0.5
    weights = stats.norm.pdf(2 * x - x**3) * stats.norm.pdf(z, 0.4) / np.abs(z)
    return np.column_stack([x, 2 * x - x**3, z])[rng.uniform(0, 0.16, len(x)) < weights][:COUNT]


@pytest.fixture(scope="module")
def poor(exact):
    """One group of two rows, with so few starts that they often miss the root it is at."""
    parts = groups.Terms(None, Partial(rows), Partial(terms), None, None, np.zeros(0, int))
    draws = np.random.default_rng(0).normal(size=(128, 3))
    found = fitting.fit(parts, 1, exact[:8], exact[8:24], draws, is_forward=True)
    assert (found.groups.solved.tolist(), found.groups.free.tolist()) == ([[0, 2]], [[1]])
    assert found.num_roots.tolist() == [6]
    starts = np.array([[1.5, 1.0], [0.1, -1.0], [-1.5, 1.5], [-0.1, 1.0], [1.0, -1.0]])
    return replace(found.groups, starts=starts[:, None], num_known=2)


def shifts(poor, exact):
    """By a sweep, in standard errors, of the shares of x's bins, of z's sign and of z's error."""

    def statistics(values):
        bins = np.digitize(values[:, 0], EDGES)[:, None] == np.arange(1, len(EDGES))
        return np.column_stack([bins, values[:, 2] > 0, jax.vmap(rows)(values)[:, 1] ** 2])

    keys = jax.random.split(jax.random.key(0), COUNT)
    moved = np.asarray(jax.jit(jax.vmap(lambda key, at: step.sweep(key, poor, at)))(keys, exact))
    assert np.abs(jax.vmap(rows)(moved)[:, 0]).max() < 1e-9
    assert np.mean(moved[:, 0] != exact[:, 0]) > 0.4
    change = statistics(moved) - statistics(exact)
    return np.abs(change.mean(axis=0)) / change.std(axis=0) * COUNT**0.5


def test_a_sweep_keeps_the_posterior(poor, exact):
    assert shifts(poor, exact).max() < 4


def test_it_would_not_without_the_determinant(poor, exact, monkeypatch):
    solve = groups._solve
    monkeypatch.setattr(groups, "_solve", lambda *a: solve(*a)._replace(log_det=jnp.zeros(1)))
    assert shifts(poor, exact).max() > 10


def test_it_would_not_if_it_left_a_root_that_it_had_not_found(poor, exact, monkeypatch):
    def always_found(*arguments):
        found = groups.roots(*arguments)
        is_missed = found.present == found.first.shape[1]
        other = found.log_weights.argmax(axis=1)
        return found._replace(present=jnp.where(is_missed, other, found.present))

    monkeypatch.setattr(step, "roots", always_found)
    assert shifts(poor, exact).max() > 10


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_small_systems_are_solved(size):
    rng = np.random.default_rng(size)
    matrices, vectors = rng.normal(size=(5, size, size)), rng.normal(size=(5, size))
    solution, determinant = groups._eliminated(matrices, vectors)
    np.testing.assert_allclose(solution, np.linalg.solve(matrices, vectors[..., None])[..., 0])
    np.testing.assert_allclose(determinant, np.linalg.det(matrices))


def _halved_until_small(value):
    return lax.while_loop(lambda pair: pair[0] > 0.1, lambda p: (p[0] / 2, p[1] + 1), (value, 0.0))[
        1
    ]


OWN, NEXT = np.eye(4, dtype=bool), np.roll(np.eye(4, dtype=bool), 1, axis=1)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: jnp.where(x * jnp.roll(x, -1) > 0, 1.0, 0.0), OWN | NEXT),
        (lambda x: jnp.interp(x, np.linspace(-2, 2, 99), np.cos(np.arange(99.0))), OWN),
        (lambda x: jnp.arange(9.0)[jnp.int32(jnp.roll(x, -1))], NEXT),
        (lambda x: lax.cond(x[3] > 0, lambda: jnp.ones(4), lambda: jnp.zeros(4)), OWN[[3] * 4]),
        (jax.vmap(_halved_until_small), OWN),
        (lambda x: lax.stop_gradient(x) + jnp.floor(jnp.roll(x, -1)), OWN | NEXT),
        (lambda x: jnp.sort(x), OWN | True),
        (lambda x: x[jnp.argmax(x[:2]) + np.zeros(4, int)], OWN | True),
    ],
    ids=["comparison", "interp", "index", "cond", "while", "no slope", "sort", "argmax"],
)
def test_dependence_follows_what_no_derivative_shows(fn, expected):
    np.testing.assert_array_equal(dependence(fn, jnp.ones(4)).toarray(), expected)


def test_a_sum_falls_into_terms_of_few_latents():
    mask = np.array([True, False, True, True])

    def total(x):
        squares = jnp.where(mask, jnp.log(x * np.where(mask, 1, -1)) ** 2, 7.0)
        return 3 - (squares.sum() + jnp.mean(jnp.diff(x) ** 2)) / 2 + x.sum() + jnp.sin(x[0]) * 2

    x = jnp.arange(1.0, 5.0)
    assert summands(total, x).sum() == pytest.approx(total(x))
    assert dependence(lambda x: summands(total, x), x).sum(axis=1).max() == 2


def test_groups_take_the_precise_rows_and_hold_what_they_share():
    """Six (x, e) with a hard row and a reading of x each, all offset by the last latent."""
    hard = np.hstack([np.kron(np.eye(6), [40, 0.2]), np.ones((6, 1))])
    readings = np.hstack([np.kron(np.eye(6), [10, 0]), np.zeros((6, 1))])
    slopes = sparse.csr_array(np.vstack([hard, readings]))
    own = structure.without_shared(slopes.astype(bool))
    found = structure.grouped(sparse.csr_array(slopes * own), 6, np.ones(13))
    assert [(g.rows, g.solved, g.free) for g in found] == [
        ([i], [2 * i], [2 * i + 1]) for i in range(6)
    ]


def test_no_group_moves_a_latent_whose_hard_row_it_cannot_solve():
    chain = sparse.csr_array(np.eye(7, 8) + 2 * np.eye(7, 8, 1))
    assert structure.grouped(chain, 7, np.ones(8)) == []
