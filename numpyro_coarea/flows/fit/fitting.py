"""From a training set to a fitted field: normalise, centre if that helps, and train."""

from dataclasses import replace

import jax
import numpy as np
from jax import Array

from numpyro_coarea.flows.fit.architecture import Architecture
from numpyro_coarea.flows.fit.centring import Centring
from numpyro_coarea.flows.fit.domain import Domain
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.fit.training import train
from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.networks.normalisers import (
    DataNormaliser,
    GridNormaliser,
    LatentNormaliser,
    Normaliser,
)
from numpyro_coarea.flows.records import TrainingRecord
from numpyro_coarea.flows.variables.schema import Schema

_CENTRED_RATE = 0.3  # of the usual one, whose noise would swamp the little that is left to learn


def fit(
    key: Array, pairs: TrainingSet, schema: Schema, options: Options
) -> tuple[Fitted | None, TrainingRecord]:
    budget = options.budget
    record = TrainingRecord(
        status="sampling-failed",
        message=pairs.failure or "",
        source=pairs.source,
        ledger=pairs.ledger,
        max_steps=budget.max_steps,
        tolerance=budget.tolerance,
    )
    if pairs.failure:
        return None, record
    latents = _latent_normaliser(pairs.latents, schema, options)
    # A field's posterior mean is often nearly linear in its data, which normal scores would hide.
    data = DataNormaliser.fit(pairs.data, is_linear=bool(options.fields))
    x = latents.encode(pairs.latents).astype(np.float32)
    context = np.asarray(data.encode(pairs.data), np.float32)
    held_out, centring = pairs.is_validation(), None
    if options.centre is not False:
        split = (x[~held_out], context[~held_out]), (x[held_out], context[held_out])
        colouring = np.linalg.inv(data.whitening)
        centring = Centring.fit(jax.random.fold_in(key, 2), *split, colouring, options)
    if centring:
        x = centring.encode_rows(x, context)[0]
        budget = budget._replace(learning_rate=_CENTRED_RATE * budget.learning_rate)

    network_key, training_key = jax.random.split(key)
    shape = Architecture.of(options, x.shape[1], context.shape[1], centring is not None)
    blank = shape.build(network_key, latents, pairs.subspace, x)
    split = (x[~held_out], context[~held_out]), (x[held_out], context[held_out])
    outcome = train(training_key, blank, *split, budget)
    record = replace(record, **outcome.report, is_centred=shape.is_centred)
    if outcome.best is None:
        return None, record
    domain = Domain.fit(pairs.data, context)
    return Fitted(outcome.best, latents, data, domain, pairs.subspace, centring, shape), record


def _latent_normaliser(latents: np.ndarray, schema: Schema, options: Options) -> Normaliser:
    if options.is_white:
        return GridNormaliser.fit(options.fields[0][1], latents)
    # A field only loses its mean, so that the reference stays its prior.
    marked = [site.name in dict(options.fields) for site in schema.latents]
    sizes = [np.prod(site.unconstrained_shape, dtype=int) for site in schema.latents]
    return LatentNormaliser.fit(latents, np.repeat(marked, sizes)[: latents.shape[1]])
