"""CoCoS with the co-area term dropped or damped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_coarea._util.arguments import require_positive
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.jacobian.factors import Factor
from numpyro_coarea.manifold.jacobian.layout import Layout
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.traces import require_no_inequality


class _UnitMass(CoCoS):
    """Without the exact co-area term, the law depends on the metric, so it must stay fixed."""

    def __init__(self, model: Callable, **options: Any) -> None:
        is_adapted = options.pop("adapt_mass_matrix", False)
        if (
            is_adapted
            or options.get("dense_mass")
            or options.get("inverse_mass_matrix") is not None
        ):
            raise ConstraintError(
                f"The law that {type(self).__name__} samples changes with the mass matrix, which "
                "must be the identity. Remove `adapt_mass_matrix`, `dense_mass` and "
                "`inverse_mass_matrix`."
            )
        if options.get("proposal") == "atlas":
            raise ConstraintError(f"{type(self).__name__} makes local moves only: omit `proposal`.")
        super().__init__(model, adapt_mass_matrix=False, **options)
        self._options = replace(self._options, may_cut=False)

    def _surface(self, prepared: Prepared) -> Surface:
        if prepared.surface.slacks:
            trace = prepared.model.first_trace()
            require_no_inequality(trace, type(self).__name__, "Use CoCoS or CoCoSMC")
        return prepared.surface


class Hausdorff(_UnitMass):
    """Biased: the prior restricted to the surface, whose density is √det G times too large.

    It is `CoCoS` without the co-area factor. The surface lies in unconstrained coordinates.

    Args:
        model: a NumPyro model.
        options: those of `CoCoS`.

    Raises:
        ConstraintError: if an option would change the mass matrix, on which this law depends.

    Examples:
        >>> kernel = baselines.Hausdorff(problems.curve())
        >>> mcmc = MCMC(kernel, num_warmup=200, num_samples=1000)  # then run it like any other
    """

    def _surface(self, prepared: Prepared) -> Surface:
        return replace(super()._surface(prepared), coarea=False)


class Tikhonov(_UnitMass):
    """Biased: the co-area factor with G + damping·I for G, on the hard rows.

    It tends to `CoCoS` as `damping` falls below G's eigenvalues, and to `Hausdorff` as it rises
    above them.

    Args:
        model: a NumPyro model.
        damping: a positive number.
        **options: those of `CoCoS`.

    Raises:
        ConstraintError: if an option would change the mass matrix, on which this law depends.

    Examples:
        >>> kernel = baselines.Tikhonov(problems.curve(), damping=1e-6)
        >>> mcmc = MCMC(kernel, num_warmup=200, num_samples=1000)  # then run it like any other
    """

    def __init__(self, model: Callable, *, damping: float, **options: Any) -> None:
        require_positive(damping=damping)
        super().__init__(model, **options)
        self._damping = float(damping)

    def _surface(self, prepared: Prepared) -> Surface:
        surface = super()._surface(prepared)
        layout: Any = _DampedLayout(surface.layout, self._damping, surface.num_hard)
        return replace(surface, layout=layout)


class _DampedFactor(NamedTuple):
    """Only the determinant is damped: damped projections would not be reversible."""

    exact: Factor
    half_log_det: Array

    def correction(self, residual: Array) -> Array:
        return self.exact.correction(residual)

    def tangent(self, vector: Array) -> Array:
        return self.exact.tangent(vector)


@dataclass(frozen=True)
class _DampedLayout:
    exact: Layout
    damping: float
    num_hard: int

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "exact"), name)

    def factorize(self, entries: Any, noise: Array) -> _DampedFactor:
        # G + damping·I is the Gram matrix of the same rows, lifted with noise √damping.
        ridge = jnp.pad(noise, (self.num_hard, 0), constant_values=self.damping**0.5)
        damped = self.exact.factorize(entries, ridge)
        return _DampedFactor(self.exact.factorize(entries, noise), damped.half_log_det)
