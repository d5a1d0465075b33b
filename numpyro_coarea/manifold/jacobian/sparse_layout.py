"""A Jacobian with a block-diagonal or banded core, and a few dense rows and columns around it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.manifold.jacobian.banded import Banded
from numpyro_coarea.manifold.jacobian.derivatives import Mode, VectorFn, jacobian, push_forward
from numpyro_coarea.manifold.jacobian.factors import (
    Blocks,
    Dense,
    Factor,
    SharedColumns,
    SharedRows,
    take,
)
from numpyro_coarea.manifold.jacobian.layout import with_noise_columns


class Entries(NamedTuple):
    passes: Array  # (core row, colour): A times the sum of each colour's columns
    shared_rows: Array


@dataclass(frozen=True)
class Core:
    """Where the core's factor finds its numbers, and its rows and coordinates. -1 is padding."""

    is_banded: bool
    sources: Indices  # (group, row, coordinate), into the passes, the noise and a final one
    rows: Indices
    row_slots: Indices
    columns: Indices
    slots: Indices

    def factorize(self, passes: Array, noise: Array) -> Factor:
        numbers = jnp.concatenate([passes.ravel(), noise, jnp.ones(1, passes.dtype)])
        groups = take(numbers, self.sources)
        indices = {"rows": self.rows, "columns": self.columns, "slots": self.slots}
        if self.is_banded:
            own, ahead = jnp.split(groups.mT, 2, axis=-1)
            return Banded.of(own, ahead, row_slots=self.row_slots, **indices)
        return Blocks(jax.vmap(Dense.of)(groups), **indices)


@dataclass(frozen=True)
class SparseLayout:
    """Latents of one colour share no core row, so one forward pass finds all their entries."""

    colours: Indices  # of each latent; the shared ones have the last colours to themselves
    owners: Indices  # (core row, colour): the latent that each entry belongs to
    core_rows: Indices
    shared_rows: Indices
    shared_columns: Indices
    core: Core  # with the lifted rows' noise
    damped_core: Core  # with noise on every row
    num_lifted: int

    @property
    def preferred_modes(self) -> tuple[Mode, ...]:
        return ("forward",)

    @property
    def num_passes(self) -> int:
        return self.owners.values.shape[1] + len(self.shared_rows)

    def size(self, num_lifted: int) -> int:
        border = len(self.shared_rows) + len(self.shared_columns)
        dense = border * (len(self.colours) + num_lifted)
        return dense + self.core.sources.values.size + self.owners.values.size

    def linearize(self, fn: VectorFn, x: Array, mode: Mode) -> tuple[Array, Entries, Any]:
        seeds = self.colours.values == np.arange(self.owners.values.shape[1])[:, None]
        value, passes, aux = push_forward(fn, x, jnp.asarray(seeds))
        shared = jnp.zeros((0, len(x)), x.dtype)
        if len(self.shared_rows):
            shared = jacobian(lambda x: (fn(x)[0][self.shared_rows.values], None), x, "reverse")[1]
        return value, Entries(passes[self.core_rows.values], shared), aux

    def apply(self, entries: Entries, vector: Array) -> Array:
        core = jnp.sum(entries.passes * take(vector, self.owners), axis=1)
        return self._by_row(core, entries.shared_rows @ vector)

    def row_sizes(self, entries: Entries) -> Array:
        return self._by_row(*(jnp.max(jnp.abs(part), axis=1) for part in entries))

    def factorize(self, entries: Entries, noise: Array) -> Factor:
        core = self.core if len(noise) == self.num_lifted else self.damped_core
        factor = core.factorize(entries.passes, noise)
        if len(self.shared_columns):
            columns = entries.passes[:, -len(self.shared_columns) :]
            factor = SharedColumns.of(factor, columns, self.shared_columns)
        if len(self.shared_rows):
            num_hard = len(self.core_rows) + len(self.shared_rows) - len(noise)
            rows = with_noise_columns(
                entries.shared_rows, noise, self.shared_rows.values - num_hard
            )
            factor = SharedRows.of(factor, rows, self.core_rows, self.shared_rows)
        return factor

    def _by_row(self, core: Array, shared: Array) -> Array:
        order = np.concatenate([self.core_rows.values, self.shared_rows.values])
        return jnp.concatenate([core, shared])[np.argsort(order)]
