"""Latent sites that are drawn step by step, each value about the one before.

Under a diagonal mass such a path moves one value at a time. So its steps are lifted, as noisy
readings are: the shocks become coordinates, and the path follows them. The site keeps its own
density, so the law is the same whatever is read here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.series.cutting import MIN_STEPS
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Message


class Steps(NamedTuple):
    """residual + noise·η = 0 for each value, where η is standard normal or else Student's."""

    residual: Array
    noise: Array
    df: Array | None = None

    def excess_potential(self, eta: Array) -> Array:
        """What lifting adds to U. The density moves from the path to η, with its Jacobian."""
        law = dist.Normal() if self.df is None else dist.StudentT(self.df, validate_args=False)
        moved = law.log_prob(-self.residual / self.noise) - law.log_prob(eta)
        return jnp.sum(moved - jnp.log(self.noise))


def stepwise_sites(model: BoundModel, table: SiteTable) -> dict[str, int]:
    """The long ones whose steps depend on the path, each with the axis of its time."""
    axes: dict[str, int] = {}

    def laws(params: dict[str, Array]) -> dict[str, Any]:
        trace = model.trace_at(params)
        for site in table.latents:
            axis, steps = _time_axis(trace[site.name]), read_steps(trace[site.name])
            fits = steps is not None and steps.residual.shape == site.shape != ()
            if fits and axis is not None and site.shape[axis] >= MIN_STEPS:
                axes[site.name] = axis
        looped = (name for name in axes if "_control_flow_done" in trace[name])
        return {name: sum(map(jnp.sum, jax.tree.leaves(trace[name]["fn"]))) for name in looped}

    params = {s.name: jax.ShapeDtypeStruct(s.shape, jnp.result_type(float)) for s in table.latents}
    program, looped = jax.make_jaxpr(laws, return_shape=True)(params)
    depends = dependent_outputs(program, [name in looped for name in sorted(params)])
    independent = {
        name for name, follows in zip(sorted(looped), depends, strict=True) if not follows
    }
    return {name: axis for name, axis in axes.items() if name not in independent}


def read_steps(site: Message) -> Steps | None:
    fn, value = _untransformed(site)
    read = _FAMILIES.get(type(fn))
    if read is None:
        return None
    steps = read(fn, value)
    noise = jnp.broadcast_to(steps.noise, steps.residual.shape)
    return steps._replace(noise=jnp.where(noise > 0, noise, jnp.nan))


def _untransformed(site: Message) -> tuple[Any, Array]:
    """A LogNormal step is a Normal one in the logarithm, for example."""
    fn, value = unwrap(site["fn"])[0], site["value"]
    while isinstance(fn, dist.TransformedDistribution) and type(fn) not in _FAMILIES:
        if not all(isinstance(each, _INVERTIBLE) for each in fn.transforms):
            break
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        fn = unwrap(fn.base_dist)[0]
    return fn, value


def _time_axis(site: Message) -> int | None:
    if "_control_flow_done" in site:
        return 0
    fn = _untransformed(site)[0]
    return -fn.event_dim if isinstance(fn, _PATHS) else None


def _correlated(residual: Array, scale_tril: Array) -> Steps:
    factor = jnp.broadcast_to(scale_tril, residual.shape + residual.shape[-1:])
    noise = jnp.diagonal(factor, axis1=-2, axis2=-1)
    return Steps(noise * solve_triangular(factor, residual[..., None], lower=True)[..., 0], noise)


def _state_space(fn: Any, value: Array) -> Steps:
    initial = getattr(fn, "initial_value", jnp.zeros(1))  # NumPyro 0.19 always starts at zero
    first = jnp.broadcast_to(initial[..., None, :], value[..., :1, :].shape)
    before = jnp.concatenate([first, value[..., :-1, :]], axis=-2)
    return _correlated(before @ fn.transition_matrix.T - value, fn.scale_tril[..., None, :, :])


_PATHS = (dist.GaussianRandomWalk, dist.GaussianStateSpace)
_INVERTIBLE = (
    dist.transforms.AffineTransform,
    dist.transforms.ExpTransform,
    dist.transforms.SigmoidTransform,
    dist.transforms.SoftplusTransform,
)
_FAMILIES: dict[type, Callable[[Any, Array], Steps]] = {
    dist.Normal: lambda fn, value: Steps(fn.loc - value, fn.scale),
    dist.StudentT: lambda fn, value: Steps(fn.loc - value, fn.scale, fn.df),
    dist.MultivariateNormal: lambda fn, value: _correlated(fn.loc - value, fn.scale_tril),
    dist.GaussianRandomWalk: lambda fn, value: Steps(
        -jnp.diff(value, prepend=0), jnp.expand_dims(fn.scale, -1)
    ),
    dist.GaussianStateSpace: _state_space,
}
