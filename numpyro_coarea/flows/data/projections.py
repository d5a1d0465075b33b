"""Training draws from the prior, projected onto the surface and weighted to the posterior.

A prior draw x has a foot point p, with x = p + ν and ν normal to the surface. The pair has density
π(x)·|det(I − S_ν)|, with S the shape operator. So for any density k on the offsets that project to
p, the weight p*(p)·k(ν | p) / (π(x)·|det(I − S_ν)|) leaves p with the co-area law p*.

Which offsets project to p is not known. So k is a density on all of them, cut down to those, and
the number of draws from it until one projects to p estimates its normaliser without bias.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from numpyro_coarea._util.batching import fast_key, in_batches, map_rows
from numpyro_coarea._util.weights import effective_count
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.data.simulation import independent_ledger
from numpyro_coarea.flows.fit.training_set import MIN_DRAWS, TrainingSet
from numpyro_coarea.flows.records import Source
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.manifold.jacobian.derivatives import jacobian

_BATCH = 512
_NEWTON_STEPS = 30
_MAX_STEP = 2.0  # in prior standard deviations
_MIN_STIFFNESS = 0.1  # of I − S_ν: near a focal point the weights would have no variance
_MAX_TRIALS = 64
_MAX_UNRESOLVED = 0.01  # the share of the weight whose trials may run out
_MIN_EFFICIENCY = 0.005
# k is an even mixture of two normals: one about p, and one about where the prior is densest.
_NEAR_SD, _FAR_SD = 0.5, 0.8


class Foot(NamedTuple):
    point: Array
    normals: Array  # orthonormal columns
    half_log_det: Array  # of the Gram matrix
    log_spread: Array  # log det(I − S_ν)
    is_found: Array


class Projector:
    """The hard rows of a model, in coordinates where its prior is standardised."""

    def __init__(self, bridge: Bridge, prior_draws: np.ndarray) -> None:
        surface = prepare(Request(bridge.bound)).surface
        low, self.centre, high = np.nanquantile(prior_draws, [0.16, 0.5, 0.84], axis=0)
        self.scale = (high - low) / 2
        self._bridge, self._data = bridge, bridge.own_data()
        self._surface, self._num_rows = surface, surface.num_hard
        self._tolerance = float(np.finfo(jnp.result_type(float)).eps) ** 0.5

    def latents(self, point: Array) -> Array:
        return jnp.asarray(self.centre + self.scale * point, float)

    def project(self, x: Array) -> Foot:
        """Newton's method on the conditions for a nearest point, from x itself."""

        def step(state: tuple) -> tuple:
            count, point, multipliers, _ = state
            slopes, stiffness = self._derivatives(point, multipliers)
            zeros = jnp.zeros((self._num_rows, self._num_rows))
            matrix = jnp.block([[stiffness, slopes.T], [slopes, zeros]])
            misfit = jnp.concatenate([point - x + multipliers @ slopes, self._rows(point)])
            move, pull = jnp.split(jnp.linalg.solve(matrix, -misfit), [len(x)])
            length = jnp.linalg.norm(move)
            damping = jnp.minimum(1, _MAX_STEP / length)
            return count + 1, point + damping * move, multipliers + damping * pull, length

        def goes_on(state: tuple) -> Array:
            return (state[0] < _NEWTON_STEPS) & (state[3] > self._tolerance)

        start = 0, x, jnp.zeros(self._num_rows), jnp.asarray(np.inf, x.dtype)
        _, point, multipliers, length = lax.while_loop(goes_on, step, start)
        slopes, stiffness = self._derivatives(point, multipliers)
        frame, triangle = jnp.linalg.qr(slopes.T, mode="complete")
        normals, tangents = jnp.split(frame, [self._num_rows], axis=1)
        spreads = jnp.linalg.eigvalsh(tangents.T @ stiffness @ tangents)
        holds = self._surface.keeps_dropped_rows(self.latents(point), self._tolerance)
        return Foot(
            point=point,
            normals=normals,
            half_log_det=jnp.sum(jnp.log(jnp.abs(jnp.diag(triangle)))),
            log_spread=jnp.sum(jnp.log(spreads)),
            is_found=(length <= self._tolerance) & (spreads[0] > _MIN_STIFFNESS) & holds,
        )

    def weigh(self, x: Array) -> tuple[Foot, Array]:
        """The foot point, and its log weight but for the normaliser of k."""
        foot = self.project(x)
        there, here = (self._bridge.densities(self.latents(p), self._data) for p in (foot.point, x))
        log_target = there.log_prior + there.log_likelihood - foot.half_log_det
        log_k = jnp.logaddexp(
            norm.logpdf((x - foot.point) @ foot.normals, scale=_NEAR_SD).sum(),
            norm.logpdf(x @ foot.normals, scale=_FAR_SD).sum(),
        )
        log_weight = log_target + log_k - here.log_prior - foot.log_spread
        return foot, jnp.where(foot.is_found & jnp.isfinite(log_weight), log_weight, -jnp.inf)

    def returns(self, key: Array, foot: Foot) -> Array:
        """Whether an offset drawn from k projects to the same foot point."""
        choice_key, offset_key = jax.random.split(key)
        noise = jax.random.normal(offset_key, (self._num_rows,))
        near, far = _NEAR_SD * noise, _FAR_SD * noise - foot.point @ foot.normals
        offset = foot.normals @ jnp.where(jax.random.bernoulli(choice_key), near, far)
        other = self.project(foot.point + offset)
        return other.is_found & (jnp.linalg.norm(other.point - foot.point) < 10 * self._tolerance)

    def _rows(self, point: Array) -> Array:
        return self._surface.rows_fn(self.latents(point))[0][: self._num_rows]

    def _derivatives(self, point: Array, multipliers: Array) -> tuple[Array, Array]:
        """J, and the Hessian of the Lagrangian, which is I − S_ν along the surface."""
        curvature = jax.hessian(lambda p: multipliers @ self._rows(p))(point)
        _, rows, _ = jacobian(lambda p: (self._rows(p), None), point, self._surface.modes.jacobian)
        return rows, jnp.eye(len(point)) + curvature


