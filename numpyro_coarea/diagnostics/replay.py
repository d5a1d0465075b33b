"""The model run again at the kept draws: a check that shares nothing with the sampler's caches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from scipy import stats

from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.chain.state import CoCoSState, CutLatents
from numpyro_coarea.infer.gibbs.blocks import with_values
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import unconstrained

_COSTLY_DRAWS = 48  # at which the rows of a costly model are read


@dataclass(frozen=True)
class SiteSummary:
    """One site, over all the draws.

    Attributes:
        max_residual: for an inequality, the most by which a bound is broken.
        misfit: the root mean square of a noisy site's residuals, in units of its noise.
        margin: for an inequality, the least distance from a bound. Negative is outside.
    """

    num_rows: int
    max_residual: float
    misfit: float | None = None
    margin: float | None = None

    def __str__(self) -> str:
        rows = f"{self.num_rows} row{'s' * (self.num_rows != 1)}"
        if self.margin is not None:
            return f"inequality, {rows}, least margin {self.margin:.2g}."
        text = f"{rows}, largest residual {self.max_residual:.2g}"
        if self.misfit is None:
            return f"hard, {text}."
        return f"lifted, {text}, typically {self.misfit:.3g} times the noise."


@dataclass(frozen=True)
class Replay:
    table: SiteTable  # with the redundant rows
    latents: np.ndarray  # unconstrained: (chain, draw, latent)
    largest_residuals: np.ndarray  # of the hard rows
    worst_draws: np.ndarray  # where each of those is, counting through the chains
    sites: dict[str, SiteSummary]
    broken: list[str]  # the inequalities that fail by more than a projection's error


def replay(prepared: Prepared, samples: Mapping[str, Array], others: tuple = ()) -> Replay:
    """`samples` are grouped by chain. `others` are the sites of other blocks of `Gibbs`."""
    table = prepared.table.own.with_all_rows()
    names = [*(site.name for site in table.latents), *others]
    if missing := [name for name in names if name not in samples]:
        raise ConstraintError(f"`diagnose` needs the draws of {missing}. Run again, keeping them.")

    def evaluate(draw: dict[str, Array]) -> tuple[Array, dict[str, Any]]:
        given = {name: draw[name] for name in others}
        trace = (with_values(prepared.model, given) if others else prepared.model).trace_with(draw)
        rows = {s.name: read_rows(trace[s.name]) for s in table.hard + table.lifted}
        return table.flatten(unconstrained(trace)), rows

    shape = samples[names[0]].shape[:2]
    flat = {name: np.concatenate(np.asarray(samples[name])) for name in names}
    count, replayed = shape[0] * shape[1], None
    if prepared.surface.is_costly:  # compiled apart, the latents need no solve
        replayed = np.unique(np.linspace(0, count - 1, _COSTLY_DRAWS).astype(int))
        over = jax.vmap if prepared.surface.has_workers else partial(partial, lax.map)
        latents = call_staged(partial(lax.map, lambda draw: evaluate(draw)[0]), flat)
        some = {name: values[replayed] for name, values in flat.items()}
        rows = call_staged(over(lambda draw: evaluate(draw)[1]), some)
    else:
        latents, rows = call_staged(partial(lax.map, evaluate), flat)
    # A draw at the edge of its support has no finite preimage, but it still has a rank.
    latents = np.clip(latents.astype(float), -1e100, 1e100).reshape(*shape, -1)
    draws = _with_rows(table, latents, rows)
    return draws if replayed is None else replace(draws, worst_draws=replayed[draws.worst_draws])


def by_pieces(prepared: PreparedSeries, draws: Replay, state: CoCoSState) -> Replay:
    """The same draws, with the rows at each chain's last one as its loops' pieces give them."""
    if not isinstance(z := state.z, CutLatents):
        return draws

    def read(z: CutLatents) -> dict[str, Any]:
        return prepared.search.series.rows(jax.numpy.append(draws.table.flatten(z), z.states))

    z = z if np.ndim(state.i) else jax.tree.map(lambda leaf: leaf[None], z)
    rows = call_staged(partial(lax.map, read), z)
    return _with_rows(draws.table, draws.latents, rows)


def _with_rows(table: SiteTable, latents: np.ndarray, rows: dict[str, Any]) -> Replay:
    sites, largest, worst = {}, [np.zeros(0)], [np.zeros(0, int)]
    for site in table.hard:
        assert site.used is not None
        residuals = np.abs(rows[site.name].residual)
        residuals = residuals.reshape(len(residuals), -1)[:, site.used.values]
        largest.append(residuals.max(axis=0))
        worst.append(residuals.argmax(axis=0))
        sites[site.name] = SiteSummary(site.size, float(largest[-1].max(initial=0)))
    broken = []
    for site in table.lifted:
        if not site.is_inequality:
            sites[site.name] = _lifted_summary(rows[site.name])
            continue
        sites[site.name], is_broken = _bounds_summary(rows[site.name])
        broken += [site.name] * is_broken
    return Replay(table, latents, np.concatenate(largest), np.concatenate(worst), sites, broken)


def _bounds_summary(rows: Any) -> tuple[SiteSummary, bool]:
    margins = np.minimum(-rows.residual, rows.noise + rows.residual)
    is_used = np.broadcast_to(rows.mask[0], margins.shape[1:])
    least = np.where(is_used, margins.min(axis=0), np.inf)
    allowance = np.finfo(margins.dtype).eps ** 0.3 * np.abs(margins).max(axis=0)
    margin = float(least.min(initial=np.inf))
    summary = SiteSummary(int(is_used.sum()), float(np.maximum(0, -margin)), margin=margin)
    return summary, not np.all(least >= -allowance)


def _lifted_summary(rows: Any) -> SiteSummary:
    # Every few draws will do for a median.
    every = max(len(rows.residual) // 200, 1)
    scores = np.abs(rows.residual / rows.noise)[::every].T
    if rows.df is not None:
        df = rows.df[::every]
        df = df.reshape(len(df), *[1] * (scores.ndim - df.ndim), *df.shape[1:]).T
        scores = stats.norm.isf(np.maximum(stats.t.sf(scores, df), 1e-300))
    num_rows = int(np.broadcast_to(rows.mask[0], rows.residual.shape[1:]).sum())
    squares = (scores**2).reshape(-1, scores.shape[-1]).sum(axis=0)
    misfit = np.sqrt(np.median(squares) / max(num_rows, 1))
    return SiteSummary(num_rows, float(np.abs(rows.residual).max()), float(misfit))
