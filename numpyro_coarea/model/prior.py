"""Draws from a model's prior, with what the data say of each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.flat import FlatModel
from numpyro_coarea.model.rows import is_constraint, is_hard, read_rows
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import is_latent, trace_model


class PriorDraw(NamedTuple):
    point: Array  # the unconstrained latents
    eta: Array  # the standard noise of the lifted rows
    distance: Array  # the norm of all the rows, with that noise added
    log_likelihood: Array  # of the sites that are not constraints


def draw_prior(flat: FlatModel, key: Array) -> PriorDraw:
    blueprint = flat.blueprint
    trace = trace_model(flat.model, flat.args, flat.kwargs, key, _require_proper)
    params, etas, squares, log_likelihood = {}, {}, jnp.zeros(()), jnp.zeros(())
    for index, (name, site) in enumerate(trace.items()):
        if is_latent(site):
            _require_unweighted(site)
            params[name] = biject_to(site["fn"].support).inv(site["value"])
        elif is_constraint(site):
            rows = read_rows(site)
            residual = rows.residual
            if not is_hard(site):
                law = dist.Normal() if rows.df is None else dist.StudentT(rows.df)
                # The model's own keys come from splitting this one in two.
                etas[name] = law.expand(residual.shape).sample(jax.random.fold_in(key, 2 + index))
                residual += jnp.where(rows.mask, rows.noise * etas[name], 0)
            squares += jnp.sum(residual**2)
        elif site["type"] == "sample":
            scale = 1.0 if site["scale"] is None else site["scale"]
            log_likelihood += jnp.sum(scale * site["fn"].log_prob(site["value"]))
    eta = jnp.concatenate([jnp.zeros(0), *(etas[site.name].ravel() for site in blueprint.lifted)])
    return PriorDraw(blueprint.flatten(params), eta, jnp.sqrt(squares), log_likelihood)


def _require_proper(site: dict[str, Any]) -> None:
    if is_latent(site) and isinstance(unwrap(site["fn"])[0], dist.ImproperUniform):
        raise _no_prior_error(site, "improper")


def _require_unweighted(site: dict[str, Any]) -> None:
    if unwrap(site["fn"])[1] is not True or site["scale"] is not None:
        raise _no_prior_error(site, "masked or scaled")


def _no_prior_error(site: dict[str, Any], cause: str) -> ConstraintError:
    return ConstraintError(
        f"Site '{site['name']}' is {cause}, and this baseline starts from draws of the prior. "
        "Give the site a proper distribution, outside any mask or scale."
    )
