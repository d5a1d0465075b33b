"""Each reading's density given the others.

Reweighting the draws finds it only if they spread over what the other readings allow. For a linear
model the tail index of those weights is the reading's leverage, which is near one for a precise
reading. The leverage is measured far better than the tail, so it decides what is fitted again.
"""

import warnings
from collections.abc import Iterable
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC
from scipy.special import logsumexp, softmax

from numpyro_coarea._util.progress import obeying_progress_bar, set_up_bar
from numpyro_coarea._util.weights import MAX_PARETO_K
from numpyro_coarea.diagnostics.comparison import by_groups
from numpyro_coarea.diagnostics.comparison.evidence import key_of
from numpyro_coarea.diagnostics.comparison.integrals import Integrals, require_proposals
from numpyro_coarea.diagnostics.comparison.posterior import Posterior
from numpyro_coarea.diagnostics.comparison.readings import Readings, readings_of
from numpyro_coarea.errors import ConstraintError, warn

_MAX_LEVERAGE = 0.4  # at a half, the weights' variance becomes infinite
_SHORTEST_TAIL = 5  # draws
_FEW = 8  # readings in a site
_MAX_EXTRA = 8  # the whole model's evidence enters every ratio, so it gets more proposals


@obeying_progress_bar
def leave_one_out(
    mcmc: MCMC,
    *,
    sites: str | Iterable[str] | None = None,
    key: Array | None = None,
    num_proposals: int | None = None,
) -> Any:
    """The log density of each reading given all the others, to compare models by prediction.

    Use it in place of `arviz.loo`, which is wrong for precise readings and has nothing to say of
    exact ones. For those, the model is fitted again without each, and the density is a ratio of
    evidences. Loose readings and ordinary likelihoods keep Pareto-smoothed importance sampling.

    Args:
        mcmc: a finished run of `CoCoS`. Its prior may be improper.
        sites: the sites whose readings are left out in turn. By default all observed ones, so name
            them if some constraints are laws and not readings. The rest always hold.
        key: for the new draws that it makes. By default it follows from the run's own key.
        num_proposals: for each fit, as for `evidence`.

    Returns:
        ArviZ's own `ELPDData`, which `arviz.compare` takes. Its `elpd` is the sum of the log
        densities, and higher is better. `pointwise` holds them by site, in each site's shape, with
        NaN where a reading is masked. `standard_error` is the Monte Carlo error of the sum. ArviZ's
        `se` is the error that comes from having only these readings, and is usually far larger.

    Raises:
        ConstraintError: if a reading follows from the others, or a fit is unreliable.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> found = diagnostics.leave_one_out(mcmc)  # of one reading, it is the evidence
        >>> round(found.elpd, 1), list(found.pointwise)
        (-3.0, ['total'])
    """
    posterior = Posterior.of(mcmc, "leave_one_out")
    require_proposals(num_proposals)
    posterior.prepared.require_density()
    readings, key = readings_of(posterior, sites), key_of(mcmc, key)
    result, elpd, pareto_k = _smoothed(readings)
    places = readings.places
    if posterior.run.ambiguity and posterior.run.ambiguity.is_product:
        # Any reading may rule out a root, of which the draws then show nothing.
        count, is_refitted = num_proposals or by_groups.NUM_PROPOSALS, np.ones(len(elpd), bool)
        elpd, variance = by_groups.without_each(
            posterior, posterior.run.ambiguity, key, readings, count
        )
    else:
        is_refitted, values, variance = _by_charts(
            posterior, key, readings, pareto_k, num_proposals
        )
        elpd[is_refitted] = values
    pareto_k = np.where(is_refitted, 0, np.fmax(pareto_k, readings.leverage))
    if not is_refitted.all():
        variance += _smoothed_variance(readings.log_likelihood[:, ~is_refitted])
        _warn_of_weights(posterior, [places[i] for i in np.flatnonzero(pareto_k > MAX_PARETO_K)])
    fitted = logsumexp(readings.log_likelihood, axis=0) - np.log(len(readings.log_likelihood))
    totals = {
        "elpd": float(elpd.sum()),
        "se": float(np.sqrt(len(elpd) * elpd.var())),
        "p": float(np.where(is_refitted, readings.leverage, fitted - elpd).sum()),
        "warning": bool(np.any(pareto_k > MAX_PARETO_K)),
        "standard_error": float(variance**0.5),
        "pointwise": readings.by_site(elpd),
    }
    like = result.pareto_k
    return _with(result, totals, elpd_i=like.copy(data=elpd), pareto_k=like.copy(data=pareto_k))


