"""The baseline that distils plain projections, and so inherits their bias."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from numpyro_coarea._util.arguments import require_key
from numpyro_coarea.baselines import projection
from numpyro_coarea.flows.data.arrays import array_set
from numpyro_coarea.flows.data.simulation import independent_ledger
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.flow import CoCoFlow
from numpyro_coarea.flows.records import Source
from numpyro_coarea.flows.routes import train
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import unconstrain


def projection_student(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    num_projections: int = 50_000,
    **options: Any,
) -> CoCoFlow:
    """Biased: a flow trained on `baselines.projection`, for the data in the model's arguments.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        num_projections: how many prior draws.
        **options: those of `CoCoFlow`'s training.

    Returns:
        A `CoCoFlow` that answers only those data.

    Raises:
        ConstraintError: as `baselines.projection` does.

    Examples:
        >>> small = {"max_steps": 500, "width": 16, "depth": 2, "progress_bar": False}
        >>> inputs = jax.random.key(0), problems.quadric(), (1.0,)
        >>> flows.projection_student(*inputs, num_projections=2000, **small).record.source.route
        'unweighted-projections'
    """
    require_key(key)
    settings, bridge = Options.of(options), Bridge(model, model_args, model_kwargs)
    data_key, training_key = jax.random.split(key)
    inputs = model, model_args, model_kwargs
    draws = projection(
        data_key, *inputs, num_samples=num_projections, progress_bar=settings.progress_bar
    )
    data = bridge.own_data()
    latents, _ = unconstrain(bridge, bridge.schema.read_samples(draws.samples), data)
    pairs = array_set(latents, data[None].repeat(len(latents), axis=0), None)
    num_failed = num_projections - len(pairs.latents)
    source = Source("unweighted-projections", num_projections, num_failed, draws.effective_size)
    ledger = independent_ledger().unquantified(
        "kernel", "BIASED: projections are not the posterior"
    )
    pairs = replace(pairs, source=source, ledger=ledger)
    return CoCoFlow(*train(training_key, pairs, bridge.schema, bridge, settings))
