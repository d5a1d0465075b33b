"""A Matérn field by Whittle's equation (κ² − Δ)f = white noise, on a mesh or a grid.

With the stiffness K and the lumped masses M, a draw solves (K + κ²M + R)f = √M·z. The Robin term R
lets correlations fall off at the boundary nearly as they do inside. It fades where the domain is
thinner than a length, or the faces of a layer would drain it. Each node is then divided by its own
sd, which is tabulated against κ.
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
from scipy.sparse.linalg import spsolve

from numpyro_coarea._util.arguments import as_nodal, as_shaped, require_positive
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.meshes import simplices
from numpyro_coarea.pde.meshes.mesh import Mesh, not_a_mesh
from numpyro_coarea.pde.meshes.sparse_system import SparseSystem
from numpyro_coarea.pde.meshes.variances import dissected, inverse_diagonal

# These best keep Matérn's correlation, over squares, cubes, strips and layers.
_ROBIN, _WHOLE, _THIN = 0.6, 2.0, {1: 0.8, 2: 1.4, 3: 0.8}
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
            raise not_a_mesh("domain", domain, "a Mesh or a Grid")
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
        shift = jax.tree.map(like, prior.diagonal).at(kappa)
        noise = like(prior.diagonal.mass**0.5) * z.ravel() * shift.sum()
        values = prior.system(jnp.append(shift, 1), noise)
        steps = jax.nn.sigmoid(_SLOPE * (jnp.log(kappa) - like(prior.knots)))
        values /= jnp.exp(jnp.matmul(steps, like(prior.log_sds), precision="highest"))
        values = self.domain._extended(values) if isinstance(self.domain, Mesh) else values
        return values.reshape(z.shape)


class _Operator(NamedTuple):
    """In units of the domain's size."""

    points: np.ndarray
    stiffness: sparse.csr_array
    mass: np.ndarray
    edge: np.ndarray  # the lumped mass of the boundary
    size: float = 1.0


class _Diagonal(NamedTuple):
    """κ²M + R. Times its sum, a node's sd has a limit at both ends of κ."""

    mass: Any
    edge: Any
    thickness: Any

    def at(self, kappa: Any) -> Any:
        depth = (kappa + _WHOLE) * self.thickness
        return kappa * (kappa * self.mass + _ROBIN * self.edge * depth / (depth + 1))


class _Prior(NamedTuple):
    system: SparseSystem
    diagonal: _Diagonal
    unit_kappa: float  # at a length of one
    knots: np.ndarray
    log_sds: np.ndarray  # the height at each node of a logistic step at each knot


@lru_cache(8)
def _prior(domain: Mesh | Grid) -> _Prior:
    operator = _of_mesh(domain) if isinstance(domain, Mesh) else _of_grid(domain)
    mass, entries = operator.mass, operator.stiffness.tocoo()
    nodes, is_used = np.arange(len(mass)), mass > 0
    rows, columns = (np.r_[nodes, each] for each in entries.coords)
    which = np.r_[nodes, np.full(entries.nnz, len(nodes))]
    terms = rows, columns, which, np.r_[np.ones(len(nodes)), entries.data]
    # A node in no cell gets a slight mass, and no neighbour.
    mass = np.where(is_used, mass, 1e-12 * mass[is_used].min())
    diagonal = _Diagonal(mass, operator.edge, _thickness(operator) / _THIN[domain.ndim])
    return _Prior(
        SparseSystem("MaternField", nodes, terms, lambda dc, u: dc[:-1] * u, is_costly=False),
        diagonal,
        (4 - domain.ndim) ** 0.5 * operator.size,
        *_log_sds(operator, diagonal, mass[is_used].min() ** (1 / domain.ndim)),
    )


def _thickness(operator: _Operator) -> np.ndarray:
    """At the boundary. Of a uniform source, each face of a layer gives off half its thickness."""
    _, stiffness, mass, edge, _ = operator
    inside, level = np.flatnonzero((edge == 0) & (mass > 0)), np.zeros(len(mass))
    if edge.any() and len(inside):
        level[inside] = spsolve(stiffness[inside][:, inside], mass[inside])
    return 2 * np.maximum(mass - stiffness @ level, mass) / np.where(edge > 0, edge, 1)


def _log_sds(
    operator: _Operator, diagonal: _Diagonal, finest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Logistic steps in log κ through exact values. They are smooth, and level off as those do."""
    log_kappas = np.arange(-np.log(_BEYOND), np.log(_BEYOND / finest) + _SPACING, _SPACING)
    root, rows = dissected(operator.stiffness, operator.points), []
    with set_up_bar("the prior's variances", len(log_kappas)) as bar:
        for shift in map(diagonal.at, np.exp(log_kappas)):
            # The covariance A⁻¹MA⁻¹ is minus the derivative of (A + εM)⁻¹.
            variances = -inverse_diagonal(root, shift + _STEP * 1j * diagonal.mass).imag / _STEP
            rows.append(np.log(variances) / 2 + np.log(shift.sum()))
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
        simplices.lumped(points, mesh.facets.nodes[mesh.facets.is_outer]),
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
    mass: np.ndarray = (1 - ends / 2 * (grid.points == "nodes")) / grid.num_cells
    edge: np.ndarray = 1.0 * ends
    if grid.ndim == 2:
        across = sparse.diags_array(mass)
        stiffness = sparse.kron(stiffness, across, "csr") + sparse.kron(across, stiffness, "csr")
        mass, edge = np.kron(mass, mass), np.kron(mass, edge) + np.kron(edge, mass)
    return _Operator(np.reshape(grid.coordinates, (grid.ndim, -1)).T, stiffness, mass, edge)
