"""Training pairs from a user's arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_coarea._util.arguments import require_dict
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.records import Ledger
from numpyro_coarea.flows.variables.coordinates import Sites, unconstrain
from numpyro_coarea.flows.variables.schema import Input, Latent, Schema
from numpyro_coarea.flows.variables.supports import Support
from numpyro_coarea.model.sites import as_floats


def schema_of_arrays(samples: Mapping[str, Any], data: Mapping[str, Any]) -> Schema:
    """With no model, every site ranges over the real numbers."""
    require_dict("samples", samples)
    if not samples or samples.keys() & data.keys():
        raise ConstraintError(
            f"`samples` has the sites {list(samples)} and `data` has {list(data)}. Put at least "
            "one site in `samples`, and none in both."
        )
    shapes = {name: as_floats(name, "samples", samples[name]).shape[1:] for name in sorted(samples)}
    return Schema(
        tuple(Latent(name, shape, shape, Support("real")) for name, shape in shapes.items()),
        tuple(Input(name, as_floats(name, "data", data[name]).shape[1:]) for name in sorted(data)),
    )


def read_pairs(
    schema: Schema, sites: Sites, samples: Mapping[str, Any], data: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Unconstrained latents and data, as rows."""
    values = schema.read_samples(samples)
    rows = schema.read_data_sets(data, len(next(iter(values.values()))))
    return unconstrain(sites, values, rows)[0], rows


def array_set(latents: np.ndarray, data: np.ndarray, weights: Any) -> TrainingSet:
    ledger = Ledger.blank().unquantified("kernel", "the arrays are taken to follow the joint law")
    pairs = TrainingSet.of("arrays", latents, data, ledger)
    if pairs.failure:
        return pairs
    # A repeated row on both sides of the split would hide overfitting.
    pairs = replace(pairs, groups=np.unique(pairs.latents, axis=0, return_inverse=True)[1])
    if weights is None:
        return pairs
    weights = as_floats("weights", "weights", weights)
    if weights.shape != (len(latents),) or not np.all((weights >= 0) & (weights < np.inf)):
        raise ConstraintError(
            f"`weights` must be {len(latents)} finite numbers, none negative: got shape "
            f"{weights.shape}. Give one for each draw, and exponentiate log weights."
        )
    return pairs.resampled(weights[np.isfinite(np.hstack([latents, data])).all(axis=1)])
