"""Whether an inequality's value rests exactly on its bound, as a clipped or rounded one does.

A slack covers only what lies strictly inside. So the part of the prior that rests on the bound
satisfies the inequality, and yet would never be drawn.
"""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.staging import call_staged
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import from_prior
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.throws import SolverThrew, catching_throws
from numpyro_coarea.model.traces import Message, is_inequality

_NUM_DRAWS, _COSTLY_DRAWS = 512, 16
_COMMON = 0.05  # a rarer tie may be an underflow, far out in a vague prior


def require_no_ties(model: BoundModel) -> None:
    def ties(key: Array) -> dict[str, Array]:
        sites = model.trace(key, from_prior).items()
        return {name: _is_tied(site) for name, site in sites if is_inequality(site)}

    is_costly = solvers_in(jax.make_jaxpr(lambda: ties(jax.random.key(0)))())
    count, found = _COSTLY_DRAWS if is_costly else _NUM_DRAWS, {}
    with suppress(SolverThrew), catching_throws():
        found = call_staged(lambda: lax.map(ties, jax.random.split(jax.random.key(0), count)))
    for name, is_tied in found.items():
        if not is_tied.any():
            continue
        shares = is_tied.mean(axis=0)
        place = [int(i) for i in np.unravel_index(shares.argmax(), shares.shape)]
        message = (
            f"Site '{name}'{place or ''} equals its bound exactly in {shares.max():.1%} of the "
            "prior's draws, as a clipped, rounded or switched-off value does. Only values strictly "
            "inside are sampled, so those would be left out. Bound what is inside the clip or the "
            "rounding, and make a bound that cannot be broken None or infinite."
        )
        if shares.max() >= _COMMON:
            raise ConstraintError(message)
        warn(message)


def _is_tied(site: Message) -> Array:
    bound, is_used = unwrap(site["fn"])
    is_on_end = (bound.loc == bound.lower) | (bound.loc == bound.upper)
    return is_on_end & jnp.isfinite(bound.loc) & (bound.lower < bound.upper) & is_used
