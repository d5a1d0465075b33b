"""Where searches for a start begin, and which of their results a chain takes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.journal import recalled
from numpyro_coarea._util.staging import Staged
from numpyro_coarea._util.tracing import array_module, each, fetch
from numpyro_coarea._util.trees import concatenated
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.search.detours import stalled, with_detours
from numpyro_coarea.infer.search.scales import FAR_OFF
from numpyro_coarea.manifold.start import Start, choose, search
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.solver_errors import (
    SolverRaised,
    catching_solver_errors,
    explaining_solver_errors,
)
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import unconstrained

# A search takes a key as its two words, which NumPy can slice. The checks have one of their own,
# so that what is refused does not depend on the seed.
FIXED_KEY = np.zeros(2, np.uint32)
Attempt = Callable[[Surface, bool, Any], Start]

_ATTEMPTS = 8  # in a round
PLAIN_ROUNDS, _COSTLY_ROUNDS = 6, 3
CANDIDATES = 16  # in an attempt, which uses the first at which the model is finite
_RADII = (1.0, 0.1, 4.0, 0.01, 30.0)  # of later rounds, relative to NumPyro's box
_NEAR = 0.3  # of the prior's spread: projections from there take the fewest Jacobians
_FEW_STATES, _NEARLY_FIXED = 4, 2.0**-14  # a latent at this share of its scale hardly moves
_JITTERS = np.array([0, 1e-3, 1e-2, 0.05, 0.15, 0.5, 1, 2])  # around a start that the user chose


class StartSearch:
    """By default, attempts begin in turn from NumPyro's uniform box and from the prior, and descend
    to the typical set. A start that the user chose is only projected, and jittered if that fails.

    With a costly solver, `find` only projects too, and stops at the first attempt that succeeds.
    """

    def __init__(self, model: BoundModel, table: SiteTable, strategy: Callable) -> None:
        strategy = strategy if isinstance(strategy, partial) else strategy()
        self.model, self.table, self.strategy = model, table, strategy
        self.is_default = is_default_strategy(strategy)

    def prior_draws(self, key: AnyArray, turn: int = 0) -> AnyArray:
        """A batch of draws of the unconstrained latents, by attempt and candidate."""
        return fetch(self._draw_prior(key, np.int32(turn)))[0]

    def find(
        self, key: AnyArray, surface: Surface, given: Any, max_attempts: int, errors: list
    ) -> Start:
        """A start on the surface, or else the nearest miss. What solvers raise joins `errors`."""
        results = []
        for result in self._rounds(key, surface, given, partial(attempt, errors), max_attempts):
            results.append(result)
            found = concatenated(results)
            if (
                np.isfinite(found.potential).any()
                or np.isfinite(found.distance).sum() >= max_attempts
            ):
                break
        is_stalled = stalled(surface, found) & self._is_free(given)
        if is_stalled.any() and np.all(is_stalled | ~np.isfinite(found.potential)):
            again = self.attempts(surface, 0, key=key)
            found = concatenated([found, again])
        return choose(found, first=not self._is_free(given))

    def find_in_one_round(self, key: AnyArray, surface: Surface, given: Any) -> Start:
        """For compiled code, where a solver's error can be explained but not avoided."""
        found = next(self._rounds(key, surface, given, self.explained_attempt, 1))
        return choose(found, first=not self._is_free(given))

    def attempts(
        self, surface: Surface, turn: Any, make: Attempt | None = None, key: AnyArray = FIXED_KEY
    ) -> Start:
        """Every default attempt of one round. Late ones look for light basins, further out.

        `make` is for compiled code, which makes only the plain rounds.
        """
        drawn, box = fetch(self._draw_prior(key, array_module(turn).int32(turn)))
        drawn, box = self._in_units(surface.scale, drawn, box)
        if make is None and turn >= PLAIN_ROUNDS:
            centre = np.nanmedian(drawn, axis=(0, 1))
            box = centre + 2 * (drawn - centre)
        candidates = _in_turn(box, drawn) / surface.scale
        if surface.has_workers:
            made = partial(quick_jit(_side_by_side), surface, candidates)
            return Start(*recalled("round", surface, candidates, lambda: fetch(made())))
        found = each(
            partial(self._states_first(make or partial(attempt, [])), surface, True), candidates
        )
        return found if make else with_detours(surface, candidates, found)

    def origins(self, surface: Surface, key: AnyArray, *, has_box: bool) -> np.ndarray:
        """The prior's centre, and then the positions at which a round of attempts would begin."""
        drawn, box = self._in_units(surface.scale, *fetch(self._draw_prior(key, np.int32(0))))
        latents = (_in_turn(box, drawn) if has_box else drawn)[:, 0]
        latents = np.vstack([np.nanmedian(drawn, axis=(0, 1)), latents])
        return np.pad(latents / surface.scale, ((0, 0), (0, surface.num_lifted)))

    def _rounds(
        self, key: AnyArray, surface: Surface, given: Any, make: Attempt, count: int
    ) -> Iterator[Start]:
        """Batches of attempts, each made only once it is asked for."""
        is_free, draw, make = self._is_free(given), self._draw_chosen, self._states_first(make)
        for turn in range(_COSTLY_ROUNDS if surface.is_costly else count):
            drawn, box = fetch(draw(key, np.int32(turn)))
            box = box * _RADII[turn % len(_RADII)]
            drawn, box = self._in_units(surface.scale, drawn, box) if is_free else (drawn, box)
            if is_free and surface.is_costly and turn == 0:
                centre = array_module(drawn).nanmedian(drawn, axis=(0, 1))
                box, drawn = _NEAR * box, centre + _NEAR * (drawn - centre)
            if is_free:
                candidates = _in_turn(box, drawn) / surface.scale
            else:
                jitter = _JITTERS.astype(box.dtype)[:, None, None] * box
                candidates = (drawn if given is None else given) / surface.scale + jitter
            for batch in candidates[:, None] if surface.is_costly else [candidates]:
                yield each(partial(make, surface, is_free and not surface.is_costly), batch)

    def _states_first(self, make: Attempt) -> Attempt:
        """Flat states are solved for with all else fixed, or their misfit would mislead that."""
        is_flat = self.table.is_flat

        def make_both(surface: Surface, descend: bool, candidates: Any) -> Start:
            shrink = np.where(is_flat, 1, _NEARLY_FIXED).astype(candidates.dtype)
            solved = make(
                replace(surface, scale=surface.scale * shrink), False, candidates / shrink
            )
            latents = (solved.position[: len(shrink)] * shrink)[None]
            return make(
                surface, descend, array_module(latents).concatenate([latents, candidates[1:]])
            )

        return (
            make_both
            if _FEW_STATES < is_flat.sum() <= self.table.num_rows and not is_flat.all()
            else make
        )

    def _in_units(self, scale: AnyArray, drawn: AnyArray, box: AnyArray) -> tuple[Any, Any]:
        """NumPyro's box has units of one, which may be far from a latent's own."""
        xp, is_flat = array_module((scale, drawn)), self.table.is_flat
        units = xp.where(scale < 1 / FAR_OFF, scale, xp.maximum(1, scale / FAR_OFF))
        return xp.where(is_flat, units * drawn, drawn), units * box

    def _is_free(self, given: Any) -> bool:
        return self.is_default and given is None

    def explained_attempt(self, surface: Surface, descend: bool, candidates: Any) -> Start:
        explained = explaining_solver_errors(quick_jit(search), self.table.site_names())
        return explained(surface, candidates, descend)

    @cached_property
    def _draw_prior(self) -> Staged:
        return self.model.staged(partial(_draw, self.table, from_prior), FIXED_KEY, np.int32(0))

    @cached_property
    def _draw_chosen(self) -> Staged:
        if self.is_default:
            return self._draw_prior
        return self.model.staged(partial(_draw, self.table, self.strategy), FIXED_KEY, np.int32(0))