def _by_charts(
    posterior: Posterior, key: Array, readings: Readings, pareto_k: np.ndarray, count: int | None
) -> tuple[np.ndarray, np.ndarray, float]:
    """Which readings are fitted again, their log densities, and the variance of their sum."""
    is_doubtful = ~(pareto_k <= MAX_PARETO_K) | (readings.leverage > _MAX_LEVERAGE)
    is_needed, places = readings.is_constraint & is_doubtful, readings.places
    # One of a few readings may rule out a whole branch, of which the draws then show nothing.
    is_few = np.array([readings.is_used[name].sum() <= _FEW for name, _ in places])
    is_wanted = is_needed | (readings.is_constraint & is_few)
    try:
        return is_wanted, *_refitted(posterior, key, list(compress(places, is_wanted)), count)
    except ConstraintError:
        if np.array_equal(is_wanted, is_needed):
            raise
        return is_needed, *_refitted(posterior, key, list(compress(places, is_needed)), count)


def _refitted(
    posterior: Posterior, key: Array, places: list[tuple[str, int]], num_proposals: int | None
) -> tuple[np.ndarray, float]:
    """The log densities, and the variance of their sum."""
    if not places:
        return np.zeros(0), 0.0
    integrals, keys = Integrals(posterior, num_proposals), jax.random.split(key, 1 + len(places))
    whole = integrals.of_all(keys[-1], integrals.num_proposals * min(len(places), _MAX_EXTRA))
    parts = []
    with set_up_bar("leaving readings out", len(places)) as bar:
        for own, place in zip(keys, places, strict=False):
            parts.append(integrals.without(own, *place))
            bar.update()
    log_values, errors = np.array([part[:2] for part in parts]).T
    return whole.log_value - log_values, (len(places) * whole.standard_error) ** 2 + errors @ errors


def _smoothed(readings: Readings) -> tuple[Any, np.ndarray, np.ndarray]:
    """ArviZ's result, with its log densities and tail indices."""
    import arviz as az
    import xarray as xr

    values = np.nan_to_num(readings.log_likelihood)
    # ArviZ fits no tail to weights whose largest are tied, as those of a clipped reading are.
    jitter = 1e-6 * np.random.default_rng(0).standard_normal((len(values), 1))
    values = values + jitter * (np.ptp(np.sort(values, axis=0)[:_SHORTEST_TAIL], axis=0) < 1e-9)
    group = xr.Dataset({"y": (("chain", "draw", "reading"), values[None])})
    groups: dict[str, Any] = {"posterior": group, "log_likelihood": group}
    is_early = az.__version__.startswith("0.")
    data = az.InferenceData(**groups) if is_early else xr.DataTree.from_dict(groups)
    options = {"scale": "log"} if is_early else {}  # whatever the user's `stats.ic_scale`
    with warnings.catch_warnings(action="ignore"):  # of weights that are replaced, or warned of
        result = az.loo(data, pointwise=True, reff=_effective_share(values.sum(axis=1)), **options)
    elpd, pareto_k = result.loo_i if is_early else result.elpd_i, np.array(result.pareto_k, float)
    # Where only a few weights rise above a tie there is no fit either. Then none may stand out.
    is_even = softmax(-values, axis=0).max(axis=0) < len(values) ** -0.5 / 3
    pareto_k = np.where(np.isfinite(pareto_k), pareto_k, np.where(is_even, 0, np.inf))
    return result, np.array(elpd, float), pareto_k


def _smoothed_variance(log_likelihood: np.ndarray) -> float:
    """Of the sum over these readings, whose errors share the draws."""
    influence = softmax(-log_likelihood, axis=0).sum(axis=1)
    return float(len(influence) * influence.var() / _effective_share(influence))


def _effective_share(series: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        share = effective_sample_size(series[None]) / len(series)
    return float(share) if 0 < share < 1 else 1.0


def _warn_of_weights(posterior: Posterior, places: list[tuple[str, int]]) -> None:
    if unmixed := [
        each for each in posterior.findings if each.kind in ("branches", "r_hat", "ess")
    ]:
        warn(f"`leave_one_out` reweights draws that have not converged. {unmixed[0]}")
    if places:
        warn(
            f"Site {sorted({name for name, _ in places})}: {len(places)} reading(s) are too "
            f"influential for importance sampling (Pareto k or leverage above {MAX_PARETO_K}), so "
            "`elpd` may be far too high. Write a precise site as a `constraint` with `noise`, or "
            "name it in ManifoldConstraint's `lift`, and it will be fitted again."
        )


def _with(result: Any, totals: dict[str, Any], **arrays: Any) -> Any:
    """Before release 1 of ArviZ the result is a pandas Series, with other names."""
    fields = totals | arrays
    if hasattr(result, "loo_i"):
        older = {"elpd_loo": fields["elpd"], "p_loo": fields["p"], "loo_i": fields["elpd_i"]}
        fields = dict(result) | older | fields
        return type(result)(data=list(fields.values()), index=list(fields))
    vars(result).update(fields)
    return result
