"""A prior whose coordinates run between other ends than its own, with its density unchanged.

NumPyro maps a coordinate onto the whole of an interval. That fails if the ends are equal or one is
infinite, and rounds away all but the first digits of a value whose lower end is far off.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_coarea.model.sites import known, unwrap


def with_ends(
    fn: dist.Distribution, shape: tuple[int, ...], is_fixed: Any, moved: Any, is_open: bool
) -> dist.Distribution:
    """`fn`, whose support is a box, with the same shape and mask. `moved` is as in `WithEnds`.

    If it `is_open`, some end is infinite, so that a uniform prior is a flat one.
    """
    base, mask = unwrap(fn)
    if isinstance(base, dist.ImproperUniform) or (is_open and isinstance(base, dist.Uniform)):
        base = dist.ImproperUniform(entrywise(base.support), shape, ())
    new = WithEnds(base, np.reshape(is_fixed, shape), np.reshape(moved, (2, *shape)))
    return new.mask(mask if mask is True else jnp.broadcast_to(mask, shape)).to_event(fn.event_dim)


def box_of(support: Any) -> tuple[Any, Any] | None:
    """The lower and upper ends of a support that has nothing else to it."""
    support = entrywise(support)
    kinds = constraints.interval, constraints.greater_than, constraints.less_than, Ends
    if support is not constraints.real and not isinstance(support, kinds):
        return None
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def has_infinite_end(support: Any) -> bool:
    """One that NumPyro would map a coordinate onto."""
    if isinstance(support := entrywise(support), Ends):
        return False
    ends = (getattr(support, end, 0) for end in ("lower_bound", "upper_bound"))
    return any(np.isinf(known(end, 0)).any() for end in ends)


def log_share(fn: dist.Distribution) -> Any:
    """The prior probability of lying between the ends that were moved in."""
    if not isinstance(base := unwrap(fn)[0], WithEnds):
        return 0.0
    (lower, upper), (low, high) = base.own_ends, base.drawn_ends
    is_moved = jnp.isfinite(base.moved).any(axis=0)
    return jnp.sum(jnp.where(is_moved, jnp.log(high - low) - jnp.log(upper - lower), 0))


def entrywise(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


class WithEnds(dist.Distribution):
    """A prior on an interval, entry by entry.

    Attributes:
        is_fixed: the entries whose ends are equal, each of which is a point mass.
        moved: a uniform prior's new lower and upper ends, or NaN. Where one is infinite, only the
            density knows of the prior's own.
    """

    pytree_data_fields = ("prior", "is_fixed", "moved")
    prior: dist.Distribution
    is_fixed: Any
    moved: Any

    def __init__(self, prior: dist.Distribution, is_fixed: Any, moved: Any) -> None:
        if isinstance(prior, WithEnds):
            moved = np.where(np.isnan(moved), prior.moved, moved)
            prior, is_fixed = prior.prior, is_fixed | prior.is_fixed
        self.prior, self.is_fixed, self.moved = prior, is_fixed, moved
        super().__init__(np.shape(is_fixed), validate_args=False)

    @property
    def own_ends(self) -> tuple[Any, Any]:
        return box_of(self.prior.support) or (-np.inf, np.inf)

    @property
    def drawn_ends(self) -> tuple[Array, Array]:
        lower, upper = self.own_ends
        return jnp.fmax(self.moved[0], lower), jnp.fmin(self.moved[1], upper)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        ends = zip(self.own_ends, self.moved, strict=True)
        lower, upper = (jnp.where(jnp.isnan(new), own, new) for own, new in ends)
        return Ends(lower, upper, self.is_fixed)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        lower, upper = self.drawn_ends
        if isinstance(self.prior, dist.Uniform):
            return jax.random.uniform(key, self.shape(sample_shape), minval=lower, maxval=upper)
        drawn = self.prior.expand(self.batch_shape).sample(key, sample_shape)
        return jnp.where(self.is_fixed, lower, drawn)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        def cut_off(part: Any) -> Any:
            """A fixed entry's derivatives are NaN, which must not reach what it shares."""
            is_live = isinstance(part, jax.core.Tracer) and jnp.issubdtype(part.dtype, jnp.floating)
            return jnp.where(self.is_fixed, lax.stop_gradient(part), part) if is_live else part

        lower, upper = self.own_ends
        density = jax.tree.map(cut_off, self.prior).log_prob(cut_off(value))
        is_out = jnp.isinf(self.moved).any(axis=0) & ((value < lower) | (value > upper))
        return jnp.where(self.is_fixed, 0, jnp.where(is_out, -jnp.inf, density))


class Ends(constraints.Constraint):
    """A box with ends of any kind, entry by entry."""

    def __init__(self, lower_bound: Array, upper_bound: Array, is_fixed: Any) -> None:
        self.lower_bound, self.upper_bound, self.is_fixed = lower_bound, upper_bound, is_fixed

    def __call__(self, value: Any) -> Array:
        return (self.lower_bound <= value) & (value <= self.upper_bound)

    def feasible_like(self, prototype: Any) -> Array:
        return _ToEnds(self)(jnp.zeros(np.shape(prototype)))

    def tree_flatten(self) -> tuple:
        names = "lower_bound", "upper_bound", "is_fixed"
        return (self.lower_bound, self.upper_bound, self.is_fixed), (names, {})


class ToSupport(Transform):
    """A map onto a support of our own, which is all that it holds."""

    def __init__(self, support: Any) -> None:
        self.support = support

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    def tree_flatten(self) -> tuple:
        return (self.support,), (("support",), {})


@biject_to.register(Ends)
class _ToEnds(ToSupport):
    """NumPyro's own map for each kind. A fixed entry's coordinate is an idle standard normal."""

    support: Ends

    def __call__(self, x: Any) -> Array:
        lower, upper, width = self._finite_ends
        grown = jnp.exp(self._by_kind(0, x, x, 0, 0))  # no branch may overflow, even if unused
        return self._by_kind(lower + width * sigmoid(x), lower + grown, upper - grown, x, lower)

    def _inverse(self, y: Any) -> Array:
        lower, upper, _ = self._finite_ends
        below = jnp.log(self._by_kind(y - lower, y - lower, 1, 1, 1))
        above = jnp.log(self._by_kind(upper - y, 1, upper - y, 1, 1))
        return self._by_kind(below - above, below, above, y, 0)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        both = jnp.log(self._finite_ends[2]) + log_sigmoid(x) + log_sigmoid(-x)
        return self._by_kind(both, x, x, 0, norm.logpdf(x))

    @property
    def _finite_ends(self) -> tuple[Array, Array, Array]:
        ends = self.support.lower_bound, self.support.upper_bound
        lower, upper = (jnp.where(jnp.isfinite(end), end, 0) for end in ends)
        return lower, upper, self._by_kind(upper - lower, 1, 1, 1, 1)

    def _by_kind(self, both: Any, lower: Any, upper: Any, none: Any, fixed: Any) -> Array:
        has_lower, has_upper = map(
            jnp.isfinite, (self.support.lower_bound, self.support.upper_bound)
        )
        with_lower, without = jnp.where(has_upper, both, lower), jnp.where(has_upper, upper, none)
        return jnp.where(self.support.is_fixed, fixed, jnp.where(has_lower, with_lower, without))
