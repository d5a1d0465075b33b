"""The target: a density on the surface c = 0, and all that is known about it at one point.

Conditioning exp(−U) on c = 0 gives the potential V = U + ½ log det(JJᵀ) with respect to the
surface measure. The mass matrix is a change of coordinates, so the geometry sees the identity.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from numpyro_coarea._util.lanes import sparing_dead_lanes
from numpyro_coarea._util.tracing import array_module
from numpyro_coarea._util.trees import joined
from numpyro_coarea.manifold.jacobian.derivatives import Modes, value_and_gradient
from numpyro_coarea.manifold.jacobian.factors import Dense, Factor
from numpyro_coarea.manifold.jacobian.layout import Layout
from numpyro_coarea.manifold.mass_factors import MassFactors
from numpyro_coarea.manifold.slacks import Slacks

# JAX's under a trace, and NumPy's during set-up on the host.
AnyArray: TypeAlias = Any

# Distances to the surface, in scaled coordinates. Rounding sets the tolerance between the two.
FINEST_TOLERANCE = 1e-9
COARSEST_TOLERANCE = 1e-2


class Point(NamedTuple):
    """A position with everything that is computed there, once."""

    position: Array  # the latents over their scale, then the noise coordinates
    potential: Array  # V
    guidance: Array  # the potential whose gradient is the force (Duane et al.): V, if possible
    gradient: Array  # of the guidance
    tangent_gradient: Array
    factor: Factor
    residual: Array
    tolerance: Array
    plain_potential: Array  # U

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.potential + jnp.sum(self.tangent_gradient))

    @property
    def is_on_surface(self) -> Array:
        return jnp.linalg.norm(self.factor.correction(self.residual)) <= 4 * self.tolerance


@register_dataclass
@dataclass(frozen=True)
class Surface:
    """Rows r(x) + noise(x)·η = 0, of which the last `num_lifted` have a noise coordinate η.

    Attributes:
        potential_fn: (x, η) to U and the noise.
        rows_fn: x to r and the noise.
        scale: the latents' unit of length: the square root of the inverse mass's diagonal.
        rounding: the error with which each row is evaluated.
        coarea: False drops the log-determinant, and gives the wrong law on purpose.
        dropped_fn: x to further rows that r implies, at least on some branches, and how far from
            zero rounding may put them.
        is_guarded: whether a solver in the potential may raise when its failure is differentiated.
        mass_factors: the inverse mass's dense blocks, if it has any.
        is_costly: whether the model calls a solver outside JAX, so that every call counts.
        has_workers: whether such calls may be made in batches, which an executor can share out.
        slacks: the lifted rows that are inequalities, if there are any.
        may_cancel_log_det: whether U may hold a determinant of the rows, as the residual form of a
            PDE does. A descent that left out ½ log det G would then follow that alone.
        slope: a frozen gradient of ½ log det G in the latents' own units, for forces that have no
            second derivatives. With an unknown amplitude it is about the number of rows.
    """

    potential_fn: Callable[[Array, Array], tuple[Array, Array]]
    rows_fn: Callable[[Array], tuple[Array, Array]]
    scale: AnyArray
    rounding: AnyArray
    layout: Layout = field(metadata={"static": True})
    num_lifted: int = field(default=0, metadata={"static": True})
    modes: Modes = field(default=Modes(), metadata={"static": True})
    coarea: bool = field(default=True, metadata={"static": True})
    dropped_fn: Callable[[Array], tuple[Array, Array]] | None = None
    is_guarded: bool = field(default=False, metadata={"static": True})
    mass_factors: MassFactors | None = None
    is_costly: bool = field(default=False, metadata={"static": True})
    has_workers: bool = field(default=False, metadata={"static": True})
    slacks: Slacks | None = None
    may_cancel_log_det: bool = field(default=False, metadata={"static": True})
    slope: AnyArray = None

    @property
    def num_latents(self) -> int:
        return len(self.scale)

    @property
    def num_rows(self) -> int:
        return len(self.rounding)

    @property
    def num_hard(self) -> int:
        return self.num_rows - self.num_lifted

    @property
    def dimension(self) -> int:
        return self.num_latents - self.num_hard

    def for_vmap(self, fn: Callable) -> Callable:
        """`fn`, which evaluates this surface, with no costly call in a lane that has finished."""
        return sparing_dead_lanes(fn) if self.is_costly else fn

    def split(self, position: Array) -> tuple[Array, Array]:
        return position[: self.num_latents], position[self.num_latents :]

    def scaled(self, latents: Array) -> Array:
        """The part of a position that the latents make."""
        coordinates = latents / self.scale
        return self.mass_factors.whiten(coordinates) if self.mass_factors else coordinates

    def unscaled(self, coordinates: Array) -> Array:
        factors = self.mass_factors
        return self.scale * (factors.correlate(coordinates) if factors else coordinates)

    def rescaled(self, position: AnyArray, scale: AnyArray) -> AnyArray:
        """The same position, for a surface at another scale. Neither may have dense blocks."""
        pad = array_module((self.scale, scale)).pad
        return position * pad(self.scale / scale, (0, self.num_lifted), constant_values=1)

    def lift(self, latents: Array) -> Array:
        """The position of unscaled latents, with the noise that satisfies the lifted rows."""
        return joined(self.scaled(latents), self.solved_noise(*self.rows_fn(latents)))

    def solved_noise(self, residual: Array, noise: Array) -> Array:
        """η, from what `rows_fn` returns."""
        lifted = residual[self.num_hard :]
        return self.slacks.solved(lifted, noise) if self.slacks else -lifted / noise

    def first_position(self, coordinates: Array) -> Array:
        """Where a search begins: no noise, and slacks of the size that their rows suggest."""
        if not self.slacks:
            return jnp.pad(coordinates, (0, self.num_lifted))
        residual, noise = self.rows_fn(self.unscaled(coordinates))
        eta = self.slacks.first_guess(residual[self.num_hard :], noise)
        return jnp.concatenate([coordinates, eta])

    def residual(self, position: Array) -> Array:
        return self._rows(*self.split(position))[0]

    def plain_potential(self, position: Array) -> tuple[Array, Array]:
        """U, and each lifted row's slope in its η."""
        latents, eta = self.split(position)
        potential, noise = self.potential_fn(self.unscaled(latents), eta)
        if not self.slacks:
            return potential, noise
        return potential - self.slacks.log_density(noise, eta), self.slacks.terms(noise, eta)[1]

    def marginal_potential(self, position: Array) -> Array:
        """Of the latents alone, at a position whose lifted rows hold."""
        potential, noise = self.plain_potential(position)
        return potential + jnp.sum(jnp.log(noise))

    def is_safe(self, position: Array) -> Array:
        """Whether derivatives may be taken here, given that the rows are finite."""
        return (
            jnp.isfinite(self.plain_potential(position)[0]) if self.is_guarded else jnp.bool_(True)
        )

    def linearize(self, position: Array) -> tuple[Array, Any, Array]:
        """The residual, the layout's entries and the noise."""
        latents, eta = self.split(position)
        return self.layout.linearize(lambda x: self._rows(x, eta), latents, self.modes.jacobian)

    def first_order_guidance(self, position: Array) -> tuple[Array, Array, Array]:
        """A stand-in for V that needs no second derivatives, its gradient, and U.

        With k lifted rows and d degrees of freedom, √det G grows as noise^(k − d). A force without
        that part would drive an inferred noise level far upwards.
        """
        weight = max(self.num_lifted - max(self.dimension - 1, 0), 0) / max(self.num_lifted, 1)

        def guidance(position: Array) -> tuple[Array, Array]:
            potential, noise = self.plain_potential(position)
            if self.slope is not None:
                return potential + self.slope @ self.unscaled(self.split(position)[0]), potential
            return potential + weight * jnp.sum(jnp.log(noise)), potential

        return value_and_gradient(guidance, position, self.modes.gradient)

    def point(self, position: Array, *, with_force: bool = True) -> Point:
        def geometry(position: Array) -> tuple[Array, tuple[Factor, Array]]:
            residual, entries, noise = self.linearize(position)
            factor = self.layout.factorize(entries, noise)
            return factor.half_log_det, (factor, residual)

        if with_force and self.coarea and self.modes.curvature is not None:
            log_det, pull, (factor, residual) = value_and_gradient(
                geometry, position, self.modes.curvature
            )
            plain, gradient, _ = value_and_gradient(
                self.plain_potential, position, self.modes.gradient
            )
            guidance, gradient = plain + log_det, _usable(gradient) + _usable(pull)
        else:
            log_det, (factor, residual) = geometry(position)
            if with_force:
                guidance, gradient, plain = self.first_order_guidance(position)
                gradient = _usable(gradient)
            else:
                plain, _ = self.plain_potential(position)
                guidance, gradient = plain, jnp.zeros_like(position)
        return self._point(position, factor, log_det, residual, plain, guidance, gradient)

    def point_from(self, position: Array, linearized: tuple, plain: Array) -> Point:
        """Without a force, from what `linearize` and `plain_potential` have given."""
        residual, entries, noise = linearized
        factor, no_force = self.layout.factorize(entries, noise), jnp.zeros_like(position)
        point = self._point(position, factor, factor.half_log_det, residual, plain, plain, no_force)
        return point._replace(tangent_gradient=no_force)

    def _point(self, position: Array, factor: Factor, *values: Array) -> Point:
        log_det, residual, plain, guidance, gradient = values
        return Point(
            position=position,
            potential=plain + log_det if self.coarea else plain,
            guidance=guidance,
            gradient=gradient,
            tangent_gradient=factor.tangent(gradient),
            factor=factor,
            residual=residual,
            tolerance=jnp.minimum(
                resolution(self.rounding, position, factor.correction), COARSEST_TOLERANCE
            ),
            plain_potential=plain,
        )

    def duals(self, point: Point) -> Array:
        """G⁻¹J as a matrix: for each row, the shortest move that changes it by one."""
        if isinstance(point.factor, Dense):
            return point.factor.duals
        return jax.vmap(point.factor.correction)(jnp.eye(self.num_rows, dtype=point.position.dtype))

    def latents_of(self, point: Point) -> Array:
        return self.unscaled(self.split(point.position)[0])

    def keeps_dropped_rows(self, latents: Array, tolerance: Array | float) -> Array:
        """Whether they are as near zero as they may be, this near the surface, at these latents."""
        if self.dropped_fn is None:
            return jnp.bool_(True)
        nudge = jnp.maximum(100 * tolerance, 1e-4) * self.scale * irregular_signs(latents)
        (residual, rounding), (moved, _) = (
            self.dropped_fn(latents),
            self.dropped_fn(latents + nudge),
        )
        allowance = rounding + jnp.nan_to_num(jnp.abs(moved - residual), nan=jnp.inf)
        return jnp.all(jnp.abs(residual) <= allowance)

    def _rows(self, latents: Array, eta: Array) -> tuple[Array, Array]:
        residual, noise = self.rows_fn(self.unscaled(latents))
        if self.num_lifted:
            added, noise = self.slacks.terms(noise, eta) if self.slacks else (noise * eta, noise)
            residual = residual + jnp.pad(added, (self.num_hard, 0))
        return residual, noise


def resolution(rounding: AnyArray, position: AnyArray, correction: Callable) -> AnyArray:
    """The smallest distance to the surface that rounding lets us measure here."""
    blur = correction(rounding * irregular_signs(rounding))
    xp, grain = array_module((position, blur)), jnp.finfo(position.dtype).eps * position
    return xp.maximum(FINEST_TOLERANCE, 4 * xp.sqrt(xp.sum(grain**2 + 4 * blur**2)))


def irregular_signs(like: Array) -> np.ndarray:
    """A fixed direction that no symmetry of a model is likely to cancel."""
    return np.cos(2.4 * np.arange(len(like)) ** 2).astype(like.dtype)


def _usable(force: Array) -> Array:
    """Any force gives a valid proposal, so a derivative that fails must not cut the posterior."""
    return jnp.where(jnp.isfinite(force), force, 0)
