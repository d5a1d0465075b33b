"""A Matérn field by Whittle's equation (κ² − Δ)f = white noise, on a mesh or a grid.

With the stiffness K, and the lumped masses M of the domain and B of its boundary, a draw solves
(K + κ²M + κB/2)f = √M·z. The Robin term B lets correlations fall off at the boundary nearly as they
do inside. Each node is then divided by its own sd, which is tabulated against κ.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import sparse, special

from numpyro_coarea._util.arguments import as_nodal, as_shaped, require_positive
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.meshes import simplices
from numpyro_coarea.pde.meshes.mesh import Mesh
from numpyro_coarea.pde.meshes.sparse_system import SparseSystem
from numpyro_coarea.pde.meshes.variances import dissected, inverse_diagonal

_ROBIN = 0.5  # in 2-D and 3-D, about the value that best keeps Matérn's correlation
_BEYOND = 100  # the table's lengths pass the smallest cell and the whole domain by this factor
_SPACING, _SLOPE = 0.6, 2.5  # of their logarithms, and of the steps between them
_STEP = 1e-20  # imaginary


class MaternField(eqx.Module):
    """Maps a standard normal for each node to a Gaussian field with Matérn's covariance.

    At a distance r the correlation is 2¹⁻ᵛ/Γ(ν)·(κr)ᵛ·Kᵥ(κr), where **κ = √(2ν)/length**. That
    is the length scale of Rasmussen and Williams, scikit-learn and Stan, and half of INLA's range.
    The smoothness ν is 3/2 on a line, 1 in the plane and 1/2 in space. So the correlation is about
    0.4 at one `length`, and 0.14 at two. It goes around holes, and not across them.

    The standard deviation is `sd` at every node, whatever the cells and the length.

    Args:
        domain: A `Mesh` or a `Grid`.

    Examples:
        >>> field = pde.MaternField(pde.Grid(16))
        >>> factor = jax.jacobian(field)(np.zeros(17), sd=2.0, length=0.3)
        >>> np.linalg.norm(factor, axis=1).round(1).tolist()[:3]
        [2.0, 2.0, 2.0]
    """

    domain: Mesh | Grid = eqx.field(static=True)

    def __init__(self, domain: Mesh | Grid) -> None:
        if not isinstance(domain, Mesh | Grid):
            raise ValueError(f"domain must be a Mesh or a Grid, got {type(domain).__name__}.")
        self.domain = domain

    def __call__(self, z: ArrayLike, *, sd: ArrayLike = 1.0, length: ArrayLike) -> Array:
        """Make the field, whose mean is zero. Every argument may be latent.

        Args:
            z: Of the domain's shape, or flat.
            sd: A number, or one for each node.
            length: In the units of the coordinates.

        Returns:
            Values of the domain's shape. They are NaN if a latent length is not positive.

        Raises:
            ValueError: if a shape is wrong, or a plain number is not positive.
        """
        shape = self.domain.shape
        require_positive(
            **{k: v for k, v in {"sd": sd, "length": length}.items() if isinstance(v, int | float)}
        )
        z = jnp.asarray(z)
        z = as_shaped("z", z.reshape(shape) if z.shape == (np.prod(shape),) else z, shape)
        length = as_shaped("length", length, ()).astype(z.dtype)
        return as_nodal("sd", sd, shape).astype(z.dtype) * self._standard(z, length)

    @partial(jax.jit, inline=True)
    def _standard(self, z: Array, length: Array) -> Array:
        prior, like = _prior(self.domain), partial(jnp.asarray, dtype=z.dtype)
        kappa = prior.unit_kappa / length
        noise = like(prior.mass**0.5) * z.ravel() * _total(prior, kappa)
        values = prior.system(jnp.stack([jnp.ones_like(kappa), kappa**2, kappa]), noise)
        steps = jax.nn.sigmoid(_SLOPE * (jnp.log(kappa) - like(prior.knots)))
        values /= jnp.exp(jnp.matmul(steps, like(prior.log_sds), precision="highest"))
        return (values if prior.stand_ins is None else values[prior.stand_ins]).reshape(z.shape)


class _Operator(NamedTuple):
    """In units of the domain's size."""

    points: np.ndarray
    stiffness: sparse.csr_array
    mass: np.ndarray
    edge: np.ndarray  # the Robin term
    size: float = 1.0


