"""Chains of CoCoS on one data set after another, each begun from rough draws of its posterior.

`MCMC` and `proposal="auto"` compile again whenever the data call for another plan. Here the first
data set fixes the plan, the atlas keeps one size, and the data are arguments of the compiled code.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_coarea.external.solver import setting_up
from numpyro_coarea.infer.chain import CoCoSState
from numpyro_coarea.infer.planning.choice import Choice, fits_charts, jumping_through, local_plan
from numpyro_coarea.infer.jumping import SHORT_WARMUP
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.prepare import lifting
from numpyro_coarea.infer.prepare.compiled import CompiledModel
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.stepping import Loop, Sizes
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_GUIDED = "the charts were fitted to a flow's draws"
_UNCHARTED = "the model is too large for charts, or none could be fitted"


class GuidedChains:
    """`model` takes the data as its one argument.

    Args:
        split: from a vector of latents to a dict of them by site.
        is_tame: whether its solver is known to end wherever the prior goes.
        has_fixed_pattern: whether no data can change which latents a row reads.
    """

    def __init__(
        self, model: Callable, split: Callable, *, is_tame: bool, has_fixed_pattern: bool
    ) -> None:
        self._kernel, self._split, self._is_tame = CoCoS(model), split, is_tame
        self._has_fixed_pattern = has_fixed_pattern
        self._structure: Any = jax.tree.structure(None)
        self._compiled: CompiledModel | None = None
        self._unlifted: tuple[str, ...] | None = None
        self._constrain: dict[SiteTable, Callable] = {}
        self._loops: dict[Callable, Loop] = {}

    def run(
        self, key: Array, data: np.ndarray, guesses: np.ndarray, sizes: Sizes, bar: bool
    ) -> tuple[dict[str, Any], CoCoSState]:
        """What `MCMC` would collect, and the last state. `guesses` are unconstrained."""
        kernel, problem = self._kernel, self._problem(data, guesses[0])
        fit_key, key = jax.random.split(key)
        keys = jax.random.split(key, sizes.chains)
        with setting_up(problem.compiled.solvers):
            choice, position = self._choice(fit_key, problem, guesses, sizes.chains)
            if position is None:
                given = np.resize(guesses, (sizes.chains, guesses.shape[1]))
                position = np.asarray(problem.starts_of_chains(keys, given))
        has_long_tails = choice.plan.has_long_tails
        choice = choice._replace(plan=replace(choice.plan, has_long_tails=False))
        is_carried = choice.plan.local == "hmc"
        num_idle = max(sizes.warmup - SHORT_WARMUP, 0) if is_carried else 0
        state = kernel._first_state(problem, choice, position, keys, sizes.warmup, num_idle)
        state = state._replace(i=state.i + num_idle)
        table = problem.table
        surface = choice.plan.surface(table, problem.surface)
        shared = jax.device_put((surface, choice.plan.position(table, problem.start)))
        step = kernel._compiled_step(
            table, (sizes.chains,), choice.plan, bool(choice.block), surface.is_costly
        )
        loop = Loop(lambda shared, state: step(*shared, state), kernel.default_fields)
        loop = self._loops.setdefault(step, loop)
        with sizes.bar(bar) as progress:
            progress.update(num_idle)
            state, _ = loop.run(shared, state, sizes.warmup - num_idle, progress)
            if has_long_tails:  # where no chart goes, so every draw gets a local move
                state = state._replace(jumps=state.jumps._replace(is_sparse=state.i > 0))
            state, found = loop.run(shared, state, sizes.samples, progress)
        return found | {"z": self._samples(problem, data, found["z"])}, state

    def _problem(self, data: np.ndarray, guess: np.ndarray) -> Problem:
        first = None if self._is_tame else self._split(guess)
        request = self._kernel._request((data,), None, first)
        request = replace(request, is_one_of_many=True, has_fixed_pattern=self._has_fixed_pattern)
        problem = prepare(request, self._compiled)
        if self._structure != (structure := jax.tree.structure(problem.surface)):
            # The model was traced anew, so code for the last data set would only pile up.
            self._structure, self._constrain, self._loops = structure, {}, {}
            self._kernel._reset()
        self._kernel._problems.problem = problem
        self._compiled = problem.compiled if problem.compiled.program.takes_data else None
        return problem

    def _choice(
        self, key: Array, problem: Problem, latents: np.ndarray, count: int
    ) -> tuple[Choice, np.ndarray | None]:
        """And the chains' positions on the problem's own surface, if the charts give them."""
        if problem.table.is_series:
            return Choice(Plan("nuts", reason=_UNCHARTED), problem.first_scale), None
        if self._unlifted is None:
            is_small = fits_charts(problem.surface)
            starts = problem.start[None]
            self._unlifted = () if is_small else lifting.cheapest_lifting(problem, starts).unlifted
        may_search = self._is_tame or not problem.compiled.traits(problem.surface).may_hang
        plan = replace(local_plan(problem, self._unlifted), is_searched=may_search)
        spread = np.where(latents.std(axis=0) > 0, latents.std(axis=0), problem.surface.scale)
        local = Choice(replace(plan, reason=_UNCHARTED), spread)
        if not fits_charts(plan.surface(problem.table, problem.surface)):
            return local, None
        scale = spread if plan.unlifted else problem.surface.scale
        try:
            with catching_throws(), np.errstate(all="ignore"):
                seeds = problem.rough_seeds if may_search else problem.start[None]
                choice, fit = jumping_through(key, problem, plan, scale, seeds, guesses=latents)
        except (SolverThrew, np.linalg.LinAlgError):
            return local, None
        is_carried = fit.stay < choice.block
        plan = replace(choice.plan, local="hmc" if is_carried else "nuts", reason=_GUIDED)
        if plan.has_long_tails and fit.num_basins > 1:  # a far basin looks like one
            plan, choice = replace(plan, has_long_tails=False), choice._replace(stay=fit.stay)
        choice = choice._replace(plan=plan, atlas=charts.padded(fit.atlas))
        if not is_carried or fit.sample is None:
            return choice, None
        # These give each branch its true share, and none to a place where only the flow goes.
        return choice, self._on_whole(problem, plan, scale, fit.sample.resampled(key, count))

    def _on_whole(
        self, problem: Problem, plan: Plan, scale: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """At the problem's scale, with a place for the noise of the sites that are not lifted."""
        whole = np.zeros((len(positions), len(problem.start)), positions.dtype)
        whole[:, plan.position(problem.table, np.arange(len(problem.start)))] = positions
        return replace(problem.surface, scale=scale).rescaled(whole, problem.surface.scale)

    def _samples(self, problem: Problem, data: np.ndarray, z: Any) -> dict[str, Array]:
        def constrain(data: Array, z: Any) -> dict[str, Array]:
            return jax.lax.map(jax.vmap(self._kernel.postprocess_fn((data,), {})), z)

        return self._constrain.setdefault(problem.table, jax.jit(constrain))(data, z)
