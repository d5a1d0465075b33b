"""A problem with one reading left out. Which one is data, so all of a kind share compiled code."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.manifold.jacobian.layout import DenseLayout
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, Values, run_model
from numpyro_coarea.model.table import Site, SiteTable

_IDLE = "(left out)"


class Omissions:
    """A reading's row gives way to 0 + 1·η = 0, with no density, which integrates to one."""

    def __init__(self, prepared: Prepared, latents: np.ndarray) -> None:
        """`latents` are on the whole problem's surface, and so on each of the others."""
        self._prepared, self._latents = prepared, latents

    def problem_without(self, site: str, entry: int) -> Prepared:
        prepared, table, whole = self._prepared, self._prepared.table, self._prepared.surface
        rounding = np.array(whole.rounding)
        if is_hard := (site, entry) in table.hard_places:
            row = table.hard_places.index((site, entry))
            table, rounding = _with_idle_row(table), np.append(np.delete(rounding, row), 0)
        else:
            row = int(table.by_site(np.arange(table.num_rows))[site][entry])
            rounding[row] = 0
        without = self._without_hard if is_hard else self._without_lifted
        program = Program.of(prepared.model, table, partial(without, np.array([row], np.int32)))
        evaluator = replace(prepared.evaluator, program=program).with_surface(
            **program.functions,
            rounding=rounding.astype(whole.rounding.dtype),
            layout=DenseLayout(table.num_rows, table.num_latents),
            num_lifted=table.num_lifted,
        )
        omitted = replace(prepared, evaluator=evaluator, all_rows=evaluator)
        return replace(omitted, start=omitted.lift(self._latents))

    def _without_hard(
        self, row: np.ndarray, model: BoundModel, latents: Array, eta: Array
    ) -> Values:
        table = self._prepared.table
        values = run_model(model, table, latents, eta[:-1])[0]
        others = jnp.arange(table.num_rows - 1)
        residual = jnp.where(others < row, values.residual[:-1], values.residual[1:])
        return values._replace(residual=jnp.append(residual, 0), noise=jnp.append(values.noise, 1))

    def _without_lifted(
        self, row: np.ndarray, model: BoundModel, latents: Array, eta: Array
    ) -> Values:
        table = self._prepared.table
        values, _, rows = run_model(model, table, latents, eta)
        etas = table.by_site(jnp.pad(eta, (table.num_hard, 0)))
        log_densities = jnp.concatenate(
            [
                rows[site.name].log_densities(etas[site.name].reshape(site.shape)).ravel()
                for site in table.lifted
            ]
        )
        is_out = jnp.arange(table.num_rows) == row
        return values._replace(
            potential=values.potential + log_densities[row - table.num_hard].sum(),
            residual=jnp.where(is_out, 0, values.residual),
            noise=jnp.where(is_out[table.num_hard :], 1, values.noise),
        )


def _with_idle_row(table: SiteTable) -> SiteTable:
    """In place of a hard one. Only the numbers of rows are right."""
    rest = Site(_IDLE, (table.num_hard - 1,), Indices(np.arange(table.num_hard - 1)))
    return replace(table, hard=(rest,), lifted=(*table.lifted, Site(_IDLE, ())))