def projected_set(key: Array, bridge: Bridge, count: int, progress_bar: bool) -> TrainingSet:
    if not bridge.hard_sites:
        raise ConstraintError(
            "The model has no hard constraint with data, so there is no surface to project onto. "
            "Pass the data in `model_args`, or use CoCoFlow.from_simulations."
        )
    prior_key, trial_key = jax.random.split(key)
    draws = _prior_draws(prior_key, bridge, count)
    projector = Projector(bridge, draws)
    standard = (draws - projector.centre) / projector.scale
    label = "projecting" if progress_bar else None
    feet, log_weights = map_rows(projector.weigh, standard, _BATCH, label)
    is_kept = np.isfinite(log_weights)
    feet, log_weights = jax.tree.map(lambda rows: rows[is_kept], (feet, log_weights))

    latents = np.asarray(projector.latents(feet.point), float)
    data = np.tile(bridge.own_data(), (len(latents), 1))
    source = Source("projections", count, count - len(latents), None)
    pairs = TrainingSet(latents, data, np.arange(len(latents)), source, independent_ledger())
    if len(latents) < MIN_DRAWS:
        failure = f"Only {len(latents)} of {count} draws reach the surface. Use from_mcmc."
        return replace(pairs, failure=failure)

    trials = _trials_until_return(trial_key, projector, feet, progress_bar)
    weights = np.exp(log_weights - log_weights.max()) * trials
    unresolved = weights[trials == _MAX_TRIALS].sum() / weights.sum()
    if effective_count(weights) < _MIN_EFFICIENCY * count or unresolved > _MAX_UNRESOLVED:
        raise ConstraintError(
            f"Site {bridge.hard_sites}: the importance weights have collapsed. {count} projections "
            f"have an effective sample size of {effective_count(weights):.1f}, and "
            f"{unresolved:.1%} of the weight lies where the surface bends too sharply to weigh. "
            "Use from_simulations or from_mcmc."
        )
    note = f"the weights are exact, but for {unresolved:.2%} of their sum, which is too low"
    return replace(pairs, ledger=pairs.ledger.unquantified("kernel", note)).resampled(weights)


def _prior_draws(key: Array, bridge: Bridge, count: int) -> np.ndarray:
    """Each latent from its own site, with the observed sites fixed at their data."""
    bridge.require_proper_prior()

    def draw(index: Array) -> Array:
        return bridge.read_latents(bridge.bound.trace(jax.random.fold_in(fast_key(key), index)))[0]

    return map_rows(draw, np.arange(count), _BATCH)


def _trials_until_return(
    key: Array, projector: Projector, feet: Foot, progress_bar: bool
) -> np.ndarray:
    @jax.jit
    def attempt(turn: int, batch: tuple[Array, Foot]) -> Array:
        turn_key = jax.random.fold_in(fast_key(key), turn)
        keys = jax.vmap(partial(jax.random.fold_in, turn_key))(batch[0])
        return jax.vmap(projector.returns)(keys, batch[1])

    trials, waiting = np.ones(len(feet.point), int), np.arange(len(feet.point))
    for turn in range(1, _MAX_TRIALS):
        batch = waiting, jax.tree.map(lambda rows, i=waiting: rows[i], feet)
        label = f"weighing, round {turn}" if progress_bar else None
        waiting = waiting[~in_batches(partial(attempt, turn), batch, _BATCH, label)]
        trials[waiting] += 1
        if not len(waiting):
            break
    return trials
