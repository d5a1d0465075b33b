"""CoCoS, the NumPyro face of the samplers in `manifold`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from numpyro.infer import init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from numpyro_coarea._util.lanes import sparing_dead_lanes
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.tracing import is_traced, quick_jit
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.solver import setting_up
from numpyro_coarea.infer import gibbs
from numpyro_coarea.infer.chain import SHARED_FIELDS, Chain, CoCoSState, CutLatents
from numpyro_coarea.infer.choice import Choice, choose, reason_not_to_choose, with_dense_blocks
from numpyro_coarea.infer.jumping import SHORT_WARMUP, JumpingChain
from numpyro_coarea.infer.options import DEFAULT_DEPTH, Options
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.prepare.cache import ProblemCache
from numpyro_coarea.infer.prepare.compiled import Request
from numpyro_coarea.infer.prepare.mass import parsed_dense_mass
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.infer.prepare.refusals import precision_hint
from numpyro_coarea.infer.prepare.series import SeriesProblem
from numpyro_coarea.infer.prepare.starts import flat_params
from numpyro_coarea.manifold.adaptation import Schedule
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.jacobian.factors import Dense
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.polytope.billiard import Billiard
from numpyro_coarea.manifold.settle import unsettled
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import explaining_throws

FROZEN_AFTER = 100  # iterations without a move
_MIN_POOLED_CHAINS = 16
_AXIS = "cocos_chains"
_CHAIN_AXES: Any = CoCoSState._make(
    None if name in SHARED_FIELDS else 0 for name in CoCoSState._fields
)


class CoCoS(MCMCKernel):
    """A kernel for NumPyro's `MCMC` that samples where a model's constraints hold.

    It includes the co-area factor, finds its own start and chooses its own moves. It supports
    `warmup`, `post_warmup_state`, thinning, `jit_model_args`, an outer `jit`, pickling and `Gibbs`.

    Args:
        model: a NumPyro model with at least one constraint or inequality.
        proposal: "auto" chooses between jumps through an atlas, reflections in a polytope and local
            moves alone, and which noisy sites to lift. "atlas" always jumps. "nuts", "hmc" and
            "random_walk" are local moves, with every noisy site lifted.
        step_size: the first step size, or the only one if it is not adapted.
        inverse_mass_matrix: the first diagonal, over the unconstrained latents in the order of
            their sorted names, or a dict of diagonals by tuples of names. For a dense block it may
            be a matrix. By default it is taken from the prior.
        dense_mass: True for a dense mass matrix, or a list of tuples of site names, each a dense
            block. False keeps it diagonal. By default "auto" makes one block of a few small sites,
            unless it jumps.
        adapt_step_size: whether warm-up tunes the step size.
        adapt_mass_matrix: whether warm-up tunes the mass matrix.
        target_accept_prob: by default 0.8 for "nuts", 0.9 for "hmc" and 0.35 for "random_walk".
        trajectory_length: the mean length of an "hmc" trajectory, in units of the adapted scales.
            By default 1.6.
        num_steps: a fixed number of steps for "hmc", in place of a jittered length. Their size is
            then drawn from 0.6 to 1 times the step size, so that no trajectory keeps returning to
            its start.
        max_tree_depth: the most doublings that "nuts" may make. Unless it is given, trees also stop
            at a quarter turn where warm-up has shown that to be enough.
        init_strategy: where the search for a start begins. Any but the default is only projected.
        forward_mode_differentiation: try forward mode first. It is found anyway when it is needed.

    Raises:
        ConstraintError: if an option is out of range. `mcmc.run` raises it for a model that cannot
            be sampled, naming the site, the cause and a next step.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> np.allclose(mcmc.get_samples()["x"].sum(axis=1), 3)
        True
    """

    _is_block = False  # of `Gibbs`

    def __init__(
        self,
        model: Callable,
        *,
        proposal: Literal["auto", "atlas", "nuts", "hmc", "random_walk"] = "auto",
        step_size: float = 1.0,
        inverse_mass_matrix: Any = None,
        dense_mass: bool | Sequence[Sequence[str]] | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        target_accept_prob: float | None = None,
        trajectory_length: float | None = None,
        num_steps: int | None = None,
        max_tree_depth: int = DEFAULT_DEPTH,
        init_strategy: Callable = init_to_uniform,
        forward_mode_differentiation: bool = False,
    ) -> None:
        self._model = BoundModel.of(model).fn
        is_given = max_tree_depth is not DEFAULT_DEPTH
        self._options = Options(
            proposal=proposal,
            step_size=step_size,
            inverse_mass_matrix=inverse_mass_matrix,
            adapt_step_size=adapt_step_size,
            adapt_mass_matrix=adapt_mass_matrix,
            target_accept_prob=target_accept_prob,
            trajectory_length=trajectory_length,
            num_steps=num_steps,
            max_tree_depth=max_tree_depth if is_given else int(DEFAULT_DEPTH),
            may_stop_early=not is_given,
            dense_mass=parsed_dense_mass(dense_mass),
            may_cut=proposal != "atlas",
        )
        self._init_strategy = init_strategy
        self._prefer_forward = forward_mode_differentiation
        has_trees = proposal not in ("hmc", "random_walk")
        self._max_tree_depth = int(max_tree_depth) if has_trees else None  # ArviZ reads it
        self._reset()

    @property
    def model(self) -> Callable:
        return self._model

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return (
            "z",
            "diverging",
            "potential_energy",
            "energy",
            "accept_prob",
            "num_steps",
            "adapt_state.step_size",
            "half_log_det",
        )

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> CoCoSState:
        batch = () if is_prng_key(rng_key) else (len(rng_key),)
        request = self._request(model_args, model_kwargs, None)
        if self._is_block:  # `Gibbs` passes draws of the prior, which are no start
            is_dense, init_params = gibbs.examine_block(request.model, init_params or ()), None
            request = replace(request, is_dense=is_dense)
        first = jax.tree.map(lambda leaf: leaf[0], init_params) if batch else init_params
        problem = self._problems.problem_for(replace(request, init_params=first))
        with setting_up(problem.compiled.solvers):
            return self._init(problem, rng_key, num_warmup, init_params, batch)

    def _init(
        self, problem: Problem, rng_key: Array, num_warmup: int, init_params: Any, batch: tuple
    ) -> CoCoSState:
        given = None if init_params is None else flat_params(problem.table.own, init_params, batch)
        is_searched = init_params is None and problem.compiled.search.is_default
        choice = self._choice(problem, num_warmup, is_searched)
        polytope = problem.polytope if choice.plan.is_billiard else None
        search = problem.starts_of_chains if batch else problem.start_of_chain
        position: AnyArray
        if polytope is not None and is_searched:  # there is one basin, and this is its centre
            position, is_searched = np.tile(problem.start, (*batch, 1)), False
        else:
            position = search(rng_key, given)
        choice = choice._replace(plan=replace(choice.plan, is_searched=is_searched))
        is_short = choice.block and problem.surface.is_costly
        num_idle = max(num_warmup - SHORT_WARMUP, 0) if is_short else 0
        state = self._first_state(problem, choice, position, rng_key, num_warmup, num_idle)
        return state._replace(polytope=jax.tree.map(jax.numpy.asarray, polytope))

    def _first_state(
        self,
        problem: Problem,
        choice: Choice,
        position: AnyArray,
        rng_key: Array,
        num_warmup: int,
        num_idle: int,
    ) -> CoCoSState:
        """`position` is on the problem's own surface."""
        problem = problem.unlifted() if choice.plan.unlifted else problem
        table, batch = problem.table, position.shape[:-1]
        surface = choice.plan.surface(table, self._surface(problem))
        # The search ran at the prior's scale, and the chain may have been given another.
        scale, mixing = self._options.mass(table, choice.plan.dense, choice.scale)
        position = surface.rescaled(choice.plan.position(table, position), scale)
        step_size = np.asarray(self._options.step_size, position.dtype)
        init = self._compiled_init(table, batch, choice.plan, choice.block)
        schedule = Schedule.of(num_warmup, is_early=table.is_series, num_idle=num_idle)
        shared = replace(surface, scale=scale, mixing=mixing), step_size, schedule
        return init((*shared, choice.atlas, choice.stay), position, rng_key)

    def sample(self, state: CoCoSState, model_args: tuple, model_kwargs: dict | None) -> CoCoSState:
        problem, surface, start = self._resumed(state, model_args, model_kwargs)
        plan, has_jumps = state.plan or Plan(self._options.proposal), state.jumps is not None
        step = self._compiled_step(problem.table, state.i.shape, plan, has_jumps, surface.is_costly)
        if state.polytope is not None:  # that of a resumed state may be from other data
            _require_same_polytope(state, problem)
            state = state._replace(polytope=problem.polytope)
        return step(surface, start, state)

    def refresh(
        self, state: CoCoSState, model_args: tuple, model_kwargs: dict | None
    ) -> CoCoSState:
        """The state, once another block of `Gibbs` has moved."""
        problem, surface, _ = self._resumed(state, model_args, model_kwargs)
        chain = self._chain(problem.table, (), state.plan or Plan(self._options.proposal))
        return full_precision(chain.refreshed)(surface, state)

    def wrap_model(self, wrapper: Callable[[Callable], Callable]) -> "CoCoS":
        """A copy on `wrapper(model)`, to be a block of `Gibbs`."""
        block = copy.copy(self)
        block._model, block._is_block = wrapper(self._model), True
        block._options = replace(self._options, may_cut=False)
        if self._options.proposal == "atlas":
            raise ConstraintError(
                "Charts fit one posterior, and other blocks of Gibbs keep changing it. Use "
                "proposal='auto'."
            )
        return block

    def get_constrain_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        return partial(gibbs.own_values, self._request(model_args, model_kwargs, None).model)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        model = self._request(model_args, model_kwargs, None).model

        def constrain(z: dict[str, Array]) -> dict[str, Array]:
            problem = self._problems.problem
            if not (isinstance(z, CutLatents) and isinstance(problem, SeriesProblem)):
                return (model.with_pins(problem.table.pins) if problem else model).constrain(z)
            return problem.series_for(model.with_pins(problem.table.pins)).constrain(z, z.states)

        return constrain

    def get_diagnostics_str(self, state: CoCoSState) -> str:
        shown = state.num_steps, state.adapt_state.step_size, state.mean_accept_prob
        # This runs at every iteration, and `jax.device_get` would cost more than a small step.
        steps, size, accepted, stuck = map(np.asarray, (*shown, state.num_stuck))
        if stuck == FROZEN_AFTER:
            warn(
                f"A CoCoS chain has not moved for {stuck} iterations. Call "
                f"numpyro_coarea.diagnose(mcmc) for the cause.{precision_hint(size.dtype)}"
            )
        text = f"{steps} steps of size {size:.2e}. acc. prob={accepted:.2f}"
        solvers = self._problems.problem.compiled.solvers if self._problems.problem else ()
        return ". ".join([text, *(str(solver.calls) for solver in solvers)])

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_problems", "_functions")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    def _resumed(
        self, state: CoCoSState, args: tuple, kwargs: dict | None
    ) -> tuple[Problem, Surface, Array]:
        """The problem, its surface on these data as the state's plan has it, and a start there."""
        problem, request = self._problems.problem, self._request(args, kwargs, None)
        if problem is None:
            raise ConstraintError("CoCoS.sample was called before `init`. Run it through MCMC.")
        is_other = request.model.identity != problem.request.model.identity
        if is_other and not (self._is_block or is_traced((args, kwargs))):
            problem = self._problems.problem_for(request)  # its structure may be another
        plan = state.plan or Plan(self._options.proposal)
        problem = problem.unlifted() if plan.unlifted else problem
        surface, table = self._surface(problem), problem.table
        if request.model.identity != problem.request.model.identity:
            self._problems.has_compiled_for_any_data |= is_traced((args, kwargs))
            program = problem.compiled.program_for(request.model.with_pins(table.pins), table)
            surface = replace(surface, **program.bind(request.model))
        surface, start = plan.surface(table, surface), plan.position(table, problem.start)
        if state.plan is None and type(state.point.factor) is Dense:
            # An earlier release may have seen no structure where this one does.
            surface = replace(surface, layout=DenseLayout(surface.num_rows, surface.num_latents))
        _require_same_shape(state, table, surface, start)
        return problem, surface, start

    def _reset(self) -> None:
        self._problems = ProblemCache(self)
        self._functions: dict[tuple, Callable] = {}

    def _request(self, args: tuple, kwargs: dict | None, init_params: Any) -> Request:
        model = BoundModel.of(self._model, tuple(args), kwargs).as_sampled()
        wishes, options = (self._init_strategy, init_params, self._prefer_forward), self._options
        return Request(
            model,
            *wishes,
            may_cut=options.may_cut,
            dense_mass=options.dense_mass,
            compares_starts=options.is_chosen,
            reads_linear=not self._is_block,
        )

    def _problem(self, args: tuple, kwargs: dict | None) -> Problem:
        return self._problems.problem_of_run(self._request(args, kwargs, None))

    def _surface(self, problem: Problem) -> Surface:
        """The law to sample. The baselines change it."""
        return problem.surface

    def _choice(self, problem: Problem, num_warmup: int, is_searched: bool) -> Choice:
        options = self._options
        if not options.is_chosen:
            choice = Choice(Plan(options.proposal), problem.first_scale)
        elif self._is_block:
            choice = Choice(Plan("nuts", reason="it is a block of Gibbs"), problem.first_scale)
        elif reason := reason_not_to_choose(problem, options, num_warmup):
            choice = Choice(Plan("nuts", reason=reason), problem.first_scale)
        else:
            # The chains' keys may be traced, though their data are not.
            with nullcontext() if problem.request.is_traced else jax.core.eval_context():
                if is_searched not in problem.choices:
                    problem.choices[is_searched] = choose(problem, options, is_searched)
            choice = problem.choices[is_searched]
        return with_dense_blocks(choice, problem, options, num_warmup)

    def _moving_as(self, state: CoCoSState, scale: np.ndarray) -> "CoCoS":
        """A kernel whose chains make the same moves as a finished run, through the same charts."""
        choice = Choice(state.plan or Plan(self._options.proposal), scale)
        if state.jumps is not None and state.atlas is not None:
            # Only vectorized chains hold their atlas once.
            is_stacked = np.ndim(state.atlas.depth) > 1
            atlas = jax.tree.map(lambda leaf: leaf[0] if is_stacked else leaf, state.atlas)
            choice = choice._replace(atlas=atlas, block=state.jumps.size)
        other: Any = object.__new__(type(self))
        vars(other).update(vars(self), _choice=lambda *_: choice)
        return other

    def _chain(self, table: SiteTable, batch: tuple[int, ...], plan: Plan) -> Chain:
        axis = _AXIS if batch and batch[0] >= _MIN_POOLED_CHAINS else None
        if plan.is_billiard:
            return Chain(table, Billiard(), self._options.billiard_adaptation(axis))
        # Many bounds stretch the directions that they share, which a quarter turn does not cross.
        is_round = not plan.has_long_tails and table.is_slack.sum() <= FEW_ROWS
        may_stop_early = self._options.may_stop_early and bool(is_round)
        options = replace(self._options, proposal=plan.local, may_stop_early=may_stop_early)
        return Chain(
            table, options.transition(axis, table.is_series), options.adaptation(axis, table)
        )

    def _compiled_init(
        self, table: SiteTable, batch: tuple[int, ...], plan: Plan, block: int
    ) -> Callable:
        """Like the step, it is traced once however many chains and runs use it."""
        chain = self._chain(table, batch, plan)

        def init(shared: tuple, position: Array, key: Array) -> CoCoSState:
            surface, step_size, schedule, atlas, stay = shared
            state = chain.init(surface, position, step_size, schedule, key)
            jumps = JumpState.of(state.point, block, stay) if block else None
            return state._replace(plan=plan, jumps=jumps, atlas=atlas)

        compiled = quick_jit(jax.vmap(init, (None, 0, 0), _CHAIN_AXES) if batch else init)
        return self._functions.setdefault(("init", table, batch, plan, block), compiled)

    def _compiled_step(
        self, table: SiteTable, batch: tuple[int, ...], plan: Plan, has_jumps: bool, is_costly: bool
    ) -> Callable:
        chain = self._chain(table, batch, plan)
        step: Callable = chain.step
        if has_jumps:
            step = JumpingChain(chain, plan.is_batched, _AXIS if batch else None).step
        if batch:
            step = sparing_dead_lanes(step) if is_costly else step
            step = jax.vmap(step, (None, None, _CHAIN_AXES), _CHAIN_AXES, axis_name=_AXIS)
        compiled = jax.jit(full_precision(explaining_throws(step, table.site_names())))
        return self._functions.setdefault(("step", table, batch, plan, has_jumps), compiled)


def _require_same_polytope(state: CoCoSState, problem: Problem) -> None:
    if jax.tree.map(np.shape, state.polytope) != jax.tree.map(np.shape, problem.polytope):
        raise ConstraintError(
            f"{problem.table.site_names()}: these data have other rows than those of the warm-up, "
            "or other bounds. Set `mcmc.post_warmup_state = None`, so that `run` warms up again."
        )


def _require_same_shape(
    state: CoCoSState, table: SiteTable, surface: Surface, start: Array
) -> None:
    sizes = state.point.position.shape[-1], state.rounding.shape[-1]
    factors = state.point.factor, unsettled(surface, start).factor
    if sizes != (len(start), surface.num_rows) or len(set(map(jax.tree.structure, factors))) > 1:
        raise ConstraintError(
            f"{table.site_names()}: these data have other rows than those of the warm-up, or rows "
            "on other latents. Set `mcmc.post_warmup_state = None`, so that `run` warms up again."
        )
