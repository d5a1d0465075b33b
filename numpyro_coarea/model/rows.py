"""A tagged site of a NumPyro trace, read as rows of the constraint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.sites import TAG, Exact, bad_noise_message, unwrap


class SiteRows(NamedTuple):
    """residual + noise·η = 0, entry by entry. A masked entry reads 0 + 1·η = 0."""

    residual: Array
    noise: Array
    mask: Any
    df: Array | None  # of η, which is standard normal if this is None
    log_jacobian: Array  # from the readings to the scale on which the noise is added

    def log_density(self, eta: Array) -> Array:
        law = dist.Normal(validate_args=False)
        if self.df is not None:
            law = dist.StudentT(self.df, validate_args=False)
        return jnp.sum(_masked(self.mask, law.log_prob(eta) + self.log_jacobian, 0))


def is_constraint(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and site["is_observed"] and bool(site["infer"].get(TAG))


def is_hard(site: dict[str, Any]) -> bool:
    return isinstance(unwrap(site["fn"])[0], Exact)


def site_shape(site: dict[str, Any]) -> tuple[int, ...]:
    """The shape of the rows, refusing a column that would broadcast against a vector."""
    shapes = site["fn"].shape(), jnp.shape(site["value"])
    pairs = list(zip(*map(reversed, shapes), strict=False))
    clashes = any(1 not in pair and pair[0] != pair[1] for pair in pairs)
    if clashes or (pairs and pairs[0][0] > 1 and pairs[0][1] == 1 and np.prod(shapes[1]) > 1):
        raise ConstraintError(
            f"Site '{site['name']}': the data have shape {shapes[1]}, which does not match the "
            f"site's shape {shapes[0]}. Reshape them (a column needs .ravel()), or check plates."
        )
    return jnp.broadcast_shapes(*shapes)


def read_rows(site: dict[str, Any]) -> SiteRows:
    base, mask = unwrap(site["fn"])
    shape = site_shape(site)
    if mask is not True:
        mask = jnp.broadcast_to(mask, shape)
    data = _masked(mask, site["value"], 1.0)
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


def check_site(site: dict[str, Any]) -> None:
    """Refuse data that cannot be conditioned on, as far as they are concrete."""
    name, (base, mask) = site["name"], unwrap(site["fn"])
    shape = site_shape(site)
    if site["scale"] is not None and not _is_one(site["scale"]):
        raise ConstraintError(
            f"Site '{name}' is scaled, which has no meaning for an equation. Move it out of "
            "numpyro.handlers.scale, and change its `noise` to weigh it."
        )
    if isinstance(mask, jax.core.Tracer) or isinstance(site["value"], jax.core.Tracer):
        return
    is_used, data = np.broadcast_to(mask, shape), np.broadcast_to(site["value"], shape)
    is_bad = ~np.isfinite(data) | (isinstance(base, dist.LogNormal) & (data <= 0))
    if (is_used & is_bad).any():
        index = np.argwhere(is_used & is_bad)[0]
        raise ConstraintError(
            f"Site '{name}': `obs` holds {data[tuple(index)]} at index {index.tolist()}, which no "
            "value can match. For missing readings (NaN), put the site under "
            "numpyro.handlers.mask(mask=np.isfinite(obs))."
        )
    if not isinstance(base, Exact) and not isinstance(base.scale, jax.core.Tracer):
        noise = np.broadcast_to(base.scale, shape)[is_used]
        # NaN in both is a failed solver, which the search for a start steps around.
        if not np.all((noise > 0) & np.isfinite(noise)) and not _has_nan(base.loc):
            raise ConstraintError(bad_noise_message(name, noise))


class collect_rows(Messenger):
    """Take the constraints out of the log density, and keep their messages in `sites`."""

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self.sites: dict[str, dict[str, Any]] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if is_constraint(msg):
            self.sites[msg["name"]] = msg.copy()
            msg["fn"] = msg["_collected"] = msg["fn"].mask(False)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if is_constraint(msg) and (
            msg["fn"] is not msg.get("_collected")
            or msg["value"] is not self.sites[msg["name"]]["value"]
        ):
            raise ConstraintError(
                f"Site '{msg['name']}' is changed by a handler around `mcmc.run`, which CoCoS "
                "cannot follow. Wrap the model instead: CoCoS(ManifoldConstraint(model, ...))."
            )


def _masked(mask: Any, value: Any, default: float) -> Any:
    return value if mask is True else jnp.where(mask, value, default)


def _is_one(scale: Any) -> bool:
    return not isinstance(scale, jax.core.Tracer) and bool(np.all(scale == 1))


def _has_nan(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and bool(np.isnan(value).any())
