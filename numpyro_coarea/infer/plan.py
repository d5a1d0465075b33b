"""What a chain does, as far as that changes its compiled code."""

from dataclasses import dataclass

import numpy as np
from jax.tree_util import register_static

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.manifold.unlifted import unlift
from numpyro_coarea.model.table import SiteTable


@register_static
@dataclass(frozen=True)
class Plan:
    """It is part of the state's structure, so a compiled loop is never reused under another.

    Attributes:
        local: the kind of local move.
        unlifted: the noisy sites that are sampled as ordinary likelihoods.
        is_batched: whether the jumps of a block are solved side by side.
        may_throw: whether the model has callbacks, through which solvers raise their errors.
        has_long_tails: whether NUTS must be left to run out its trajectories.
        is_searched: False if the user chose the start, so that no other basin was looked for.
        reason: why there are jumps, or none.
        dense: the latent sites in each dense block of the mass matrix.
    """

    local: str
    unlifted: tuple[str, ...] = ()
    is_batched: bool = False
    may_throw: bool = False
    has_long_tails: bool = False
    is_searched: bool = True
    reason: str = "it was asked for"
    dense: tuple[tuple[str, ...], ...] = ()

    @property
    def is_billiard(self) -> bool:
        return self.local == "billiard"

    def surface(self, table: SiteTable, lifted: Surface) -> Surface:
        if not self.unlifted:
            return lifted
        return unlift(lifted, Indices(self._kept(table)), is_guarded=self.may_throw)

    def position(self, table: SiteTable, lifted: AnyArray) -> AnyArray:
        """Positions, along the last axis, without the noise of the sites that are not lifted."""
        if not self.unlifted:
            return lifted
        return lifted[..., np.r_[: table.num_latents, table.num_latents + self._kept(table)]]

    def _kept(self, table: SiteTable) -> np.ndarray:
        is_kept = [site.name not in self.unlifted for site in table.lifted]
        return np.flatnonzero(np.repeat(is_kept, [site.size for site in table.lifted]))
