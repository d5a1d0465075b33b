"""Hard constraints replaced by a penalty, and the guided sampler that follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from numpyro_coarea._util.arguments import require_counts, require_positive
from numpyro_coarea._util.batching import map_rows
from numpyro_coarea.baselines.draws import Draws
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.flat import FlatModel
from numpyro_coarea.model.prior import draw_prior
from numpyro_coarea.model.sites import distribution, unwrap
from numpyro_coarea.model.traces import is_constraint, is_hard


class soft_penalty(Messenger):
    """Biased: the model with `noise` on every hard site, for NUTS, SVI or CoCoS to sample.

    The bias is of the order of noise², and NUTS slows down as the noise falls.

    Args:
        fn: the model.
        noise: the standard deviation.

    Raises:
        ConstraintError: if `noise` is not positive.

    Examples:
        >>> soft = baselines.soft_penalty(problems.curve(), noise=0.1)
        >>> density, _ = numpyro.infer.util.log_density(soft, (0.0,), {}, {"theta": np.ones(2)})
        >>> bool(np.isfinite(density))
        True
    """

    def __init__(self, fn: Callable | None = None, *, noise: float) -> None:
        require_positive(noise=noise)
        super().__init__(fn)
        self._penalty_noise = noise

    def process_message(self, msg: dict[str, Any]) -> None:
        if is_constraint(msg) and is_hard(msg):
            base, mask = unwrap(msg["fn"])
            value = jnp.broadcast_to(base.loc, msg["fn"].shape())
            fn, _ = distribution(msg["name"], value, None, self._penalty_noise)
            msg["fn"] = fn.mask(mask)


def guided_langevin(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    noise: float,
    num_samples: int = 1000,
    num_steps: int = 1000,
    step_size: float | None = None,
    progress_bar: bool = True,
) -> Draws:
    """Biased: prior draws after unadjusted Langevin steps on the `soft_penalty` posterior.

    The bias comes from the noise, the step size and the finite number of steps, and vanishes with
    them. No step drifts further than 1. Draws at which the model fails lower `acceptance`.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        noise: the standard deviation that stands in for each exact reading.
        num_samples: how many draws.
        num_steps: of each walk.
        step_size: h in x ← x − h∇U + √(2h)·ξ. By default a fifth of the inverse of the median
            curvature of U under the prior.
        progress_bar: whether to show progress.

    Returns:
        The `Draws`.

    Raises:
        ConstraintError: if a prior is improper, or nearly every walk fails.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve()
        >>> found = baselines.guided_langevin(key, model, (0.0,), noise=0.1, progress_bar=False)
        >>> found.samples["theta"].shape
        (1000, 2)
    """
    require_counts(2, num_samples=num_samples)
    require_counts(num_steps=num_steps)
    flat = FlatModel(soft_penalty(model, noise=noise), model_args, model_kwargs)
    table, bound = flat.table, flat.model

    @jax.grad
    def gradient(point: Array) -> Array:
        seeded = handlers.seed(bound.fn, 0)
        return potential_energy(seeded, bound.args, bound.kwargs, table.unflatten(point))

    keys = jax.random.split(key, (2, num_samples))
    starts = map_rows(lambda key: draw_prior(flat, key).point, keys[0])
    if step_size is None:
        step_size = 0.2 / float(np.nanmedian(map_rows(partial(_curvature, gradient), starts)))
    require_positive(step_size=step_size)

    def step(point: Array, key: Array) -> tuple[Array, None]:
        drift = step_size * gradient(point)
        kick = jnp.sqrt(2 * step_size) * jax.random.normal(key, point.shape, point.dtype)
        return point - drift / jnp.maximum(1, jnp.linalg.norm(drift)) + kick, None

    def walk(start: tuple[Array, Array]) -> Array:
        return lax.scan(step, start[0], jax.random.split(start[1], num_steps))[0]

    progress = "guided Langevin" if progress_bar else None
    points = map_rows(walk, (starts, keys[1]), progress=progress)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) < 2:
        raise ConstraintError(
            f"{table.site_names()}: the model failed on nearly every walk. Lower `step_size`."
        )
    return Draws(flat.unflatten(points), len(points), len(points) / num_samples)


def _curvature(gradient: Callable, point: Array) -> Array:
    """Along the gradient, which the stiffest direction dominates."""
    slope, offset = gradient(point), 1e-2
    nearby = point - offset * slope / jnp.linalg.norm(slope)
    return jnp.linalg.norm(gradient(nearby) - slope) / offset
