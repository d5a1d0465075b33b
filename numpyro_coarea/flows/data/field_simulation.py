"""Training pairs for a field, whose solver is costly: each simulation is made to count.

Where the noise is Gaussian and known, the solver gives noiseless readings. If an emulator predicts
those to well within the noise, it makes the training set. If not, each gets many draws of noise.
"""

import math
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from numpyro_coarea.flows.data.emulator import MAX_ERROR, Emulator
from numpyro_coarea.flows.data.simulation import has_additive_noise, simulated_set
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.networks.subspace import MAX_UNREDUCED, Subspace
from numpyro_coarea.flows.variables.bridge import Bridge

_FOR_AN_EMULATOR = 10_000
_WITHOUT_AN_EMULATOR = 100_000
_MAX_PAIRS = 1_000_000
_MAX_ENTRIES = 2**26  # of the states of all pairs
_BATCH = 8  # a solver on a grid is fastest while its batch fits the cache


def field_set(key: Array, bridge: Bridge, count: int | None, options: Options) -> TrainingSet:
    """Without a `count`, a few simulations, and more only if the emulator fails."""
    simulation_key, emulator_key, noise_key = jax.random.split(key, 3)
    rng = np.random.default_rng(jax.random.key_data(noise_key).tolist())
    size, is_noisy = bridge.schema.num_latents, has_additive_noise(bridge)
    may_emulate = is_noisy and len(bridge.schema.latents) == 1
    few = max(_FOR_AN_EMULATOR, 2 * size)
    many = max(min(_WITHOUT_AN_EMULATOR, _MAX_ENTRIES // size), few)

    for total in [count] if count else sorted({few, many}) if may_emulate else [many]:
        pairs = simulated_set(simulation_key, bridge, total, options.progress_bar, _BATCH, is_noisy)
        if pairs.failure or not is_noisy:
            return pairs
        readings, noise = np.split(pairs.data, 2, axis=1)
        pairs = reduced(replace(pairs, data=readings), len(bridge.schema.latents), options)
        num_pairs = _num_pairs(pairs, options)
        # An emulator would fill in the region where the solver fails.
        is_smooth = may_emulate and not pairs.source.num_failed and not np.ptp(noise, axis=0).any()
        if not is_smooth or num_pairs <= total:
            continue
        budget = options.side_budget("emulating", 256)
        held_out = pairs.is_validation()
        emulator = Emulator.fit(emulator_key, pairs.latents, readings / noise, held_out, budget)
        if emulator.error <= MAX_ERROR:
            return _emulated(rng, pairs, emulator, noise[0], num_pairs)
        note = f"not used, since it missed the readings by {emulator.error:.2g} of their noise"
        pairs = replace(pairs, ledger=pairs.ledger.not_applicable("emulator", note))

    rows = np.resize(np.arange(len(noise)), max(num_pairs, len(noise)))
    data = readings[rows] + noise[rows] * rng.normal(size=(len(rows), noise.shape[1]))
    return replace(pairs, latents=pairs.latents[rows], data=data, groups=pairs.groups[rows])


def reduced(pairs: TrainingSet, num_sites: int, options: Options) -> TrainingSet:
    """A large field in the directions that its data inform, unless an operator is to see all."""
    is_large = options.fields and num_sites == 1 and pairs.latents.shape[1] > MAX_UNREDUCED
    sees_all = options.is_white or (options.backbone != "mlp" and options.centre is False)
    if pairs.failure or pairs.subspace or not is_large or sees_all:
        return pairs
    subspace = Subspace.fit(pairs.latents, pairs.data)
    note = f"from a finite network, on {subspace.size} directions; the others keep their prior"
    ledger = pairs.ledger.unquantified("approximation", note)
    return replace(pairs, latents=subspace.reduce(pairs.latents), subspace=subspace, ledger=ledger)


def _num_pairs(pairs: TrainingSet, options: Options) -> int:
    """As many as training can use, and memory can hold."""
    grid_size = math.prod(options.fields[0][1].grid.shape)
    size = grid_size if options.is_white else pairs.latents.shape[1]
    batch_size = max(options.batch_size, 0 if options.centre is False else 256)
    return min(_MAX_PAIRS, _MAX_ENTRIES // size, options.max_steps * batch_size)


def _emulated(
    rng: np.random.Generator, pairs: TrainingSet, emulator: Emulator, noise: np.ndarray, count: int
) -> TrainingSet:
    latents = rng.normal(size=(count, pairs.latents.shape[1]))
    data = noise * (emulator(latents) + rng.normal(size=(count, len(noise))))
    note = "its error on held-out simulations, in standard deviations of the noise"
    ledger = pairs.ledger.measured("emulator", emulator.error, note)
    return replace(pairs, latents=latents, data=data, groups=np.arange(count), ledger=ledger)
