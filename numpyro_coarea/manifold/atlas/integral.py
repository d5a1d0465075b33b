"""The integral of the target over the surface, from the weights of an atlas's proposals.

Their mean is the integral over what the charts reach. Chains that also make local moves measure
the rest. Meng and Wong's bridge joins the two, with an infinite weight for a state out of reach.
Each of its terms is bounded, so one heavy weight cannot spoil the estimate or its error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import expit, logsumexp

from numpyro_coarea._util.compiling import shared_jit
from numpyro_coarea._util.trees import stack
from numpyro_coarea._util.weights import effective_count, pareto_smoothed
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.fitting import first_order
from numpyro_coarea.manifold.atlas.jumps import jump
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.manifold.transitions import Hamiltonian, Tuning

NUM_CHAINS, _BATCH_SIZE = 32, 16
MIN_PROPOSALS = 4 * NUM_CHAINS * _BATCH_SIZE
_LOCAL_MOVE = Hamiltonian(num_steps=3, split=True, shortest=0.3)
_FIRST_STEP, _LONGEST_STEP, _TARGET_QUALITY = 0.4, 0.9, 0.7
_EDGE = 0.03  # of the widened proposals, the outermost


class Integral(NamedTuple):
    log_value: float
    standard_error: float  # of the logarithm, from the spread of independent chains
    effective_size: float  # of the weights
    pareto_k: float
    out_of_reach: float  # the share of the posterior that no chart proposes
    at_edge: float  # the share of the weight that lies as far out as the charts go


class _Sweep(NamedTuple):
    """For each chain, a local move and a batch of jumps."""

    position: Array
    quality: Array
    state_log_weight: Array
    log_weights: Array
    is_at_edge: Array


def integrate(
    key: Array,
    atlas: Atlas,
    surface: Surface,
    starts: np.ndarray,
    num_proposals: int,
    advance: Callable[[int], object],
    *,
    is_batched: bool,
) -> Integral:
    """`starts` are `NUM_CHAINS` positions that follow the posterior, at least roughly."""
    surface = first_order(surface)
    num_sweeps = -(-num_proposals // (NUM_CHAINS * _BATCH_SIZE))
    sweeps, step, num_tuning = [], _FIRST_STEP, num_sweeps // 4
    sweep = shared_jit(_Sweeper(is_batched))
    for turn in range(num_sweeps):
        shared = atlas, surface, np.asarray(step, starts.dtype)
        sweeps.append(jax.device_get(sweep(key, turn, shared, starts)))
        starts, quality = sweeps[-1].position, np.nan_to_num(sweeps[-1].quality).mean()
        if turn < num_tuning:
            step = min(step * np.exp(3 * (quality - _TARGET_QUALITY)), _LONGEST_STEP)
        advance(NUM_CHAINS * _BATCH_SIZE)
    found = stack(sweeps)
    offered, is_at_edge = (
        np.swapaxes(each, 0, 1).reshape(NUM_CHAINS, -1)
        for each in (found.log_weights.astype(float), found.is_at_edge)
    )
    visited = found.state_log_weight[num_tuning:].T.astype(float)
    if not (np.isfinite(offered).any() and np.isfinite(visited).any()):
        return Integral(np.nan, np.inf, 0.0, np.inf, 1.0, 0.0)
    log_value, error = bridge(offered, visited)
    weights = np.exp(offered - offered.max())
    return Integral(
        log_value=log_value + charts.log_normaliser(atlas),
        standard_error=error,
        effective_size=effective_count(weights),
        pareto_k=pareto_smoothed(offered[np.isfinite(offered)])[1],
        out_of_reach=float(np.mean(np.isinf(visited))),
        at_edge=float(weights[is_at_edge].sum() / weights.sum()),
    )


def are_reached(
    key: Array, atlas: Atlas, surface: Surface, positions: np.ndarray, *, is_batched: bool
) -> np.ndarray:
    """Whether some chart's solve ends at each. It shares the compiled code of `integrate`."""
    surface = first_order(surface)
    shared, count = (atlas, surface, np.asarray(_FIRST_STEP, positions.dtype)), len(positions)
    batches = np.resize(positions, (-(-count // NUM_CHAINS), NUM_CHAINS, positions.shape[1]))
    found = [shared_jit(_Sweeper(is_batched))(key, 0, shared, batch) for batch in batches]
    return np.isfinite(np.concatenate([each.state_log_weight for each in found])[:count])


def bridge(offered: np.ndarray, visited: np.ndarray) -> tuple[float, float]:
    """The log integral and its error, from log weights by chain: of proposals, and of states."""
    log_value = logsumexp(offered) - np.log(offered.size)
    for _ in range(50):
        log_cap = log_value + np.log(offered.size / visited.size)
        above, below = expit(offered - log_cap).mean(axis=1), expit(log_cap - visited).mean(axis=1)
        log_value = log_cap + np.log(above.mean() / below.mean())
    shares = above / above.mean() - below / below.mean()
    return float(log_value), float(shares.std(ddof=1) / len(shares) ** 0.5)


@dataclass(frozen=True)
class _Sweeper:
    is_batched: bool

    def __call__(
        self, key: Array, turn: Array, shared: tuple[Atlas, Surface, Array], positions: Array
    ) -> _Sweep:
        atlas, surface, step_size = shared

        def advance(chain: tuple[Array, Array]) -> _Sweep:
            local_key, key = jax.random.split(chain[0])
            point, info = _LOCAL_MOVE(
                local_key, surface, surface.point(chain[1]), Tuning(step_size)
            )
            batch = jump(key, atlas, surface, point, _BATCH_SIZE, is_batched=self.is_batched)
            return _Sweep(
                position=batch.points.position[batch.path[-1]],
                quality=info.step_quality,
                state_log_weight=jnp.where(batch.is_within_reach, batch.log_weights[0], jnp.inf),
                log_weights=batch.log_weights[1:],
                is_at_edge=batch.squares[1:] > charts.farthest(surface.dimension, _EDGE) ** 2,
            )

        chains = jax.random.split(jax.random.fold_in(key, turn), len(positions)), positions
        if self.is_batched and surface.num_rows <= charts.FEW_ROWS:
            return jax.vmap(surface.for_vmap(advance))(chains)
        return lax.map(advance, chains)
