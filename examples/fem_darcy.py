"""A finite-element solver with its adjoint: the permeability of an L-shaped plate, from 5 gauges.

−∇·(κ∇u) = 1 with u = 0 on the edge, on an unstructured mesh. Needs scikit-fem.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import skfem
from numpyro.infer import MCMC
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay
from skfem.helpers import dot, grad

from numpyro_coarea import CoCoS, constraint, diagnose, diagnostics
from numpyro_coarea.external import ExternalModel

GAUGES = np.array([[0.2, 0.25], [0.5, 0.25], [0.8, 0.25], [0.25, 0.55], [0.25, 0.8]])
WAVES = np.array([(i, j) for i in range(4) for j in range(4)])
TRUTH = np.random.default_rng(0).normal(size=len(WAVES))


class Plate(NamedTuple):
    basis: Any
    modes: np.ndarray  # of log κ, by element and quadrature point
    inner: np.ndarray  # the nodes that are not on the edge
    load: np.ndarray
    gauges: Any  # from those nodes to the readings


@cache  # each process builds its own mesh, once
def plate() -> Plate:
    points = np.mgrid[0:1:17j, 0:1:17j].reshape(2, -1).T
    points = points[points.min(axis=1) <= 0.5]
    is_inside = (points.min(axis=1) % 0.5 > 0) & (points.max(axis=1) < 1)
    points[is_inside] += np.random.default_rng(0).uniform(-0.02, 0.02, (is_inside.sum(), 2))
    triangles = Delaunay(points).simplices
    triangles = triangles[points[triangles].mean(axis=1).min(axis=1) < 0.5]
    basis = skfem.Basis(skfem.MeshTri(points.T.copy(), triangles.T.copy()), skfem.ElementTriP1())
    x = np.moveaxis(np.asarray(basis.global_coordinates()), 0, -1)[..., None, :]
    modes = np.cos(np.pi * WAVES * x).prod(axis=-1) / (1 + np.linalg.norm(WAVES, axis=1))
    inner = basis.complement_dofs(basis.get_dofs())
    load = skfem.LinearForm(lambda v, _: v).assemble(basis)[inner]
    return Plate(basis, modes, inner, load, basis.probes(GAUGES.T).tocsr()[:, inner])


@skfem.BilinearForm
def stiffness(u: Any, v: Any, w: Any) -> Any:
    return w.kappa * dot(grad(u), grad(v))


@lru_cache(maxsize=1)  # the adjoints at one point follow each other
def solved(theta: tuple[float, ...]) -> tuple[np.ndarray, Any, np.ndarray]:
    basis, modes, inner, load, _ = plate()
    kappa = np.exp(modes @ theta)
    factor = splu(stiffness.assemble(basis, kappa=kappa)[inner][:, inner].tocsc())
    return kappa, factor, factor.solve(load)


def forward(theta: np.ndarray) -> np.ndarray:
    return plate().gauges @ solved(tuple(theta))[2]


def adjoint(theta: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The gradient of w·forward(θ) is −∫ ∂κ/∂θ ∇u·∇p, where p solves for loads w at the gauges."""
    basis, modes, inner, _, gauges = plate()
    kappa, factor, pressure = solved(tuple(theta))
    u, p = np.zeros((2, basis.N))
    u[inner], p[inner] = pressure, factor.solve(gauges.T @ w)
    work = kappa * dot(basis.interpolate(u).grad, basis.interpolate(p).grad) * basis.dx
    return -np.tensordot(work, modes, 2)


def model(solver: Callable, y: np.ndarray | None = None, noise: float | None = None) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([len(WAVES)]).to_event(1))
    constraint("pressure", solver(theta), obs=y, noise=noise)


def plot(draws: np.ndarray, path: Path) -> None:
    mesh, modes = plate().basis.mesh, plate().modes.mean(axis=1)
    truth, fields = modes @ TRUTH, draws @ modes.T
    shared = {"vmin": truth.min(), "vmax": truth.max()}
    maps = {
        "true log κ": (truth, shared),
        "posterior mean": (fields.mean(axis=0), shared),
        "posterior standard deviation": (fields.std(axis=0), {"cmap": "magma", "vmin": 0}),
    }
    figure, panels = diagnostics.plots.panels(3, width=3.8)
    for axes, (title, (values, style)) in zip(panels, maps.items(), strict=True):
        figure.colorbar(axes.tripcolor(*mesh.p, mesh.t.T, values, **style), shrink=0.8)
        axes.plot(*GAUGES.T, "wo", markeredgecolor="k")
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main(output: Path = Path("output"), num_samples: int = 1000) -> MCMC:
    solver = ExternalModel(forward, len(GAUGES), vjp=adjoint)
    print("The adjoint's error:", solver.check(TRUTH))
    mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=num_samples)
    mcmc.run(jax.random.key(0), solver, forward(TRUTH))
    print(diagnose(mcmc))
    plot(np.asarray(mcmc.get_samples()["theta"]), output / "fem_darcy.png")
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
