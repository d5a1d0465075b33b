"""How an inequality is written into a NumPyro trace: as an observed site of density one or zero."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.sites import as_floats, fits, is_in_gibbs, require_fit

BOUNDED = "bounded"  # the tag of a deterministic site that was given bounds
BROKEN = 1e20  # nats, which no probability survives


class Within(dist.Distribution):
    """The factor of lower ≤ loc ≤ upper. What is observed plays no part in it."""

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("loc", "lower", "upper"), constraints.real
    )
    support = constraints.real
    pytree_aux_fields = ("is_in_gibbs",)

    def __init__(self, loc: Array, lower: Any, upper: Any) -> None:
        self.loc, self.lower, self.upper, self.is_in_gibbs = loc, lower, upper, is_in_gibbs()
        super().__init__(jnp.shape(loc), validate_args=False)

    @classmethod
    def of(cls, site: str, value: Any, lower: Any, upper: Any) -> "Within":
        if lower is None and upper is None:
            raise ConstraintError(f"Site '{site}' has no bound. Give `lower`, `upper` or both.")
        if getattr(value, "dtype", None) == np.bool_:
            raise ConstraintError(
                f"Site '{site}': `value` is True or False. For a > b write "
                "inequality(name, a - b, lower=0)."
            )
        value = jnp.asarray(as_floats(site, "value", value))
        bounds = {
            "lower": as_floats(site, "lower", -np.inf if lower is None else lower),
            "upper": as_floats(site, "upper", np.inf if upper is None else upper),
        }
        shape = value.shape
        for bound in bounds.values():  # one value may have many bounds
            shape = bound.shape if fits(shape, bound.shape) else shape
        for role, bound in bounds.items():
            require_fit(site, role, bound.shape, shape)
        whole = (each.__array_namespace__().broadcast_to(each, shape) for each in bounds.values())
        return cls(jnp.broadcast_to(value, shape), *whole)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.loc, sample_shape + self.batch_shape)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        holds = (self.lower <= self.loc) & (self.loc <= self.upper)
        shape = jnp.broadcast_shapes(holds.shape, jnp.shape(value))
        broken: Any = -jnp.inf
        if self.is_in_gibbs:
            broken = _way_back(jnp.maximum(self.lower - self.loc, self.loc - self.upper))
        return jnp.broadcast_to(jnp.where(holds, 0.0, broken), shape)

    def as_rows(self, mask: Any) -> tuple[Array, Array]:
        """r and w such that it reads 0 < −r < w. An entry that demands nothing always holds."""
        is_open_below, is_open_above = self.lower == -np.inf, self.upper == np.inf
        is_used = jnp.logical_and(mask, ~(is_open_below & is_open_above))
        # Infinities are replaced before any arithmetic, or derivatives would be NaN.
        lower = jnp.where(is_used & ~is_open_below, self.lower, 0)
        upper = jnp.where(is_used & ~is_open_above, self.upper, 0)
        residual = jnp.where(is_open_below, self.loc - upper, lower - self.loc)
        width = jnp.where(is_open_below | is_open_above, jnp.inf, upper - lower)
        return jnp.where(is_used, residual, -0.5), jnp.where(is_used, width, 1)


@jax.custom_jvp
def _way_back(excess: Array) -> Array:
    """A discrete block of Gibbs never leaves a log density of −∞, but it climbs out of this one."""
    return -BROKEN * (1000 + jnp.log(excess))


@_way_back.defjvp
def _wall(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A block that takes gradients looks for a start until the density is finite."""
    return jnp.full_like(primals[0], -jnp.inf), jnp.zeros_like(tangents[0])
