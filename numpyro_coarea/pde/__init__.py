"""Differentiable forward models: random fields, PDE solvers and sensors."""

from numpyro_coarea.pde.advection import Advection2D
from numpyro_coarea.pde.allen_cahn import AllenCahn2D
from numpyro_coarea.pde.burgers1d import Burgers1D
from numpyro_coarea.pde.darcy1d import Darcy1D
from numpyro_coarea.pde.darcy2d import Darcy2D
from numpyro_coarea.pde.forward_model import ForwardModel
from numpyro_coarea.pde.gaussian_field import GaussianField
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.meshes.diffusion import Diffusion
from numpyro_coarea.pde.meshes.files import VALLEY as VALLEY
from numpyro_coarea.pde.meshes.matern_field import MaternField
from numpyro_coarea.pde.meshes.mesh import Mesh
from numpyro_coarea.pde.navier_stokes import NavierStokes2D
from numpyro_coarea.pde.poisson_benchmark import PoissonBenchmark
from numpyro_coarea.pde.sensors import PointSensors

__all__ = [
    "Advection2D",
    "AllenCahn2D",
    "Burgers1D",
    "Darcy1D",
    "Darcy2D",
    "Diffusion",
    "ForwardModel",
    "GaussianField",
    "Grid",
    "MaternField",
    "Mesh",
    "NavierStokes2D",
    "PointSensors",
    "PoissonBenchmark",
]
