"""A model in which some noisy readings are exact, since their noise is below the rounding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rewriting import Rewriting, add_rows
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.sites import TAG, Exact, known, unwrap
from numpyro_coarea.model.traces import Message


def with_exact_readings(model: BoundModel, entries: Mapping[str, np.ndarray]) -> BoundModel:
    """`entries` mark them, in their sites' shapes. A site that keeps others gets a hard twin."""
    return replace(model, fn=_hardening.around(model.fn, entries))


class _hardening(Rewriting):
    def __init__(self, entries: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._entries = entries
        self.twins: dict[str, Any] = {}
        self.log_jacobians: list[Array] = []

    def add_sites(self) -> None:
        for name, fn in self.twins.items():
            add_rows(name, fn)
        if self.log_jacobians:
            numpyro.factor("(scale of exact readings)", sum(self.log_jacobians))

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or (is_exact := self._entries.get(msg["name"])) is None:
            return
        rows, (base, mask) = read_rows(msg), unwrap(msg["fn"])
        if rows.log_jacobian.ndim or known(rows.log_jacobian, 1) != 0:
            self.log_jacobians.append(jnp.where(is_exact, rows.log_jacobian, 0).sum())
        hard = Exact(rows.residual, msg["name"]).mask(is_exact)
        if np.all(is_exact | ~known(mask, np.True_)):
            msg.update(fn=hard, value=np.zeros(is_exact.shape), infer={**msg["infer"], TAG: True})
        else:
            self.twins[f"{msg['name']} (exact)"] = hard
            msg["fn"] = base.expand(is_exact.shape).mask(mask & ~is_exact)
