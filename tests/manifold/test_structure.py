"""Sparsity is read from the program, and each structured factor agrees with dense algebra."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax import lax
from scipy import sparse
from support import slow_but

from numpyro_coarea.manifold.jacobian.factors import Dense
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.jacobian.sparsity import sparsity_pattern
from numpyro_coarea.manifold.jacobian.structure import sparse_layout

SIZE = 12
GROUPS = np.array([0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 5, 5])
DIFFERENCE = np.eye(SIZE) - np.eye(SIZE, k=1)


def matrix_of(b):
    return jnp.outer(b, b) + jnp.diag(b)


def by_lineax(b):
    return lineax.linear_solve(lineax.MatrixLinearOperator(matrix_of(b)), b).value


@jax.custom_jvp
def root_by_comparisons(x):
    """Its input reaches its value only through predicates."""
    return jnp.sum(np.linspace(0, 2, 2001)[:, None] ** 2 < x[None], axis=0) / 1000


root_by_comparisons.defjvps(lambda tangent, root, _: tangent / (2 * root))


def through_a_reference(x):
    cell = jax.new_ref(jnp.zeros(SIZE))
    cell[...] = x[::-1]
    return x + cell[...]


EXACT = {
    "elementwise": lambda x: jnp.exp(x[:6]) * jnp.sin(x[6:]),
    "stencil": lambda x: jnp.diff(jnp.pad(x, 1), 2),
    "roll": lambda x: jnp.roll(x, 2) * x[::-1],
    "gather": lambda x: x[GROUPS] ** 2,
    "take": lambda x: jnp.take(x, jnp.arange(3) * 2),
    "segments": lambda x: jax.ops.segment_sum(x**2, GROUPS, 6),
    "set": lambda x: jnp.zeros(14).at[1:-1].set(x),
    "stack": lambda x: jnp.stack(jnp.split(x, 3)).T.ravel(),
    "reduce": lambda x: jnp.square(x).reshape(2, 3, 2).sum(axis=(0, 2)),
    "matrix": lambda x: DIFFERENCE @ x,
    "matrix on the right": lambda x: (x.reshape(3, 4) @ DIFFERENCE[:4, :5]).ravel(),
    "batched product": lambda x: jnp.einsum(
        "bij,bj->bi", x[:8].reshape(2, 2, 2), x[8:].reshape(2, 2)
    ).ravel(),
    "custom rule": lambda x: jax.nn.softplus(jax.jit(jnp.tanh)(x)),
    "tile": lambda x: jnp.tile(x[:3], 2) * jnp.repeat(x[3:6], 2),
    "checkpoint": jax.checkpoint(lambda x: x[:6] + x[6:] ** 3),
    "convolve": lambda x: jnp.convolve(x, np.array([1.0, 2, 3]), mode="same"),
    "latent kernel": lambda x: jnp.convolve(x[:9], x[9:], mode="valid"),
    "strided": lambda x: lax.conv(x.reshape(1, 2, 6), np.ones((3, 2, 2)), (2,), "SAME").ravel(),
    "interp": lambda x: jnp.interp(x, np.linspace(0, 3, 9), np.linspace(0, 3, 9) ** 2),
    "error_if": lambda x: eqx.error_if(x, jnp.any(x > 100), "too large"),
    "device_put": lambda x: jax.device_put(x) ** 2,
    "print": lambda x: (jax.debug.callback(id, x), x)[1],
    "map": lambda x: lax.map(jnp.prod, x.reshape(6, 2)),
    "map over indices": lambda x: lax.map(lambda i: x[i] * x[i + 6], jnp.arange(6)),
    "map in batches": lambda x: lax.map(jnp.sin, x, batch_size=5),
    "batched solve": lambda x: jax.vmap(lambda b: jnp.linalg.solve(matrix_of(b), b))(
        x.reshape(6, 2)
    ).ravel(),
    "batched lineax": lambda x: jax.vmap(by_lineax)(x.reshape(6, 2)).ravel(),
    "batched cholesky": lambda x: jax.vmap(lambda b: jnp.linalg.cholesky(matrix_of(b)).sum())(
        x.reshape(6, 2)
    ),
    "iteration": lambda x: lax.fori_loop(0, 50, lambda _, y: (y + x / y) / 2, x),
    "while": lambda x: lax.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "bisection": lambda x: root_by_comparisons(x[::-1]),
}
COVERED = {
    "cumulative": lambda x: jnp.cumsum(x.reshape(3, 4), axis=1).ravel(),
    "sort": jnp.sort,
    "moving index": lambda x: x[jnp.argmax(x)] * x,
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, y: y * jnp.roll(y, 1), x),
    "path": lambda x: lax.scan(lambda y, shock: (y / 2 + shock,) * 2, 0.0, x)[1],
    "moving knots": lambda x: jnp.interp(x[:6], np.linspace(0, 3, 6), x[6:]),
    "solve": lambda x: jnp.linalg.solve(jnp.diag(x) + 5 * DIFFERENCE, x),
}


@pytest.mark.parametrize("name", EXACT | COVERED)
def test_pattern(name):
    fn, x = (EXACT | COVERED)[name], jnp.linspace(0.3, 2, SIZE)
    found, actual = sparsity_pattern(fn, x).links.toarray(), np.asarray(jax.jacfwd(fn)(x)) != 0
    assert np.all(found == actual if name in EXACT else found >= actual)


def test_a_coupling_that_is_off_here_is_still_found():
    def fn(x):
        return x[1:] + jnp.where(x[0] > 100, x[0], 0)

    assert sparsity_pattern(fn, jnp.zeros(SIZE)).links.toarray()[:, 0].all()


def test_a_mutable_reference_means_dense():
    assert sparsity_pattern(through_a_reference, jnp.ones(SIZE)).links is None


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: jnp.exp(jnp.cumsum(x)), "`cumsum`"),
        (lambda x: x - x.mean(), "`reduce_sum`"),
        (COVERED["path"], "`scan`"),
    ],
)
def test_what_filled_a_pattern_is_named(fn, cause):
    assert sparsity_pattern(fn, jnp.ones(40)).cause == cause


def plate(x):
    return x[:30] + jnp.exp(x[30:60])


def plate_with_shared_parameters(x):
    return plate(x) * x[60] + jnp.sin(x[61] * x[:30])


def uneven_blocks(x):
    pairs = x[:60].reshape(20, 3)
    return jnp.concatenate([pairs.prod(axis=1), jnp.sin(pairs[:11]).sum(axis=1)])


def grid(x):
    return jnp.diff(x[:101], 2) + jnp.sin(x[1:100])


def shuffled_grid_with_a_border(x):
    rows = jnp.concatenate([grid(x) * x[101], jnp.array([x @ x, x[101] ** 3])])
    return rows[np.random.default_rng(0).permutation(101)]


def regression(x):
    return jnp.sin(jnp.vander(jnp.linspace(-1, 1, 40), 5) @ x[:5])


@pytest.mark.parametrize(
    ("fn", "size", "num_lifted", "kind"),
    slow_but(
        [1, 2, 3, 6],
        [
            (plate, 62, 0, "Blocks"),
            (plate_with_shared_parameters, 62, 12, "SharedColumns"),
            (uneven_blocks, 60, 5, "Blocks"),
            (grid, 101, 0, "Banded"),
            (shuffled_grid_with_a_border, 102, 30, "SharedRows"),
            (regression, 5, 40, "SharedColumns"),
            (regression, 5, 38, "SharedRows"),
        ],
    ),
)
def test_factor_agrees_with_dense_algebra(fn, size, num_lifted, kind):
    rng = np.random.default_rng(0)
    x, num_rows = rng.uniform(0.5, 1.5, size), jax.eval_shape(fn, np.ones(size)).size
    layout = DenseLayout(num_rows, size)
    if fn is not regression:
        layout = sparse_layout(sparsity_pattern(fn, x).links, num_lifted)
        assert layout.owners.values.shape[1] <= 5  # passes

    def noise(x):
        return jnp.linspace(0.01, 1, num_lifted) * x[0]

    def structured(x):
        entries = layout.linearize(lambda x: (fn(x), None), x, "forward")[1]
        factor = layout.factorize(entries, noise(x))
        return factor.half_log_det, (factor, layout.apply(entries, x), layout.row_sizes(entries))

    def dense(x):
        lifted = jnp.eye(num_rows, num_lifted, num_lifted - num_rows) * noise(x)
        jacobian = jnp.hstack([jax.jacfwd(fn)(x), lifted])
        return jnp.log(jnp.abs(jnp.diag(jnp.linalg.qr(jacobian.T)[1]))).sum(), jacobian

    (value, (factor, product, sizes)), gradient = jax.jit(
        jax.value_and_grad(structured, has_aux=True)
    )(x)
    (expected, jacobian), expected_gradient = jax.jit(jax.value_and_grad(dense, has_aux=True))(x)
    inverse = np.linalg.pinv(jacobian)
    residual, vector = rng.normal(size=num_rows), rng.normal(size=size + num_lifted)
    correction, tangent = jax.jit(lambda f: (f.correction(residual), f.tangent(vector)))(factor)
    assert type(factor).__name__ == kind
    assert float(value) == pytest.approx(float(expected), abs=1e-9)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(correction, inverse @ residual, rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(tangent, vector - inverse @ (jacobian @ vector), atol=1e-9)
    np.testing.assert_allclose(product, jacobian[:, :size] @ x, atol=1e-12)
    np.testing.assert_allclose(sizes, np.abs(jacobian[:, :size]).max(axis=1))


def test_the_banded_factor_keeps_its_digits_on_a_fine_grid():
    size = 2000
    x = np.linspace(0, 1, size)
    layout = sparse_layout(sparsity_pattern(lambda x: jnp.diff(x, 2), x).links, 0)

    @jax.jit
    def tangent(vector):
        entries = layout.linearize(lambda x: (jnp.diff(x, 2), None), x, "forward")[1]
        return layout.factorize(entries, jnp.zeros(0)).tangent(vector)

    vector = np.cos(3 * x)
    np.testing.assert_allclose(tangent(vector), np.polyval(np.polyfit(x, vector, 1), x), atol=1e-7)


def test_a_full_pattern_has_no_sparse_layout():
    assert sparse_layout(sparse.csr_array(np.ones((300, 400), bool)), 0) is None


def test_a_large_batch_is_factorised_in_parts_that_cannot_deadlock_parallel_chains():
    rows = np.random.default_rng(0).normal(size=(4, 32, 8, 200))
    factorise = jax.jit(jax.vmap(jax.vmap(Dense.of)))
    calls = re.findall(r"geqrf.*\(tensor<([0-9x]+)xf64>\)", factorise.lower(rows).as_text())
    assert calls == ["2x200x8"]
    factor, gram = factorise(rows), rows @ rows.mT
    np.testing.assert_allclose(factor.duals, np.linalg.solve(gram, rows), atol=1e-12)
    np.testing.assert_allclose(factor.half_log_det, np.linalg.slogdet(gram)[1] / 2)
