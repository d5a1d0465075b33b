"""What a flow answers by itself: draws, their density, and its map as a prior."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_coarea._util.arguments import require_counts, require_dict
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.records import SamplingRecord
from numpyro_coarea.flows.trained import Data, Trained, require_concrete
from numpyro_coarea.flows.variables.coordinates import unconstrain
from numpyro_coarea.flows.variables.fields import regridded, values_of

if TYPE_CHECKING:
    from xarray import Dataset

_RUNGE_KUTTA_STEPS = 8


def sample(
    flow: Trained, key: Array, count: int, data: Any, solver: Solver, cells: int | None
) -> tuple[Any, SamplingRecord]:
    require_counts(num_samples=count)
    if cells is not None:
        require_counts(2, resolution=cells)
        flow = flow._replace(outcome=flow.fitted.at(cells))
    (samples, _), record = flow.draw(key, count, flow.read(data), solver)
    if cells is not None and samples:
        for name, field in flow.fitted.architecture.fields:
            samples[name] = values_of(regridded(field, cells), samples[name])
    return jax.device_put(samples), record


def log_prob(flow: Trained, samples: Data, data: Data | None, solver: Solver) -> Array:
    fitted, vector = flow.fitted, flow.read(data)
    require_concrete(samples, vector)
    flow.require_regular(vector)
    flow.check_domain(vector)
    values = flow.schema.read_samples(samples)
    if holed := [name for name, each in values.items() if np.isnan(each).any()]:
        raise ConstraintError(f"Site {holed}: `samples` holds NaN. Leave those draws out.")
    latents, log_det = unconstrain(flow.sites, values, vector)
    is_inside = np.isfinite(latents).all(axis=1)
    latents = np.where(is_inside[:, None], latents, 0.0)
    log_prob = np.where(is_inside, fitted.log_prob(latents, vector, solver) - log_det, -np.inf)
    if num_failed := np.isnan(log_prob).sum():
        warn(f"The ODE solver failed at {num_failed} points, which are NaN. Raise `max_steps`.")
    return jnp.asarray(log_prob)


def as_prior(
    flow: Trained, name: str, data: Data | None, num_steps: int | None
) -> dict[str, Array]:
    count = flow.solver(num_steps).num_jumps or _RUNGE_KUTTA_STEPS
    fitted, vector = flow.fitted, flow.read(data)
    if not is_traced((fitted, vector)):
        with jax.core.eval_context():
            flow.require_regular(vector)
            flow.check_domain(vector)
    law = dist.Normal().expand([fitted.base_size]).to_event(1)
    base = numpyro.sample(name, law)

    def image(base: Array) -> dict[str, Array]:
        latents = fitted.smooth_map(base, vector, count)
        sites = flow.schema if flow.schema.has_supports else flow.sites
        with numpyro.handlers.block():
            values = sites.constrain(latents, vector)
        return {site.name: values[site.name] for site in flow.schema.latents}

    for _ in jnp.shape(base)[:-1]:  # plates
        image = jax.vmap(image)
    return image(jnp.asarray(base))


def to_arviz(samples: Mapping[str, Any]) -> "Dataset":
    """Independent draws as ArviZ's posterior group, with one chain."""
    import arviz as az

    require_dict("samples", samples)
    return az.dict_to_dataset({name: np.asarray(values)[None] for name, values in samples.items()})
