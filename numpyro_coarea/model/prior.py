"""Draws from a model's prior, with what the data say of each."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import init_to_uniform

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model import traces
from numpyro_coarea.model.ends import has_infinite_end
from numpyro_coarea.model.flat import FlatModel
from numpyro_coarea.model.pins import own_prior
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.sites import is_scaled


class PriorDraw(NamedTuple):
    point: Array  # the unconstrained latents
    eta: Array  # the standard noise of the lifted rows
    distance: Array  # the norm of all the rows, with that noise added
    log_likelihood: Array  # of the sites that are not constraints


def draw_prior(flat: FlatModel, key: Array) -> PriorDraw:
    require_proper_prior(flat.trace, "compare with CoCoS alone")
    trace, etas, squares = flat.model.trace(key, from_prior), [jnp.zeros(0)], jnp.zeros(())
    for index, site in enumerate(trace.values()):
        if traces.is_constraint(site):
            rows = read_rows(site)
            residual = rows.residual
            if not traces.is_hard(site):
                # The model's own keys come from splitting this one in two.
                eta = rows.law.expand(residual.shape).sample(jax.random.fold_in(key, 2 + index))
                residual += jnp.where(rows.mask, rows.noise * eta, 0)
                etas.append(eta.ravel())
            squares += jnp.sum(residual**2)
    point = flat.table.flatten(traces.unconstrained(trace))
    return PriorDraw(point, jnp.concatenate(etas), jnp.sqrt(squares), traces.log_likelihood(trace))


def from_prior(site: traces.Message) -> Any:
    """`init_to_sample`, without the median of one draw that it would have to compile.

    It overrides a value from `substitute` or `replay`, as a sampler does.
    """
    try:
        return site["fn"](**site["kwargs"])
    except NotImplementedError:
        return init_to_uniform(site)


def require_proper_prior(trace: traces.Trace, remedy: str, data: Collection[str] = ()) -> None:
    """`data` names latent sites that stand for readings."""
    for name, site in trace.items():
        if not traces.is_latent(site) or name in data:
            continue
        if cause := why_not_drawn(site):
            raise ConstraintError(
                f"Site '{name}' has an improper prior, or one that cannot be drawn from: '{name}' "
                f"is {cause}. Give it a proper one, outside any mask or scale, or {remedy}."
            )


def why_not_drawn(site: traces.Message) -> str | None:
    """None if the site's own sampler follows the density that it adds to the model."""
    base, mask = own_prior(site["fn"])
    is_endless = isinstance(base, dist.Uniform) and has_infinite_end(base.support)
    causes = {
        "improper": is_endless or isinstance(base, dist.ImproperUniform),
        "masked": not np.all(mask),
        "scaled": is_scaled(site),
        "of a kind with no sampler": type(base).sample is dist.Distribution.sample,
    }
    return next(filter(causes.get, causes), None)
