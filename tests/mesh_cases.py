"""Small meshes."""

from functools import cache

import numpy as np
from scipy.spatial import Delaunay

from numpyro_coarea import pde


@cache
def box(cells, ndim=2, shake=0.25, grading=1.0):
    """The unit square or cube, with sides named x0, x1, y0 and so on."""
    import skfem

    axis = np.linspace(0, 1, cells + 1)
    plain = (skfem.MeshTri if ndim == 2 else skfem.MeshTet).init_tensor(*[axis] * ndim)
    points = plain.p.T.copy()
    moves = np.random.default_rng(0).uniform(-shake, shake, points.shape) / cells
    points = (points + moves * ((points > 0) & (points < 1))) ** grading
    sides = {f"{'xyz'[i]}{end}": points[:, i] == end for i in range(ndim) for end in (0, 1)}
    return pde.Mesh(points, Delaunay(points).simplices if ndim == 2 else plain.t.T, sides)


def valley():
    """A plate with a hole, from Gmsh."""
    return pde.Mesh.read(pde.VALLEY)


def in_skfem(mesh):
    import skfem

    kind = skfem.MeshTri if mesh.ndim == 2 else skfem.MeshTet
    return kind(np.array(mesh.points.T, order="C"), np.array(mesh.cells.T, order="C"))
