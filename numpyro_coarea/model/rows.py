"""A tagged site of a NumPyro trace, read as rows of the constraint."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.inequalities import Within
from numpyro_coarea.model.sites import (
    LIFTABLE,
    TAG,
    Exact,
    as_floats,
    bad_noise_message,
    is_scaled,
    require_mask_fits,
    unwrap,
)
from numpyro_coarea.model.traces import Message, is_constraint


class SiteRows(NamedTuple):
    """residual + noise·η = 0, entry by entry. A masked entry reads 0 + 1·η = 0.

    An inequality reads 0 < −residual < noise, and its η is a slack.
    """

    residual: Array
    noise: Array
    mask: Any
    df: Array | None  # of η, which is standard normal if this is None
    log_jacobian: Array  # from the readings to the scale on which the noise is added

    @property
    def law(self) -> dist.Distribution:
        if self.df is None:
            return dist.Normal(validate_args=False)
        return dist.StudentT(self.df, validate_args=False)

    def log_density(self, eta: Array) -> Array:
        return jnp.sum(self.log_densities(eta))

    def log_densities(self, eta: Array) -> Array:
        return _masked(self.mask, self.law.log_prob(eta) + self.log_jacobian, 0)


def site_shape(site: Message) -> tuple[int, ...]:
    """The shape of the rows, refusing a column that would broadcast against a vector."""
    shapes = site["fn"].shape(), _data(site).shape
    pairs = list(zip(*map(reversed, shapes), strict=False))
    clashes = any(1 not in pair and pair[0] != pair[1] for pair in pairs)
    if clashes or (pairs and pairs[0][0] > 1 and pairs[0][1] == 1 and np.prod(shapes[1]) > 1):
        raise ConstraintError(
            f"Site '{site['name']}': the data have shape {shapes[1]}, which does not match the "
            f"site's shape {shapes[0]}. Reshape them (a column needs .ravel()), or check plates."
        )
    return jnp.broadcast_shapes(*shapes)


def read_rows(site: Message) -> SiteRows:
    base, mask = unwrap(site["fn"])
    shape = site_shape(site)
    if mask is not True:
        mask = jnp.broadcast_to(mask, shape)
    if isinstance(base, Within):
        residual, width = (jnp.broadcast_to(part, shape) for part in base.as_rows(mask))
        return SiteRows(residual, width, mask, None, jnp.zeros(()))
    data = _masked(mask, _data(site), 1.0)
    log_jacobian: Any = 0.0
    if isinstance(base, dist.LogNormal):
        data = jnp.log(data)
        log_jacobian = -data
    noise = 1.0 if isinstance(base, Exact) else base.scale
    return SiteRows(
        residual=jnp.broadcast_to(_masked(mask, base.loc - data, 0), shape),
        noise=jnp.broadcast_to(_masked(mask, noise, 1), shape),
        mask=mask,
        df=base.df if isinstance(base, dist.StudentT) else None,
        log_jacobian=jnp.asarray(log_jacobian),
    )


def check_site(site: Message) -> None:
    """Refuse data that cannot be conditioned on, as far as they are concrete."""
    name, (base, mask) = site["name"], unwrap(site["fn"])
    if type(base) not in (Exact, Within, *LIFTABLE):
        raise ConstraintError(
            f"Site '{name}' is a constraint, but a handler has made it {type(base).__name__}. "
            "Leave the site out of that handler."
        )
    shape = site_shape(site)
    _require_own_shape(site, shape)
    if isinstance(base, Within):
        _check_bounds(name, base, mask, shape)
        return
    if is_scaled(site):
        raise ConstraintError(
            f"Site '{name}' is scaled, which has no meaning for an equation. Move it out of "
            "numpyro.handlers.scale, and change its `noise` to weigh it."
        )
    if is_traced(mask) and isinstance(base, Exact):
        raise ConstraintError(
            f"Site '{name}' is hard and its mask is traced, so the number of rows is not "
            "known. Keep the mask out of the outer `jit`'s arguments, or give the site `noise`."
        )
    if is_traced(mask) or is_traced(site["value"]):
        return
    is_used, data = np.broadcast_to(mask, shape), np.broadcast_to(_data(site), shape)
    is_bad = ~np.isfinite(data) | (isinstance(base, dist.LogNormal) & (data <= 0))
    if (is_used & is_bad).any():
        index = np.argwhere(is_used & is_bad)[0]
        raise ConstraintError(
            f"Site '{name}': `obs` holds {data[tuple(index)]} at index {index.tolist()}, which no "
            "value can match. For missing readings (NaN), put the site under "
            "numpyro.handlers.mask(mask=np.isfinite(obs))."
        )
    if not isinstance(base, Exact) and not is_traced(base.scale):
        noise = np.broadcast_to(base.scale, shape)[is_used]
        # NaN in both is a failed solver, which the search for a start steps around.
        if not np.all((noise > 0) & np.isfinite(noise)) and not _has_nan(base.loc):
            raise ConstraintError(bad_noise_message(name, noise))


class collect_rows(Messenger):
    """Take the constraints out of the log density, and keep their messages in `sites`."""

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self.sites: dict[str, dict[str, Any]] = {}

    def process_message(self, msg: Message) -> None:
        if is_constraint(msg):
            msg["value"] = _data(msg)
            self.sites[msg["name"]] = msg.copy()
            msg["fn"] = msg["_collected"] = msg["fn"].mask(False)

    def postprocess_message(self, msg: Message) -> None:
        if is_constraint(msg) and (
            msg["fn"] is not msg.get("_collected")
            or msg["value"] is not self.sites[msg["name"]]["value"]
        ):
            raise ConstraintError(
                f"Site '{msg['name']}' is changed by a handler around `mcmc.run`, which CoCoS "
                "cannot follow. Wrap the model instead: CoCoS(ManifoldConstraint(model, ...))."
            )


def _check_bounds(name: str, fn: Within, mask: Any, shape: tuple[int, ...]) -> None:
    """Bounds that depend on latents may cross at this point, so that is not judged here."""
    if is_traced((fn.lower, fn.upper, mask)):
        return
    lower, upper, is_used = (np.broadcast_to(a, shape) for a in (fn.lower, fn.upper, mask))
    faults = {
        "has no value between its bounds": (lower == np.inf) | (upper == -np.inf),
        "has equal bounds, which cannot be read as an equation under `Gibbs`, or if latents may "
        "move them apart. Mask that entry, and state it with `constraint`": lower == upper,
        "has a bound of NaN. Write no bound as an infinity, or mask that entry": (
            (np.isnan(lower) | np.isnan(upper)) & (not _has_nan(fn.loc))
        ),
    }
    for fault, is_bad in faults.items():
        if len(places := np.argwhere(is_used & is_bad)):
            raise ConstraintError(f"Site '{name}'{places[0].tolist() or ''} {fault}.")


def _data(site: Message) -> Any:
    """`condition` and `substitute` hand on whatever they were given."""
    return as_floats(site["name"], "obs", site["value"])


def _require_own_shape(site: Message, shape: tuple[int, ...]) -> None:
    """Refuse a mask or a plate that would repeat the site's entries."""
    base, mask = unwrap(site["fn"])
    own = jnp.broadcast_shapes(base.shape(), _data(site).shape)
    require_mask_fits(site["name"], mask, own)
    # Repeated hard rows are only redundant, and a lifted site means what NumPyro makes of it.
    is_noisy = type(base) in LIFTABLE and site["infer"][TAG] is True
    if math.prod(shape) > math.prod(own) and is_noisy:
        raise ConstraintError(
            f"Site '{site['name']}' has shape {own}, which does not match the shape {shape} that "
            "its plates give it, so each reading would count several times. Move it out of them."
        )


def _masked(mask: Any, value: Any, default: float) -> Any:
    return value if mask is True else jnp.where(mask, value, default)


def _has_nan(value: Any) -> bool:
    return not is_traced(value) and bool(np.isnan(value).any())
