import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from jax.test_util import check_grads
from mesh_cases import box, in_skfem, valley
from skfem.helpers import dot, grad
from skfem.models import mass

from numpyro_coarea import pde
from numpyro_coarea.pde.meshes.factors import SparseFactor

RNG = np.random.default_rng


@pytest.mark.parametrize("case", ["valley", "cube"])
def test_it_agrees_with_scikit_fem(case):
    mesh, fixed, inlet = (
        (valley(), ["upstream", "lake"], "outcrop")
        if case == "valley"
        else (box(5, 3), ["x0", "z1"], "y1")
    )
    size = np.ptp(mesh.points)
    log_k, source, boundary, flux = RNG(0).normal(size=(4, *mesh.shape))
    wells, rates = RNG(1).dirichlet(np.ones(mesh.ndim + 1)) @ mesh.points[mesh.cells[:2]], [2, -3]
    solver = pde.Diffusion(mesh, fixed, wells)
    found = solver(log_k, source / size**2, boundary, flux={inlet: flux / size}, rates=rates)

    theirs = in_skfem(mesh)
    basis, k = skfem.Basis(theirs, theirs.elem()), np.exp(log_k[mesh.cells].mean(axis=1))
    matrix = skfem.BilinearForm(lambda u, v, _: k[:, None] * dot(grad(u), grad(v))).assemble(basis)
    sides = np.flatnonzero(np.isin(theirs.facets, mesh.boundaries[inlet]).all(axis=0))
    load = mass.assemble(basis) @ source / size**2 + basis.probes(wells.T).T @ rates
    load += mass.assemble(basis.boundary(sides)) @ flux / size
    nodes = np.union1d(*map(mesh.boundaries.get, fixed))
    expected = skfem.solve(*skfem.condense(matrix, load, x=boundary, D=nodes))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(("ndim", "sizes"), [(2, (8, 16, 32)), (3, (6, 12, 18))])
def test_it_converges_at_second_order(ndim, sizes):
    """To u = sin s + s², under k = exp s, where s is linear in the coordinates."""
    slope, errors = np.arange(1, ndim + 1) / ndim, []
    for mesh in (box(each, ndim, shake=0) for each in sizes):
        s = mesh.points @ slope
        u, rise = np.sin(s) + s**2, np.exp(s) * (np.cos(s) + 2 * s)
        source = -(rise + np.exp(s) * (2 - np.sin(s))) * (slope @ slope)
        solver = pde.Diffusion(mesh, [name for name in mesh.boundaries if name != "y1"])
        inputs = {"source": source, "boundary": u, "flux": rise * slope[1]}
        errors.append(np.mean((solver(s, **inputs) - u) ** 2) ** 0.5)
    np.testing.assert_allclose(np.diff(np.log(errors)) / np.diff(np.log(sizes)), -2, atol=0.2)


def test_an_outflow_converges_beside_another_fixed_side():
    errors = []
    for mesh in (box(each, shake=0) for each in (8, 16, 32)):
        x, y = mesh.points.T
        solver = pde.Diffusion(mesh, mesh.boundary_nodes)
        found = solver.outflow("x1", 0.0, boundary=np.exp(x) * np.sin(y))
        errors.append(found - np.e * (np.cos(1) - 1))
    assert np.all(np.log2(np.abs(np.divide(errors[:-1], errors[1:]))) > 1.75)


@pytest.mark.parametrize("mesh", [box(4), box(2, 3)])
def test_the_flows_of_a_plane_are_exact_through_every_side(mesh):
    slope = np.arange(1.0, mesh.ndim + 1)
    solver = pde.Diffusion(mesh, list(mesh.boundaries))
    found = [solver.outflow(n, np.log(2), 0, mesh.points @ slope) for n in mesh.boundaries]
    np.testing.assert_allclose(found, 2 * np.outer(slope, [1, -1]).ravel())


def test_the_outflows_balance_all_that_enters():
    mesh = box(6)
    spring = int(np.linalg.norm(mesh.points - 0.5, axis=1).argmin())
    solver = pde.Diffusion(mesh, ["x0", "y0", spring], wells=[[0.3, 0.8]])
    inputs = {"source": 2.0, "boundary": [1, 1, -1], "flux": {"x1": 0.5}, "rates": [-0.7]}
    log_k = RNG(0).normal(size=mesh.shape)
    flows = [solver.outflow(each, log_k, **inputs) for each in [*mesh.boundaries, [spring]]]
    np.testing.assert_allclose([flows[1], flows[3], sum(flows)], [-0.5, 0, 1.3], atol=1e-12)
    whole = solver.outflow(mesh.boundary_nodes, log_k, **inputs)
    np.testing.assert_allclose(whole, sum(flows[:4]))
    with pytest.raises(ValueError, match="part of the boundary"):
        solver.outflow([spring + 1], log_k, **inputs)


