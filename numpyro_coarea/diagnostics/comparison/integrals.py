"""The density of a run's data, with all of its readings or without one, by charts and chains."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import jax
import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import as_count
from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea._util.tracing import each
from numpyro_coarea.diagnostics.comparison import by_groups
from numpyro_coarea.diagnostics.comparison.doubts import doubt
from numpyro_coarea.diagnostics.comparison.omission import Omissions
from numpyro_coarea.diagnostics.comparison.posterior import Posterior
from numpyro_coarea.errors import warn
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.planning.charting import (
    fitter_for,
    local_plan,
    placed_modes,
    require_chart_limits,
)
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.search.basins import FEW_DIMENSIONS, unfound_share, weighed
from numpyro_coarea.manifold.atlas import charts
from numpyro_coarea.manifold.atlas.charts import FEW_ROWS, Atlas
from numpyro_coarea.manifold.atlas.fitting import Fit
from numpyro_coarea.manifold.atlas.integral import (
    MIN_PROPOSALS,
    NUM_CHAINS,
    Integral,
    are_reached,
    integrate,
)
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error

_MANY_PROPOSALS, _FEW_PROPOSALS = 16_384, 4096
_NUM_TRIES, _MAX_DOUBT = 3, 10.0
_MAX_MISSED = 0.0025  # of the mass, in basins without a chart: about an estimate's error


def require_proposals(count: int | None) -> None:
    if count is not None:
        as_count("num_proposals", count, MIN_PROPOSALS)


class Integrals:
    def __init__(self, posterior: Posterior, num_proposals: int | None) -> None:
        self._posterior, self._way = posterior, _lifting(posterior)
        prepared = posterior.prepared
        if prepared.table.is_series:  # charts take its loops as they were written
            prepared = prepare(replace(prepared.request, may_cut=False))
        self._prepared, traits = prepared, prepared.evaluator.traits
        self._fitter = fitter_for(prepared)
        is_cheap = traits.is_worth_batching and not prepared.surface.is_costly
        self.num_proposals = num_proposals or (_MANY_PROPOSALS if is_cheap else _FEW_PROPOSALS)
        # A start is often chosen because the solver hangs elsewhere.
        self._may_search = posterior.run.is_searched or not traits.may_hang
        if not self._may_search:
            warn(
                f"`{posterior.subject}` makes no search for other modes, since the run was given "
                "initial values and the solver may not end elsewhere. It counts only the modes "
                "near the draws."
            )

    def of_all(self, key: Array, num_proposals: int) -> Integral:
        posterior, prepared = self._posterior, self._prepared
        is_healthy = not posterior.findings and posterior.run.is_searched == self._may_search
        if found := by_groups.of_all(posterior, key, num_proposals):
            return found
        atlas = posterior.run.atlas if is_healthy else None
        way = self._way if atlas is None else posterior.run.state.plan
        plan, surface = self._target(prepared, way)
        subject, (key, fit_key) = prepared.table.site_names(), jax.random.split(key)
        if atlas is None:
            atlas = self._fit(fit_key, prepared, plan, surface, subject, posterior.latents).atlas
        return self._integral(key, atlas, surface, self._draws_on(surface), num_proposals, subject)

    def without(self, key: Array, site: str, entry: int) -> Integral:
        prepared = self._omissions.problem_without(site, entry)
        subject = f"Without {self._prepared.table.place_names([(site, entry)])}"
        # Its rows are no longer those that were combined.
        plan, surface = self._target(prepared, replace(self._way, combinations=None))
        key, fit_key, start_key = jax.random.split(key, 3)
        fit = self._fit(fit_key, prepared, plan, surface, subject)
        assert fit.sample is not None
        if not fit.sample.weights.any():
            raise self._posterior.refusal(subject, "no chart reaches the surface")
        starts = fit.sample.resampled(start_key, NUM_CHAINS)
        return self._integral(key, fit.atlas, surface, starts, self.num_proposals, subject)

    @cached_property
    def _omissions(self) -> Omissions:
        return Omissions(self._prepared, self._posterior.latents[-1])

    def _target(self, prepared: Prepared, way: Plan) -> tuple[Plan, Surface]:
        posterior, plan = self._posterior, local_plan(self._prepared, way)
        scale = posterior.scale
        if way.unlifted not in ((), posterior.run.state.plan.unlifted):  # they now set the scale
            spread = posterior.latents.std(axis=0).astype(scale.dtype)
            scale = np.where(spread > 0, spread, scale)
        return plan, replace(plan.surface(prepared.table, prepared.surface), scale=scale)

    def _draws_on(self, surface: Surface, count: int = NUM_CHAINS) -> np.ndarray:
        latents = self._posterior.latents.astype(surface.scale.dtype)
        spaced = latents[np.linspace(0, len(latents) - 1, count).astype(int)]
        positions = each(lambda draw: np.asarray(quick_jit(Surface.lift)(surface, draw)), spaced)
        # Rounding may put a draw on one of its bounds.
        usable = positions[np.isfinite(positions).all(axis=1)]
        return np.resize(usable, positions.shape)

    def _fit(
        self,
        key: Array,
        prepared: Prepared,
        plan: Plan,
        surface: Surface,
        subject: str,
        guesses: np.ndarray | None = None,
    ) -> Fit:
        def placed(positions: np.ndarray) -> np.ndarray:
            unit = plan.surface(prepared.table, prepared.surface)
            return unit.rescaled(plan.position(prepared.table, positions), surface.scale)

        try:
            with catching_solver_errors(), np.errstate(all="ignore"):
                modes = (
                    placed_modes(prepared, plan, surface.scale, prepared.mode_search.seeds())
                    if self._may_search
                    else list(map(Mode, self._draws_on(surface, 4)))
                )
                priors = prepared.mode_search.field.priors
                fit = self._fitter.fit(
                    key, surface, modes, may_give_up=False, guesses=guesses, priors=priors
                )
                if self._may_search and not surface.is_costly:
                    self._require_every_basin(prepared, placed, surface, fit.atlas, subject)
        except SolverRaised as error:
            raise solver_error(subject, error) from error
        except np.linalg.LinAlgError as error:
            raise self._posterior.refusal(subject, f"no chart could be fitted ({error})") from error
        return fit

    def _require_every_basin(
        self, prepared: Prepared, placed: Callable, surface: Surface, atlas: Atlas, subject: str
    ) -> None:
        _, basins = prepared.mode_search.restarts(
            self._posterior.run.words, has_jumps=True, among_roots=False
        )
        if len(basins) < 2:
            return
        bottoms = placed(np.array([basin.bottom.position for basin in basins]))
        is_covered, weights = charts.covers(atlas, bottoms * charts.units(surface)), weighed(basins)
        if unfound_share(basins) > _MAX_MISSED:  # a wide chart may span roots that it cannot reach
            padded, is_batched = charts.padded(atlas), self._fitter.is_batched
            keys = jax.random.split(jax.random.key(0), _NUM_TRIES)
            tries = [are_reached(k, padded, surface, bottoms, is_batched=is_batched) for k in keys]
            is_covered &= np.any(tries, axis=0)
        missed = unfound_share(basins, is_covered) + weights.shares @ ~is_covered
        if missed > _MAX_MISSED or np.any(weights.shortfalls[~is_covered] < -np.log(_MAX_MISSED)):
            raise self._posterior.refusal(subject, "each further search finds more modes")
        # Where annealing cannot weigh a basin, its chart's weights are not to be believed either.
        doubts = weights.doubts[weights.shortfalls < -np.log(_MAX_MISSED)]
        is_skewed = np.any(np.isfinite(doubts) & (doubts > _MAX_DOUBT))
        if len(doubts) > 1 and is_skewed and surface.dimension > FEW_DIMENSIONS:
            raise self._posterior.refusal(
                subject, "a mode is too far from Gaussian to estimate its probability"
            )

    def _integral(
        self,
        key: Array,
        atlas: Atlas,
        surface: Surface,
        starts: np.ndarray,
        num_proposals: int,
        subject: str,
    ) -> Integral:
        is_batched = self._fitter.is_batched
        try:
            with catching_solver_errors(), set_up_bar("importance sampling", num_proposals) as bar:
                padded = charts.padded(atlas)
                found = integrate(
                    key, padded, surface, starts, num_proposals, bar.update, is_batched=is_batched
                )
        except SolverRaised as error:
            raise solver_error(subject, error) from error
        if cause := doubt(found):
            raise self._posterior.refusal(subject, cause)
        return found


def _lifting(posterior: Posterior) -> Plan:
    """Charts take few rows best. A model that is too large for them either way is refused."""
    prepared, table = posterior.prepared.unlifted(), posterior.prepared.table.own
    noisy = {site.name: site.size for site in table.lifted if not site.is_inequality}
    way = Plan(None) if table.num_rows <= FEW_ROWS else posterior.run.state.plan
    has_many = table.num_rows > FEW_ROWS and sum(noisy.values()) >= 2 * table.num_latents
    if has_many and prepared.evaluator.traits.has_gradient and way.combinations is None:
        way = Plan(None, tuple(sorted(noisy)))
    surface = local_plan(prepared, way).surface(prepared.table, prepared.surface)
    require_chart_limits(table, surface, f"`{posterior.subject}`", "Use CoCoSMC for the evidence")
    return way
