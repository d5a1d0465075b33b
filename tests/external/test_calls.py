"""An `ExternalModel` as a JAX function: its values, its derivatives, and the calls they take."""

import http.client
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import sparse

from benchmarks.numpy_darcy import Rod
from numpyro_coarea import ConstraintError, ConstraintWarning, pde
from numpyro_coarea._util.lanes import sparing_dead_lanes
from numpyro_coarea.external import ExternalModel, derivatives, workers

X = np.random.default_rng(0).normal(size=(5, 8))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(workers, "_FIRST_PAUSE", 0)


def counts(model):
    return model.calls.forward, model.calls.jacobian, model.calls.vjp, model.calls.jvp


def wrapped_by_a_client(cause):
    error = RuntimeError("no connection")
    error.__cause__ = cause
    return error


def differenced(*args, **options):
    with pytest.warns(ConstraintWarning, match="finite differences"):
        return ExternalModel(*args, **options)


@pytest.mark.parametrize("kind", ["jacobian", "vjp", "jvp", None])
def test_every_transformation_agrees_with_the_same_solver_in_jax(kind):
    ours = Rod().wrapped(kind) if kind else differenced(Rod().forward, 3)

    def transformed(solver):
        def fn(x):
            return jnp.sin(10 * solver(jnp.tanh(x)))

        def by_scan(xs):
            return lax.scan(lambda total, x: (total + fn(x).sum(), None), 0.0, xs)[0]

        return (
            fn(X[0]),
            jax.jit(jax.vmap(jax.jacfwd(fn)))(X),
            jax.jit(jax.vmap(jax.jacrev(fn), in_axes=1))(X.T),
            jax.jacrev(jax.vmap(fn))(X[:2]),
            jax.grad(by_scan)(X),
        )

    for found, right in zip(transformed(ours), transformed(pde.Darcy1D()), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-12 if kind else 1e-8)


@pytest.mark.parametrize(
    ("kinds", "of_jacobian", "of_gradient"),
    [
        (("jacobian", "vjp", "jvp"), (1, 1, 0, 0), (1, 0, 1, 0)),
        (("vjp", "jvp"), (1, 0, 3, 0), (1, 0, 1, 0)),
        (("jvp",), (1, 0, 0, 8), (1, 0, 0, 8)),
    ],
)
def test_the_cheapest_derivative_is_used_once(kinds, of_jacobian, of_gradient):
    model = Rod().wrapped(*kinds)
    for mode in (jax.jacfwd, jax.jacrev, jax.jacfwd):
        mode(model)(X[0])
    assert counts(model) == of_jacobian
    model = Rod().wrapped(*kinds)
    jax.grad(lambda x: model(x).sum())(X[0])
    assert counts(model) == of_gradient


def test_repeated_points_and_nan_take_no_call():
    model = Rod().wrapped("jacobian")
    jacobians = jax.vmap(jax.jacrev(model))(np.array([X[0], X[0] * np.nan, X[1], X[0]]))
    assert counts(model) == (2, 2, 0, 0)
    assert np.isnan(jacobians).all(axis=(1, 2)).tolist() == [False, True, False, False]
    assert model.calls.failures == 0


def test_lanes_that_have_finished_take_no_call():
    model = ExternalModel(lambda x: x + 1, (), jvp=lambda x, v: v)

    def count_up(x, turns):
        def turn(state):
            step = lax.cond(state[1] % 2 == 0, model, lambda x: x + 1.0, state[0])
            return step, state[1] + 1

        return lax.while_loop(lambda state: state[1] < turns, turn, (x, 0))[0]

    ends = jax.vmap(sparing_dead_lanes(count_up))(np.array([0.1, 0.2, 0.3]), np.array([0, 2, 7]))
    np.testing.assert_allclose(ends, [0.1, 2.2, 7.3])
    assert model.calls.forward == 0 + 1 + 4


def test_shapes_as_people_write_them():
    matrix = np.arange(24.0).reshape(4, 6)

    def forward(x):
        y = (matrix @ x.ravel()).reshape(2, 2)
        x[:] = 0  # a solver may overwrite its input
        return y.tolist()

    right = matrix.reshape(2, 2, 3, 2)
    for derivative in (
        {"jacobian": lambda x: right},
        {"jacobian": lambda x: sparse.csr_array(matrix)},
        {"vjp": lambda x, w: np.tensordot(w, right)},
        {"jvp": lambda x, v: np.tensordot(right, v)},
    ):
        model = ExternalModel(forward, [2, 2], **derivative)
        np.testing.assert_allclose(jax.jacrev(model)(np.ones((3, 2))), right)
    assert model([[1, 0], [0, 0], [0, 0]]).tolist() == [[0, 6], [12, 18]]
    assert ExternalModel(np.sum, 1, jacobian=np.ones_like)(np.ones(3)).tolist() == [3]