class _Prior(NamedTuple):
    system: SparseSystem
    mass: np.ndarray
    edge: np.ndarray
    unit_kappa: float  # at a length of one
    knots: np.ndarray
    log_sds: np.ndarray  # the height at each node of a logistic step at each knot
    stand_ins: np.ndarray | None


@lru_cache(8)
def _prior(domain: Mesh | Grid) -> _Prior:
    operator = _of_mesh(domain) if isinstance(domain, Mesh) else _of_grid(domain)
    mass, edge, stiffness = operator.mass, operator.edge, operator.stiffness.tocoo()
    nodes, used = np.arange(len(mass)), np.flatnonzero(mass)
    terms = (
        np.r_[stiffness.row, nodes, nodes],
        np.r_[stiffness.col, nodes, nodes],
        np.repeat([0, 1, 2], [stiffness.nnz, len(nodes), len(nodes)]),
        np.r_[stiffness.data, mass, edge],
    )

    def change(coefficients: Array, values: Array) -> Array:
        like = partial(jnp.asarray, dtype=values.dtype)
        return coefficients[1] * (like(mass) * values) + coefficients[2] * (like(edge) * values)

    return _Prior(
        SparseSystem("MaternField", used, terms, change, is_costly=False),
        mass,
        edge,
        (4 - domain.ndim) ** 0.5 * operator.size,
        *_log_sds(operator, domain.ndim),
        domain._stand_ins if isinstance(domain, Mesh) and len(used) < len(nodes) else None,
    )


def _total(operator: _Operator | _Prior, kappa: Any) -> Any:
    """The sum of the matrix. Times this, a node's sd has a limit at both ends of κ."""
    return kappa * (kappa * float(operator.mass.sum()) + float(operator.edge.sum()))


def _log_sds(operator: _Operator, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """Logistic steps in log κ through exact values. They are smooth, and level off as those do."""
    points, stiffness, mass, edge, _ = operator
    finest = mass[mass > 0].min() ** (1 / ndim)
    log_kappas = np.arange(-np.log(_BEYOND), np.log(_BEYOND / finest) + _SPACING, _SPACING)
    root, mass, rows = dissected(stiffness, points), np.where(mass > 0, mass, 1), []
    with set_up_bar("the prior's variances", len(log_kappas)) as bar:
        for kappa in np.exp(log_kappas):
            # The covariance A⁻¹MA⁻¹ is minus the derivative of (A + εM)⁻¹.
            shift = (kappa**2 + _STEP * 1j) * mass + kappa * edge
            variances = -inverse_diagonal(root, shift).imag / _STEP
            rows.append(np.log(variances) / 2 + np.log(_total(operator, kappa)))
            bar.update()
    knots = np.r_[-np.inf, log_kappas[1:] - _SPACING / 2]
    return knots, np.linalg.solve(special.expit(_SLOPE * (log_kappas[:, None] - knots)), rows)


def _of_mesh(mesh: Mesh) -> _Operator:
    size = float(np.ptp(mesh.points[mesh.cells], (0, 1)).max())
    points, cells = (mesh.points - mesh.points[mesh.cells[0, 0]]) / size, mesh.cells
    return _Operator(
        points,
        simplices.assembled(len(points), cells, simplices.stiffnesses(points, cells)),
        simplices.lumped(points, cells),
        _ROBIN * simplices.lumped(points, mesh.facets.nodes[mesh.facets.num_cells == 1]),
        size,
    )


def _of_grid(grid: Grid) -> _Operator:
    """Finite volumes, as products of those along one axis."""
    count, is_periodic = len(grid.axis), grid.points == "periodic"
    links = np.column_stack([np.arange(count), np.roll(range(count), -1)])[
        : count - 1 + is_periodic
    ]
    link = grid.num_cells * np.array([[1.0, -1], [-1, 1]])
    stiffness = simplices.assembled(count, links, np.tile(link, (len(links), 1)))
    ends = np.isin(range(count), [0, count - 1]) * (not is_periodic)
    mass, edge = (1 - ends / 2 * (grid.points == "nodes")) / grid.num_cells, _ROBIN * ends
    if grid.ndim == 2:
        across = sparse.diags_array(mass)
        stiffness = sparse.kron(stiffness, across, "csr") + sparse.kron(across, stiffness, "csr")
        mass, edge = np.kron(mass, mass), np.kron(mass, edge) + np.kron(edge, mass)
    return _Operator(np.reshape(grid.coordinates, (grid.ndim, -1)).T, stiffness, mass, edge)
