"""A trained field with its normalisers: the part of a flow that knows only vectors."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea.flows import transport
from numpyro_coarea.flows.batches import BATCH, if_long, in_batches
from numpyro_coarea.flows.domain import Domain
from numpyro_coarea.flows.network import GatedMLP
from numpyro_coarea.flows.normalisers import DataNormaliser, LatentNormaliser
from numpyro_coarea.flows.objective import FlowMatching
from numpyro_coarea.flows.records import Regularity, TrainingRecord
from numpyro_coarea.flows.training import Options, train
from numpyro_coarea.flows.training_set import TrainingSet
from numpyro_coarea.flows.transport import Solved, Solver
from numpyro_coarea.infer.host import fast_key


class Fitted(eqx.Module):
    field: FlowMatching
    latents: LatentNormaliser
    data: DataNormaliser
    domain: Domain

    def context(self, data: Any) -> np.ndarray:
        return np.asarray(self.data.encode(data), np.float32)

    def regularity(self, data: np.ndarray) -> Regularity:
        return self.field.regularity(self.context(data))

    def has_seen(self, data: np.ndarray) -> bool:
        return self.domain.contains(data, self.context(data))

    def draw(self, key: Array, data: np.ndarray, solver: Solver) -> Solved:
        """Unconstrained latents, one for each row of `data`."""

        def batch(rows: tuple[np.ndarray, np.ndarray]) -> Solved:
            base, context = _inputs(self, key, *rows)
            solved = transport.push(self.field, solver, (base, context))
            return solved._replace(value=_decode(self.latents, solved.value))

        return in_batches(batch, (np.arange(len(data)), data), BATCH, if_long("sampling", data))

    def log_prob(self, latents: np.ndarray, data: np.ndarray, solver: Solver) -> np.ndarray:
        """Of unconstrained latents, given one data set. NaN where the solver fails."""
        x = self.latents.encode(latents)
        contexts = np.tile(self.context(data), (len(x), 1))
        batch = partial(transport.log_density, self.field, solver)
        solved = in_batches(batch, (x.astype(np.float32), contexts), BATCH, if_long("log_prob", x))
        return np.where(solved.status == 0, solved.value - self.latents.log_stretch(x), np.nan)

    def smooth_map(self, base: Array, data: Array, num_steps: int) -> Array:
        end = transport.smooth_push(self.field, base, self.data.encode(data), num_steps)
        return self.latents.decode(end)


def fit(key: Array, pairs: TrainingSet, options: Options) -> tuple[Fitted | None, TrainingRecord]:
    record = TrainingRecord(
        status="sampling-failed",
        message=pairs.failure or "",
        source=pairs.source,
        ledger=pairs.ledger,
        max_steps=int(options.max_steps),
        tolerance=float(options.tolerance),
    )
    if pairs.failure:
        return None, record
    latents, data = LatentNormaliser.fit(pairs.latents), DataNormaliser.fit(pairs.data)
    x = latents.encode(pairs.latents).astype(np.float32)
    context = np.asarray(data.encode(pairs.data), np.float32)
    size, data_size = x.shape[1], context.shape[1]
    width = options.width or max(64, 2 * size, data_size)

    network_key, training_key = jax.random.split(key)
    network = _new_network(
        network_key, size=size, data_size=data_size, width=int(width), depth=int(options.depth)
    )
    held = pairs.is_validation()
    split = (x[~held], context[~held]), (x[held], context[held])
    field, record = train(training_key, FlowMatching(network), *split, options, record)
    if field is None:
        return None, record
    return Fitted(field, latents, data, Domain.fit(pairs.data, context)), record


_new_network = eqx.filter_jit(lambda key, **settings: GatedMLP(fast_key(key), **settings))
_decode = jax.jit(LatentNormaliser.decode)


@jax.jit
def _inputs(fitted: Fitted, key: Array, index: Array, data: Array) -> tuple[Array, Array]:
    """A draw depends on its index alone, and not on how many are asked for."""
    keys = jax.vmap(partial(jax.random.fold_in, fast_key(key)))(index)
    base = jax.vmap(lambda key: jax.random.normal(key, fitted.latents.centre.shape, jnp.float32))
    return base(keys), fitted.data.encode(data).astype(jnp.float32)
