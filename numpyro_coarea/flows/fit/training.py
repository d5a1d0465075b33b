"""The training loop. It knows of a module only its `loss` and `validation_loss`."""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from numpyro_coarea._released import as_stored
from numpyro_coarea._util import archive
from numpyro_coarea._util.batching import fast_key
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.fit.options import Budget
from numpyro_coarea.flows.fit.stopping import Round, kept, progress, verdict

_ROUNDS = 64
_WARMUP_STEPS = 100
_AVERAGED = 20  # the average spans about the last twentieth of the steps so far
_VALIDATION_BATCHES = 8, 32  # at least, and at most
_CHECKPOINT = "training checkpoint", 1  # the kind of file, and its version
_TRAINED = ("weight", "bias", "kernel")  # arrays of any other name are constants

Pairs = tuple[np.ndarray, np.ndarray]  # normalised latents and data


class Outcome(NamedTuple):
    best: Any  # the averaged module of the round that was kept, or None if training failed
    report: dict[str, Any]  # fields of a `TrainingRecord`


class State(NamedTuple):
    weights: Any
    optimiser: Any
    average: Any
    best: Any  # the average after the round that is kept


class Schedule(NamedTuple):
    """Traced, so that networks and data of one shape compile once."""

    max_steps: int
    learning_rate: float

    def optimiser(self) -> optax.GradientTransformation:
        def rate(step: Array) -> Array:
            share = jnp.minimum((step + 1) / _WARMUP_STEPS, 1) * (1 - step / self.max_steps)
            return jnp.asarray(self.learning_rate * share, jnp.float32)

        muon = optax.contrib.muon(rate, muon_weight_dimension_numbers=_matrices)
        return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _matrices(weights: Any) -> Any:
    """Muon moves the dense layers, each of a stack by itself, and leaves the rest to Adam."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    return jax.tree.map_with_path(
        lambda path, leaf: axes if path[-1].name == "weight" and leaf.size else None, weights
    )


def train(key: Array, module: Any, training: Pairs, held_out: Pairs, budget: Budget) -> Outcome:
    round_size = math.ceil(budget.max_steps / _ROUNDS)
    num_batches = int(np.clip(round_size // 4, *_VALIDATION_BATCHES))
    step_key, validation_key = jax.random.split(fast_key(key))
    batches = _repeated(held_out, num_batches, budget.batch_size)
    is_trained = jax.tree.map_with_path(lambda path, _: path[-1].name in _TRAINED, module)
    weights, constants = jax.device_put(eqx.partition(module, is_trained))

    def validate(weights: Any) -> list[float]:
        # With the same times and noise in every round, so that small gains show.
        whole = eqx.combine(weights, constants)
        return [float(_validate(validation_key, i, whole, each)) for i, each in enumerate(batches)]

    state, first = (
        _start(weights, Schedule(budget.max_steps, budget.learning_rate)),
        validate(weights),
    )
    checkpoint = _Checkpoint(budget, key, module, training)
    state, rounds = checkpoint.resume(state, [Round(0, float(np.mean(first)), first)])
    bar = tqdm(
        total=budget.max_steps, initial=rounds[-1].step, desc=budget.label, disable=not budget.label
    )
    with bar:
        while (ending := verdict(rounds, budget)) is None:
            steps = range(rounds[-1].step, min(rounds[-1].step + round_size, budget.max_steps))
            state, loss = _round(step_key, state, constants, training, steps, budget)
            rounds.append(Round(steps.stop, loss, validate(state.average)))
            if kept(rounds) is rounds[-1]:
                state = state._replace(best=state.average)
            checkpoint.save(state, rounds)
            bar.set_postfix_str(f"validation loss {rounds[-1].validation:.4g}", refresh=False)
            bar.update(len(steps))

    history = ((each.step, each.loss, each.validation) for each in rounds)
    finite = tuple(entry for entry in history if np.isfinite(entry).all())
    report = {**ending, "num_steps": rounds[-1].step, "history": finite}
    if ending["status"] == "optimizer-failed":
        return Outcome(None, report)
    best = kept(rounds)
    report.update(
        training_loss=best.loss, validation_loss=best.validation, statistic=progress(rounds)
    )
    return Outcome(eqx.combine(jax.device_put(state.best), constants), report)


@jax.jit
def _start(weights: Any, schedule: Schedule) -> State:
    return State(weights, schedule.optimiser().init(weights), weights, weights)


def _round(
    key: Array, state: State, constants: Any, pairs: Pairs, steps: range, budget: Budget
) -> tuple[State, float]:
    """Batches are gathered on the host, so training sets of any length share one compilation."""
    rng, losses = np.random.default_rng([*jax.random.key_data(key).tolist(), steps.start]), []
    schedule = Schedule(budget.max_steps, budget.learning_rate)
    for index in steps:
        rows = rng.integers(len(pairs[0]), size=budget.batch_size)
        batch = pairs[0][rows], pairs[1][rows]
        state, loss = _step(key, index, state, constants, batch, schedule)
        losses.append(loss)
    return state, float(np.mean(jax.device_get(losses)))


@jax.jit
def _step(
    key: Array, index: int, state: State, constants: Any, batch: Pairs, schedule: Schedule
) -> tuple[State, Array]:
    def loss_of(weights: Any) -> Array:
        return eqx.combine(weights, constants).loss(jax.random.fold_in(key, index), *batch)

    loss, gradient = jax.value_and_grad(loss_of)(state.weights)
    updates, optimiser = schedule.optimiser().update(gradient, state.optimiser, state.weights)
    weights = optax.apply_updates(state.weights, updates)
    share = jnp.asarray(_AVERAGED / (index + _AVERAGED), jnp.float32)
    average = optax.incremental_update(weights, state.average, share)
    return State(weights, optimiser, average, state.best), loss


@jax.jit
def _validate(key: Array, index: int, module: Any, batch: Pairs) -> Array:
    return module.validation_loss(jax.random.fold_in(key, index), *batch)


def _repeated(pairs: Pairs, num_batches: int, batch_size: int) -> list[Pairs]:
    order = np.random.RandomState(0).permutation(len(pairs[0]))
    return [(pairs[0][at], pairs[1][at]) for at in np.resize(order, (num_batches, batch_size))]


class _Checkpoint:
    """The state after the last round, which only the very same run may resume."""

    def __init__(self, budget: Budget, key: Array, module: Any, training: Pairs) -> None:
        self._path = budget.checkpoint
        if self._path is not None:
            settings = (
                budget._replace(checkpoint=None, label=None),
                as_stored(eqx.tree_pformat(module)),
            )
            digest = hashlib.sha256(repr(settings).encode())
            for array in (jax.random.key_data(key), *training):
                digest.update(np.ascontiguousarray(array).tobytes())
            self._run = digest.hexdigest()

    def resume(self, state: State, rounds: list[Round]) -> tuple[State, list[Round]]:
        if self._path is None or not Path(self._path).exists():
            self.save(state, rounds)
            return state, rounds
        header, arrays = archive.read(self._path, *_CHECKPOINT)
        if header["run"] != self._run:
            raise ConstraintError(
                f"The checkpoint {self._path} is of a run with another key, other data or other "
                "options. Repeat that call exactly, or delete the file to start again."
            )
        return archive.filled(state, arrays), [Round(*entry) for entry in header["rounds"]]

    def save(self, state: State, rounds: list[Round]) -> None:
        if self._path is not None:
            header, arrays = {"run": self._run, "rounds": rounds}, archive.named_leaves(state)
            archive.write(self._path, *_CHECKPOINT, header, arrays)
