"""Steady diffusion by linear elements: heat in a plate, or water in an aquifer."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from numpyro_coarea._util.arguments import as_nodal
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.pde.meshes import elements
from numpyro_coarea.pde.meshes.dirichlet import Dirichlet, dirichlet, on_nodes
from numpyro_coarea.pde.meshes.mesh import Entries, Mesh, not_a_mesh
from numpyro_coarea.pde.sensors import Locations, as_locations

ByName: TypeAlias = ArrayLike | Mapping[str, ArrayLike]


class _Inputs(NamedTuple):
    log_k: Array
    source: Array
    boundary: Array  # at the nodes of each entry of `fixed`
    flux: dict[str, Array] | Array | None
    rates: Array | None


class Diffusion(eqx.Module):
    """Solves −∇·(k∇u) = source on a mesh, with u given at the `fixed` nodes.

    The rest of the boundary is sealed, unless a flux is given. A cell's k is the exponential of the
    mean of its nodes' `log_k`. It has derivatives of every order, works under `jit` and `vmap`, and
    may be constructed inside a model. One sparse factorisation, on the CPU, serves the solve and
    all derivatives at a point.

    Args:
        mesh: A `Mesh`.
        fixed: Nodes, a mask over all nodes, the name of a boundary, or a list of names.
        wells: The locations of point sources, of shape `(num_wells, ndim)`.

    Raises:
        ValueError: if a part of the mesh has no fixed node, or a well lies outside it.

    Examples:
        >>> corners = np.array([[0, 0], [2, 0], [2, 1], [0, 1], [1, 0.5]])
        >>> sides = {"west": [0, 3], "east": [1, 2]}
        >>> mesh = pde.Mesh(corners, [[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]], sides)
        >>> aquifer = pde.Diffusion(mesh, fixed=["west", "east"])
        >>> aquifer(np.zeros(5), boundary=[10.0, 4.0]).round(3).tolist()
        [10.0, 4.0, 4.0, 10.0, 7.0]
    """

    mesh: Mesh = eqx.field(static=True)
    fixed: Entries | str = eqx.field(static=True, repr=False)
    wells: Locations | None = eqx.field(static=True)

    def __init__(self, mesh: Mesh, fixed: Any, wells: ArrayLike | None = None) -> None:
        if not isinstance(mesh, Mesh):
            raise not_a_mesh("mesh", mesh)
        self.mesh = mesh
        self.fixed = fixed if isinstance(fixed, str) else mesh._entries("fixed", fixed)
        self.wells = None if wells is None else as_locations("well", wells, mesh)
        dirichlet(mesh, self.fixed)

    @property
    def calls(self) -> Calls:
        """Factorisations as `forward`, and further right-hand sides as `vjp`.

        Solvers with the same mesh and the same `fixed` share their factors, and so their counts.
        """
        return self._dirichlet.system.calls

    def __call__(
        self,
        log_k: ArrayLike,
        source: ArrayLike = 0.0,
        boundary: ByName = 0.0,
        *,
        flux: ByName | None = None,
        rates: ArrayLike | None = None,
    ) -> Array:
        """Solve. Every argument may be latent, and whatever flows in counts as positive.

        Args:
            log_k: The logarithm of the conductivity: a number, or one for each node.
            source: What enters a unit of area or volume, such as recharge: a number, or one for
                each node.
            boundary: u where it is fixed: a number, one for each entry of `fixed`, or one for each
                node. For a list of names it may be a dict, with a number or an array for each.
                Where two entries share a node, it takes their mean.
            flux: What enters through a unit of the boundary where u is not fixed: a number, or one
                for each node. A dict gives such a value for each of some named boundaries.
            rates: What enters at each of the `wells`. Pumping is negative.

        Returns:
            u at the nodes. It is NaN, as its derivatives are, if a value overflows or the
            contrasts in k exhaust double precision.

        Raises:
            ValueError: if a shape or a name is wrong.
        """
        return self._solve(self._inputs(log_k, source, boundary, flux, rates))

    def outflow(
        self,
        through: Any,
        log_k: ArrayLike,
        source: ArrayLike = 0.0,
        boundary: ByName = 0.0,
        *,
        flux: ByName | None = None,
        rates: ArrayLike | None = None,
    ) -> Array:
        """The flow that leaves through a part of the boundary, or through fixed nodes inside.

        It comes from the balance at the nodes, so the parts add up to all that enters, to rounding.
        After a solve with the same `log_k`, it takes no further factorisation.

        Args:
            through: That part, in any form that `fixed` may have. Nodes stand for the facets
                between them, so two parts of one side must share the nodes where they meet.
            log_k: As for a solve.
            source: The same.
            boundary: The same.
            flux: The same.
            rates: The same.

        Returns:
            One number, which is negative for a flow inwards.

        Raises:
            ValueError: if that part is neither on the boundary nor fixed.

        Examples:
            >>> round(float(aquifer.outflow("east", np.zeros(5), boundary=[10.0, 4.0])), 3)
            3.0
        """
        through = through if isinstance(through, str) else self.mesh._entries("through", through)
        return self._outflow(through, self._inputs(log_k, source, boundary, flux, rates))

    @property
    def _dirichlet(self) -> Dirichlet:
        return dirichlet(self.mesh, self.fixed)

    def _inputs(
        self, log_k: Any, source: Any, boundary: Any, flux: ByName | None, rates: Any
    ) -> _Inputs:
        mesh, shape = self.mesh, self.mesh.shape
        if (rates is None) != (self.wells is None):
            raise ValueError("Give `wells` to Diffusion and their `rates` to the call, or neither.")
        if isinstance(flux, Mapping):
            flux = {
                name: on_nodes(f"flux[{name!r}]", each, mesh._named(name).nodes, *shape)
                for name, each in flux.items()
            }
        elif flux is not None:
            flux = as_nodal("flux", flux, shape)
        inputs = _Inputs(
            as_nodal("log_k", log_k, shape),
            as_nodal("source", source, shape),
            self._dirichlet.values(boundary),
            flux,
            None if self.wells is None else as_nodal("rates", rates, (len(self.wells),)),
        )
        dtype = jnp.result_type(*jax.tree.leaves(inputs), float)
        return jax.tree.map(lambda each: each.astype(dtype), inputs)

    @partial(jax.jit, inline=True)
    def _solve(self, inputs: _Inputs) -> Array:
        return self._dirichlet.solve(self._k(inputs), self._load(inputs), inputs.boundary)

    @partial(jax.jit, static_argnums=1, inline=True)
    def _outflow(self, through: Entries | str, inputs: _Inputs) -> Array:
        part, k, load = self.mesh._covered("through", through), self._k(inputs), self._load(inputs)
        total = self._dirichlet.outflow(part, k, load, inputs.boundary)
        for facets, flux in self._fluxes(inputs):
            total -= self._facet_load(np.intersect1d(facets, part.facets), flux).sum()
        return total

    def _k(self, inputs: _Inputs) -> Array:
        log_k, cells = jnp.broadcast_to(inputs.log_k, self.mesh.shape), self.mesh.cells
        return jnp.exp(sum(elements.at_corners(cells, log_k)) / cells.shape[1])

    def _load(self, inputs: _Inputs) -> Array:
        mesh = self.mesh
        load = elements.load(mesh.points, mesh.cells, inputs.source)
        for facets, flux in self._fluxes(inputs):
            load += self._facet_load(facets, flux)
        if inputs.rates is not None:
            corners, weights = mesh._stencils(np.array(self.wells), "well")
            load = load.at[corners].add(inputs.rates[..., None] * weights.astype(load.dtype))
        return load

    def _facet_load(self, facets: np.ndarray, flux: Array) -> Array:
        return elements.load(self.mesh.points, self.mesh.facets.nodes[facets], flux)

    def _fluxes(self, inputs: _Inputs) -> list[tuple[np.ndarray, Array]]:
        """Each with the facets that it crosses."""
        mesh, flux = self.mesh, {} if inputs.flux is None else inputs.flux
        if isinstance(flux, dict):
            given = {repr(name): (mesh._named(name).facets, each) for name, each in flux.items()}
        else:
            given = {"the boundary": (np.flatnonzero(mesh.facets.is_outer), flux)}
        found = []
        for name, (facets, each) in given.items():
            if not len(facets := np.setdiff1d(facets, self._dirichlet.part.facets)):
                raise ValueError(
                    f"No flux can be given on {name}, where no cell has a side that is not fixed. "
                    "For a source at a point, use `wells`."
                )
            found.append((facets, each))
        return found
