"""The loop of `MCMC`, compiled once for any length and any data of one form.

It runs in stretches, between which Python shows progress and can save it.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpyro.util import is_prng_key, nested_attrgetter
from tqdm.auto import tqdm

from numpyro_coarea._util.compiling import quick_jit, shared_jit
from numpyro_coarea._util.trees import is_key
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.run import Run, Settings

STRETCH_SECONDS = 0.2
_MAX_STRETCH, _MAX_ENTRIES = 256, 2**22  # iterations, and numbers in their fields


@dataclass
class Progress:
    states: list[Any]  # one for each chain, or one for all if they are vectorized
    num_done: int = 0  # iterations
    chunks: list[Any] = field(default_factory=list)  # of the fields, by chain and draw

    @property
    def fields(self) -> dict[str, Any]:
        return jax.tree.map(lambda *each: np.concatenate(each, axis=1), *self.chunks or [{}])


def drive(
    step: Partial,
    states: list[Any] | Progress,
    settings: Settings,
    *,
    collect: Partial,
    progress_bar: bool = False,
    between: Callable[[Progress], str | None] | None = None,
    seconds: float = STRETCH_SECONDS,
) -> tuple[dict[str, Any], Any]:
    """The fields by chain and draw, and the last state as `MCMC` holds it.

    Chains that are not vectorized take turns. A stretch lasts about `seconds`, and one ends with
    warm-up. `between` is called after each; it may replace the states, and return a text to show.
    """
    progress = states if isinstance(states, Progress) else Progress(states)
    num_warmup, end = settings.num_warmup, settings.num_warmup + settings.num_samples
    kept = np.arange(end, num_warmup + settings.num_samples % settings.thinning, -settings.thinning)
    entries = sum(a.size for a in jax.tree.leaves(jax.eval_shape(collect, progress.states[0])))
    longest, length = int(np.clip(_MAX_ENTRIES // max(entries, 1), 1, _MAX_STRETCH)), 1
    step, collect = jax.device_put((step, collect))
    with tqdm(total=end, initial=progress.num_done, disable=not progress_bar, delay=2) as bar:
        while (done := progress.num_done) < end:
            began = time.monotonic()
            count = min(length, (num_warmup if done < num_warmup else end) - done)
            is_kept = np.isin(done + 1 + np.arange(longest), kept) & (np.arange(longest) < count)
            results = [
                shared_jit(_advance)(step, collect, s, count, is_kept) for s in progress.states
            ]
            moved, fields = zip(*jax.block_until_ready(results), strict=True)
            chunks = progress.chunks + [_by_chain(fields, is_kept, settings)] * int(is_kept.any())
            # In one statement, so that an interruption leaves them in step.
            progress.num_done, progress.states, progress.chunks = done + count, list(moved), chunks
            is_quick = 2 * (time.monotonic() - began) < seconds
            length = min(2 * length, longest) if is_quick else max(length // 2, 1)
            bar.set_postfix_str((between(progress) if between else None) or "", refresh=False)
            bar.set_description("sample" if done >= num_warmup else "warmup", refresh=False)
            bar.update(count)
    fields = jax.tree.map(lambda leaf: leaf[:, : len(kept)], progress.fields)
    first, *others = progress.states
    return fields, jax.tree.map(_stacked, first, *others) if others else first


def collector(names: Sequence[str], constrain: Partial, settings: Settings) -> Partial:
    """`names` are as for `extra_fields`, after the sample field. `constrain` takes one draw."""
    return Partial(quick_jit(_Collect(tuple(names), settings.is_vectorized)), constrain)


def first_states(run: Run, key: Array, init_params: Any) -> list[Any]:
    count, params = run.settings.num_chains, jax.tree.map(jax.numpy.asarray, init_params)
    if count > 1 and any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(params)):
        raise ConstraintError(f"`init_params` needs a leading axis for the {count} chains.")
    starts = [(jax.random.split(key, count) if count > 1 and is_prng_key(key) else key, params)]
    if count > 1 and not run.settings.is_vectorized:
        starts = [jax.tree.map(lambda leaf, i=i: leaf[i], starts[0]) for i in range(count)]
    return [run.kernel.init(k, run.settings.num_warmup, p, run.args, run.kwargs) for k, p in starts]


def step_and_collect(
    run: Run, state: Any, extra_fields: Sequence[str], postprocess_fn: Callable | None = None
) -> tuple[Partial, Partial]:
    """Those of CoCoS take the data as arguments, and so share their code with other data."""
    kernel: Any = run.kernel
    if hasattr(kernel, "_sampler"):
        step, constrain = run.sampler.stepper(state), run.sampler.constrainer(state.z)
    else:
        step = Partial(lambda state: kernel.sample(state, run.args, run.kwargs))
        constrain = Partial(kernel.postprocess_fn(run.args, run.kwargs))
    names = (kernel.sample_field, *kernel.default_fields, *extra_fields)
    constrain = Partial(postprocess_fn) if postprocess_fn else constrain
    return step, collector(names, constrain, run.settings)


def run_chains(
    run: Run, key: Array, init_params: Any = None, extra_fields: Sequence[str] = ()
) -> Run:
    """What `MCMC.run` gives, from a run that has no draws yet."""
    states = first_states(run, key, init_params)
    step, collect = step_and_collect(run, states[0], extra_fields)
    fields, state = drive(step, states, run.settings, collect=collect)
    return replace(run, fields=fields, state=state)


@dataclass(frozen=True)
class _Collect:
    names: tuple[str, ...]
    is_vectorized: bool

    def __call__(self, constrain: Partial, state: Any) -> dict[str, Any]:
        fields = {name: nested_attrgetter(name)(state) for name in self.names if name[0] != "~"}
        sites = self.names[0]
        draw = (jax.vmap(constrain) if self.is_vectorized else constrain)(fields[sites])
        if isinstance(draw, dict):
            draw = {name: draw[name] for name in draw if f"~{sites}.{name}" not in self.names}
        return fields | {sites: draw}


def _advance(step: Partial, collect: Partial, state: Any, count: Array, is_kept: Array) -> tuple:
    """The state after `count` iterations, and a row of the fields for each that is kept."""

    def blank(leaf: Any) -> Array:
        return jnp.zeros(leaf.shape, leaf.dtype)

    def iterate(i: Array, carry: tuple) -> tuple:
        state = step(carry[0])
        row = lax.cond(is_kept[i], collect, lambda _: jax.tree.map(blank, like), state)
        return state, jax.tree.map(
            lambda rows, leaf: lax.dynamic_update_index_in_dim(rows, leaf, i, 0), carry[1], row
        )

    like = jax.eval_shape(collect, state)
    rows = jax.tree.map(lambda leaf: jnp.zeros((len(is_kept), *leaf.shape), leaf.dtype), like)
    return lax.fori_loop(0, count, iterate, (state, rows))


def _by_chain(fields: Sequence[Any], is_kept: np.ndarray, settings: Settings) -> Any:
    def joined(*leaves: Array) -> np.ndarray:
        rows = [np.asarray(leaf)[is_kept] for leaf in leaves]
        return rows[0].swapaxes(0, 1) if settings.is_vectorized else np.stack(rows)

    return jax.tree.map(joined, *fields)


def _stacked(*leaves: Array) -> Array:
    """In NumPy, since JAX would compile for each shape."""
    return jax.numpy.stack(leaves) if is_key(leaves[0]) else jax.device_put(np.stack(leaves))
