"""A trained field with its normalisers: the part of a flow that knows only vectors."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.batching import BATCH, fast_key, if_long, in_batches
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.fit.architecture import Architecture
from numpyro_coarea.flows.fit.centring import Centring
from numpyro_coarea.flows.fit.domain import Domain
from numpyro_coarea.flows.networks import transport
from numpyro_coarea.flows.networks.normalisers import DataNormaliser, LatentNormaliser, Normaliser
from numpyro_coarea.flows.networks.objectives import Objective
from numpyro_coarea.flows.networks.subspace import Subspace
from numpyro_coarea.flows.networks.transport import Solved, Solver
from numpyro_coarea.flows.records import Regularity
from numpyro_coarea.flows.variables.fields import regridded, require_resolved
from numpyro_coarea.pde import GaussianField

_OPERATOR_BATCH = 16


class Fitted(eqx.Module):
    """Latents go through `subspace`, `latents` and `centring`, in turn, to be the field's state."""

    field: Objective
    latents: Normaliser
    data: DataNormaliser
    domain: Domain
    subspace: Subspace | None
    centring: Centring | None
    architecture: Architecture = eqx.field(static=True)

    @property
    def base_size(self) -> int:
        """How many standard normals make a draw."""
        return self.architecture.fields[0][1].num_modes if self.subspace else self.architecture.size

    def context(self, data: Any) -> np.ndarray:
        return np.asarray(self.data.encode(data), np.float32)

    def regularity(self, data: np.ndarray, num_steps: int | None = None) -> Regularity:
        return self.field.regularity(self.context(data), num_steps)

    def has_seen(self, data: np.ndarray) -> bool:
        return self.domain.contains(data, self.context(data))

    def draw(
        self, key: Array, data: np.ndarray, solver: Solver, indices: np.ndarray | None = None
    ) -> Solved:
        """Unconstrained latents, one for each row of `data`. `indices` pick their base draws."""
        size, label = BATCH, if_long("sampling", data)
        if self.architecture.backbone != "mlp":
            size, label = _OPERATOR_BATCH, "sampling"
        on_device = jax.device_put(self)

        def batch(rows: tuple[np.ndarray, np.ndarray]) -> Solved:
            base, start, context = _inputs(on_device, key, *rows)
            solved = transport.push(on_device.field, solver, (start, context))
            return solved._replace(value=_outputs(on_device, solved.value, base, context))

        return in_batches(
            batch, (np.arange(len(data)) if indices is None else indices, data), size, label
        )

    def log_prob(self, latents: np.ndarray, data: np.ndarray, solver: Solver) -> np.ndarray:
        """Of unconstrained latents, given one data set or one each. NaN if the solver fails."""
        normaliser = self.require_density()
        reduced = self.subspace.reduce(latents) if self.subspace else latents
        num_others = latents.shape[1] - reduced.shape[1]
        log_prob = np.sum(reduced**2, axis=1) - np.sum(latents**2, axis=1)
        log_prob = (log_prob - num_others * np.log(2 * np.pi)) / 2
        x = normaliser.encode(reduced)
        log_prob -= normaliser.log_stretch(x)
        x, contexts = x.astype(np.float32), self.context(data)
        contexts = np.broadcast_to(contexts, (len(x), contexts.shape[-1]))
        if self.centring:
            x, log_stretch = self.centring.encode_rows(x, contexts)
            log_prob -= log_stretch
        batch = partial(transport.log_density, self.field, solver)
        size = BATCH if self.architecture.backbone == "mlp" else 1
        solved = in_batches(batch, (x, contexts), size, if_long("log_prob", x))
        return np.where(solved.status == 0, solved.value + log_prob, np.nan)

    def require_density(self) -> LatentNormaliser:
        if not self.field.has_density or not isinstance(self.latents, LatentNormaliser):
            raise ConstraintError(
                "A flow has no density to report under diffusion, the encode–decode objective or "
                "white noise. Use `correct`, or train with the default objective or 'mean_flow'."
            )
        return self.latents

    def smooth_map(self, base: Array, data: Array, num_steps: int) -> Array:
        """In the precision of `base`, and by fixed steps: adaptive ones would make it jump."""
        context = self.data.encode(data).astype(base.dtype)
        field = jax.tree.map(lambda leaf: jnp.asarray(leaf, base.dtype), self.field)
        end = transport.jumps(field, self._start(base), context, num_steps)
        return self._finish(end, base, context)

    def at(self, resolution: int) -> "Fitted":
        """The same weights, working on a grid of so many cells along each axis."""
        shape = self.architecture
        if not shape.fields:
            raise ConstraintError(
                "`resolution` applies to fields, and this flow has none. Train it with "
                "fields={site: GaussianField}."
            )
        own = shape.fields[0][1].grid.num_cells
        if shape.is_tied_to_grid and resolution != own:
            part = "White noise" if shape.is_white else f"The backbone {shape.backbone!r}"
            raise ConstraintError(
                f"{part} is tied to its grid of {own} cells, so it cannot sample at resolution "
                f"{resolution}. Train with backbone='mlp' or 'fno', and the prior as the reference."
            )
        if shape.backbone != "fno":
            return self
        require_resolved(field := regridded(shape.fields[0][1], resolution))
        return jax.tree.map(
            lambda part: field if isinstance(part, GaussianField) else part,
            self,
            is_leaf=lambda part: isinstance(part, GaussianField),
        )

    def _start(self, base: Array) -> Array:
        return self.field.start(self.subspace.reduce(base) if self.subspace else base)

    def _finish(self, end: Array, base: Array, context: Array) -> Array:
        latents = self.latents.decode(self.centring.decode(end, context) if self.centring else end)
        if not self.subspace:
            return latents
        base = base.astype(latents.dtype)
        return base + self.subspace.expand(latents - self.subspace.reduce(base))


_outputs = jax.jit(jax.vmap(Fitted._finish, (None, 0, 0, 0)))


@jax.jit
def _inputs(fitted: Fitted, key: Array, index: Array, data: Array) -> tuple[Array, Array, Array]:
    """A draw depends on its index alone, and not on how many are asked for."""
    keys = jax.vmap(partial(jax.random.fold_in, fast_key(key)))(index)
    base = jax.vmap(lambda key: jax.random.normal(key, (fitted.base_size,), jnp.float32))(keys)
    return base, jax.vmap(fitted._start)(base), fitted.data.encode(data).astype(jnp.float32)
