"""Which noisy sites are worth lifting, by the solves that an effective draw would take.

A lifted step costs the same at any noise. A plain step is far cheaper, but the number of them grows
with the stiffness that precise readings give the posterior.
"""

from typing import NamedTuple

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.search.scales import prior_spread
from numpyro_coarea.infer.search.starts import FIXED_KEY
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.probes import Reading
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.manifold.unlifted import Combinations

# Measured on the reference problems.
_STEPS = 10  # for an effective draw of a round posterior
_PROJECTIONS = 15  # solves in a step
_GRADIENT = 3  # what one costs, in solves
_MARGIN = 1.5  # stiffness is seen at a few points only, and lifting is the safe side
_MAX_DENSE = 1024  # latents
_INFORMED, _INFORMED_IF_LED = 1.2, 0.7  # singular values, in units of the prior and the noise
_FEWEST_SPARED = 8  # rows, since combinations are compiled again for each data set


class Lifting(NamedTuple):
    unlifted: tuple[str, ...]
    cost: float  # of an effective draw by local moves, in solves
    scale: np.ndarray  # of the latents, to begin with
    combinations: Combinations | None = None


def jacobian_cost(num_rows: int, num_latents: int) -> float:
    return 1 + 1.5 * min(num_rows, num_latents)


def all_lifted(prepared: Prepared) -> Lifting:
    return Lifting(
        (), _STEPS * _step_cost(prepared, prepared.table.num_rows), prepared.surface.scale
    )


def informed_lifting(prepared: Prepared, mode: Mode) -> Lifting:
    """For a field: only the combinations of its readings that say far more than the prior does.

    The others narrow a chart's axes, which do not follow any hyperparameters. So more stay then.
    """
    table, surface, whole = prepared.table, prepared.surface, all_lifted(prepared)
    derivatives, size = prepared.mode_search.field.derivatives, table.num_latents
    spread = derivatives.spread(mode.position)[:size]
    scale = (surface.scale * np.where(spread > 0, spread, 1)).astype(surface.scale.dtype)
    whole = whole._replace(scale=scale)
    if not table.num_lifted or surface.slacks or not prepared.evaluator.traits.has_gradient:
        return whole
    jacobian = derivatives.at(mode.position).jacobian
    noise = np.diagonal(jacobian[table.num_hard :, size:])
    hard, slopes = np.split(jacobian[:, :size] * spread, [table.num_hard])
    normals = np.linalg.qr(hard.T)[0]
    slopes = (slopes - slopes @ normals @ normals.T) / noise[:, None]
    vectors, values, _ = np.linalg.svd(slopes, full_matrices=False)
    count = int(np.sum(values > (_INFORMED_IF_LED if len(mode.fixed) else _INFORMED)))
    if count and table.num_lifted - count < max(table.num_lifted / 4, _FEWEST_SPARED):
        return whole
    cost = _STEPS * _step_cost(prepared, table.num_hard + count)
    if not count:
        return Lifting(tuple(sorted(site.name for site in table.lifted)), cost, scale)
    kept = (each.astype(scale.dtype) for each in (vectors.T[:count], noise))
    return Lifting((), cost, scale, Combinations(*kept))


def cheapest_lifting(prepared: Prepared, positions: AnyArray) -> Lifting:
    """`positions` are typical of the posterior."""
    table, surface, best = prepared.table, prepared.surface, all_lifted(prepared)
    if table.is_slack.all() or not prepared.evaluator.traits.has_gradient:
        return best
    readings = [prepared.evaluator.probe(at) for at in positions]
    noises = np.array([_noise(prepared, at) for at in positions])
    slopes = np.array([reading.row_sizes for reading in readings])[:, table.num_hard :] / noises
    sites = np.repeat([site.name for site in table.lifted], [site.size for site in table.lifted])
    noisy = map(str, set(sites[~table.is_slack]))
    names = sorted(noisy, key=lambda name: (slopes[:, sites == name].max(), name))
    is_dense = isinstance(readings[0].entries, np.ndarray) and table.num_latents <= _MAX_DENSE
    limit, nearby = best.cost / _MARGIN, _noise(prepared, prepared.start + 0.1)
    for count, name in enumerate(names, start=1):
        rows = np.isin(sites, names[:count])
        # Unless the readings far outnumber the latents, an inferred noise makes a funnel.
        is_inferred = np.any(noises[:, sites == name] != nearby[sites == name])
        if is_inferred and np.sum(sites == name) < 3 * table.num_latents:
            break
        num_left = table.num_rows - int(rows.sum())
        if is_dense:
            stiffness, scale = _stiffness(prepared, readings, noises, rows)
        elif num_left == 0:
            stiffness, scale = (slopes * (_spread(prepared)).max()).max(), surface.scale
        else:  # the factor's structure was found for all the rows
            continue
        cost = max(_STEPS, 2 * stiffness) * _step_cost(prepared, num_left)
        is_resolved = np.max(surface.scale / scale) < np.finfo(scale.dtype).eps ** (-1 / 3)
        if cost < limit and is_resolved:
            best, limit = Lifting(tuple(sorted(names[:count])), cost, scale), cost
    return best


def _step_cost(prepared: Prepared, num_rows: int) -> float:
    if not num_rows:
        return _GRADIENT
    width = prepared.table.num_latents if prepared.all_rows.is_dense else 3
    return _PROJECTIONS + _GRADIENT * jacobian_cost(num_rows, width)


def _noise(prepared: Prepared, position: np.ndarray) -> np.ndarray:
    return np.asarray(quick_jit(Surface.plain_potential)(prepared.surface, position)[1])


def _spread(prepared: Prepared) -> np.ndarray:
    """The prior's, in scaled units."""
    draws = prepared.search.prior_draws(FIXED_KEY)
    return np.clip(prior_spread(draws) / prepared.surface.scale, 1, 1e6)


def _stiffness(
    prepared: Prepared, readings: list[Reading], noises: np.ndarray, rows: np.ndarray
) -> tuple[float, np.ndarray]:
    """The widest direction over the narrowest under the best diagonal metric, and that metric."""
    surface, spread = prepared.surface, _spread(prepared)
    precisions, covariances = [], []
    for reading, noise in zip(readings, noises, strict=True):
        slopes = (reading.entries[surface.num_hard :] / noise[:, None])[rows] * spread
        if not np.isfinite(slopes).all():
            return np.inf, surface.scale
        precisions.append(np.eye(len(spread)) + slopes.T @ slopes)
        values, vectors = np.linalg.eigh(precisions[-1])
        covariances.append(vectors / np.maximum(values, 1) @ vectors.T)
    covariance = np.mean(covariances, axis=0)
    sd = np.sqrt(np.diag(covariance))
    narrowest = np.linalg.eigvalsh(np.multiply(precisions, np.outer(sd, sd))).max()
    widest = np.linalg.eigvalsh(covariance / np.outer(sd, sd)).max()
    scale = surface.scale * 2.0 ** np.round(np.log2(np.minimum(sd * spread, 1)))
    return float(np.sqrt(narrowest * widest)), scale.astype(surface.scale.dtype)
