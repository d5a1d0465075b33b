"""A surface's first derivatives at one point at a time, and its tangent plane there.

A derivative follows the solve at its own point, so a solver that keeps its last factor pays once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import linalg

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea.manifold.jacobian.derivatives import value_and_gradient
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE, AnyArray, Surface, resolution

FEW_COORDINATES = 128  # up to here a square matrix of them is no burden
LARGE_SITE = 32  # latents
SPACING = 1e-2  # of the differences; a finer one would take a kink for a needle
_NUM_PROBES = 4


class Priors(NamedTuple):
    """What tells a field's own prior from all else in the potential."""

    potential_fn: Callable[[Array], Array]  # of the latents, in their own units
    sizes: np.ndarray  # of each latent's site
    sites: np.ndarray  # and its index


class Local(NamedTuple):
    position: AnyArray
    potential: AnyArray  # U
    gradient: AnyArray
    residual: AnyArray
    jacobian: AnyArray

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for each in self)


@dataclass(frozen=True, eq=False)
class Plane:
    """The tangent plane in units of `spread`, in which J = lower·normals. A spread of 0 holds."""

    at: Local
    spread: np.ndarray
    normals: np.ndarray
    lower: np.ndarray

    @classmethod
    def of(cls, at: Local, spread: np.ndarray) -> "Plane":
        q, r = linalg.qr((at.jacobian * spread).T, True, mode="economic", check_finite=False)
        signs = np.where(np.diagonal(r) < 0, -1.0, 1.0)
        return cls(at, spread, (q * signs).T, r.T * signs)

    @property
    def dimension(self) -> int:
        return int(np.count_nonzero(self.spread)) - len(self.normals)

    @property
    def half_log_det(self) -> float:
        return float(np.log(np.diagonal(self.lower)).sum())

    @cached_property
    def inverse(self) -> np.ndarray:
        """From the rows to the move along the normals that makes them."""
        identity = np.eye(len(self.lower))
        return linalg.solve_triangular(self.lower, identity, lower=True, check_finite=False)

    @property
    def multipliers(self) -> np.ndarray:
        """The weights of the rows whose gradient cancels that of U across the surface."""
        return -(self.normals @ (self.at.gradient * self.spread)) @ self.inverse

    def correction(self, residual: np.ndarray) -> np.ndarray:
        return (self.inverse @ residual) @ self.normals

    def tangent(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - (vectors @ self.normals.T) @ self.normals) * (self.spread > 0)

    def tolerance(self, rounding: np.ndarray) -> float:
        position = self.at.position.astype(rounding.dtype)
        finest = resolution(rounding, position, lambda rows: self.spread * self.correction(rows))
        return min(float(finest), COARSEST_TOLERANCE)


@dataclass(frozen=True, eq=False)
class Derivatives:
    """Positions are in the surface's scaled units, and results in double precision.

    Attributes:
        priors: without them, the surface's own scale stands for the prior's spread.
        fixed: the coordinates that no step or solve may move.
    """

    surface: Surface
    priors: Priors | None = None
    fixed: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def values(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """U and the rows."""
        if self._is_slight:
            here = self.at(position)
            return here.potential, here.residual
        return self._call(_values, position)

    def at(self, position: np.ndarray) -> Local:
        """A solver that may raise is only differentiated where it has succeeded."""
        return self._call(linearised, position)._replace(position=position)

    def plane(self, position: np.ndarray) -> Plane:
        return Plane.of(self.at(position), self.spread(position))

    def gradients(self, position: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of U, and of the rows in these weights. It takes one solve and one adjoint."""
        if self._is_slight or self.surface.modes.jacobian == "forward":
            here = self.at(position)
            return np.stack([here.gradient, weights @ here.jacobian])
        return np.stack(self._call(_gradients, position, weights))

    def spread(self, position: np.ndarray) -> np.ndarray:
        """The length over which each coordinate's row of the prior's Hessian is of unit size.

        That is the standard deviation of independent normals, to rounding. It costs no solve.
        """
        spread = np.ones(len(position))
        if self.priors is not None:
            sizes = self._prior_curvatures(self.priors, position[: self.surface.num_latents])
            is_known = np.isfinite(sizes) & (sizes > 1e-12)
            spread[: len(sizes)] = np.where(is_known, sizes, 1) ** -0.5
        spread[self.fixed] = 0
        return spread

    def _prior_curvatures(self, priors: Priors, latents: np.ndarray) -> np.ndarray:
        def gradient(move: np.ndarray) -> np.ndarray:
            at = (latents + move).astype(scale.dtype)
            return np.asarray(self._jit(_prior_gradient)(priors.potential_fn, scale, at), float)

        scale, sizes = self.surface.scale, np.zeros(len(latents))
        signs = np.random.default_rng(0).choice([-SPACING, SPACING], (_NUM_PROBES, len(latents)))
        signs[:, self.fixed] = 0
        # Site by site, since one may set another's mean or scale.
        groups, here = np.where(priors.sizes < LARGE_SITE, -1, priors.sites), gradient(0 * latents)
        for is_own in groups == np.unique(groups)[:, None]:
            changes = np.array([gradient(each * is_own) - here for each in signs])
            sizes[is_own] = np.sqrt(np.mean(changes[:, is_own] ** 2, axis=0)) / SPACING
        return sizes

    @cached_property
    def _dense(self) -> Surface:
        return with_dense_rows(self.surface)

    @property
    def _is_slight(self) -> bool:
        """Whether a whole Jacobian is cheaper than compiling another function."""
        return self._is_small and not (self.surface.is_costly or self.priors)

    @property
    def _is_small(self) -> bool:
        return self.surface.num_latents + self.surface.num_lifted <= FEW_COORDINATES

    def _jit(self, fn: Callable) -> Callable:
        return quick_jit(fn) if self._is_small else shared_jit(fn)

    def _call(self, fn: Callable, *arrays: np.ndarray) -> AnyArray:
        dtype = self.surface.scale.dtype
        found = self._jit(fn)(self._dense, *(each.astype(dtype) for each in arrays))
        return jax.tree.map(lambda leaf: np.asarray(leaf, float), found)


def with_dense_rows(surface: Surface) -> Surface:
    return replace(surface, layout=DenseLayout(surface.num_rows, surface.num_latents))


def linearised(surface: Surface, position: Array) -> Local:
    """`surface` has the dense layout."""
    potential, gradient, _ = value_and_gradient(
        surface.plain_potential, position, surface.modes.gradient
    )
    residual, entries, noise = surface.linearize(position)
    jacobian = DenseLayout(*entries.shape).whole(entries, noise)
    return Local(position, potential, gradient, residual, jacobian)


def _values(surface: Surface, position: Array) -> tuple[Array, Array]:
    return surface.plain_potential(position)[0], surface.residual(position)


def _gradients(surface: Surface, position: Array, weights: Array) -> tuple[Array, Array]:
    gradient = value_and_gradient(surface.plain_potential, position, surface.modes.gradient)[1]
    return gradient, jax.vjp(surface.residual, position)[1](weights)[0]


def _prior_gradient(potential_fn: Callable, scale: Array, coordinates: Array) -> Array:
    return scale * jax.grad(potential_fn)(scale * coordinates)
