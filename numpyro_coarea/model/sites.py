"""How a constraint is written into a NumPyro trace.

It is an observed sample site, so that plates, masks, `scan`, model graphs and ArviZ all see it. A
static tag in `infer` marks it for CoCoS. With noise its distribution is an ordinary Normal.
"""

from functools import partial
from itertools import dropwhile, pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.handlers import condition, substitute
from numpyro.primitives import _PYRO_STACK

from numpyro_coarea._util.tracing import array_module, is_traced
from numpyro_coarea.errors import ConstraintError

TAG = "coarea"
LIFTABLE = (dist.Normal, dist.LogNormal, dist.StudentT)


class Exact(dist.Distribution):
    """The law of a hard site. It has no density, so other samplers fail rather than ignore it."""

    arg_constraints: ClassVar[dict[str, Any]] = {"loc": constraints.real}
    support = constraints.real
    pytree_aux_fields = ("site", "is_in_gibbs")

    def __init__(self, loc: Array, site: str, is_in_gibbs: bool = False) -> None:
        self.loc, self.site, self.is_in_gibbs = loc, site, is_in_gibbs
        super().__init__(jnp.shape(loc), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.loc, sample_shape + self.batch_shape)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return _no_density(self.site, self.is_in_gibbs, self.loc - value)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _no_density(site: str, is_in_gibbs: bool, residual: Array) -> Array:
    """Gibbs's other blocks need a constant. It is finite, since large units round the residual."""
    if is_in_gibbs:
        return jnp.where(jnp.abs(residual) < 0.01, 0, -100).astype(residual.dtype)
    return residual * jnp.nan


@_no_density.defjvp
def _refuse_gradient(site: str, is_in_gibbs: bool, primals: Any, tangents: Any) -> Any:
    raise ConstraintError(
        f"Site '{site}' is a hard constraint, which has no density for NUTS, HMC or SVI to follow. "
        "Sample the model with MCMC(CoCoS(model)), or give the site a positive `noise`."
    )


def as_floats(site: str, role: str, data: Any) -> Any:
    """Numbers, lists, arrays or a Series as a floating array. Concrete data stay in NumPy."""
    try:
        if is_traced(data):
            array: Any = jnp.asarray(data)
        else:
            array = np.ma.asarray(data)
        if jnp.iscomplexobj(array):
            raise TypeError("it is complex; constrain the real and imaginary parts")
        array = array.astype(jnp.result_type(float))
    except jax.errors.JAXTypeError:
        raise
    except (TypeError, ValueError) as error:
        raise ConstraintError(
            f"Site '{site}': `{role}` is not an array of real numbers ({error}). "
            "Pass a number, a list or an array, and mark missing readings with a mask."
        ) from error
    return array.filled(np.nan) if isinstance(array, np.ma.MaskedArray) else array


def distribution(site: str, value: Any, obs: Any, noise: Any) -> tuple[dist.Distribution, Any]:
    """The site's distribution and its data, checked and broadcast to one shape."""
    noise = _checked_noise(site, noise)
    if noise is None and obs is not None and getattr(value, "dtype", None) == np.bool_:
        raise ConstraintError(
            f"Site '{site}': `value` is True or False. For a == b write constraint(name, a - b), "
            "and for a > b write inequality(name, a - b, lower=0)."
        )
    value = jnp.asarray(as_floats(site, "value", value))
    shape = value.shape
    if obs is not None:
        obs = as_floats(site, "obs", obs)
        # Only noisy readings can repeat: a hard value cannot equal several numbers.
        may_repeat = noise is not None or obs.size == 1
        if may_repeat and fits(shape, obs.shape):
            shape = obs.shape
        require_fit(site, "obs", obs.shape, shape)
        obs = obs.__array_namespace__().broadcast_to(obs, shape)
    value = jnp.broadcast_to(value, shape)
    if noise is None:
        return Exact(value, site, is_in_gibbs()), obs
    require_fit(site, "noise", noise.shape, shape)
    # Unvalidated, because NaN from a solver is a rejected step and not an error.
    return dist.Normal(value, noise, validate_args=False), obs


def unwrap(fn: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """The distribution under any masks, plates and `to_event`, and the mask over its entries."""
    mask: Any = True
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        if isinstance(fn, dist.MaskedDistribution):
            own = array_module(fn._mask).asarray(fn._mask)  # concrete even under a trace
            mask = mask & own.reshape(own.shape + (1,) * fn.event_dim)
        fn = fn.base_dist
    return fn, mask


def is_scaled(site: dict[str, Any]) -> bool:
    scale = site["scale"]
    return scale is not None and (is_traced(scale) or not np.all(scale == 1))


def equal_places(lower: Any, upper: Any) -> np.ndarray:
    """Where two ends are known to meet."""
    return np.argwhere(False if is_traced((lower, upper)) else np.equal(lower, upper))


def known(array: Any, otherwise: Any) -> np.ndarray:
    """In NumPy, with a stand-in if it is traced."""
    return np.asarray(otherwise if is_traced(array) else array)


def require_mask_fits(site: str, mask: Any, shape: tuple[int, ...]) -> None:
    """A mask that broadcast the site would bring hidden readings back as other entries."""
    if not fits(tuple(dropwhile(lambda size: size == 1, np.shape(mask))), shape):
        raise ConstraintError(
            f"Site '{site}': its mask has shape {np.shape(mask)}, which does not match the site's "
            f"shape {shape}. Give the mask the shape of the readings (a column needs .ravel())."
        )


def is_in_gibbs() -> bool:
    """NumPyro's `Gibbs` holds the other blocks' sites by two handlers on one dict."""
    return any(
        isinstance(outer, condition) and isinstance(inner, substitute) and outer.data is inner.data
        for outer, inner in pairwise(_PYRO_STACK)
        if getattr(outer, "data", None) is not None
    )


def _checked_noise(site: str, noise: Any) -> Any:
    """The noise as an array, or None for a hard site."""
    if noise is None:
        return None
    noise = as_floats(site, "noise", noise)
    if is_traced(noise):
        return noise
    if np.all(noise == 0):
        return None
    if np.any(noise <= 0):
        raise ConstraintError(bad_noise_message(site, noise))
    return noise


def bad_noise_message(site: str, noise: Any) -> str:
    worst = np.ravel(noise)[np.argmin(np.where(np.isfinite(noise), noise, -np.inf))]
    return (
        f"Site '{site}': `noise` is a standard deviation and must be positive, not negative, zero "
        f"or NaN, but it holds {worst:g}. Put exact readings in a site of their own with "
        "noise=None, and leave out missing ones with numpyro.handlers.mask."
    )


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def require_fit(site: str, role: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    if not fits(shape, target):
        raise ConstraintError(
            f"Site '{site}': `{role}` has shape {shape}, which does not match the value's shape "
            f"{target}. Reshape it (a column needs .ravel()); if readings are missing, keep the "
            "full shape and leave them out with numpyro.handlers.mask."
        )
