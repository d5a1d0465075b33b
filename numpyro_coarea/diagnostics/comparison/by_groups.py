"""The density of a run's data, with all of its readings or without each, one group at a time."""

from dataclasses import replace

import numpy as np
from jax import Array

from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.diagnostics.comparison.doubts import MIN_EFFECTIVE, doubt
from numpyro_coarea.diagnostics.comparison.posterior import Posterior
from numpyro_coarea.diagnostics.comparison.readings import Readings, log_densities
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.search.roots import Ambiguity
from numpyro_coarea.manifold.atlas.integral import Integral
from numpyro_coarea.manifold.roots.integral import BATCH, Effort, first_effort, integrate
from numpyro_coarea.manifold.roots.omission import left_out
from numpyro_coarea.manifold.roots.trials import MAX_KNOWN, tried
from numpyro_coarea.model.program import flat

NUM_PROPOSALS = 16_384
_MAX_SHARED = 128  # latents in no group, which one Student t has to fit
_MAX_OUT_OF_REACH = 0.01  # where no bridge allows for it
_SOME_OUT_OF_REACH = 0.1
_NUM_POINTS, _NUM_SPARE, _MORE = 32, 12, 8
_UNTRIED = "its group has other precise rows, or it rules out a root altogether"
_TOO_MANY = "its modes are too many for charts, and"


def of_all(posterior: Posterior, key: Array, num_proposals: int) -> Integral | None:
    """None if charts should try, which they cannot where the groups' roots are too many."""
    if (ambiguity := posterior.run.ambiguity) is None:
        return None
    try:
        return _whole(posterior, ambiguity, key, num_proposals)[0]
    except ConstraintError:
        if ambiguity.is_product:
            raise
    return None


def without_each(
    posterior: Posterior, ambiguity: Ambiguity, key: Array, readings: Readings, num_proposals: int
) -> tuple[np.ndarray, float]:
    """For a product of groups, the readings' log densities, and the variance of their sum."""
    table = posterior.prepared.table
    whole, (groups, draws, is_shared, prior), effort = _whole(
        posterior, ambiguity, key, num_proposals
    )
    if whole.out_of_reach > _MAX_OUT_OF_REACH:
        cause = f"the starts miss the roots of {whole.out_of_reach:.0%} of the draws"
        raise posterior.refusal(table.site_names(), f"{_TOO_MANY} {cause}")
    densities = posterior.prepared.model.staged(
        lambda model, values: log_densities(ambiguity.roles.trace(model, values), readings.is_used),
        flat(table.num_latents),
    )
    row_of = {place: row for row, place in enumerate(ambiguity.roles.row_places(posterior.trace))}
    rows = np.array([row_of.get(place, -1) for place in readings.places])
    with set_up_bar("leaving readings out", effort.num_weights) as bar:
        found = left_out(key, groups, draws, is_shared, densities, rows, prior, effort, bar.update)
    if (size := found.effective_sizes.min()) < MIN_EFFECTIVE:
        name, entry = readings.places[found.effective_sizes.argmin()]
        cause = f"the importance weights have an ESS of {size:.0f}" if size else _UNTRIED
        raise posterior.refusal(f"Without entry {entry} of '{name}'", f"{_TOO_MANY} {cause}")
    return found.log_densities, found.standard_error**2


def _whole(
    posterior: Posterior, ambiguity: Ambiguity, key: Array, num_proposals: int
) -> tuple[Integral, tuple, Effort]:
    """And what it took: the groups are tried again where the draws lie."""
    draws = ambiguity.values(posterior.latents.astype(posterior.prepared.start.dtype))
    cause: str | None = "a hard row belongs to no small group of latents"
    if posterior.findings:
        cause = f"the run fails its diagnostics ({posterior.findings[0].message.rstrip('.')})"
    elif ambiguity.is_shared.sum() > _MAX_SHARED:
        cause = f"more than {_MAX_SHARED} latents belong to no small group"
    elif ambiguity.fit.solves_every_row:
        some = np.random.default_rng(0).permutation(draws)[:_NUM_POINTS]
        pool = np.vstack([some, ambiguity.fit.pool[::-1]])
        groups, _, is_finished = tried(ambiguity.groups, some, pool)
        cause = f"a group has more than {MAX_KNOWN} roots with mass"
        effort = first_effort(groups, num_proposals)
        most_sets, most_starts = _MORE * effort.num_sets, groups.num_known + _NUM_SPARE
        while is_finished:
            inputs = groups, draws, ambiguity.is_shared, ambiguity.fit.prior
            with set_up_bar("importance sampling", effort.num_weights) as bar:
                found = integrate(key, *inputs, effort, bar.update)
            if found.out_of_reach > _SOME_OUT_OF_REACH and groups.num_known < most_starts:
                groups = replace(groups, num_known=most_starts)  # the next starts are draws
            elif not (cause := doubt(found)):
                return found, inputs, effort
            elif effort.num_sets < most_sets:
                # Roots near folds have heavy weights, which more sets even out within each group.
                effort = Effort(most_sets, BATCH * max(effort.num_weights // (2 * BATCH), 2))
            else:
                break
    raise posterior.refusal(posterior.prepared.table.site_names(), f"{_TOO_MANY} {cause}")
