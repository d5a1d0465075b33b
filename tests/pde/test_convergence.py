"""Each scheme's order, on an exact or manufactured solution."""

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from numpy.testing import assert_allclose
from scipy.linalg import expm

from numpyro_coarea import pde


def distance(computed, exact):
    return np.abs(np.asarray(computed) - exact).max()


def darcy1d_error(n):
    # κ = eˣ and u = sin πx
    def source(x):
        return exp(x) * pi * (pi * sin(pi * x) - cos(pi * x))

    solver = pde.Darcy1D(num_cells=n, source=source).solver
    return distance(solver(solver.input_grid.axis), sin(pi * solver.output_grid.axis))


def burgers_error(n):
    solver = pde.Burgers1D(num_cells=n, viscosity=0.05).solver
    x = solver.input_grid.axis
    u, slope = 0.5 * sin(2 * pi * x), pi * cos(2 * pi * x)
    return distance(solver(0.05 * 4 * pi**2 * u + u * slope), u)


def plane_source(x, y):
    # κ = exp(x − y/2) and u = sin πx sin 2πy
    u_x, u_y = pi * cos(pi * x) * sin(2 * pi * y), 2 * pi * sin(pi * x) * cos(2 * pi * y)
    return exp(x - y / 2) * (5 * pi**2 * sin(pi * x) * sin(2 * pi * y) - u_x + u_y / 2)


def plane_error(solver):
    x, y = solver.input_grid.coordinates
    computed = solver(x - y / 2)
    x, y = solver.output_grid.coordinates
    return distance(computed, sin(pi * x) * sin(2 * pi * y))


def darcy2d_error(n):
    return plane_error(pde.Darcy2D(num_cells=n, source=plane_source).solver)


def bilinear_error(n):
    return plane_error(pde.PoissonBenchmark(num_cells=n, source=plane_source).solver)


def advection_error(n):
    solver = pde.Advection2D(num_cells=n, velocity=(0.8, -0.4), final_time=0.25).solver
    x, y = solver.input_grid.coordinates
    return distance(solver(sin(2 * pi * (x + y))), sin(2 * pi * (x - 0.2 + y + 0.1)))


def allen_cahn_time_error(n):
    solver = pde.AllenCahn2D(1, num_cells=4, time_step=1 / n).solver
    return distance(solver(np.full((4, 4), 0.2)), 1 / np.sqrt(1 + 24 * exp(-4)))


def allen_cahn_space_error(n):
    # Two steady fronts, too far apart to feel each other.
    solver = pde.AllenCahn2D(num_cells=n, diffusivity=5e-4, final_time=0.5).solver
    x, _ = solver.input_grid.coordinates
    fronts = np.tanh((x - 0.25) / np.sqrt(1e-3)) * np.tanh((0.75 - x) / np.sqrt(1e-3))
    return distance(solver(fronts), fronts)


def navier_stokes_time_error(n):
    # A forced shear is steady, and carries a weak wave ε cos 2π(x + y). To first order in ε, the
    # modes exp 2πi(kx + y) obey a linear system, which a matrix exponential solves.
    viscosity, amplitude, final_time, weak = 1e-2, 2.0, 1.0, 1e-7
    k = np.arange(-10, 11)
    coupling = amplitude / 2 * (1 - 1 / (k**2 + 1)) * (np.eye(21, k=1) - np.eye(21, k=-1))
    generator = coupling - np.diag(viscosity * 4 * pi**2 * (k**2 + 1))
    modes = expm(final_time * generator)[:, 11]

    def forcing(x, y):
        return viscosity * 4 * pi**2 * amplitude * cos(2 * pi * x)

    solver = pde.NavierStokes2D(
        num_cells=32, forcing=forcing, final_time=final_time, time_step=1 / n
    ).solver
    x, y = solver.input_grid.coordinates
    shear = amplitude * cos(2 * pi * x) + 0.5
    wave = (solver(shear + weak * cos(2 * pi * (x + y))) - shear) / weak
    return distance(wave, (exp(2j * pi * (x[..., None] * k + y[..., None])) @ modes).real)


@pytest.mark.parametrize(
    ("error", "n", "order"),
    [
        (darcy1d_error, 32, 2),
        (burgers_error, 64, 2),
        (darcy2d_error, 16, 2),
        (bilinear_error, 16, 2),
        (advection_error, 128, 1),
        (allen_cahn_time_error, 64, 1),
        (allen_cahn_space_error, 64, 2),
        (navier_stokes_time_error, 100, 1),
    ],
)
def test_error_falls_at_the_order_of_the_scheme(error, n, order):
    measured = np.log2(error(n) / error(2 * n))
    assert measured == pytest.approx(order, abs=0.1)


def test_navier_stokes_holds_a_manufactured_steady_flow_to_rounding():
    # ψ = (sin 2πx + cos 4πy)/4π², which the spectral derivatives take exactly.
    def vorticity(x, y):
        return sin(2 * pi * x) + 4 * cos(4 * pi * y)

    def forcing(x, y):
        diffusion = 0.01 * 4 * pi**2 * (sin(2 * pi * x) + 16 * cos(4 * pi * y))
        return 6 * cos(2 * pi * x) * sin(4 * pi * y) + diffusion

    solver = pde.NavierStokes2D(num_cells=16, forcing=forcing).solver
    steady = vorticity(*solver.input_grid.coordinates)
    assert_allclose(solver(steady), steady, atol=1e-12)


def test_advection_equals_explicit_upwind_steps():
    solver = pde.Advection2D(1, num_cells=10, velocity=(0.8, -0.4)).solver
    u = start = np.random.default_rng(0).normal(size=(10, 10))
    for _ in range(20):
        u = u - 0.4 * (u - np.roll(u, 1, axis=0)) - 0.2 * (u - np.roll(u, -1, axis=1))
    assert_allclose(solver(start), u, atol=1e-14)
