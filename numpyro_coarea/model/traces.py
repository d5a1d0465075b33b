"""What one run of a model says: which sites are latent, their values, and the densities."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.inequalities import BOUNDED, Within
from numpyro_coarea.model.reversal import in_running_order
from numpyro_coarea.model.sites import TAG, Exact, unwrap

Message = dict[str, Any]
Trace = Mapping[str, Message]


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_observed(site: Message) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def is_constraint(site: Message) -> bool:
    return is_observed(site) and bool(site["infer"].get(TAG))


def is_hard(site: Message) -> bool:
    return site["type"] == "sample" and isinstance(unwrap(site["fn"])[0], Exact)


def is_inequality(site: Message) -> bool:
    return site["type"] == "sample" and isinstance(unwrap(site["fn"])[0], Within)


def is_factor(site: Message) -> bool:
    return site["type"] == "sample" and isinstance(unwrap(site["fn"])[0], dist.Unit)


def transform_of(site: Message) -> Transform:
    """From the site's unconstrained value to its own."""
    return biject_to(site["fn"].support)


def unconstrained(trace: Trace) -> dict[str, Array]:
    sites = filter(is_latent, trace.values())
    found = ((s, transform_of(s).inv(jnp.asarray(s["value"])).astype(float)) for s in sites)
    return {site["name"]: in_running_order(site, each) for site, each in found}


def draw_of(trace: Trace) -> dict[str, Array]:
    """As `get_samples()` holds it: the latent and the deterministic sites."""
    sites = (s for s in trace.values() if is_latent(s) or s["type"] == "deterministic")
    bounded = (s for s in trace.values() if is_observed(s) and s["infer"].get(TAG) == BOUNDED)
    return {s["name"]: s["value"] for s in sites} | {
        s["name"]: unwrap(s["fn"])[0].loc for s in bounded
    }


def log_prior(trace: Trace, params: Mapping[str, Array]) -> Array:
    """The density of `params`, which are the trace's latents unconstrained."""
    total = jnp.zeros(())
    for site in filter(is_latent, trace.values()):
        own = in_running_order(site, params[site["name"]])
        stretch = transform_of(site).log_abs_det_jacobian(own, site["value"])
        total += log_density(site) + jnp.sum(stretch)
    return total


def log_likelihood(trace: Trace, *, with_lifted: bool = False) -> Array:
    """Of the ordinary observed sites and the factors. A hard site has none."""
    is_left_out = is_hard if with_lifted else is_constraint
    sites = [site for site in trace.values() if is_observed(site) and not is_left_out(site)]
    return sum(map(log_density, sites), jnp.zeros(()))


def require_continuous(trace: Trace, latents: Iterable[str], remedy: str) -> None:
    """Refuse subsampling and discrete latents, which nothing in this package can work with."""
    for name, site in trace.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ConstraintError(
                f"Plate '{name}' is subsampled, and conditioning needs all the data at once. "
                "Remove `subsample_size`."
            )
    for name in latents:
        if trace[name]["fn"].support.is_discrete:
            raise ConstraintError(
                f"Site '{name}' is a discrete latent site, and only continuous ones can be drawn. "
                f"Sum it out of the model, or {remedy}."
            )


def require_no_inequality(trace: Trace, subject: str, remedy: str) -> None:
    for name in (name for name, site in trace.items() if is_inequality(site)):
        raise ConstraintError(
            f"Site '{name}' is an inequality, which {subject} cannot honour. {remedy}."
        )


def log_density(site: Message) -> Array:
    scale = 1.0 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))
