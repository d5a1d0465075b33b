"""Where searches for a start begin, and which of their results a chain takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.batching import each
from numpyro_coarea._util.tracing import array_module, fetch, is_traced, quick_jit
from numpyro_coarea._util.trees import stack
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.start import Start, choose, search
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws, explaining_throws
from numpyro_coarea.model.traces import unconstrained

_ATTEMPTS = 8  # in a round
_PLAIN_ROUNDS, _COSTLY_ROUNDS = 6, 3
_CANDIDATES = 16  # in an attempt, which uses the first at which the model is finite
_RADII = (1.0, 0.1, 4.0, 0.01, 30.0)  # of later rounds, relative to NumPyro's box
_NEAR = 0.3  # of the prior's spread: projections from there take the fewest Jacobians
_JITTERS = np.array([0, 1e-3, 1e-2, 0.05, 0.15, 0.5, 1, 2])  # around a start that the user chose


class StartSearch:
    """The compiled parts of the search, which serve every chain and every data set of one shape.

    By default, attempts begin in turn from NumPyro's uniform box and from the prior, and descend to
    the typical set. A start that the user chose is only projected, and jittered if that fails.
    With a costly solver, `find` only projects too, and stops at the first attempt that succeeds.
    """

    def __init__(self, model: BoundModel, table: SiteTable, strategy: Callable) -> None:
        strategy = strategy if isinstance(strategy, partial) else strategy()
        self.strategy = strategy
        self.is_default = strategy.func is init_to_uniform and strategy.keywords == {"radius": 2}
        self.throws: list[SolverThrew] = []
        self._draw_prior = quick_jit(partial(_draw, model, table, from_prior))
        self._draw_chosen = quick_jit(partial(_draw, model, table, strategy))
        self._search = quick_jit(search)
        self._search_all = quick_jit(_side_by_side)
        self._traced_search = explaining_throws(self._search, table.site_names())

    def prior_draws(self, key: Array, data: list[Any], turn: int = 0) -> Any:
        """A batch of draws of the unconstrained latents, by attempt and candidate."""
        return fetch(self._draw_prior(key, data, turn))[0]

    def find(
        self, key: Array, surface: Surface, data: list[Any], given: Any, *, max_attempts: int
    ) -> Start:
        """A start on the surface, or else the nearest miss. Under a trace there is one round."""
        is_free = self.is_default and given is None
        results: list[Start] = []
        for turn in range(_COSTLY_ROUNDS if surface.is_costly else max_attempts):
            draw = self._draw_prior if self.is_default else self._draw_chosen
            drawn, box = fetch(draw(key, data, turn))
            box = box * _RADII[turn % len(_RADII)]
            if is_free and surface.is_costly and turn == 0:
                centre = array_module(drawn).nanmedian(drawn, axis=(0, 1))
                box, drawn = _NEAR * box, centre + _NEAR * (drawn - centre)
            if is_free:
                candidates = _in_turn(box, drawn) / surface.scale
            else:
                jitter = _JITTERS.astype(box.dtype)[:, None, None] * box
                candidates = (drawn if given is None else fetch(given)) / surface.scale + jitter
            if surface.is_costly:
                results.append(self._until_found(surface, candidates))
            else:
                results.append(each(partial(self._attempt, surface, is_free), candidates))
            found = jax.tree.map(lambda *parts: array_module(results).concatenate(parts), *results)
            if is_traced(found) or np.isfinite(found.potential).any():
                break
            if np.isfinite(found.distance).sum() >= max_attempts:
                break
        return choose(found, first=not is_free)

    def attempts(self, key: Array, surface: Surface, data: list[Any], turn: int) -> Start:
        """Every default attempt of one round. Late ones look for light basins, further out."""
        drawn, box = fetch(self._draw_prior(key, data, turn))
        if not is_traced(turn) and turn >= _PLAIN_ROUNDS:
            centre = np.nanmedian(drawn, axis=(0, 1))
            box = centre + 2 * (drawn - centre)
        candidates = _in_turn(box, drawn) / surface.scale
        if surface.has_workers:
            return fetch(self._search_all(surface, candidates))
        return each(partial(self._attempt, surface, True), candidates)

    def _until_found(self, surface: Surface, candidates: Any) -> Start:
        found = []
        for attempt in candidates:
            found.append(self._attempt(surface, False, attempt))
            if is_traced(found) or np.isfinite(found[-1].potential):
                break
        return stack(found)

    def _attempt(self, surface: Surface, descend: bool, candidates: Any) -> Start:
        if is_traced(candidates):  # a throw can then be explained, but not stepped around
            return self._traced_search(surface, candidates, descend)
        try:
            with catching_throws():
                return fetch(self._search(surface, candidates, descend))
        except SolverThrew as error:
            self.throws.append(error)
        none = np.array(np.inf, candidates.dtype)
        position = np.pad(candidates[0], (0, surface.num_lifted))
        residual = np.full_like(surface.rounding, np.nan)
        return Start._make([position, residual, none, none, position, np.False_])


def _side_by_side(surface: Surface, candidates: Array) -> Start:
    return jax.vmap(surface.for_vmap(lambda each: search(surface, each, jnp.bool_(True))))(
        candidates
    )


def _in_turn(box: Any, drawn: Any) -> Any:
    return array_module(box).where((np.arange(_ATTEMPTS) % 2 == 0)[:, None, None], box, drawn)


def flat_params(table: SiteTable, params: Any, batch: tuple[int, ...]) -> Any:
    """`init_params` as vectors of latents."""
    expected = {site.name: batch + site.shape for site in table.latents}
    given = dict(params) if isinstance(params, dict) else {}
    # MCMC has turned the numbers of a list into arrays, one by one.
    module = array_module(given)
    given = {name: module.asarray(value, jnp.result_type(float)) for name, value in given.items()}
    if (shapes := {name: value.shape for name, value in given.items()}) != expected:
        raise ConstraintError(
            f"`init_params` has shapes {shapes}, but the latent sites need {expected}. Give every "
            "site's unconstrained value, or give some with init_strategy=init_to_value(values=...)."
        )
    return module.concatenate([given[name].reshape(*batch, -1) for name in expected], axis=-1)


def draw_latents(model: BoundModel, table: SiteTable, strategy: Callable, key: Array) -> Array:
    return table.flatten(unconstrained(model.trace(key, strategy)))


def _draw(
    model: BoundModel,
    table: SiteTable,
    strategy: Callable,
    key: Array,
    data: list[Any],
    turn: Array,
) -> tuple[Array, Array]:
    """Unconstrained latents from a strategy, and from NumPyro's box, by attempt and candidate."""
    draw = partial(draw_latents, model.with_arrays(data), table, strategy)
    key = jax.random.fold_in(key, 2**31 - 1 - turn)  # the chain uses the small numbers
    keys = jax.random.split(key, _ATTEMPTS * _CANDIDATES + 1)
    shape = (_ATTEMPTS, _CANDIDATES, table.num_latents)
    box = jax.random.uniform(keys[0], shape, minval=-2, maxval=2)
    return lax.map(draw, keys[1:]).reshape(shape), box
