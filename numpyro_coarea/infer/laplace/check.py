"""How far a Gaussian is from the posterior, by the importance weights of its own draws."""

import textwrap
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats
from scipy.special import softmax

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.trees import concatenated
from numpyro_coarea._util.weights import effective_count
from numpyro_coarea.infer.planning.charting import fitter_for
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.atlas import charts, proposals
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.table import SiteTable

MIN_PROPOSALS, _BATCH = 16, 32
_LEAST_EFFICIENCY, _MOST_UNSOLVED, _MOST_ELSEWHERE = 0.75, 0.05, 0.02
_MEAN_ERROR, _SD_RATIO = 0.25, 1.25  # typically; the worst latent may be half as far off again
_FALSE_ALARM = 0.01
_FAR, _LONG_TAIL = 4.0, 2.5  # standard deviations, and the nats by which the fit is too thin there


@dataclass(frozen=True, repr=False)
class Check:
    """What `Laplace.check` returns. Print it to read it.

    Errors are of the unconstrained latents, and leave out what the weights' own noise explains.

    Attributes:
        findings: how the fit misses the posterior, in words.
        efficiency: the ESS of the importance weights over their number: 1 for a perfect fit.
        mean_error: the root mean square error of the means, in posterior standard deviations.
        sd_ratio: the median of the fit's standard deviations over the posterior's.
        log_evidence: by importance sampling. It counts only the mode that was fitted.
    """

    findings: tuple[str, ...]
    efficiency: float
    mean_error: float
    sd_ratio: float
    log_evidence: float

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __repr__(self) -> str:
        verdict = "The fit is close." if self.ok else "The fit misses the posterior: run CoCoS."
        figures = (
            "The effective sample size (ESS) of its importance weights is "
            f"{self.efficiency:.0%} of their number. Its means are typically {self.mean_error:.2f} "
            f"sd off, and its sds {self.sd_ratio:.2f} times the posterior's."
        )
        lines = [verdict, *(f"* {each}" for each in self.findings), figures]
        return "\n".join(textwrap.fill(line, 96) for line in lines)


