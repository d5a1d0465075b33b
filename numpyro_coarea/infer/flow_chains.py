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

from numpyro_coarea.external.meter import setting_up
from numpyro_coarea.infer.chain.state import CoCoSState
from numpyro_coarea.infer.driver import Progress, collector, drive
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import SHORT_WARMUP, Plan, Reason
from numpyro_coarea.infer.planning import lifting
from numpyro_coarea.infer.planning.charting import jumping_through, local_plan
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.run import Settings
from numpyro_coarea.infer.sampler import FIELDS, Sampler
from numpyro_coarea.infer.search import chain_starts
from numpyro_coarea.infer.search.fields import fits_charts
from numpyro_coarea.infer.search.starts import words_of
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors


class FlowChains:
    """`model` takes the data as its one argument.

    Args:
        split: from a vector of latents to a dict of them by site.
        is_tame: whether its solver is known to end wherever the prior goes.
    """

    def __init__(self, model: Callable, split: Callable, *, is_tame: bool) -> None:
        self._model, self._split, self._is_tame = model, split, is_tame
        self._unlifted: tuple[str, ...] | None = None

    def run(
        self, key: Array, data: np.ndarray, guesses: np.ndarray, settings: Settings, bar: bool
    ) -> tuple[dict[str, Any], CoCoSState]:
        """What `MCMC` would collect, and the last state. `guesses` are unconstrained."""
        model, count = BoundModel.of(self._model, (data,)).as_sampled(), settings.num_chains
        start = None if self._is_tame else self._split(guesses[0])
        prepared = prepare(Request(model, init_params=start, may_cut=True, reads_linear=True))
        may_search = self._is_tame or not prepared.evaluator.traits.may_hang
        fit_key, key = jax.random.split(key)
        keys = jax.random.split(key, count)
        with setting_up(prepared.solvers):
            choice, positions = self._choice(fit_key, prepared, guesses, count, may_search)
            if positions is None:
                given = np.resize(guesses, (count, guesses.shape[1]))
                positions = chain_starts.searched(prepared.mode_search, words_of(keys), given)
        has_long_tails, is_short = choice.plan.has_long_tails, choice.plan.local == "hmc"
        choice = choice._replace(plan=replace(choice.plan, has_long_tails=False))
        sampler, num_warmup = Sampler(prepared, Options()), settings.num_warmup
        state = sampler.first_state(
            choice, positions, keys, num_warmup, is_searched=may_search, is_short=is_short
        )
        num_idle = max(num_warmup - SHORT_WARMUP, 0) if is_short else 0
        state = state._replace(i=state.i + num_idle)

        def between(progress: Progress) -> None:
            if progress.num_done == settings.num_warmup:
                (state,) = progress.states
                jumps = state.jumps._replace(is_sparse=state.i > 0)
                progress.states = [state._replace(jumps=jumps)]

        return drive(
            sampler.stepper(state),
            Progress([state], num_idle),
            settings,
            collect=collector(FIELDS, sampler.constrainer(state.z), settings),
            progress_bar=bar,
            # No chart goes into a long tail, so after warm-up every draw gets a local move.
            between=between if has_long_tails else None,
        )

    def _choice(
        self, key: Array, prepared: Prepared, latents: np.ndarray, count: int, may_search: bool
    ) -> tuple[Choice, np.ndarray | None]:
        """And the chains' positions on the problem's own surface, if the charts give them."""
        if prepared.table.is_series:
            return Choice(Plan("nuts"), prepared.first_scale, Reason.UNCHARTED), None
        if self._unlifted is None:
            is_small = prepared.surface.num_rows <= charts.FEW_ROWS
            starts = prepared.start[None]
            self._unlifted = () if is_small else lifting.cheapest_lifting(prepared, starts).unlifted
        plan = local_plan(prepared, Plan(None, self._unlifted))
        spread = np.where(latents.std(axis=0) > 0, latents.std(axis=0), prepared.surface.scale)
        local = Choice(plan, spread, Reason.UNCHARTED)
        if not fits_charts(plan.surface(prepared.table, prepared.surface)):
            return local, None
        scale = spread if plan.unlifted else prepared.surface.scale
        try:
            with catching_solver_errors(), np.errstate(all="ignore"):
                seeds = prepared.mode_search.rough_seeds if may_search else prepared.start[None]
                choice, fit = jumping_through(key, prepared, plan, scale, seeds, guesses=latents)
        except (SolverRaised, np.linalg.LinAlgError):
            return local, None
        is_carried = fit.inefficiency < choice.batch_size
        plan = replace(choice.plan, local="hmc" if is_carried else "nuts")
        if plan.has_long_tails and fit.num_basins > 1:  # a far basin looks like one
            plan = replace(plan, has_long_tails=False)
            choice = choice._replace(inefficiency=fit.inefficiency)
        choice = choice._replace(plan=plan, reason=Reason.FLOW, atlas=charts.padded(fit.atlas))
        if not is_carried or choice.starts is None:
            return choice, None
        # These give each branch its true share, and none to a place where only the flow goes.
        return choice, np.resize(choice.starts, (count, len(prepared.start)))