def test_fixed_nodes_that_make_no_side_count_wherever_they_are_asked_for():
    mesh = box(6, shake=0)
    x, y = mesh.points.T
    creek, outlet = np.flatnonzero((x == 0.5) & (abs(y - 0.5) < 0.2)), [mesh.boundaries["x1"][3]]
    for fixed, through in [(creek, [creek, "y1"]), (outlet, mesh.boundary_nodes)]:
        np.testing.assert_allclose(pde.Diffusion(mesh, fixed).outflow(through, 0.0, 3.0), 3)
    solver = pde.Diffusion(mesh, "x1")
    parts = outlet, (x == 1) & (y <= 0.5), (x == 1) & (y >= 0.5)
    found = [solver.outflow(each, 0.0, flux={"x0": np.full(7, 6.0)}) for each in parts]
    np.testing.assert_allclose(found, [1, 3, 3])


def test_the_nodes_of_a_box_s_walls_leave_its_lid_alone():
    points = box(3, 3).points * [100, 100, 1]
    walls = {"walls": (points[:, :2] % 100 == 0).any(axis=1)}
    solver = pde.Diffusion(pde.Mesh(points, box(3, 3).cells, walls), [21])
    np.testing.assert_allclose(solver.outflow([21], 0.0, flux={"walls": 1.0}), 400)


def test_a_slight_flow_under_a_high_head_keeps_its_digits(float32):
    mesh = box(8, shake=0)
    log_k = np.log(1e-6) * (abs(mesh.points[:, 0] - 0.5) < 0.2)
    solver = pde.Diffusion(mesh, ["x0", "x1"])
    found = [solver.outflow(side, log_k, boundary=[1012.0, 1010.0]) for side in ("x0", "x1")]
    np.testing.assert_allclose(found, [-8e-6, 8e-6], rtol=0.02)


def test_every_way_to_fix_nodes():
    mesh = box(4)
    x, (left, right) = mesh.points[:, 0], map(mesh.boundaries.get, ("x0", "x1"))
    ways = [
        (["x1", "x0"], [1, 0]),
        (np.r_[right, left, right], x[np.r_[right, left, right]]),
        (x % 1 == 0, x[x % 1 == 0]),
        (np.where(x % 1 == 0), x),
        (np.where(x % 1 == 0, 1, 0), x),
        ({"x0", "x1"}, {"x1": 1, "x0": np.zeros(len(left))}),
        (np.array(["x0", "x1"]), [0, x]),
        ([left, right[:2], right[2:]], x),
        (np.arange(len(x))[::-1], x[::-1]),
    ]
    for fixed, boundary in ways:
        found = pde.Diffusion(mesh, fixed)(0, boundary=boundary)
        np.testing.assert_allclose(found, x, atol=1e-12)
    assert np.array_equal(pde.Diffusion(mesh, "x0")(0, boundary=left)[left], left)
    corner = np.intersect1d(left, mesh.boundaries["y0"])
    assert pde.Diffusion(mesh, ["x0", "y0"])(0, boundary=[1, 2])[corner] == 1.5


@pytest.mark.slow
@pytest.mark.each_stack
def test_every_argument_has_derivatives_of_three_orders():
    mesh = box(3)
    solver, field = pde.Diffusion(mesh, ["x0", "x1"], [[0.4, 0.6]]), pde.MaternField(mesh)

    @jax.jit
    def both(x):
        z, source, flux, (sd, length, rate, *boundary) = *x[:48].reshape(3, 16), x[48:]
        inputs = field(z, sd=sd, length=jnp.exp(length)), source, jnp.array(boundary)
        named = {"flux": {"y1": flux}, "rates": rate}
        return jnp.append(solver(*inputs, **named), solver.outflow("x1", *inputs, **named))

    x, way = RNG(0).normal(size=(2, 53))
    check_grads(both, (x,), order=2, eps=1e-5, atol=1e-6, rtol=1e-6)
    second = jax.jit(jax.grad(jax.grad(lambda t: both(x + t * way).sum())))
    difference = (second(1e-4) - second(-1e-4)) / 2e-4
    np.testing.assert_allclose(jax.grad(second)(0.0), difference, rtol=1e-5)