def test_float32_reaches_the_solver_as_float64(float32):
    seen = []
    model = differenced(lambda x: seen.append(x.dtype) or np.exp(x), 2)
    jacobian = jax.jit(jax.jacfwd(model))(np.zeros(2))
    assert jacobian.dtype == np.float32
    assert set(seen) == {np.dtype(float)}
    np.testing.assert_allclose(jacobian, np.eye(2), atol=1e-6)


def test_finite_differences_follow_the_units_of_the_inputs():
    units = np.array([1e-12, 1e5])
    model = differenced(lambda x: np.log(x), 2)
    np.testing.assert_allclose(
        jax.jacfwd(lambda z: model(units * jnp.exp(z)))(np.zeros(2)), np.eye(2), atol=1e-8
    )


def test_large_batches_pass_through():
    model = ExternalModel(np.sin, 400, vjp=lambda x, w: w * np.cos(x))
    points = np.random.default_rng(0).normal(size=(8, 400))
    found = jax.jit(jax.vmap(jax.jacrev(model)))(points)
    np.testing.assert_allclose(np.einsum("bii->bi", found), np.cos(points))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forward": lambda x: np.ones(4)}, r"`forward` returned shape \(4,\).*shape \(3,\)"),
        ({"forward": lambda x: None}, "`forward` returned values of type object"),
        ({"forward": lambda x: np.ones(3) * 1j}, "complex"),
        ({"jacobian": lambda x: np.ones((8, 3))}, r"`jacobian` returned shape \(8, 3\)"),
        ({"jacobian": np.ones((3, 8))}, "must be a function"),
        ({"output_shape": 2.5}, "must be an integer"),
        ({"executor": 4}, "get_executor"),
        ({"retries": -1}, "at least 0"),
        ({"timeout": 0}, "must be positive"),
    ],
)
def test_mistakes_are_named(options, message):
    usual = {"forward": Rod().forward, "output_shape": 3, "jacobian": Rod().jacobian}
    with pytest.raises(ConstraintError, match=message):
        jax.jacfwd(ExternalModel(**usual | options))(X[0])


@pytest.mark.parametrize("kind", ["jacobian", "vjp", "jvp"])
def test_check_finds_a_small_error_in_any_derivative(kind):
    right = getattr(Rod(), kind)
    assert Rod().wrapped(kind).check(X[0])[kind] < 1e-7
    factor = 1.01
    wrong = ExternalModel(Rod().forward, 3, **{kind: lambda *args: factor * right(*args)})
    with pytest.raises(ConstraintError, match=f"`{kind}` differs"):
        wrong.check(X[0])
    factor = 1
    assert wrong.check(X[0])[kind] < 1e-7


def test_an_error_of_the_solver_is_nan_and_is_not_differentiated(caplog):
    def forward(x):
        return np.linalg.solve(np.diag(x), np.ones(2))

    model = ExternalModel(forward, 2, jacobian=lambda x: np.diag(-(x**-2)))
    found = jax.jit(jax.vmap(jax.jacfwd(model)))(np.array([[1.0, 0.0], [1.0, 2.0]]))
    assert np.isnan(found).all(axis=(1, 2)).tolist() == [True, False]
    assert (model.calls.failures, model.calls.jacobian) == (1, 1)
    assert "LinAlgError: Singular matrix" in model.calls.first_failure
    assert "Singular matrix" in caplog.text
    with pytest.raises(ConstraintError, match="Singular matrix"):
        model.check([1.0, 0.0])


@pytest.mark.parametrize("num_threads", [0, 3])
@pytest.mark.parametrize(
    "error",
    [
        ConnectionError("gone"),
        MemoryError(),
        EOFError(),
        wrapped_by_a_client(ConnectionRefusedError()),
        http.client.IncompleteRead(b""),
        *(subprocess.CalledProcessError(status, "solver") for status in (-9, 137)),
    ],
    ids=repr,
)
def test_a_lost_call_is_sent_again_and_is_never_a_rejection(error, num_threads):
    tries = []

    def forward(x):
        if x[0] == X[2, 0] and len(tries) < 5:
            tries.append(x)
            raise error
        return x

    with ThreadPoolExecutor(3) as pool:
        options = {"executor": pool if num_threads else None, "retries": 2}
        model = ExternalModel(forward, 8, jvp=lambda x, v: v, **options)
        with pytest.raises(ConstraintError, match="no answer, after 2 retries"):
            jax.vmap(model)(X)
        assert len(tries) == 3
        np.testing.assert_array_equal(jax.vmap(model)(X), X)
    assert model.calls.failures == 0


