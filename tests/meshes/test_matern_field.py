import jax
import numpy as np
import pytest
import skfem
from mesh_cases import box, valley
from scipy import special
from scipy.spatial.distance import cdist

from numpyro_coarea import pde

GRIDS = [
    pde.Grid(n, d, p) for n, d in [(64, 1), (20, 2)] for p in ("nodes", "midpoints", "periodic")
]


def factor(domain, **options):
    """The field is linear in z, so its covariance is this times its transpose."""
    field, size = pde.MaternField(domain), np.prod(domain.shape)
    return np.reshape(jax.vmap(lambda z: field(z, **options))(np.eye(size)), (size, size)).T


def matern(distances, length, ndim):
    smoothness = 2 - ndim / 2
    x = np.maximum(distances, 1e-12) * (2 * smoothness) ** 0.5 / length
    return (
        2 ** (1 - smoothness)
        / special.gamma(smoothness)
        * x**smoothness
        * special.kv(smoothness, x)
    )


@pytest.mark.parametrize("domain", [box(20, grading=2.5), box(6, 3), valley(), *GRIDS], ids=str)
def test_the_sd_is_even_at_any_length(domain):
    size = np.ptp(domain.points) if isinstance(domain, pde.Mesh) else 1.0
    for length in size * np.array([1e-6, 0.003, 0.02, 0.11, 0.3, 2.0, 300.0]):
        sds = np.linalg.norm(factor(domain, sd=1.7, length=length), axis=1)
        np.testing.assert_allclose(sds, 1.7, rtol=0.01)


def misses(domain, length):
    """Of the correlation: the worst at a length from the boundary, and the worst of all."""
    is_mesh = isinstance(domain, pde.Mesh)
    points = domain.points if is_mesh else np.reshape(domain.coordinates, (domain.ndim, -1)).T
    root = factor(domain, length=length)
    errors = np.abs(root @ root.T - matern(cdist(points, points), length, domain.ndim))
    is_inner = np.abs(points - 0.5).max(axis=1) < 0.5 - length
    return errors[is_inner][:, is_inner].max(), errors.max()


@pytest.mark.parametrize(
    ("domain", "length", "inside"),
    [
        (box(32, grading=1.5), 0.15, 0.08),  # three to a hundred cells to a length
        (box(10, 3), 0.3, 0.12),  # three
        (pde.Grid(64), 0.1, 0.01),
        (pde.Grid(32, 2, "midpoints"), 0.15, 0.03),
    ],
    ids=str,
)
def test_the_correlation_is_materns(domain, length, inside):
    assert np.all(np.array(misses(domain, length)) < [inside, 0.2])


def test_a_finer_mesh_comes_nearer():
    assert misses(box(32), 0.15)[0] < 0.6 * misses(box(16), 0.15)[0]


@pytest.mark.parametrize(("ndim", "thickness"), [(2, 0.01), (3, 0.04), (3, 0.002)])
def test_a_thin_layer_keeps_its_length(ndim, thickness):
    axes = [np.linspace(0, 1, 17)] * (ndim - 1) + [[0, thickness]]
    plain = (skfem.MeshTri if ndim == 2 else skfem.MeshTet).init_tensor(*axes)
    root, distances = factor(pde.Mesh(plain.p.T, plain.t.T), length=0.25), cdist(*[plain.p.T] * 2)
    found = (root @ root.T)[np.isclose(distances, 0.25)]
    assert abs(np.median(found) - matern(0.25, 0.25, ndim)) < 0.08


def test_a_periodic_field_is_stationary():
    root = factor(pde.Grid(32, points="periodic"), length=0.2)
    np.testing.assert_allclose((root @ root.T)[0], np.roll((root @ root.T)[9], -9), atol=1e-9)


def test_its_arguments():
    field, z = pde.MaternField(pde.Grid(3, 2)), np.arange(16.0).reshape(4, 4)
    np.testing.assert_allclose(field(z.ravel(), sd=z, length=1), z * field(z, length=1))
    assert np.isnan(field(z, length=np.array(-1.0))).all()
    with pytest.raises(ValueError, match="length must be positive"):
        field(z, length=0)
    with pytest.raises(ValueError, match=r"z of shape \(4, 4\)"):
        field(z[0], length=1)
    with pytest.raises(ValueError, match="a Mesh or a Grid"):
        pde.MaternField(z)
