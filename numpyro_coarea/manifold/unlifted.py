"""A surface with some lifted rows turned back into an ordinary likelihood.

The law of the latents stays the same. With no rows left, a step of RATTLE is a leapfrog step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.manifold.surface import Surface


def unlift(surface: Surface, kept: Indices, *, is_guarded: bool) -> Surface:
    """Keep these of the lifted rows, counted among themselves.

    The layout is the dense one, and the rows must allow reverse mode.
    """
    modes = surface.modes._replace(gradient="reverse")
    rows = np.r_[np.arange(surface.num_hard), surface.num_hard + kept.values].astype(int)
    return replace(
        surface,
        potential_fn=Partial(
            _Potential(kept, surface.num_lifted), surface.potential_fn, surface.rows_fn
        ),
        rows_fn=Partial(_Rows(Indices(rows), kept), surface.rows_fn),
        rounding=surface.rounding[rows],
        layout=DenseLayout(len(rows), surface.num_latents),
        num_lifted=len(kept),
        modes=modes if len(rows) else modes._replace(curvature=None),
        is_guarded=is_guarded,
        slacks=surface.slacks and surface.slacks.among(kept.values),
    )


# These are compared by value, so that compiled code is found again.
@dataclass(frozen=True)
class _Potential:
    kept: Indices
    num_lifted: int

    def __call__(
        self, potential_fn: Callable, rows_fn: Callable, latents: Array, eta: Array
    ) -> tuple[Array, Array]:
        residual, noise = rows_fn(latents)
        solved = -residual[len(residual) - self.num_lifted :] / noise
        potential, _ = potential_fn(latents, solved.at[self.kept.values].set(eta))
        is_kept = np.isin(np.arange(self.num_lifted), self.kept.values)
        return potential + jnp.sum(jnp.where(is_kept, 0, jnp.log(noise))), noise[self.kept.values]


@dataclass(frozen=True)
class _Rows:
    rows: Indices
    kept: Indices

    def __call__(self, rows_fn: Callable, latents: Array) -> tuple[Array, Array]:
        if not len(self.rows):
            return latents[:0], latents[:0]
        residual, noise = rows_fn(latents)
        return residual[self.rows.values], noise[self.kept.values]
