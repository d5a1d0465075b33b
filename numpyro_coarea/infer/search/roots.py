"""The groups of a model whose search has met several basins, and which of them have roots."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.search.basins import Basin
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch
from numpyro_coarea.manifold.roots import fitting
from numpyro_coarea.manifold.roots.groups import Groups, Terms
from numpyro_coarea.manifold.roots.step import among_roots
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.terms import Roles

_MANY_MODES = 16
_NUM_SWEEPS, _MAX_WAIT = 8, 100


@dataclass(frozen=True, eq=False)
class Ambiguity:
    roles: Roles
    fit: fitting.Fit

    @classmethod
    def of(
        cls, search: StartSearch, evaluator: Evaluator, surface: Surface, basins: list[Basin]
    ) -> "Ambiguity | None":
        """A sweep solves hundreds of times side by side, which no callback may be asked to do."""
        table, model = evaluator.table, search.model
        has_dropped_rows = surface.dropped_fn is not None  # they may rule out some roots
        if has_dropped_rows or evaluator.traits.has_callbacks:
            return None
        bottoms = [(basin.bottom.potential, basin.bottom.position) for basin in basins]
        members = [member for basin in basins for member in basin.members]
        ordered = [at for each in (bottoms, members) for _, at in sorted(each, key=itemgetter(0))]
        latents = np.array(ordered)[:, : table.num_latents] * surface.scale
        roles = Roles.of(model, table, model.trace_at(table.unflatten(latents[0])))
        drawn = [np.concatenate(search.prior_draws(FIXED_KEY, turn)) for turn in range(3)]
        values = _values_of(roles, terms := roles.terms(model), np.concatenate([latents, *drawn]))
        is_forward = not evaluator.program.density.uses("custom_vjp")
        parts = np.split(values, [len(bottoms), len(latents)])
        found = fitting.fit(terms, table.num_hard, *parts, is_forward=is_forward)
        return found and cls(roles, found)

    @property
    def groups(self) -> Groups:
        return self.fit.groups

    @cached_property
    def is_product(self) -> bool:
        """Whether the groups' roots combine into more modes than charts should hold."""
        counts = self.fit.num_roots[self.fit.num_roots > 1]
        return len(counts) > 1 and np.log(counts).sum() > np.log(_MANY_MODES + 0.5)

    @property
    def is_shared(self) -> np.ndarray:
        """The values that are in no group, and that some term depends on."""
        own = np.hstack([self.groups.solved, self.groups.free])
        is_unread = self.roles.marks(self.roles.unread)
        return ~is_unread & ~np.isin(np.arange(len(is_unread)), own)

    def values(self, latents: np.ndarray) -> np.ndarray:
        return _values_of(self.roles, self.groups.terms, latents)

    def groups_for(self, model: BoundModel) -> Groups:
        """On other data, which may be traced."""
        return replace(self.groups, terms=self.roles.terms(model))

    def swept(self, surface: Surface, positions: np.ndarray) -> np.ndarray:
        """After a few steps, so that they differ only where no step helps, or all would do."""
        step = shared_jit(_swept)
        return np.array([step(i, self.groups, surface, at) for i, at in enumerate(positions)])


def _values_of(roles: Roles, terms: Terms, latents: np.ndarray) -> np.ndarray:
    return np.array(quick_jit(_values)(terms, latents)) if roles.by_value else latents


def _values(terms: Terms, latents: Array) -> Array:
    return lax.map(terms.values_fn, latents)


def _swept(seed: Array, groups: Groups, surface: Surface, position: Array) -> Array:
    def step(turn: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), turn)
        return among_roots(key, groups, surface, position, is_exact=False)

    # Along a chain of ties, such as an order, a group may have to wait for all before it.
    is_tied = len(groups.members) > 1
    return lax.fori_loop(0, _NUM_SWEEPS + is_tied * min(len(groups), _MAX_WAIT), step, position)
