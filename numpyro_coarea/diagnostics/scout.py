"""A look for branches that no chain visited, which R-hat cannot see.

It asks what more chains would have shown. Fresh starts are cheap, and short chains are run only
from those that lie well outside the draws, in a basin that has mass.
"""

from contextlib import suppress

import numpy as np
from scipy import stats

from numpyro_coarea._util.tracing import each
from numpyro_coarea.diagnostics.kinks import kinked_rows
from numpyro_coarea.diagnostics.replay import Replay, replay
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.restart import restarted
from numpyro_coarea.infer.run import Run
from numpyro_coarea.infer.search.basins import Basin, locate, shortfall
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_WARMUP, _LENGTHS = 150, (150, 1000)
_MAX_SCOUTS = 3
_NEGLIGIBLE = 4.6  # nats, or 1% of the mass
_APART = 0.6  # the share of a scout's time in one 5% tail of the draws


def unvisited_latent(run: Run, draws: Replay, resolution: np.ndarray, ess: float) -> int | None:
    """A latent in which a chain from another start stays apart from the draws, if there is one."""
    state, prepared = run.last, run.prepared
    if not run.is_searched:  # a start is often chosen because the solver hangs elsewhere
        return None
    known = np.concatenate(draws.latents)
    rivals, basins = rival_starts(prepared, draws, state.jumps is not None)
    starts = _remote(rivals, known, resolution, is_strict=False)
    if len(starts) and len(basins) < 2 and not len(kinked_rows(prepared, known[-1])):
        starts = _remote(starts, known, resolution, is_strict=True)
    if len(basins) > 1:
        starts = np.vstack([_uncharted(run, rivals)[:2], starts])[:_MAX_SCOUTS]
    if not len(starts):
        return None
    length = int(np.clip(8 * len(known) * run.settings.thinning / max(ess, 1), *_LENGTHS))
    low, high = np.quantile(known, [0.05, 0.95], axis=0) + np.outer([-1, 1], resolution)
    for scout, is_cut_off in _chains(run, starts, length):
        shares = np.maximum(np.mean(scout < low, axis=0), np.mean(scout > high, axis=0))
        is_moving = np.mean(np.any(np.diff(scout, axis=0) != 0, axis=1)) > 0.05
        if not (is_moving and (shares.max() >= _APART or is_cut_off)):
            continue
        if prepared.table.is_series:  # its start was as deep as any
            return int(shares.argmax())
        # It may have strayed into a basin without mass.
        *_, basin = (
            locate(prepared.surface, prepared.lift(end), basins) for end in (known[-1], scout[-1])
        )
        if basin is None or shortfall(basin, basins) < _NEGLIGIBLE:
            return int(shares.argmax()) if shares.max() >= _APART else _differing(known, scout[-1])
    return None


def rival_starts(
    prepared: Prepared, draws: Replay, has_jumps: bool
) -> tuple[np.ndarray, list[Basin]]:
    """Unconstrained latents in the basins that have mass, and all the basins that were found."""
    surface, (found, basins) = prepared.surface, prepared.survey.rivals(has_jumps)
    positions = found.position[np.isfinite(found.potential)]
    if basins:
        for chain in draws.latents[:4]:
            locate(surface, prepared.lift(chain[-1]), basins)
        heavy = [basin for basin in basins if shortfall(basin, basins) < _NEGLIGIBLE]
        positions = np.reshape([p for each in heavy for p in each.starts], (-1, positions.shape[1]))
    latents = positions[:, : surface.num_latents] * surface.scale
    return latents[:, : draws.table.num_latents], basins


def _uncharted(run: Run, starts: np.ndarray) -> np.ndarray:
    """The starts that lie in no chart. Their branch may share every marginal with the draws."""
    if run.atlas is None or not len(starts):
        return starts[:0]
    prepared = run.prepared
    positions = each(prepared.lift, starts) * charts.units(prepared.surface)
    return starts[~charts.covers(run.atlas, run.state.plan.position(prepared.table, positions))]


def _differing(known: np.ndarray, latents: np.ndarray) -> int:
    """The latent that most sets these apart from the nearest draw."""
    gaps = np.abs(known - latents) / (known.std(axis=0) + np.finfo(float).tiny)
    return int(gaps[gaps.max(axis=1).argmin()].argmax())


def _remote(
    starts: np.ndarray, known: np.ndarray, resolution: np.ndarray, is_strict: bool
) -> np.ndarray:
    """The farthest starts, each in another direction. `is_strict` suits one smooth basin."""
    low, high = np.quantile(known, [0, 1] if is_strict else [0.05, 0.95], axis=0)
    spread = np.minimum(stats.iqr(known, axis=0, scale="normal"), known.std(axis=0)) + resolution
    beyond = np.hstack([(low - starts) / spread, (starts - high) / spread])
    # Among many latents, some are far out by chance.
    limit = max(1, stats.norm.isf(0.02 / known.shape[1]) - 2)
    chosen: dict[int, int] = {}
    for index in np.argsort(-beyond.max(axis=1)):
        if beyond[index].max() > limit and not np.any(beyond[index, list(chosen)] > limit):
            chosen[int(beyond[index].argmax())] = index
    return starts[list(chosen.values())[:_MAX_SCOUTS]]


def _chains(run: Run, starts: np.ndarray, length: int) -> list[tuple]:
    """Each one's unconstrained latents, and whether no chart ever reached it, as they do the run.

    There are none if the solver throws.
    """
    with suppress(SolverThrew), catching_throws():
        scouts = restarted(run, starts, _WARMUP, length)
        latents = replay(run.prepared, scouts.samples).latents
        is_cut_off = np.zeros(len(starts), bool)
        if run.last.jumps is not None:
            ours, theirs = run.last.jumps.tally, scouts.last.jumps.tally
            expected = theirs.blocks * ours.within_reach.sum() / ours.blocks.sum()
            is_cut_off |= (theirs.within_reach == 0) & (expected > 8)
        return list(zip(latents, is_cut_off, strict=True))
    return []
