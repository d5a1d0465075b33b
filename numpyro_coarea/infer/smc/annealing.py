"""The adaptive loop of CoCoSMC: reweight, resample and move, from the prior to the surface."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import optimize, special, stats
from tqdm.auto import tqdm

from numpyro_coarea._util.batching import over_devices
from numpyro_coarea._util.weights import effective_count, resample
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.smc.particles import Moved, ParticleKernel
from numpyro_coarea.infer.smc.tempering import Path, Temperature, edge_shift, typical_widths
from numpyro_coarea.model.pins import log_density_of_pins
from numpyro_coarea.model.traces import log_likelihood, log_prior

_ESS_SHARE = 0.7  # that each stage keeps
_MAX_STAGES = 400
# Stopping at a finite width biases by its square, and each further stage adds noise. So stop when
# nine particles in ten are this near the surface, in the prior's scale and in potential.
_NEAR, _FLAT = 0.035, 0.15
# The last tenth may be a branch whose weight is still growing. So all but one particle in a
# thousand must be nearly as near, as they are on a plane, which bounds the share misweighed.
_SHARES, _ALLOWANCES = [0.9, 0.999], np.array([[1], [2.5]])
_MAX_PRECISION = 1e24


@dataclass(frozen=True)
class Record:
    log_evidence: float
    log_evidence_se: float
    num_stages: int
    smallest_ess_share: float
    effective_ancestors: float
    lost_share: float
    has_converged: bool
    failure_counts: np.ndarray
    half_log_det: np.ndarray
    tolerance: float


class Annealer:
    """The compiled parts, for one problem."""

    def __init__(self, prepared: Prepared) -> None:
        model, unflatten = prepared.model, prepared.table.unflatten
        self.prepared, self.kernel = prepared, ParticleKernel(prepared.surface)
        self._likelihood = lambda x: log_likelihood(model.trace_at(unflatten(x)))
        self._rows = over_devices(lambda surface, x: surface.rows_fn(x))

        def drawn_density(_: None, x: Array) -> Array:
            trace = model.trace_at(unflatten(x))
            return log_prior(trace, unflatten(x)) - log_density_of_pins(trace)

        self._prior = over_devices(drawn_density)
        self._density = over_devices(lambda shared, each: Path.log_density(*shared, *each))

    def run(self, key: Array, latents: np.ndarray, bar: tqdm) -> tuple[np.ndarray, Record]:
        """Carry draws from the prior to equally weighted draws from the posterior."""
        exact, count = self.prepared.surface, len(latents)
        rows = self._rows(exact, latents)
        path = Path(exact, typical_widths(rows[0]), self._likelihood)
        scale = prior_scale = _spread(latents)
        temperature, density = Temperature(0.0, True), self._prior(None, latents)
        ancestors, log_evidence, shares = np.arange(count), 0.0, []
        moved = Moved(latents, 0.5, latents, np.zeros(0))
        for stage in range(_MAX_STAGES):

            def log_weights(at: Temperature, then: tuple = (latents, rows, density)) -> np.ndarray:
                new = self._density((path, _typed(at, then[0])), then[:2])
                with np.errstate(invalid="ignore"):
                    return np.nan_to_num(new - then[2], nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

            temperature = self._next(temperature, edge_shift(exact, *rows), log_weights)
            weights = log_weights(temperature)
            log_evidence += special.logsumexp(weights) - np.log(count)
            shares.append(_ess(weights) / count)
            resample_key, move_key = jax.random.split(jax.random.fold_in(key, stage))
            chosen = resample(resample_key, weights)
            ancestors, at = ancestors[chosen], _typed(temperature, latents)
            moved = self.kernel.move(
                move_key, path.surface(at, scale), latents[chosen], moved.step_size
            )
            latents, rows = moved.latents, self._rows(exact, moved.latents)
            density = self._density((path, at), (latents, rows))
            scale = prior_scale / np.maximum(1, prior_scale * _spread(moved.gradients, otherwise=0))
            bar.set_postfix_str(f"width {temperature.precision**-0.5:.2g}", refresh=False)
            bar.update()
            has_converged = not temperature.is_soft and self._is_near(latents)
            if has_converged or temperature.precision >= _MAX_PRECISION:
                break
        if temperature.is_soft:
            raise self._error(f"the data were not reached in {stage + 1} stages")

        final_key, move_key = jax.random.split(jax.random.fold_in(key, _MAX_STAGES))
        latents, *_, holds = self.kernel.project(exact, latents)
        is_found = np.isfinite(latents).all(axis=1)
        if not (is_kept := is_found & holds).any():
            raise self._error("no particle could be projected onto the surface")
        chosen = resample(final_key, np.where(is_kept, 0, -np.inf))
        latents, ancestors = latents[chosen], ancestors[chosen]
        if exact.num_hard and exact.dimension:
            moved = self.kernel.move(
                move_key, replace(exact, scale=scale), latents, moved.step_size
            )
            latents = moved.latents
        _, half_log_det, tolerance, _ = self.kernel.project(exact, latents)
        # Each prior draw's share of the final particles is its share of the evidence, so the
        # spread of those shares gives the error (Chan and Lai, 2013), poor mixing included.
        families = np.bincount(ancestors, minlength=count) / count
        return latents, Record(
            log_evidence=float(log_evidence + np.log(is_kept.mean())),
            log_evidence_se=float(np.linalg.norm(families - 1 / count)),
            num_stages=stage + 1,
            smallest_ess_share=min(shares),
            effective_ancestors=float(1 / np.sum(families**2)),
            lost_share=float(1 - is_found.mean()),
            has_converged=has_converged,
            failure_counts=moved.failure_counts,
            half_log_det=half_log_det,
            tolerance=float(np.median(tolerance)),
        )

    def _next(self, now: Temperature, edge: np.ndarray, log_weights: Callable) -> Temperature:
        """The coldest temperature that keeps enough of the effective sample size."""
        warmest = max(now.precision, 1 / _MAX_PRECISION)
        now = now if now.precision > 0 else now._replace(shift=edge)
        # Particles at which the model fails are lost at any temperature, so they do not count.
        wanted = _ESS_SHARE * _ess(log_weights(now._replace(precision=warmest)))
        if wanted == 0:
            raise self._error("the model is NaN or impossible at every particle")
        hardened = now._replace(precision=warmest, is_soft=False)
        if now.is_soft and now.precision > 0 and _ess(log_weights(hardened)) >= wanted:
            return hardened
        if (move := np.where(np.abs(edge) < np.abs(now.shift), edge - now.shift, 0)).any():
            now, has_arrived = _shifted(now, move, lambda at: _ess(log_weights(at)) - wanted)
            if not has_arrived:
                return now

        def surplus(log_precision: float) -> float:
            return _ess(log_weights(now._replace(precision=np.exp(log_precision)))) - wanted

        low, high = np.log(warmest), np.log(_MAX_PRECISION)
        if surplus(high) >= 0:
            return hardened._replace(precision=_MAX_PRECISION)
        return now._replace(precision=np.exp(optimize.brentq(surplus, low, high, xtol=1e-3)))

    def _is_near(self, latents: np.ndarray) -> bool:
        exact = self.prepared.surface
        if not exact.num_hard:
            return True
        gaps = np.nan_to_num(self.kernel.nonlinearity(exact, latents), nan=np.inf)
        quantiles = np.quantile(gaps, _SHARES, axis=1, method="lower")
        return bool(np.all(quantiles <= _ALLOWANCES * [_NEAR, _FLAT]))

    def _error(self, cause: str) -> ConstraintError:
        return ConstraintError(
            f"{self.prepared.table.site_names()}: {cause}. Use more particles, a prior that is "
            "nearer the data, or a larger `noise`."
        )


def _shifted(now: Temperature, move: np.ndarray, surplus: Callable) -> tuple[Temperature, bool]:
    """As far along `move` as leaves a surplus of effective particles, and whether that is all."""

    def at(share: float) -> Temperature:
        return now._replace(shift=now.shift + share * move)

    if surplus(at(1)) >= 0:
        return at(1), True
    return at(optimize.brentq(lambda share: surplus(at(share)), 0, 1, xtol=1e-3)), False


def _typed(temperature: Temperature, like: np.ndarray) -> Any:
    precision, is_soft, shift = temperature
    return Temperature(
        np.asarray(precision, like.dtype), np.bool_(is_soft), np.asarray(shift, like.dtype)
    )


def _spread(values: np.ndarray, otherwise: float = 1) -> np.ndarray:
    spread = stats.iqr(np.nan_to_num(values), axis=0, scale="normal")
    return np.where(spread > 0, spread, otherwise).astype(values.dtype)


def _ess(log_weights: np.ndarray) -> float:
    return effective_count(np.exp(log_weights - np.nan_to_num(log_weights.max())))
