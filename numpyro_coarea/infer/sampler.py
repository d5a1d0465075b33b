"""Chains on a prepared problem: their first state, and their step as compiled code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial, register_static

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.lanes import sparing_dead_lanes
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.chain.jumping import JumpingChain
from numpyro_coarea.infer.chain.local import Chain
from numpyro_coarea.infer.chain.state import SHARED_FIELDS, CoCoSState, CutLatents
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import Origin, Plan, num_moving
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.adaptation import Schedule
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.polytope.billiard import Billiard, Polytope
from numpyro_coarea.manifold.reprojection import stale_point
from numpyro_coarea.manifold.roots.groups import Groups
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program
from numpyro_coarea.model.solver_errors import explaining_solver_errors
from numpyro_coarea.model.table import SiteTable

FIELDS = (  # that every run records
    *("z", "diverging", "potential_energy", "energy", "accept_prob", "num_steps"),
    *("adapt_state.step_size", "half_log_det"),
)
_MIN_POOLED_CHAINS = 16
_SHORT_DEPTH, _SHORT_STEPS = 3, 1
_AXIS = "cocos_chains"
_CHAIN_AXES: Any = CoCoSState._make(
    None if name in SHARED_FIELDS else 0 for name in CoCoSState._fields
)


@dataclass(frozen=True, eq=False)
class Sampler:
    """`law` gives the surface to sample, which the baselines change."""

    prepared: Prepared
    options: Options
    law: Callable[[Prepared], Surface] = attrgetter("surface")

    def first_state(
        self,
        choice: Choice,
        positions: AnyArray,
        keys: Array,
        num_warmup: int,
        *,
        is_searched: bool,
        is_short: bool = False,
    ) -> CoCoSState:
        """`positions` are on the prepared surface. A short warm-up idles until near its end."""
        plan, chains = choice.plan, positions.shape[:-1]
        prepared = self._under(plan)
        table, surface = prepared.table, plan.surface(prepared.table, self.law(prepared))
        # The search ran at the prior's scale, and the chain may have been given another.
        scale, mass_factors = self.options.mass(table, plan.dense, choice.scale)
        positions = surface.rescaled(plan.position(table, positions), scale)
        is_short |= plan.is_low_budget or (bool(choice.batch_size) and surface.is_costly)
        # A tuned chain counts up to zero, and its own warm-up is then over.
        length, first = (0, -num_warmup) if choice.is_tuned else (num_warmup, 0)
        num_idle = max(length - num_moving(length, is_low_budget=plan.is_low_budget), 0)
        schedule = Schedule.of(length, is_early=table.is_series, num_idle=is_short * int(num_idle))
        shared = (
            replace(surface, scale=scale, mass_factors=mass_factors),
            np.asarray(choice.step_size or self.options.step_size, positions.dtype),
            schedule,
            np.int32(first),
            Origin(np.int32(choice.reason), np.bool_(is_searched)),
            choice.atlas,
            prepared.polytope if plan.is_billiard else None,
            None if choice.slope is None else choice.slope.astype(positions.dtype),
            np.int32(choice.stride),
            np.asarray(choice.correlation, positions.dtype) if choice.correlation else None,
        )
        code = self._code(table, plan, choice.batch_size, chains)
        state = quick_jit(_Code.init)(code, shared, positions, keys)
        return quick_jit(_Code.evaluated)(code, shared[0], state) if choice.is_tuned else state

    def stepper(self, state: CoCoSState, program: Program | None = None) -> Partial:
        """One iteration of states like this one. `program` is on other data than were prepared."""
        table, surface, start = self._target(state, program)
        polytope = None
        if state.polytope is not None:
            _require_same_polytope(state, self.prepared)
            polytope = None if state.plan.walls == self.prepared.walls else self.prepared.polytope
        code = self._code(table, state.plan, state.jumps.size if state.jumps else 0, state.i.shape)
        groups = self._groups(state.plan, program)
        return Partial(shared_jit(_Code.step), code, surface, start, polytope, groups)

    def refreshed(self, state: CoCoSState, program: Program | None) -> CoCoSState:
        table, surface, _ = self._target(state, program)
        return full_precision(self._code(table, state.plan, 0, ()).chain.refreshed)(surface, state)

    def constrainer(self, state_z: Any, model: BoundModel | None = None) -> Partial:
        """From a `z` like this one to a draw. `model` is on other data than were prepared."""
        # A `z` that the user has replaced is a plain dict, without the states of any loops.
        prepared = self.prepared if isinstance(state_z, CutLatents) else self.prepared.unlifted()
        program = prepared.evaluator.program if model is None else prepared.program_for(model)
        return Partial(quick_jit(_Draw(prepared.table.own)), program.draw_fn)

    def program_for(self, state: CoCoSState, model: BoundModel) -> Program:
        return self._under(state.plan).program_for(model)

    def _groups(self, plan: Plan, program: Program | None) -> Groups | None:
        """No state holds them: their terms are in an order that a later NumPyro may change."""
        if not plan.among_roots or is_traced(self.prepared.start):
            return None
        with jax.core.eval_context():
            ambiguity = self.prepared.mode_search.ambiguity
        if ambiguity is None:  # on other data than those of the warm-up
            return None
        return ambiguity.groups_for(program.model) if program else ambiguity.groups

    def _under(self, plan: Plan) -> Prepared:
        return self.prepared.unlifted() if plan.unlifted else self.prepared

    def _target(
        self, state: CoCoSState, program: Program | None
    ) -> tuple[SiteTable, Surface, AnyArray]:
        plan, prepared = state.plan, self._under(state.plan)
        table, surface = prepared.table, self.law(prepared)
        surface = plan.surface(table, replace(surface, **program.functions) if program else surface)
        start = plan.position(table, prepared.start)
        _require_same_shape(state, table, surface, start)
        return table, surface, start

    def _code(self, table: SiteTable, plan: Plan, batch_size: int, chains: tuple) -> "_Code":
        """`batch_size` is that of the jumps, and `chains` the shape of the vectorized chains."""
        options, axis = self.options, _AXIS if chains and chains[0] >= _MIN_POOLED_CHAINS else None
        if plan.is_billiard:
            chain = Chain(table, Billiard(), options.billiard_adaptation(axis))
        else:
            # Many bounds stretch the directions that they share, which a quarter turn misses.
            is_round = not plan.has_long_tails and table.is_slack.sum() <= FEW_ROWS
            may_stop_early = options.may_stop_early and bool(is_round)
            proposal = plan.local or options.proposal
            options = replace(options, proposal=proposal, may_stop_early=may_stop_early)
            if plan.has_short_moves:
                steps = _SHORT_STEPS if proposal == "hmc" else None
                options = replace(options, max_tree_depth=_SHORT_DEPTH, num_steps=steps)
            transition = options.transition(axis, table.is_series)
            chain = Chain(table, transition, options.adaptation(axis, table))
        return _Code(chain, plan, batch_size, bool(chains))


@register_static
@dataclass(frozen=True)
class _Code:
    """All that decides the compiled code, but for the structure of the surface."""

    chain: Chain
    plan: Plan
    batch_size: int
    is_vectorized: bool

    def init(self, shared: tuple, positions: Array, keys: Array) -> CoCoSState:
        surface, step_size, schedule, first, origin, atlas, polytope, slope, *pace = shared

        def init(position: Array, key: Array) -> CoCoSState:
            state = self.chain.init(surface, position, step_size, schedule, key)
            jumps = JumpState.of(state.point, self.batch_size, *pace) if self.batch_size else None
            return state._replace(i=first, plan=self.plan, origin=origin, jumps=jumps)

        state = (jax.vmap(init) if self.is_vectorized else init)(positions, keys)
        return state._replace(atlas=atlas, polytope=polytope, slope=slope)

    def evaluated(self, surface: Surface, state: CoCoSState) -> CoCoSState:
        evaluate: Callable = self.chain.evaluated
        if self.is_vectorized:
            evaluate = jax.vmap(evaluate, (None, _CHAIN_AXES), _CHAIN_AXES)
        return explaining_solver_errors(evaluate, self.chain.table.site_names())(surface, state)

    def step(
        self,
        surface: Surface,
        start: Array,
        polytope: Polytope | None,
        groups: Groups | None,
        state: CoCoSState,
    ) -> CoCoSState:
        """`polytope` stands in for the state's own, if other data have changed its walls."""
        step: Callable = self.chain.step
        if self.batch_size:
            plan, axis = self.plan, _AXIS if self.is_vectorized else None
            step = JumpingChain(self.chain, plan.is_batched, plan.is_low_budget, axis).step
        step = partial(step, groups=groups)
        if self.is_vectorized:
            step = sparing_dead_lanes(step) if surface.is_costly else step
            step = jax.vmap(step, (None, None, _CHAIN_AXES), _CHAIN_AXES, axis_name=_AXIS)
        step = explaining_solver_errors(step, self.chain.table.site_names())
        moved = step(surface, start, state._replace(polytope=polytope or state.polytope))
        return moved._replace(polytope=state.polytope)


@dataclass(frozen=True)
class _Draw:
    own: SiteTable

    def __call__(self, draw_fn: Callable, z: dict[str, Array]) -> dict[str, Array]:
        latents = self.own.flatten(z)
        return draw_fn(jax.numpy.append(latents, getattr(z, "states", latents[:0])))


def _require_same_polytope(state: CoCoSState, prepared: Prepared) -> None:
    if jax.tree.map(np.shape, state.polytope) != jax.tree.map(np.shape, prepared.polytope):
        raise ConstraintError(
            f"{prepared.table.site_names()}: these data have other rows than those of the warm-up, "
            "or other bounds. Set `mcmc.post_warmup_state = None`, so that `run` warms up again."
        )


def _require_same_shape(
    state: CoCoSState, table: SiteTable, surface: Surface, start: Array
) -> None:
    sizes = state.point.position.shape[-1], state.rounding.shape[-1]
    factors = state.point.factor, stale_point(surface, start).factor
    if sizes != (len(start), surface.num_rows) or len(set(map(jax.tree.structure, factors))) > 1:
        raise ConstraintError(
            f"{table.site_names()}: these data have other rows than those of the warm-up, or rows "
            "on other latents. Set `mcmc.post_warmup_state = None`, so that `run` warms up again."
        )
