"""Differentiable forward models: random fields, PDE solvers and sensors."""

from numpyro_coarea.pde.darcy1d import Darcy1D
from numpyro_coarea.pde.forward_model import ForwardModel
from numpyro_coarea.pde.grid import Grid
from numpyro_coarea.pde.sensors import PointSensors

__all__ = ["Darcy1D", "ForwardModel", "Grid", "PointSensors"]
