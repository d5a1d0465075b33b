"""Prior draws moved onto the surface, as in physics-constrained flow matching (PCFM)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea._util.batching import map_rows
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea._util.trees import joined
from numpyro_coarea.baselines.draws import Draws, from_weighted
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.preparation import unit_surface
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.flat import FlatModel
from numpyro_coarea.model.prior import draw_prior

_MAX_STEPS = 50
_LEAST_SHARE = 2**-12


class _Iterate(NamedTuple):
    position: Array
    step: Array
    half_log_det: Array
    has_arrived: Array
    num_steps: Array


@obeying_progress_bar
def projection(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    num_samples: int = 1000,
    weighted: bool = False,
    progress_bar: bool = True,
) -> Draws:
    """Biased: prior draws after the steps x ← x − JᵀG⁻¹c, in unconstrained coordinates.

    A step is halved until it lowers ‖c‖. Draws that have not arrived after 50 steps are dropped,
    and lower `acceptance`. A noisy site's noise is drawn and projected with the latents. Other
    likelihoods weigh the prior draws.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        num_samples: how many draws.
        weighted: resample by 1/√det G. That is still biased, since projection moves mass along the
            surface in a way that no function of G undoes.
        progress_bar: whether to show progress.

    Returns:
        The `Draws`.

    Raises:
        ConstraintError: if a prior is improper, or hardly any draw arrives.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve()
        >>> found = baselines.projection(key, model, (0.0,), num_samples=100, progress_bar=False)
        >>> np.allclose(model.forward(found.samples["theta"].T), 0, atol=1e-6)
        True
    """
    require_counts(2, num_samples=num_samples)
    flat = FlatModel(model, model_args, model_kwargs)
    surface = unit_surface(flat.model)
    prior_key, resampling_key = jax.random.split(key)

    def draw(key: Array) -> tuple[Array, Array, Array]:
        start = draw_prior(flat, key)
        end = _project(surface, joined(start.point, start.eta))
        log_weight = start.log_likelihood - (end.half_log_det if weighted else 0)
        return surface.split(end.position)[0], log_weight, end.has_arrived

    progress = "projection" if progress_bar else None
    keys = jax.random.split(prior_key, num_samples)
    points, log_weights, has_arrived = map_rows(draw, keys, progress=progress)
    if has_arrived.sum() < 2:
        raise ConstraintError(
            f"{flat.table.site_names()}: Gauss–Newton reached the surface from "
            f"{has_arrived.sum()} of {num_samples} prior draws. Projection fails on this model."
        )
    samples = flat.unflatten(points[has_arrived])
    acceptance = float(np.mean(has_arrived))
    return from_weighted(resampling_key, samples, log_weights[has_arrived], acceptance)


def _project(surface: Surface, position: Array) -> _Iterate:
    def is_running(state: _Iterate) -> Array:
        return ~state.has_arrived & (state.num_steps < _MAX_STEPS) & jnp.isfinite(state.step).all()

    def advance(state: _Iterate) -> _Iterate:
        point = surface.point(state.position - state.step, with_force=False)
        step, misfit = point.factor.correction(point.residual), jnp.linalg.norm(point.residual)
        has_arrived = point.is_on_surface & point.is_finite

        # Full steps throw a few draws so far that they would dominate every moment.
        def is_too_long(share: Array) -> Array:
            trial = jnp.linalg.norm(surface.residual(point.position - share * step))
            return ~has_arrived & ~(trial < misfit) & (share > _LEAST_SHARE)

        step *= lax.while_loop(is_too_long, lambda share: share / 2, jnp.ones_like(misfit))
        half_log_det = point.factor.half_log_det
        return _Iterate(point.position, step, half_log_det, has_arrived, state.num_steps + 1)

    zero = jnp.zeros_like(position)
    start = _Iterate(position, zero, zero[0], jnp.bool_(False), jnp.int32(0))
    return lax.while_loop(is_running, advance, start)
