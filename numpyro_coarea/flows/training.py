"""The training loop. It knows of a field only that it has a `loss`."""

import hashlib
import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from numpyro_coarea.diagnostics.arguments import require_counts, require_positive
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows import archive
from numpyro_coarea.flows.records import TrainingRecord
from numpyro_coarea.infer.host import fast_key

_ROUNDS = 64
_PATIENCE = 10  # rounds
_WARMUP_STEPS = 100
_AVERAGED = 20  # the average spans about the last twentieth of the steps so far
_MAX_VALIDATION_BATCHES = 32
_DIVERGED = 10  # times the first validation loss
_CHECKPOINT_VERSION = 1

Pairs = tuple[np.ndarray, np.ndarray]  # normalised latents and data
History = list[tuple[int, float, float]]


@dataclass(frozen=True)
class Options:
    """See `CoCoFlow`."""

    max_steps: int = 16_000
    batch_size: int = 1024
    learning_rate: float = 0.01
    tolerance: float = 1e-5
    width: int | None = None
    depth: int = 4
    checkpoint: archive.PathLike | None = None
    progress_bar: bool = True

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - set(names)):
            raise ConstraintError(f"Training has no option {unknown}. Use any of {names}.")
        options = cls(**given)
        require_counts(max_steps=options.max_steps, batch_size=options.batch_size)
        require_counts(depth=options.depth, width=1 if options.width is None else options.width)
        require_positive(learning_rate=options.learning_rate, tolerance=options.tolerance)
        return options

    @property
    def schedule(self) -> "Schedule":
        return Schedule(int(self.max_steps), float(self.learning_rate))


class State(NamedTuple):
    field: Any
    optimiser: Any
    average: Any
    best: Any  # the average at the lowest validation loss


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


