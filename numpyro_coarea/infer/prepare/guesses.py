"""Points that an earlier fit visited, from which the search for modes also begins."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import Message, Trace, is_latent, unconstrained


@dataclass(frozen=True, eq=False)
class Guesses:
    """They are in the sites' own values, so a prior may change its support.

    Attributes:
        shapes: of that fit's latent sites.
        draws: of those, by site. It is empty if the fit did not keep them all.
    """

    shapes: dict[str, tuple[int, ...]]
    draws: dict[str, np.ndarray]

    def require_sites(self, trace: Trace) -> None:
        new = {name: np.shape(site["value"]) for name, site in trace.items() if is_latent(site)}
        faults = []
        for name in sorted({*new, *self.shapes}):
            if name not in self.shapes:
                faults.append(f"'{name}' is not in that fit")
            elif name not in new:
                faults.append(f"'{name}' is not in this model")
            elif self.draws and new[name] != self.shapes[name]:
                faults.append(f"'{name}' had shape {self.shapes[name]}, and now has {new[name]}")
        if faults:
            raise ConstraintError(
                f"`init_from` needs the same latent sites, but {'; '.join(faults)}. Priors, data "
                "and readings may change. For other latents, leave `init_from` out."
            )

    def first(self, model: BoundModel) -> dict[str, Array]:
        """As `init_params` would give it. The model runs nowhere else, since it might not end."""

        def fill(site: Message) -> np.ndarray | None:
            draws = self.draws.get(site["name"], np.zeros((0, 0)))
            return draws[0] if draws.shape[1:] == site["fn"].shape() and len(draws) else None

        self.require_sites(trace := model.trace(fill=fill, is_draw=True))
        return unconstrained(trace)

    def latents(self, model: BoundModel, table: SiteTable) -> np.ndarray:
        """Unconstrained, without those that the new prior rules out."""
        if not self.draws:
            return np.zeros((0, table.num_latents))
        draws = jax.tree.map(lambda each: each.astype(jax.numpy.result_type(float)), self.draws)
        found = fetch(model.staged(partial(_flattened, table), draws)(draws))
        return found[np.isfinite(found).all(axis=1)]


def _flattened(table: SiteTable, model: BoundModel, draws: dict[str, Array]) -> Array:
    return lax.map(lambda draw: table.flatten(unconstrained(model.trace_with(draw))), draws)
