"""Whether the pieces of a loop would jump if their states were off by rounding, as they will be.

A join holds only to a tolerance. So a state that the loop hits exactly, such as a clock at 7 or a
store at 0, comes out a little to either side, and `t % 7 == 0` or `store > 0` is then wrong.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.model.series.program import Series

_LONG_MOVE = 1e-3  # relative


def jumps_with_rounding(series: Series, points: np.ndarray) -> bool:
    """`points` are some values of the model's own latents."""
    size, limits = points.shape[1], np.finfo(points.dtype)
    if (num_states := series.table.num_latents - size) == 0:
        return False
    direction = np.pad(generic_direction(num_states), (size, 0)).astype(points.dtype)
    short = max(16 * limits.eps, 1e-10)
    lengths = np.array([0, short, -short, _LONG_MOVE, -_LONG_MOVE], points.dtype)

    def jumps(latents: Array) -> Array:
        at = series.simulated(latents)
        move = direction * (jnp.abs(at) + limits.tiny**0.25)
        outputs = lax.map(lambda length: series.outputs(at + length * move), lengths)
        has_blown_up = ~jnp.isfinite(at).all()
        return jnp.stack([_jumps(each.astype(float)) for each in outputs]).any() & ~has_blown_up

    # Once may be chance: a long path passes close to any threshold.
    return call_staged(lambda points: lax.map(jumps, points), points).sum() >= 2


def _jumps(values: Array) -> Array:
    """The short moves change some entry about as much as the long ones, and by more than noise."""
    is_finite, changes = jnp.isfinite(values[0]), jnp.abs(values[1:] - values[0])
    noise = jnp.finfo(values.dtype).eps ** 0.5 * jnp.abs(values[0]).max(initial=0, where=is_finite)
    return jnp.any(is_finite & (changes[:2] > jnp.maximum(changes[2:] / 2, noise)))