def _matrices(field: Any) -> Any:
    """Muon moves the weights, each of a stack by itself, and leaves the rest to Adam."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    return jax.tree.map_with_path(
        lambda path, _: axes if path[-1].name == "weight" else None, field
    )


def train(
    key: Array,
    field: Any,
    training: Pairs,
    held_out: Pairs,
    options: Options,
    record: TrainingRecord,
) -> tuple[Any | None, TrainingRecord]:
    """The best averaged field, or None if the optimiser failed, and `record` completed."""
    round_size = math.ceil(options.max_steps / _ROUNDS)
    num_batches = min(max(round_size // 2, 4), _MAX_VALIDATION_BATCHES)
    step_key, validation_key = jax.random.split(fast_key(key))
    batches = _repeated(held_out, num_batches, options.batch_size)

    def validate(field: Any) -> float:
        # With the same times and noise in every round, so that small gains show.
        return float(np.mean([_loss(validation_key, i, field, b) for i, b in enumerate(batches)]))

    state, first = _start(field, options.schedule), validate(field)
    checkpoint = _Checkpoint(options, key, training)
    state, history = checkpoint.resume(state, [(0, first, first)])
    bar = tqdm(
        total=options.max_steps,
        initial=history[-1][0],
        desc="training",
        disable=not options.progress_bar,
    )
    with bar:
        while (ending := _ending(history, options)) is None:
            start, stop = history[-1][0], min(history[-1][0] + round_size, options.max_steps)
            state, loss = _round(step_key, state, training, range(start, stop), options)
            validation = validate(state.average)
            if validation < min(entry[2] for entry in history):
                state = state._replace(best=state.average)
            history.append((stop, loss, validation))
            checkpoint.save(state, history)
            bar.set_postfix_str(f"validation loss {validation:.4f}", refresh=False)
            bar.update(stop - start)

    finite = tuple(entry for entry in history if np.isfinite(entry).all())
    record = replace(record, **ending, num_steps=history[-1][0], history=finite)
    if not record.ok:
        return None, record
    _, loss, validation = min(history, key=lambda entry: entry[2])
    record = replace(record, training_loss=loss, validation_loss=validation)
    return jax.device_put(state.best), replace(record, statistic=_progress(history))


def _ending(history: History, options: Options) -> dict[str, Any] | None:
    step, *losses = history[-1]
    if not all(loss <= _DIVERGED * history[0][2] for loss in losses):
        message = f"The loss diverged to {losses[0]:.3g}. Lower `learning_rate`."
        return {"status": "optimizer-failed", "message": message}
    if _progress(history) <= options.tolerance:
        return {"status": "criterion-met", "message": "The validation loss has stopped falling."}
    if step == options.max_steps:
        return {"status": "budget-exhausted", "message": "A larger `max_steps` may do better."}
    return None


def _progress(history: History) -> float:
    """The share by which the best validation loss has fallen lately. At first it is one."""
    losses = [entry[2] for entry in history]
    return 1 - min(losses) / min(losses[:-_PATIENCE]) if len(losses) > _PATIENCE else 1.0


@jax.jit
def _start(field: Any, schedule: Schedule) -> State:
    return State(field, schedule.optimiser().init(field), field, field)


def _round(
    key: Array, state: State, pairs: Pairs, steps: range, options: Options
) -> tuple[State, float]:
    """Batches are gathered on the host, so training sets of any length share one compilation."""
    rng, losses = np.random.default_rng([*jax.random.key_data(key).tolist(), steps.start]), []
    for index in steps:
        rows = rng.integers(len(pairs[0]), size=options.batch_size)
        state, loss = _step(key, index, state, (pairs[0][rows], pairs[1][rows]), options.schedule)
        losses.append(loss)
    return state, float(np.mean(jax.device_get(losses)))


@jax.jit
def _step(
    key: Array, index: int, state: State, batch: Pairs, schedule: Schedule
) -> tuple[State, Array]:
    loss, gradient = jax.value_and_grad(_loss, argnums=2)(key, index, state.field, batch)
    updates, optimiser = schedule.optimiser().update(gradient, state.optimiser, state.field)
    field = optax.apply_updates(state.field, updates)
    share = jnp.asarray(_AVERAGED / (index + _AVERAGED), jnp.float32)
    average = optax.incremental_update(field, state.average, share)
    return State(field, optimiser, average, state.best), loss


@jax.jit
def _loss(key: Array, index: int, field: Any, batch: Pairs) -> Array:
    return field.loss(jax.random.fold_in(key, index), *batch)


def _repeated(pairs: Pairs, num_batches: int, batch_size: int) -> list[Pairs]:
    order = np.random.RandomState(0).permutation(len(pairs[0]))
    return [(pairs[0][at], pairs[1][at]) for at in np.resize(order, (num_batches, batch_size))]


class _Checkpoint:
    """The state after the last round, which only the very same run may resume."""

    def __init__(self, options: Options, key: Array, training: Pairs) -> None:
        self._path = options.checkpoint
        settings = repr(replace(options, checkpoint=None, progress_bar=False)).encode()
        arrays = (np.asarray(each).tobytes() for each in (jax.random.key_data(key), *training))
        self._run = hashlib.sha256(b"".join([settings, *arrays])).hexdigest()

    def resume(self, state: State, history: History) -> tuple[State, History]:
        if self._path is None or not Path(self._path).exists():
            self.save(state, history)
            return state, history
        header, arrays = archive.read(self._path, "checkpoint", _CHECKPOINT_VERSION)
        if header["run"] != self._run:
            raise ConstraintError(
                f"The checkpoint {self._path} is of a run with another key, other data or other "
                "options. Repeat that call exactly, or delete the file to start again."
            )
        return archive.filled(state, arrays), [tuple(entry) for entry in header["history"]]

    def save(self, state: State, history: History) -> None:
        if self._path is not None:
            header, arrays = {"run": self._run, "history": history}, archive.named_leaves(state)
            archive.write(self._path, "checkpoint", _CHECKPOINT_VERSION, header, arrays)
