"""Whether a long series is read so noisily that cutting its loops does not pay."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.model.series.cutting import MIN_STEPS

# How many times the readings narrow the shocks' prior, at most. An AR(1) broke even near 12.
_LOOSE = 10
_KNOWN_NOISE = 0.1  # the spread of its logarithm


def is_loosely_read(prepared: PreparedSeries) -> bool:
    """Whether plain NUTS on the loop will beat its pieces, whose step costs a hundred gradients."""
    table, cut = prepared.table, prepared.surface
    needs_rows = table.own.num_hard or cut.slacks or prepared.search.series.stepwise
    if needs_rows or cut.modes.curvature is None:
        return False
    whole = prepared.unlifted()
    # A diagonal or a block will fit the shared latents, however well they are known.
    sizes = [site.size for site in whole.table.latents]
    is_shock = np.repeat(np.greater_equal(sizes, MIN_STEPS), sizes)

    def stiffness(latents: Array) -> Array:
        def misfit(move: Array) -> Array:
            return whole.surface.lift(latents + is_shock * whole.surface.scale * move)[len(move) :]

        _, forward = jax.linearize(misfit, 0 * latents)
        backward = jax.linear_transpose(forward, latents)

        def iterate(_: Array, vector: Array) -> Array:
            return backward(forward(vector / jnp.linalg.norm(vector)))[0]

        first = generic_direction(len(latents)).astype(latents.dtype)
        return jnp.linalg.norm(lax.fori_loop(0, 12, iterate, first)) ** 0.5

    def noise_spread(position: Array) -> Array:
        """Of its logarithm. An inferred noise that may be far smaller makes a funnel."""
        _, entries, noise = light.linearize(position)
        slope = jax.grad(lambda at: jnp.log(light.plain_potential(at)[1]).sum())(position)
        rows = jnp.maximum(1, jnp.sum(noise != light.plain_potential(position + 0.1)[1]))
        return jnp.linalg.norm(light.layout.factorize(entries, noise).tangent(slope)) / rows

    light = replace(cut, scale=prepared.first_scale)
    latents = whole.surface.scale * whole.start[: whole.table.num_latents]
    if not call_staged(stiffness, latents) < _LOOSE:
        return False
    return bool(call_staged(noise_spread, cut.rescaled(prepared.start, light.scale)) < _KNOWN_NOISE)
