import itertools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numpyro_coarea import pde

BOUNDARIES = ["neumann", "dirichlet", "periodic"]
LAYOUTS = [*itertools.product(BOUNDARIES, ["nodes", "midpoints"]), ("periodic", "periodic")]


def draw(size):
    return np.random.default_rng(0).normal(size=size)


def series(field, coefficients):
    """The field written out term by term."""

    def mode(k, x):
        angle = np.pi * abs(k) * x * (2 if field.boundary == "periodic" else 1)
        wave = np.sin if k < 0 or field.boundary == "dirichlet" else np.cos
        return wave(angle) * (np.sqrt(2) if k else 1)

    return sum(
        weight * np.prod(list(map(mode, wavenumbers, field.grid.coordinates)), axis=0)
        for weight, wavenumbers in zip(
            coefficients * field.amplitudes, field.wavenumbers, strict=True
        )
    )


@pytest.mark.parametrize(
    ("boundary", "green"),
    [
        ("neumann", lambda s, t: np.cosh(2 * s) * np.cosh(2 - 2 * t) / (2 * np.sinh(2))),
        ("dirichlet", lambda s, t: np.sinh(2 * s) * np.sinh(2 - 2 * t) / (2 * np.sinh(2))),
        ("periodic", lambda s, t: np.cosh(2 * (t - s) - 1) / (4 * np.sinh(1))),
    ],
)
def test_covariance_at_alpha_one_is_the_greens_function(boundary, green):
    field = pde.GaussianField(pde.Grid(10), 4000, boundary=boundary, kappa=2, alpha=1)
    root = np.asarray(jax.jit(jax.jacrev(field))(np.zeros(4000)))
    x = field.grid.axis
    assert_allclose(root @ root.T, green(np.minimum.outer(x, x), np.maximum.outer(x, x)), atol=1e-4)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_the_operator_whitens_a_field_on_the_square(boundary):
    field = pde.GaussianField(pde.Grid(128, 2, "midpoints"), 12, boundary=boundary)
    modes = np.asarray(jax.vmap(field)(np.eye(12)))
    pad = {"neumann": "edge", "dirichlet": "edge", "periodic": "wrap"}[boundary]
    u = np.pad(modes, [(0, 0), (1, 1), (1, 1)], mode=pad)
    if boundary == "dirichlet":
        u[:, [0, -1]] *= -1
        u[:, :, [0, -1]] *= -1
    laplacian = (np.diff(u[:, :, 1:-1], 2, axis=1) + np.diff(u[:, 1:-1], 2, axis=2)) * 128**2
    white = (9 * modes - laplacian).reshape(12, -1)
    assert_allclose(white @ white.T / 128**2, np.eye(12), atol=3e-3)


@pytest.mark.parametrize(("boundary", "points"), LAYOUTS)
def test_the_same_coefficients_give_the_same_function_on_any_grid(boundary, points):
    field = pde.GaussianField(pde.Grid(4, 2, points), 600, boundary=boundary)
    coefficients = draw(600)
    # A dense basis; an FFT on a grid that aliases the modes; an FFT on one that resolves them.
    for num_cells in (4, 8, 33):
        moved = field.on(pde.Grid(num_cells, 2, points))
        assert_allclose(moved(coefficients), series(moved, coefficients), atol=1e-14)


@pytest.mark.parametrize(
    ("boundary", "points", "num_cells", "ndim"),
    [*[(*layout, 16, 2) for layout in LAYOUTS], ("periodic", "periodic", 7, 1)],
)
def test_a_full_field_is_a_basis_of_its_grid(boundary, points, num_cells, ndim):
    field = pde.GaussianField(pde.Grid(num_cells, ndim, points), boundary=boundary)
    extra = {"neumann": 1, "dirichlet": -1, "periodic": 0}[boundary] if points == "nodes" else 0
    assert field.num_modes == (num_cells + extra) ** ndim
    coefficients = draw(field.num_modes)
    recovered = jax.jit(lambda c: field.coefficients(field(c)))(coefficients)
    assert_allclose(recovered, coefficients, atol=1e-10)


def test_a_full_field_keeps_its_modes_on_a_finer_grid():
    coarse = pde.GaussianField(pde.Grid(8, 2))
    fine = pickle.loads(pickle.dumps(coarse.on(pde.Grid(16, 2))))
    assert_allclose(fine(draw(81))[::2, ::2], coarse(draw(81)), atol=1e-14)
    assert_allclose(fine.coefficients(fine(draw(81))), draw(81), atol=1e-11)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("ndim", [1, 2])
def test_truncation_keeps_the_modes_of_largest_variance(boundary, ndim):
    grid = pde.Grid(100, ndim)
    full = pde.GaussianField(grid, boundary=boundary)
    assert (np.diff(full.amplitudes) <= 1e-16).all()
    for count in range(1, 80):
        truncated = pde.GaussianField(grid, count, boundary=boundary)
        assert_array_equal(truncated.wavenumbers, full.wavenumbers[:count])
