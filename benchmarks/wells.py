"""Heads at wells on an irregular mesh, under a Matérn prior of unknown amplitude and length.

The head is 1 on the left side of the unit square and 0 on the right, and the other two are sealed.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.spatial import Delaunay

from numpyro_coarea import constraint, pde

SD, LENGTH = dist.LogNormal(0.0, 0.5), dist.LogNormal(np.log(0.2), 0.5)


@cache
def square(num_nodes: int) -> pde.Mesh:
    """A shaken lattice of at least so many nodes."""
    axis = np.linspace(0, 1, int(np.ceil(num_nodes**0.5)))
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    shake = np.random.default_rng(0).uniform(-0.3, 0.3, points.shape) * axis[1]
    points += shake * ((points > 0) & (points < 1))
    sides = {"left": points[:, 0] == 0, "right": points[:, 0] == 1}
    return pde.Mesh(points, Delaunay(points).simplices, sides)


@dataclass(frozen=True, eq=False)
class Wells:
    mesh: pde.Mesh
    locations: np.ndarray

    @classmethod
    def of(cls, num_nodes: int, num_wells: int, seed: int = 0) -> "Wells":
        places = np.random.default_rng(seed).uniform(0.05, 0.95, (num_wells, 2))
        return cls(square(num_nodes), places)

    @property
    def aquifer(self) -> pde.Diffusion:
        return pde.Diffusion(self.mesh, fixed=["left", "right"])

    def model(self, heads: Any = None) -> None:
        sd, length = numpyro.sample("sd", SD), numpyro.sample("length", LENGTH)
        z = numpyro.sample("z", dist.Normal().expand(self.mesh.shape).to_event(1))
        constraint("heads", self.heads({"z": z, "sd": sd, "length": length}), obs=heads)

    def log_k(self, draw: dict[str, Any]) -> Any:
        return pde.MaternField(self.mesh)(draw["z"], sd=draw["sd"], length=draw["length"])

    def heads(self, draw: dict[str, Any]) -> Any:
        head = self.aquifer(self.log_k(draw), boundary=[1.0, 0.0])
        return pde.PointSensors(self.mesh, self.locations)(head)

    def truth(self, seed: int) -> dict[str, Any]:
        """A draw of the prior."""
        keys = jax.random.split(jax.random.key(1000 + seed), 3)
        z = jax.random.normal(keys[2], self.mesh.shape)
        return {"z": z, "sd": SD.sample(keys[0]), "length": LENGTH.sample(keys[1])}

    def quantities(self, draws: dict[str, Any], side: int = 8) -> np.ndarray:
        """By draw: ln sd, ln length, and then ln k on a lattice of points."""
        axis = (np.arange(side) + 0.5) / side
        lattice = pde.PointSensors(self.mesh, np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2))
        fields = jax.lax.map(lambda draw: lattice(self.log_k(draw)), draws)
        return np.column_stack([np.log(draws["sd"]), np.log(draws["length"]), fields])
