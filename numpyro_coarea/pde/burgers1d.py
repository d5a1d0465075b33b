"""The steady viscous Burgers equation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_count, as_positive, as_shaped
from numpyro_coarea.pde.failure import nan_on_failure
from numpyro_coarea.pde.forward_model import ForwardModel, Solver
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.sensors import PointSensors
from numpyro_coarea.pde.spectral_field import PowerLawField

_MAX_NEWTON_STEPS = 50


class Burgers1DSolver(Solver):
    """Maps f to u, both at the nodes, where −νu″ + uu′ = f and u(0) = u(1) = 0.

    Central differences, solved by Newton's method from zero.
    """

    input_grid: Grid = eqx.field(static=True)
    output_grid: Grid = eqx.field(static=True)
    viscosity: float = eqx.field(static=True)

    def __init__(self, num_cells: int, viscosity: float) -> None:
        self.input_grid = self.output_grid = Grid(num_cells)
        self.viscosity = as_positive("viscosity", viscosity)

    def __call__(self, forcing: ArrayLike) -> Array:
        return self._solve(as_shaped("forcing", forcing, self.input_grid.shape))

    @jax.jit
    def _solve(self, forcing: Array) -> Array:
        # In terms of the cell Péclet number v = uh/2ν, the scheme has no parameter left.
        num_cells = self.input_grid.num_cells
        speed = 2 * self.viscosity * num_cells
        peclet = _newton(forcing[1:-1] * (2 / (num_cells * speed**2)))
        return nan_on_failure(speed * jnp.pad(peclet, 1), jnp.abs(peclet).max() <= 1)


@jax.custom_jvp
def _newton(load: Array) -> Array:
    """The root of `_residual`, or NaN."""
    # Convergence is quadratic, so a step this small leaves only rounding.
    tolerance = jnp.finfo(load.dtype).eps ** 0.6

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        v, step_size, count = state
        return (step_size > tolerance * jnp.abs(v).max()) & (count < _MAX_NEWTON_STEPS)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, _, count = state
        step = _solve_linearised(v, _residual(v, load))
        return v - step, jnp.abs(step).max(), count + 1

    start = jnp.zeros_like(load), jnp.array(jnp.inf, load.dtype), jnp.array(0)
    v, step_size, _ = lax.while_loop(is_unfinished, improve, start)
    return nan_on_failure(v, step_size <= tolerance * jnp.abs(v).max())


@_newton.defjvp
def _newton_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    v = _newton(*primals)
    return v, _solve_linearised(v, *tangents)


def _residual(v: Array, load: Array) -> Array:
    rises = jnp.diff(jnp.pad(v, 1))
    return rises[:-1] - rises[1:] + v * (rises[:-1] + rises[1:]) - load


def _solve_linearised(v: Array, right_side: Array) -> Array:
    """Solve with the Jacobian of `_residual` at `v`."""
    padded = jnp.pad(v, 1)
    below, above = jnp.pad(-1 - v[1:], (1, 0)), jnp.pad(v[:-1] - 1, (0, 1))
    diagonal = 2 + padded[2:] - padded[:-2]
    return lax.linalg.tridiagonal_solve(below, diagonal, above, right_side[:, None])[:, 0]


class Burgers1D(ForwardModel):
    """Readings of u, where −νu″ + uu′ = Σ θₖ (0.5/k) cos kπx and u(0) = u(1) = 0.

    The result is NaN where Newton's method fails, or where |u| exceeds 2ν·num_cells: beyond that
    speed central differences oscillate and can have several solutions.

    Args:
        num_modes: The number of coefficients θ. It must not exceed `num_cells`.
        num_cells: The number of cells.
        viscosity: ν.
        locations: Where the sensors are.

    Raises:
        ValueError: if a setting is out of range, or the grid cannot resolve the modes.

    Examples:
        >>> pde.Burgers1D(num_modes=8)(np.zeros(8)).shape
        (3,)
    """

    def __init__(
        self,
        num_modes: int = 8,
        *,
        num_cells: int = 63,
        viscosity: float = 0.05,
        locations: ArrayLike = (16 / 63, 31 / 63, 47 / 63),
    ) -> None:
        solver = Burgers1DSolver(num_cells, viscosity)
        num_modes = as_count("num_modes", num_modes)
        field = PowerLawField(solver.input_grid, "neumann", num_modes, scale=0.5, decay=1.0)
        field.check_resolved()
        super().__init__(field, solver, PointSensors(solver.output_grid, locations))
