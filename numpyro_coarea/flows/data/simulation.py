"""Training pairs from the model's own joint law, which needs no co-area factor."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_coarea._util.batching import fast_key, map_rows
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.records import Ledger, Source
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.schema import Schema
from numpyro_coarea.model.rows import site_shape
from numpyro_coarea.model.sites import TAG, is_scaled, unwrap
from numpyro_coarea.model.solver_errors import (
    SOLVER_ERROR_REMEDY,
    SolverRaised,
    catching_solver_errors,
)
from numpyro_coarea.model.traces import Trace, is_factor

_BATCH = 1024


def simulated_set(key: Array, bridge: Bridge, count: int, *settings: Any) -> TrainingSet:
    """`settings` are the last arguments of `simulate`."""
    ledger = independent_ledger()
    try:
        with catching_solver_errors():
            latents, data = simulate(key, bridge, count, *settings)
    except SolverRaised as error:
        nothing, source = np.zeros((0, 0)), Source("simulations", count, count, 0.0)
        failure = f"The model's solver throws an error ({error}). {SOLVER_ERROR_REMEDY}"
        return TrainingSet(nothing, nothing, np.zeros(0), source, ledger, failure)
    pairs = TrainingSet.of("simulations", latents, data, ledger)
    return replace(pairs, source=replace(pairs.source, effective_size=float(len(pairs.latents))))


def simulate(
    key: Array,
    bridge: Bridge,
    count: int,
    progress_bar: bool,
    batch_size: int = _BATCH,
    is_noiseless: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Unconstrained latents from the prior, and the data that each of them gives.

    Args:
        is_noiseless: give the data's means and then their standard deviations, in place of a draw.
    """
    bridge.require_proper_prior()
    _require_simulable_data(bridge)
    schema = bridge.schema

    def pair(index: Array) -> tuple[Array, Array]:
        prior_key, data_key = jax.random.split(jax.random.fold_in(fast_key(key), index))
        model = replace(bridge.bound, fn=_draw_observations(bridge.model, data_key))
        trace = model.trace(prior_key)
        if is_noiseless:
            parts = [_normal_parameter(schema, trace, name) for name in ("loc", "scale")]
        else:
            parts = [{name: trace[name]["value"] for name in schema.input_names}]
        return bridge.read_latents(trace)[0], jnp.concatenate([*map(schema.join_data, parts)])

    label = "simulating" if progress_bar else None
    return map_rows(pair, np.arange(count), batch_size, label)


def has_additive_noise(bridge: Bridge) -> bool:
    """Whether all data are Normal about values that no noisy reading can have steered."""
    sites = [bridge.trace[name] for name in bridge.schema.input_names]
    if not sites or not all(type(unwrap(site["fn"])[0]) is dist.Normal for site in sites):
        return False
    if all(site["infer"].get(TAG) is True for site in sites):
        return True
    *_, last = (site for site in bridge.trace.values() if site["type"] == "sample")
    return len(sites) == 1 and last is sites[0] and "_control_flow_done" not in last


def _normal_parameter(schema: Schema, trace: Trace, name: str) -> dict[str, Array]:
    return {
        site.name: jnp.broadcast_to(getattr(unwrap(trace[site.name]["fn"])[0], name), site.shape)
        for site in schema.inputs
    }


def independent_ledger() -> Ledger:
    ledger = Ledger.blank().not_applicable("kernel", "the training draws come from no Markov chain")
    return ledger.not_applicable("burn-in", "the training draws are independent")


def _require_simulable_data(bridge: Bridge) -> None:
    for name, site in bridge.trace.items():
        if site["type"] != "sample":
            continue
        if is_factor(site) or is_scaled(site):
            raise ConstraintError(
                f"Site '{name}' is a factor or is scaled, so a simulation would ignore its weight. "
                "Write it as a plain observed site, or train on a run with CoCoFlow.from_mcmc."
            )
        if site["is_observed"] and "_control_flow_done" in site and not site["infer"].get(TAG):
            raise ConstraintError(
                f"Site '{name}' is observed inside `scan` or `cond`, where its data may steer "
                f"later steps. Run the model with obs=None there, and pass observed=['{name}']."
            )


class _draw_observations(Messenger):
    """Replace each observed site's data by a draw of the same shape."""

    def __init__(self, fn: Any, key: Array) -> None:
        super().__init__(fn)
        self._key = key

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            self._key, key = jax.random.split(self._key)
            shape, fn = site_shape(msg), msg["fn"]
            msg["value"] = jnp.asarray(fn.expand(shape[: len(shape) - fn.event_dim]).sample(key))