def test_one_factor_serves_all_derivatives_at_each_point():
    mesh = box(5)
    solver, sensors = pde.Diffusion(mesh, "x0"), pde.PointSensors(mesh, RNG(0).random((7, 2)))
    points, before = RNG(1).normal(size=(20, *mesh.shape)), solver.calls

    def readings(log_k):
        return sensors(pde.Diffusion(mesh, "x0")(log_k, 1.0))

    jacobians = jax.block_until_ready(jax.jit(jax.vmap(jax.jacrev(readings)))(points))
    assert (solver.calls.forward - before.forward, solver.calls.vjp - before.vjp) == (20, 140)
    jax.block_until_ready(jax.jit(jax.hessian(readings))(points[0] + 1))
    assert solver.calls.forward - before.forward == 21
    np.testing.assert_allclose(jacobians[3], jax.jacfwd(readings)(points[3]), atol=1e-12)
    total = jax.grad(lambda points: jax.vmap(readings)(points).sum())(points)
    np.testing.assert_allclose(total, jacobians.sum(axis=1), atol=1e-12)


@pytest.mark.parametrize("mesh", [box(24), box(4, 3)], ids=["sparse", "banded"])
def test_a_failure_is_nan_in_its_own_lane(mesh):
    solver, good = pde.Diffusion(mesh, "x0"), RNG(0).normal(size=mesh.shape)
    island, is_one = mesh.points[:, 0] > 0.5, np.arange(len(good)) == 62
    bad = [40.0 * island, np.where(is_one, np.nan, 0), 3000.0 * is_one, good - 800]
    points = np.array([*bad, *RNG(1).normal(size=(9, len(good))), good])
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(lambda log_k: solver(log_k, 1.0)[-1])))
    for _ in range(2):  # with new factors, and with those that are reused
        values, gradients = evaluate(points)
        assert np.isnan(values[:4]).all()
        assert np.isnan(gradients[:4]).any(axis=1).all()
        assert np.isfinite(gradients[4:]).all()
        np.testing.assert_allclose(values[-1], solver(good, 1.0)[-1])
        points[4:-1] += 1
    assert np.isnan(solver(bad[0], 1.0)).all()
    assert np.isnan(solver.outflow("x0", good, np.inf))
    assert isinstance(solver._dirichlet.system._kind[0](), SparseFactor) == (mesh.ndim == 2)


def test_units_do_not_matter_even_in_float32(float32):
    mesh = box(8)
    survey = pde.Mesh(2e3 * mesh.points + [5e5, 4e6], mesh.cells, mesh.boundaries)
    z = RNG(0).normal(size=mesh.shape)

    def heads(mesh, size, k):
        log_k = np.log(k) + pde.MaternField(mesh)(z, length=0.3 * size)
        solver = pde.Diffusion(mesh, ["x0", "x1"])
        return pickle.loads(pickle.dumps(solver))(log_k, k / size**2, [901.0, 900.0])

    found = heads(survey, 2e3, 1e-12)
    with jax.enable_x64(True):
        expected = np.asarray(heads(mesh, 1, 1))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=5e-4)


def test_mistakes_are_named():
    one = box(2)
    two = pde.Mesh(np.vstack([one.points, one.points + 2]), np.vstack([one.cells, one.cells + 9]))
    solver = pde.Diffusion(one, ["x0", "x1"])
    mistakes = {
        r"node 9, at \[2.0, 2.0\], has no fixed node among its 9": lambda: pde.Diffusion(two, [0]),
        "no fixed node": lambda: pde.Diffusion(one, []),
        "fixed, row 1 has the index 9, which is out of range": lambda: pde.Diffusion(one, [0, 9]),
        r"log_k of shape \(9,\)": lambda: solver(np.zeros(8)),
        "2 for the entries of `fixed`": lambda: solver(0, boundary=np.zeros(3)),
        "each name of a list": lambda: solver(0, boundary={"x0": 1.0}),
        "`wells`": lambda: solver(0, rates=[1.0]),
        "No flux can be given on 'x0'": lambda: solver(0, flux={"x0": 1.0}),
        "fixed must be fixed": lambda: jax.jit(lambda n: pde.Diffusion(one, n))(np.arange(2)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