def checked(key: Array, surface: Surface, atlas: Atlas, count: int, prepared: Prepared) -> Check:
    tried = _spread_over_sites(prepared.table, (count // 4 - 1) // 2)
    probes = np.asarray(quick_jit(_far_along)(atlas, tried))
    found = _weighed(key, surface, atlas, count, probes, prepared)
    guesses, solved, log_weights, log_shares = (each[len(probes) :] for each in found)
    findings, is_solved, count = _other_modes(prepared), np.isfinite(log_weights), len(guesses)
    centre, *far = (found[2] - found[3])[: len(probes)]
    if np.isfinite(centre) and max(far) > centre + _LONG_TAIL:
        name = prepared.table.latent_name(int(np.tile(tried, 2)[np.argmax(far)]))
        findings.append(f"The posterior has a far heavier tail in {name}.")
    if (unsolved := 1 - is_solved.mean()) > _MOST_UNSOLVED:
        findings.append(f"{unsolved:.0%} of its draws cannot be projected onto the constraints.")
    if not is_solved.any():
        return Check(tuple(findings), 0.0, np.nan, np.nan, np.nan)
    # Some proposals are wider than the fit, so it has weights of its own.
    exact, fitted = softmax(log_weights), softmax(log_shares)
    efficiency = min(effective_count(exact) / effective_count(fitted), 1.0)
    if efficiency < _LEAST_EFFICIENCY:
        ess = effective_count(exact)
        findings.append(f"Its importance weights are uneven: {count} have an ESS of {ess:.0f}.")
    floor = 100 * atlas.tolerance.max() * surface.scale
    means, sds = _errors(guesses, np.where(is_solved[:, None], solved, 0), fitted, exact, floor)
    mean_error, sd_ratio = max(np.mean(means[0] ** 2 - means[1] ** 2), 0) ** 0.5, np.median(sds[0])
    margin = stats.norm.isf(_FALSE_ALARM / 4 / len(floor))
    kinds = {"mean": (means, mean_error, _MEAN_ERROR), "sd": (sds, sd_ratio, np.log(_SD_RATIO))}
    for kind, ((errors, noise), typical, limit) in kinds.items():
        worst = int(np.argmax(sure := np.abs(errors) - margin * noise))
        if abs(typical) > limit or sure[worst] > 1.5 * limit:
            size = f"{abs(errors[worst]):.2g} sd off"
            size = size if kind == "mean" else f"{np.exp(errors[worst]):.2g} times the posterior's"
            findings.append(f"Its {kind} of {prepared.table.latent_name(worst)} is {size}.")
    log_evidence = np.logaddexp.reduce(log_weights) - np.log(count) + charts.log_normaliser(atlas)
    figures = efficiency, mean_error, np.exp(sd_ratio), log_evidence
    return Check(tuple(findings), *map(float, figures))


def _errors(
    guesses: np.ndarray,
    solved: np.ndarray,
    fitted: np.ndarray,
    exact: np.ndarray,
    floor: np.ndarray,
) -> tuple[tuple, tuple]:
    """Of each mean and each log sd, with its noise. The two sides share most of that."""
    offsets = guesses - fitted @ guesses, solved - exact @ solved
    variances = fitted @ offsets[0] ** 2 + floor**2, exact @ offsets[1] ** 2 + floor**2
    sd, weights = variances[1] ** 0.5, (fitted[:, None], exact[:, None])
    shifts = (weights[0] * offsets[0] - weights[1] * offsets[1]) / sd
    spreads = [w * ((x**2 + floor**2) / v - 1) for w, x, v in zip(weights, offsets, variances)]  # noqa: B905
    return (
        ((fitted @ guesses - exact @ solved) / sd, np.linalg.norm(shifts, axis=0)),
        (
            np.log(variances[0] / variances[1]) / 2,
            np.linalg.norm(np.subtract(*spreads), axis=0) / 2,
        ),
    )


def _spread_over_sites(table: SiteTable, count: int) -> np.ndarray:
    """Some latents: one of each site, then another, and so on."""
    turns = np.concatenate([np.arange(site.size) for site in table.latents])
    return np.argsort(turns, kind="stable")[:count]


def _far_along(atlas: Atlas, latents: Array) -> Array:
    """The z of the centre, and those that take each of these latents far out on either side."""
    zero = jnp.zeros(atlas.num_drawn, atlas.centre.dtype)
    slopes = jax.jacrev(lambda z: charts.placed(atlas, 0, z).position[latents])(zero)
    far = jnp.nan_to_num(_FAR * slopes / jnp.linalg.norm(slopes, axis=1, keepdims=True))
    return jnp.vstack([zero, far, -far])


def _other_modes(prepared: Prepared) -> list[str]:
    mode_search = prepared.mode_search
    if mode_search.single_mode:
        return []
    if mode_search.is_expensive:
        return ["Searches from other initial values end elsewhere, so there may be other modes."]
    if (share := mode_search.share_elsewhere()) > _MOST_ELSEWHERE:
        return [f"About {share:.0%} of the posterior lies in other modes."]
    return []


def _weighed(
    key: Array, surface: Surface, atlas: Atlas, count: int, probes: np.ndarray, prepared: Prepared
) -> tuple[np.ndarray, ...]:
    """The latents before and after each solve, and the log weights of the posterior and the fit."""
    safe, is_batched = atlas.centre[0] / charts.units(surface), fitter_for(prepared).is_batched
    weigh, found = shared_jit(_Weigher(is_batched)), []
    with set_up_bar("importance sampling", count) as bar:
        for done in range(0, count, _BATCH):
            found.append(
                jax.device_get(weigh(key, np.r_[done, count], probes, atlas, surface, safe))
            )
            bar.update(min(_BATCH, count - done))
    return tuple(each[:count].astype(float) for each in concatenated(found))


@dataclass(frozen=True)
class _Weigher:
    is_batched: bool

    def __call__(
        self, key: Array, counts: Array, probes: Array, atlas: Atlas, surface: Surface, safe: Array
    ) -> tuple[Array, ...]:
        draws = proposals.draw(jax.random.fold_in(key, counts[0]), atlas, _BATCH)
        is_probe = (turns := counts[0] + np.arange(_BATCH)) < len(probes)
        normals = jnp.where(is_probe[:, None], probes[turns % len(probes)], draws.normals)
        draws = draws._replace(normals=normals, width=jnp.where(is_probe, 1, draws.width))
        guesses = jax.vmap(partial(charts.placed, atlas))(draws.chart, draws.z)
        is_wanted = turns < counts[1]  # no solve is spent on a draw of NaN
        draws = draws._replace(width=jnp.where(is_wanted, draws.width, np.nan))
        solved = proposals.propose(atlas, surface, draws, safe, is_batched=self.is_batched)
        is_wide = charts.chance_of_wide(guesses.squares, atlas.dimension)
        size, positions = surface.num_latents, solved.point.position * charts.units(surface)
        latents = guesses.position[:, :size], positions[:, :size]
        return *latents, solved.log_weight, jnp.log1p(-is_wide)
