"""What `init_from` keeps of an earlier fit. It is only a guess, so each part is tested."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea._util.weights import far_apart
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.chain.state import CoCoSState
from numpyro_coarea.infer.options import Options
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.prepare.guesses import Guesses
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.run import Run, run_of
from numpyro_coarea.manifold.atlas.pilots import inefficiency_of
from numpyro_coarea.manifold.atlas.reuse import Precedent

_NUM_GUESSES, _NUM_COMPARED = 24, 512  # draws
_FEWEST_WEIGHTS = 30
_NEAR = 8.0  # scales; two draws differ by 5.5 in the worst of 10,000 latents
_WIDEST = 1.75  # of an old scale, over the new prior's


@dataclass(frozen=True)
class Tuning:
    """What warm-up learnt, and a point at which that held. The scales may be the prior's still."""

    plan: Plan
    step_size: float
    scale: np.ndarray
    latents: np.ndarray
    has_own_scales: bool


@dataclass(frozen=True, eq=False)
class WarmStart:
    """It holds arrays alone, so a kernel that has one can be pickled."""

    guesses: Guesses
    precedent: Precedent | None = None
    tuning: Tuning | None = None

    @classmethod
    def of(cls, fit: Any) -> "WarmStart":
        if isinstance(fit, MCMC):
            return _from_run(run_of(fit))
        if not hasattr(fit, "_as_warm_start"):
            hint = " Open a file with `load` first." * isinstance(fit, str | PathLike)
            raise ConstraintError(
                "`init_from` takes the result of `laplace`, or a finished MCMC or CoCoSMC, not "
                f"{type(fit).__name__}.{hint}"
            )
        return fit._as_warm_start()

    def prepared(self, request: Request, prepare: Callable[[Request], Prepared]) -> Prepared:
        """From the usual start where there is one, so that a poor guess has no model refused."""
        request = replace(request, guesses=self.guesses)
        try:
            return prepare(request)
        except ConstraintError:
            if request.is_default and not is_traced(request.model.leaves):
                with suppress(ConstraintError):
                    return prepare(replace(request, init_params=self.guesses.first(request.model)))
            raise

    def tuned(self, choice: Choice, prepared: Prepared, options: Options) -> Choice:
        """With the earlier step size and scales, if they are for these moves and this region."""
        old, plan = self.tuning, choice.plan
        is_left = options.step_size == Options.step_size and options.inverse_mass_matrix is None
        if not (old and is_left and options.adapt_step_size and options.adapt_mass_matrix):
            return choice._replace(is_tuned=False)
        size = len(old.latents)
        is_alike = _moves(old.plan) == _moves(plan) and not (plan.dense or plan.is_billiard)
        if is_alike and (old.scale.shape, size) == (choice.scale.shape, len(prepared.own_latents)):
            if not old.has_own_scales:  # so its step size is in units of any prior
                return choice._replace(step_size=old.step_size)
            here = prepared.start if choice.starts is None else choice.starts[0]
            gaps = here[:size] * prepared.surface.scale[:size] - old.latents
            is_near = np.all(np.abs(gaps) < _NEAR * old.scale[:size])
            if (is_near or choice.is_tuned) and np.all(old.scale < _WIDEST * choice.scale):
                scale = old.scale.astype(choice.scale.dtype)
                return choice._replace(scale=scale, step_size=old.step_size)
        return choice._replace(is_tuned=False)


def guesses_among(samples: dict[str, Any], count: int = _NUM_GUESSES) -> Guesses:
    """Draws that are far apart, so that each mode is likely to have one."""
    step = -(-len(next(iter(samples.values()))) // _NUM_COMPARED)
    draws = {name: np.array(each[::-step], float) for name, each in samples.items()}
    chosen = far_apart(np.hstack([each.reshape(len(each), -1) for each in draws.values()]), count)
    return Guesses({name: each[chosen] for name, each in draws.items()})


def _from_run(run: Run) -> WarmStart:
    if run.state is None or not isinstance(z := getattr(run.state, "z", None), dict):
        raise ConstraintError("`init_from` needs a finished run of a model. Call `mcmc.run` first.")
    state = run.shared if isinstance(run.state, CoCoSState) else None
    first = 0 if run.settings.num_chains > 1 else ...
    # After `mcmc.warmup` alone the draws are zeros.
    has_draws = state is None or np.all(state.i > state.adapt_state.schedule.num_warmup)
    if not (has_draws and isinstance(run.samples, dict) and set(z) <= set(run.samples)):
        constrain = run.kernel.postprocess_fn(run.args, run.kwargs)
        last = constrain(jax.tree.map(lambda leaf: leaf[first], z))
        samples = {name: np.asarray(last[name])[None] for name in z}
    else:
        samples = {name: np.concatenate(np.asarray(run.samples[name])) for name in z}
    if state is not None and _has_one_chart(state):  # its mean is near its mode
        samples = {name: each.mean(axis=0, keepdims=True) for name, each in samples.items()}
    guesses = guesses_among(samples)
    if state is None:
        return WarmStart(guesses)
    latents = np.concatenate([np.ravel(state.z[name][first]) for name in sorted(z)])
    adapted = state.adapt_state
    scale = np.sqrt(adapted.inverse_mass_matrix[first])
    is_given = run.kernel._options.inverse_mass_matrix is not None  # type: ignore[attr-defined]
    has_own_scales = is_given or bool(adapted.schedule.window_ends.any())
    tuning = Tuning(state.plan, float(adapted.step_size[first]), scale, latents, has_own_scales)
    return WarmStart(guesses, _precedent(state, first), tuning)


def _has_one_chart(state: CoCoSState) -> bool:
    return state.atlas is not None and np.isfinite(state.atlas.log_share).sum() == 1


def _precedent(state: CoCoSState, chain: Any) -> Precedent | None:
    if state.atlas is None or (jumps := state.jumps) is None:
        return None
    log_weights = np.asarray(jumps.log_weights[chain], float).ravel()
    log_weights = log_weights[~np.isnan(log_weights)]
    # Autoregressive jumps stay near the chain, and so flatter the charts.
    if len(log_weights) < _FEWEST_WEIGHTS or jumps.correlation is not None:
        return Precedent(state.atlas)
    unsolved, solves = np.mean(log_weights == -np.inf), jumps.entries[chain][:, -2].mean()
    return Precedent(state.atlas, inefficiency_of(log_weights), float(unsolved), float(solves))


def _moves(plan: Plan) -> tuple:
    return plan.local, plan.unlifted, plan.dense, plan.has_short_moves, plan.is_low_budget
