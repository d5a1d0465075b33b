"""The ways to train a flow. `inputs` are a model and its arguments, as `Bridge` takes them."""

from typing import Any

import jax
from jax import Array

from numpyro_coarea._util.arguments import require_counts, require_dict, require_key
from numpyro_coarea.errors import warn
from numpyro_coarea.flows.data import arrays
from numpyro_coarea.flows.data.field_simulation import field_set, reduced
from numpyro_coarea.flows.data.projections import projected_set
from numpyro_coarea.flows.data.runs import run_set
from numpyro_coarea.flows.data.simulation import simulated_set
from numpyro_coarea.flows.fingerprint import Fingerprint
from numpyro_coarea.flows.fit.fitting import fit
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.fit.training_set import MIN_DRAWS, TrainingSet
from numpyro_coarea.flows.trained import Data, Trained
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.schema import Schema

_NUM_SIMULATIONS = 500_000


def from_simulations(
    key: Array, inputs: Any, num_simulations: int | None, options: Data
) -> Trained:
    require_key(key)
    count = _NUM_SIMULATIONS if num_simulations is None else num_simulations
    require_counts(MIN_DRAWS, num_simulations=count)
    settings, bridge = Options.of(options), Bridge(*inputs)
    settings.check_sites(bridge.schema, bridge)
    data_key, training_key = jax.random.split(key)
    if settings.fields:
        pairs = field_set(data_key, bridge, num_simulations, settings)
    else:
        pairs = simulated_set(data_key, bridge, count, settings.progress_bar)
    return train(training_key, pairs, bridge.schema, bridge, settings)


def from_arrays(
    key: Array, samples: Data, data: Any, weights: Any, inputs: Any, options: Data
) -> Trained:
    require_key(key)
    settings, data = Options.of(options), {} if data is None else data
    require_dict("data", data)
    bridge = None if inputs[0] is None else Bridge(inputs[0], inputs[1], inputs[2], list(data))
    schema = bridge.schema if bridge else arrays.schema_of_arrays(samples, data)
    rows = arrays.read_pairs(schema, bridge or schema, samples, data)
    return train(key, arrays.array_set(*rows, weights), schema, bridge, settings)


def from_mcmc(key: Array, mcmc: Any, options: Data) -> Trained:
    require_key(key)
    settings = Options.of(options)
    bridge, pairs = run_set(mcmc)
    return train(key, pairs, bridge.schema, bridge, settings)


def from_projections(key: Array, inputs: Any, num_projections: int, options: Data) -> Trained:
    require_key(key)
    require_counts(MIN_DRAWS, num_projections=num_projections)
    settings, bridge = Options.of(options), Bridge(*inputs)
    data_key, training_key = jax.random.split(key)
    pairs = projected_set(data_key, bridge, num_projections, settings.progress_bar)
    return train(training_key, pairs, bridge.schema, bridge, settings)


def train(
    key: Array, pairs: TrainingSet, schema: Schema, bridge: Bridge | None, options: Options
) -> Trained:
    options.check_sites(schema, bridge)
    pairs = reduced(pairs, len(schema.latents), options)
    fitted, record = fit(key, pairs, schema, options)
    if not record.ok:
        warn(f"Training ended as {record.status}, so the flow has no field. {record.message}")
    fingerprint = Fingerprint.of(bridge, pairs) if bridge and record.ok else None
    return Trained(fitted, schema, record, fingerprint, bridge)
