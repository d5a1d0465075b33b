"""A log-determinant from products with J and Jᵀ alone. Too noisy for an acceptance ratio."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import require_counts
from numpyro_coarea._util.lanczos import ritz_quadratures
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.preparation import unit_surface
from numpyro_coarea.model.flat import FlatModel


class Estimate(NamedTuple):
    value: float
    standard_error: float


def hutchinson_log_det(
    key: Array,
    model: Callable,
    sample: Mapping[str, Any],
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    num_probes: int = 32,
) -> Estimate:
    """log det G at one draw, as the mean of zᵀ(log G)z over random signs z.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        sample: one draw, by site.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        num_probes: how many vectors of signs.

    Returns:
        A named tuple of its `value` and `standard_error`. No sampler uses this estimate.

    Raises:
        ConstraintError: if the draws lack a latent site, or the model has no constraint with data.

    Examples:
        >>> key, point = jax.random.key(0), {"theta": np.zeros(2)}
        >>> found = diagnostics.hutchinson_log_det(key, problems.curve(), point, (0.0,))
        >>> round(found.value, 2)  # log 5
        1.61
    """
    require_counts(2, num_probes=num_probes)
    flat = FlatModel(model, model_args, model_kwargs)
    (point,) = flat.flatten({name: value[None] for name, value in flat.latents(sample).items()})
    surface = unit_surface(flat.model)
    _, pull_back = jax.vjp(surface.residual, surface.lift(point))
    # Transposing the pull-back needs no forward-mode rule, which many solvers lack.
    probes = jax.random.rademacher(key, (num_probes, surface.num_rows), point.dtype)
    push_forward = jax.linear_transpose(pull_back, probes[0])
    times_gram = jax.jit(lambda vector: push_forward(pull_back(vector))[0])
    values = [_log_quadratic_form(times_gram, probe) for probe in np.asarray(probes)]
    return Estimate(float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(num_probes)))


def _log_quadratic_form(times_gram: Callable, probe: np.ndarray) -> float:
    """Lanczos quadrature, run until it converges: the standard error would hide a truncation."""
    estimate = np.inf
    for nodes, weights in ritz_quadratures(times_gram, probe, len(probe)):
        if not nodes[0] > 10 * np.finfo(probe.dtype).eps * nodes[-1]:
            raise ConstraintError(
                "G is not finite here, or too badly conditioned for products with it. "
                "Use `log_sensitivity`, which factorises J."
            )
        previous, estimate = estimate, weights @ np.log(nodes)
        if abs(estimate - previous) < 1e-6:
            break
    return float(estimate)
