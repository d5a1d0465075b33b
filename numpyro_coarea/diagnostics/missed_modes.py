"""A search for modes that no chain visited, which R-hat cannot see.

It asks what more chains would have shown. Fresh starts are cheap, and short chains are run only
from those that lie well outside the draws, or in basins with mass that no draw comes near.
"""

from typing import NamedTuple

import numpy as np
from scipy import spatial, stats

from numpyro_coarea.diagnostics.kinks import kinked_rows
from numpyro_coarea.diagnostics.replay import Replay, replay
from numpyro_coarea.infer.restart import restarted
from numpyro_coarea.infer.run import Run
from numpyro_coarea.infer.search.basins import Basin, locate, unfound_share, weighed
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

UNFINISHED = 0.05  # the share of the mass that a search may still have to find
_WARMUP, _LENGTHS = 150, (150, 1000)
_MAX_CHAINS = 3
_NEGLIGIBLE = 4.6  # nats, or 1% of the mass
_APART = 0.6  # the share of a short chain's time in one 5% tail of the draws
_MAX_COMPARED = 2000  # draws


class MissedModes(NamedTuple):
    latent: int | None = None  # in which a chain from another start stayed apart from the draws
    unfound: float = 0.0  # the share of the mass that no search has found, and no move covers


class _FreshStarts(NamedTuple):
    starts: np.ndarray  # unconstrained latents, one row for each short chain
    basins: list[Basin]
    strays: list[Basin]  # the heaviest that may have mass, and that no draw comes near
    nearness: "_Nearness | None"
    unfound: float


def find_missed_modes(run: Run, draws: Replay, resolution: np.ndarray, ess: float) -> MissedModes:
    prepared, known = run.prepared, np.concatenate(draws.latents)
    # A product's basins are single choices of its roots, whose masses differ as the draws' do.
    is_product = run.ambiguity is not None and run.ambiguity.is_product
    negligible = _NEGLIGIBLE + is_product * 2 * float(np.std(run.fields["potential_energy"]))
    starts, basins, strays, nearness, unfound = _fresh_starts(run, draws, resolution, negligible)
    length = int(np.clip(8 * len(known) * run.settings.thinning / max(ess, 1), *_LENGTHS))
    chains = [each for each in _chains(run, starts, length) if _is_moving(each)]
    if unfound > UNFINISHED and not chains:  # so nothing shows that a move covers it
        return MissedModes(_differing(known, starts[0]), unfound)
    low, high = np.quantile(known, [0.05, 0.95], axis=0) + np.outer([-1, 1], resolution)
    for chain in chains:
        shares = np.maximum(np.mean(chain < low, axis=0), np.mean(chain > high, axis=0))
        if not (shares.max() >= _APART or (nearness and nearness.shuns(chain))):
            continue
        latent = int(shares.argmax()) if shares.max() >= _APART else _differing(known, chain[-1])
        if prepared.table.is_series or unfound > UNFINISHED:  # its start may be as heavy as any
            return MissedModes(latent, unfound)
        # It may have wandered into a basin without mass.
        *_, basin = (
            locate(prepared.surface, prepared.lift(end), basins) for end in (known[-1], chain[-1])
        )
        if (
            not basin
            or basin in strays
            or weighed(basins).shortfalls[basins.index(basin)] < negligible
        ):
            return MissedModes(latent, unfound)
    return MissedModes()


def _fresh_starts(
    run: Run, draws: Replay, resolution: np.ndarray, negligible: float
) -> _FreshStarts:
    prepared, known = run.prepared, np.concatenate(draws.latents)
    positions, basins = prepared.mode_search.restarts(
        run.words,
        has_jumps=run.is_searched and run.last.jumps is not None,
        among_roots=run.state.plan.among_roots,
    )

    def latents(positions: np.ndarray | list) -> np.ndarray:
        rows = np.reshape(positions, (-1, len(prepared.start)))
        return rows[:, : known.shape[1]] * prepared.surface.scale[: known.shape[1]]

    for chain in draws.latents[:4] if basins else ():
        locate(prepared.surface, prepared.lift(chain[-1]), basins)
    weights, nearness, unfound, strays = weighed(basins), None, 0.0, []
    if basins:
        pairs = zip(basins, weights.shortfalls, strict=True)
        positions = np.vstack([basin.starts for basin, gap in pairs if gap < negligible])
    if len(basins) > 1:
        bottoms = latents([basin.bottom.position for basin in basins])
        nearness = _Nearness(known, bottoms.std(axis=0), resolution)
        is_covered = np.array([nearness.reaches(latents(_points(basin))) for basin in basins])
        unfound = unfound_share(basins, is_covered)
        is_light = (weights.shortfalls >= negligible) & (weights.shares @ ~is_covered < 0.01)
        is_stray = ~is_covered & (~is_light | (unfound > UNFINISHED))
        strays = [basins[index] for index in np.argsort(-weights.shares) if is_stray[index]]
    remote = _remote(latents(positions), known, resolution, is_strict=False)
    if len(remote) and len(basins) < 2 and not len(kinked_rows(prepared, known[-1])):
        remote = _remote(remote, known, resolution, is_strict=True)
    apart = latents([basin.starts[0] for basin in strays])
    starts = np.vstack([apart[:2], remote, apart[2:]])[:_MAX_CHAINS]
    return _FreshStarts(starts, basins, strays[:2], nearness, unfound)


def _is_moving(chain: np.ndarray) -> bool:
    return bool(np.mean(np.any(np.diff(chain, axis=0) != 0, axis=1)) > 0.05)


class _Nearness:
    """How near points come to the draws, in the latents that tell the basins apart."""

    def __init__(self, known: np.ndarray, unrest: np.ndarray, resolution: np.ndarray) -> None:
        spread = known.std(axis=0) + resolution
        self._units = np.minimum(unrest / spread, 1) / spread
        self._kept = self._units * spread > 0.1
        points = self._scaled(known[:: -(-len(known) // _MAX_COMPARED)])
        # Stretches far apart in time show how near a healthy chain comes to another's draws.
        is_held_out = np.arange(len(points)) >= 0.75 * len(points)
        usual = spatial.distance.cdist(points[is_held_out], points[~is_held_out]).min(axis=1)
        self._points, self._limits = points, np.quantile(usual, [0.9, 0.99])

    def reaches(self, latents: np.ndarray) -> bool:
        return bool(self._gaps(latents).min() <= self._limits[0])

    def shuns(self, chain: np.ndarray) -> bool:
        return bool(np.median(self._gaps(chain)) > 1.5 * self._limits[1])

    def _gaps(self, latents: np.ndarray) -> np.ndarray:
        return spatial.distance.cdist(self._scaled(latents), self._points).min(axis=1)

    def _scaled(self, latents: np.ndarray) -> np.ndarray:
        return (latents * self._units)[:, self._kept]


def _points(basin: Basin) -> list[np.ndarray]:
    return [basin.bottom.position, *basin.starts]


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
    return starts[list(chosen.values())[:_MAX_CHAINS]]


def _chains(run: Run, starts: np.ndarray, length: int) -> list[np.ndarray]:
    """Each one's unconstrained latents. There are none if the solver raises."""
    with ignoring_solver_errors():
        if len(starts):
            chains = restarted(run, starts, _WARMUP, length)
            return list(replay(run.prepared, chains.samples).latents)
    return []
