"""Chains that make the same moves as a finished run, through the same charts, from other starts."""

from dataclasses import replace

import jax
import numpy as np

from numpyro_coarea.infer.driver import collector, drive
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.run import Run, Settings
from numpyro_coarea.infer.search import chain_starts


def restarted(run: Run, latents: np.ndarray, num_warmup: int, num_samples: int) -> Run:
    """A chain for each row of unconstrained `latents`. They take turns, and so compile once."""
    sampler, prepared, state = run.sampler, run.prepared, run.state
    scale = prepared.first_scale
    if state.plan.unlifted or state.plan.is_low_budget:
        scale = np.sqrt(np.atleast_2d(state.adapt_state.inverse_mass_matrix)[0])
    choice = Choice(state.plan, scale, atlas=run.atlas, slope=run.shared.slope)
    if (jumps := run.last.jumps) is not None:
        correlation = 0.0 if jumps.correlation is None else float(jumps.correlation.max())
        choice = choice._replace(batch_size=jumps.size, correlation=correlation)
    choice = choice.for_any_start()
    words = np.random.default_rng(0).integers(2**32, size=(len(latents), 2), dtype=np.uint32)
    positions = chain_starts.searched(prepared.mode_search, words, latents.astype(scale.dtype))
    keys = [jax.random.wrap_key_data(each, impl="threefry2x32") for each in words]
    states = [
        sampler.first_state(choice, position, key, num_warmup, is_searched=False)
        for position, key in zip(positions, keys, strict=True)
    ]
    settings = Settings(num_warmup, num_samples, len(states), chain_method="sequential")
    collect = collector(["z"], sampler.constrainer(states[0].z), settings)
    fields, last = drive(sampler.stepper(states[0]), states, settings, collect=collect)
    return replace(run, settings=settings, fields=fields, state=last)