def test_a_batch_reaches_the_workers_whole():
    meeting = threading.Barrier(len(X), timeout=30)

    def forward(x):
        meeting.wait()
        return x

    with ThreadPoolExecutor(len(X)) as pool:
        model = ExternalModel(forward, 8, jvp=lambda x, v: v, executor=pool)
        np.testing.assert_array_equal(jax.jit(jax.vmap(model))(X), X)
    assert counts(model) == (5, 0, 0, 0)


def test_a_pickle_leaves_the_executor_behind():
    with ThreadPoolExecutor(2) as pool:
        model = Rod().wrapped("vjp", executor=pool)
        model(X[0])
    again = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(again(X[1]), Rod().forward(X[1]))
    assert again.calls.forward == 2


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_solver_keeps_what_belongs_to_its_thread(timeout):
    """Or else each of SciPy's sparse factors that it caches is leaked."""
    own, fresh = threading.local(), []

    def forward(x):
        fresh.append(not hasattr(own, "cache"))
        own.cache = x
        return x

    solver = ExternalModel(forward, 1, jvp=lambda x, v: v, timeout=timeout)
    for x in np.arange(20.0):  # as XLA's threads are, each caller is new to Python
        (caller := threading.Thread(target=solver, args=([x],))).start()
        caller.join()
        solver([x + 0.5])  # and a small program runs on the main thread
    assert len(fresh) == 40
    assert sum(fresh) == 1


@pytest.mark.slow
def test_python_exits_cleanly_while_a_solver_holds_a_sparse_factor():
    script = """
from scipy import sparse
from numpyro_coarea.external import ExternalModel
kept = []
def forward(x):
    kept.append(sparse.linalg.splu(sparse.eye_array(3, format="csc")))
    return x
print(ExternalModel(forward, 1, jvp=lambda x, v: v, timeout=60)([1.0]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[1.]\n"), result.stderr


def test_masked_values_are_a_failure():
    model = ExternalModel(np.ma.sqrt, 1, jacobian=lambda x: 0.5 / np.sqrt(x))
    np.testing.assert_array_equal(jax.vmap(model)(np.array([[4.0], [-4]])), [[2], [np.nan]])
    assert "masked" in model.calls.first_failure


def test_a_sparse_jacobian_may_fail_and_is_checked():
    def jacobian(x):
        return sparse.diags_array(np.where(x < 5, 2 * x, np.inf))

    model = ExternalModel(np.square, 2, jacobian=jacobian)
    found = jax.vmap(jax.jacfwd(model))(np.array([[1.0, 2.0], [1.0, 6.0]]))
    np.testing.assert_array_equal(found, [np.diag([2, 4]), np.full((2, 2), np.nan)])
    assert model.check([1.0, 2.0])["jacobian"] < 1e-8


@pytest.mark.parametrize("kind", ["vjp", "jvp", None])
def test_a_matrix_that_is_too_large_comes_in_blocks(kind, monkeypatch):
    monkeypatch.setattr(derivatives, "_CHUNK", 2 * 2 * 8)
    model = Rod().wrapped(kind) if kind else differenced(Rod().forward, 3)
    right = np.array([Rod().jacobian(x) for x in X[:2]])
    np.testing.assert_allclose(jax.vmap(jax.jacrev(model))(X[:2]), right, atol=1e-8)
    vectors = np.random.default_rng(0).normal(size=(9, 8))
    found = jax.vmap(lambda x: jax.vmap(jax.linearize(model, x)[1])(vectors))(X[:2])
    np.testing.assert_allclose(found, vectors @ right.mT, atol=1e-8)


def test_a_solver_runs_once_on_sharded_input():
    model, mesh = Rod().wrapped("vjp"), jax.sharding.Mesh(np.array(jax.devices()[:2]), "lanes")
    split = jax.device_put(X[:4], jax.NamedSharding(mesh, jax.P("lanes")))
    right = [Rod().forward(x) for x in X[:4]]
    np.testing.assert_array_equal(jax.jit(jax.vmap(model))(split), right)
    np.testing.assert_array_equal(jax.pmap(model)(X[:2]), right[:2])
    assert model.calls.forward == 4
