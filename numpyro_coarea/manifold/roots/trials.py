"""Starts that reach each group's roots, and a law for its fresh coordinates, from trial solves."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy.special import logsumexp

from numpyro_coarea._util.compiling import shared_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.manifold.roots.groups import Groups, Roots, roots, with_own_terms

NUM_BASES = 4
LOGISTIC = 0.62  # its width for a standard normal, a little on the wide side
MAX_KNOWN = 128  # starts
SMALL_SHARE = 1e-5  # of a group's mass, in a root that a search need not go on for
_TRIALS, _FIRST_STARTS, _NUM_SPARE = 24, 40, 64
_MIN_ROUNDS, _MAX_ROUNDS = 3, 40
_TAIL = 0.002


class Trials(NamedTuple):
    groups: Groups
    num_roots: np.ndarray  # of each group, the most that one set of coordinates had
    is_finished: bool  # False if there are more roots with mass than a sweep has starts for


def tried(groups: Groups, points: np.ndarray, pool: np.ndarray) -> Trials:
    """Rounds of solves from the best starts so far and from the `pool`, until they add no root.

    The first of the `points` give the other latents. All show where the free ones have been met.
    """
    rng, first, k = np.random.default_rng(0), groups, groups.solved.shape[1]
    pool, met = (np.pad(each, ((0, 0), (0, 1))) for each in (pool, points))
    pool, met = pool[:, groups.solved], met[:, groups.free]
    bases = np.resize(np.resize(points, (NUM_BASES, points.shape[1])), (_TRIALS, points.shape[1]))
    known = reached = pool[:0] if groups.starts is None else groups.starts[: groups.num_known]
    groups = replace(groups, starts=None, num_known=0)
    num_roots, signs = np.zeros(len(groups), int), np.zeros((2, len(groups)), bool)
    size, used, last_new = _FIRST_STARTS, 0, 0
    with set_up_bar("looking for roots") as bar:
        for turn in range(1, _MAX_ROUNDS + 1):
            while size < 2 * len(known):
                size *= 2
            # Of starts that do as well the first is kept, and one at a root is the quickest.
            old = np.concatenate([reached[: (size - len(known)) // 3], known])
            starts = np.concatenate([old, np.roll(pool, -used, axis=0)])[:size]
            uniforms = _stratified(rng, groups.centre)
            at, found = jax.device_get(shared_jit(_trials)(groups, bases, uniforms, starts))
            with np.errstate(invalid="ignore"):
                shares = found.log_weights - logsumexp(found.log_weights, axis=1, keepdims=True)
            used += size - len(old)
            last_new = used if np.any(shares[:, len(old) :] > np.log(SMALL_SHARE)) else last_new
            known, reached, left = _best_starts(found, starts)
            counts = np.sum(found.first == np.arange(size)[:, None], axis=1).max(axis=0)
            num_roots = np.maximum(num_roots, counts)
            signs |= [np.any(found.sign == sign, axis=(0, 1)) for sign in (-1, 1)]
            groups = _refitted(groups, at, found.log_weights)
            # The law must still span the basins that were met, whatever they weigh here.
            gaps = np.sqrt(np.mean((met - groups.centre[:, k:]) ** 2, axis=0))
            least = np.minimum(
                first.width, LOGISTIC * np.pad(gaps, ((0, 0), (k, 0)), constant_values=1)
            )
            groups = replace(groups, width=np.maximum(groups.width, least))
            bar.update()
            # Many roots take many starts to find, and the light ones more.
            if turn >= _MIN_ROUNDS and used - last_new >= min(16 * num_roots.max(), len(pool) / 2):
                break
    groups = replace(
        groups, starts=np.concatenate([known, pool[:_NUM_SPARE]]), num_known=len(known)
    )
    # x·y = 1 has one x for each y, but two branches.
    return Trials(groups, np.maximum(num_roots, signs.sum(axis=0)), left < SMALL_SHARE)


def _stratified(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Each coordinate goes far into both tails, where a pair of roots may be born at a fold."""
    uniforms = (np.arange(_TRIALS) + 0.5).reshape(-1, 1, 1) / _TRIALS + np.zeros(like.shape)
    uniforms[0], uniforms[-1] = _TAIL, 1 - _TAIL
    return rng.permuted(uniforms, axis=0).astype(like.dtype)


def _best_starts(found: Roots, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Greedily, few that reach every root of every trial, heaviest first.

    Also some such roots, and the weight of the heaviest that they leave, beside its group's best.
    """
    logs = np.pad(
        found.log_weights.astype(float), ((0, 0), (0, 1), (0, 0)), constant_values=-np.inf
    )
    top = np.nan_to_num(logs.max(axis=(0, 1)), neginf=0)
    # Ties to other groups may make any root the heavy one, so none is worth nothing.
    worth = np.exp(np.maximum(logs - top, -30 - np.log1p(np.minimum(top - logs, 1e30))))
    worth[:, -1] = 0
    trial, group = np.arange(len(logs))[:, None], np.arange(logs.shape[2])
    chosen, reached = list[np.ndarray](), list[np.ndarray]()
    for _ in range(MAX_KNOWN):
        gains = np.take_along_axis(worth, found.first, axis=1)
        best = gains.sum(axis=0).argmax(axis=0)
        if chosen and not gains.any():
            break
        chosen.append(starts[best, group])
        turns = np.argsort(gains[:, best, group] == 0, axis=0, stable=True)[:2]
        reached.append(found.own[turns, best, group, : starts.shape[2]])
        worth[trial, found.first[:, best, group], group] = 0
    return np.array(chosen), np.concatenate(np.swapaxes(reached, 0, 1)), worth.max()


def _refitted(groups: Groups, at: np.ndarray, log_weights: np.ndarray) -> Groups:
    """The law of the fresh coordinates, by weighted moments."""
    logs = np.nan_to_num(logsumexp(log_weights.astype(float), axis=1), neginf=-1e300)
    for base in range(NUM_BASES):  # the shared latents differ, and with them the totals
        logs[base::NUM_BASES] -= logs[base::NUM_BASES].max(axis=0)
    weights = np.exp(logs)[..., None] * np.isfinite(log_weights).any(axis=1)[..., None]
    total = weights.sum(axis=0) + _TRIALS / 2
    centre = (np.sum(weights * at, axis=0) + _TRIALS / 2 * groups.centre) / total
    before = _TRIALS / 2 * (groups.width / LOGISTIC) ** 2
    variance = (np.sum(weights * (at - centre) ** 2, axis=0) + before) / total
    width = LOGISTIC * np.sqrt(variance)
    return replace(groups, centre=centre.astype(at.dtype), width=width.astype(at.dtype))


def _trials(groups: Groups, bases: Array, uniforms: Array, starts: Array) -> tuple[Array, Roots]:
    def trial(inputs: tuple[Array, Array]) -> tuple[Array, Roots]:
        values, coordinates = inputs[0], groups.drawn(inputs[1])
        found = roots(groups, values, coordinates[None], starts)
        found = found._replace(log_weights=with_own_terms(groups, values, found))
        return coordinates, jax.tree.map(lambda leaf: leaf[0], found)

    return lax.map(trial, (bases, uniforms))
