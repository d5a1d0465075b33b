"""Whether a search failed because the rows hold only where latents reach their supports' edge.

The coordinates of such latents run off without end, while their values and the rows come to rest.
"""

from functools import partial

import numpy as np
from jax import Array, lax

from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.checks.measurements import Measurements
from numpyro_coarea.manifold.jacobian.sparsity import sparsity_pattern

_AT_REST = 1e-4  # of the way from a usual value


def require_off_the_edge(measured: Measurements, prior_draws: np.ndarray) -> None:
    evaluator, position = measured.evaluator, measured.position
    table, surface, model = evaluator.table.own, evaluator.surface, evaluator.program.model
    draws = prior_draws.reshape(-1, surface.num_latents)
    usual, latents = np.nanmedian(draws, axis=0), position[: surface.num_latents] * surface.scale
    here, elsewhere = np.abs(measured.reading().residual), measured.residuals_at_draws(prior_draws)
    typical = np.median(np.nan_to_num(np.abs(elsewhere)), axis=0)
    if not np.all(here <= _AT_REST * typical):
        return
    # A failing search may carry off latents that no row reads.
    if (links := sparsity_pattern(surface.residual, position, is_fine=True).links) is not None:
        latents = np.where(links.sum(axis=0)[: len(latents)], latents, usual)
    points = np.stack([usual, latents, 2 * latents - usual])[:, : table.num_latents]

    def values(at: Array) -> dict[str, Array]:
        trace = model.trace_at(params := table.unflatten(at))
        return {name: trace[name]["value"] for name in params}

    places, further = [], position.copy()
    columns = table.unflatten(np.arange(table.num_latents))
    for name, (first, last, beyond) in call_staged(partial(lax.map, values), points).items():
        with np.errstate(invalid="ignore"):
            is_at_rest = np.abs(beyond - last) < _AT_REST * np.abs(last - first)
        places += [f"'{name}'{place.tolist() or ''}" for place in np.argwhere(is_at_rest)]
        own = columns[name].ravel()[: is_at_rest.any() * columns[name].size]
        own = own[np.abs(latents - usual)[own] > -np.log(_AT_REST) / 2]
        further[own] = points[2, own] / surface.scale[own]
    # A latent may be tiny because a row says so.
    rounding = 16 * np.finfo(position.dtype).eps * typical
    if places and np.all(np.abs(measured.reading(further).residual) <= 2 * here + rounding):
        raise ConstraintError(
            f"{table.site_names()}: no feasible point was found inside the priors' supports, since "
            f"the surface lies on their edge: the rows hold only where {', '.join(places[:20])} "
            "reaches an end. Fix such latents at that end, or give the site `noise`."
        )
