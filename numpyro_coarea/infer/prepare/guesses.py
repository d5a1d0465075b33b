"""Points that an earlier fit visited, from which the search for modes also begins."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel, error_name, is_simulated_error
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Message, Trace, is_constraint, is_latent, unconstrained


@dataclass(frozen=True, eq=False)
class Guesses:
    """Draws by latent site, in the sites' own values, so that a prior may change its support."""

    draws: dict[str, np.ndarray]

    def require_sites(self, trace: Trace) -> None:
        new = {name: np.shape(site["value"]) for name, site in trace.items() if is_latent(site)}
        old, faults = {name: each.shape[1:] for name, each in self.draws.items()}, []
        # The errors of simulated readings come and go with the readings.
        errors = {error_name(name) for name, site in trace.items() if is_constraint(site)}
        errors |= {name for name in new if is_simulated_error(trace[name])}
        for name in sorted({*new, *old} - errors):
            if name not in old:
                faults.append(f"'{name}' is not in that fit")
            elif name not in new:
                faults.append(f"'{name}' is not in this model")
            elif new[name] != old[name]:
                faults.append(f"'{name}' had shape {old[name]}, and now has {new[name]}")
        if faults:
            raise ConstraintError(
                f"`init_from` needs the same latent sites, but {'; '.join(faults)}. Priors, data "
                "and readings may change. For other latents, leave `init_from` out."
            )

    def first(self, model: BoundModel) -> dict[str, Array]:
        """As `init_params` would give it."""
        return _unconstrained(model, {name: each[0] for name, each in self.draws.items()})

    def latents(self, model: BoundModel, table: SiteTable) -> np.ndarray:
        """Unconstrained, without those that the new prior rules out."""
        draws = jax.tree.map(lambda each: each.astype(jax.numpy.result_type(float)), self.draws)
        found = fetch(model.staged(partial(_flattened, table), draws)(draws))
        return found[np.isfinite(found).all(axis=1)]


def _flattened(table: SiteTable, model: BoundModel, draws: dict[str, Array]) -> Array:
    return lax.map(lambda draw: table.flatten(_unconstrained(model, draw)), draws)


def _unconstrained(model: BoundModel, draw: dict[str, Any]) -> dict[str, Array]:
    def fill(site: Message) -> Array | None:
        return None if is_simulated_error(site) else draw.get(site["name"])

    return unconstrained(model.trace(fill=fill, is_draw=True))