def is_default_strategy(strategy: Callable) -> bool:
    strategy = strategy if isinstance(strategy, partial) else strategy()
    return strategy.func is init_to_uniform and strategy.keywords == {"radius": 2}


def attempt(errors: list, surface: Surface, descend: bool, candidates: np.ndarray) -> Start:
    try:
        with catching_solver_errors():
            made = partial(quick_jit(search), surface, candidates, descend)
            return Start(*recalled("start", surface, (candidates, descend), lambda: fetch(made())))
    except SolverRaised as error:
        errors.append(error)
    none = np.array(np.inf, candidates.dtype)
    position = np.pad(candidates[0], (0, surface.num_lifted))
    residual = np.full_like(surface.rounding, np.nan)
    return Start._make([position, residual, none, none, position, np.False_])


def words_of(keys: Array) -> AnyArray:
    return fetch(jax.random.key_data(keys))[..., -2:]


def turn_key(words: Array, turn: Array | int) -> Array:
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.random.fold_in(key, 2**31 - 1 - turn)  # the chain uses the small numbers


def _side_by_side(surface: Surface, candidates: Array) -> Start:
    return jax.vmap(surface.for_vmap(lambda each: search(surface, each, jnp.bool_(True))))(
        candidates
    )


def _in_turn(box: Any, drawn: Any) -> Any:
    return array_module(box).where((np.arange(_ATTEMPTS) % 2 == 0)[:, None, None], box, drawn)


def flat_params(table: SiteTable, params: Any, batch: tuple[int, ...] = ()) -> Any:
    """`init_params` as vectors of latents, or None."""
    if params is None:
        return None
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
    table: SiteTable, strategy: Callable, model: BoundModel, words: Array, turn: Array
) -> tuple[Array, Array]:
    """Unconstrained latents from a strategy, and from NumPyro's box, by attempt and candidate."""
    draw, key = partial(draw_latents, model, table, strategy), turn_key(words, turn)
    keys = jax.random.split(key, _ATTEMPTS * CANDIDATES + 1)
    shape = (_ATTEMPTS, CANDIDATES, table.num_latents)
    box = jax.random.uniform(keys[0], shape, minval=-2, maxval=2)
    return lax.map(draw, keys[1:]).reshape(shape), box
