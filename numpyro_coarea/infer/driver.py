"""The loop of `MCMC` in Python, so that one compiled step serves a run of any length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpyro.util import is_prng_key, nested_attrgetter
from tqdm.auto import tqdm

from numpyro_coarea._util.trees import is_key
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.run import Run, Settings

_CHUNK = 128  # draws that leave the device together


@dataclass
class Progress:
    states: list[Any]  # one for each chain, or one for all if they are vectorized
    num_done: int = 0  # iterations
    chunks: list[Any] = field(default_factory=list)  # of the fields, by chain and draw
    recent: list[Any] = field(default_factory=list)  # draws that are in no chunk yet

    def fetch(self, settings: Settings) -> None:
        def by_chain(*leaves: Array) -> np.ndarray:
            shape = np.shape(leaves[0])[settings.is_vectorized :]
            count = len(leaves) // len(self.states)
            return np.stack(leaves).reshape(count, settings.num_chains, *shape).swapaxes(0, 1)

        if self.recent:
            self.chunks, self.recent = [*self.chunks, jax.tree.map(by_chain, *self.recent)], []

    def fields(self, settings: Settings) -> dict[str, Any]:
        self.fetch(settings)
        return jax.tree.map(lambda *each: np.concatenate(each, axis=1), *self.chunks or [{}])


def drive(
    step: Callable[[Any], Any],
    states: list[Any] | Progress,
    settings: Settings,
    *,
    collect: Callable[[Any], dict[str, Any]],
    progress_bar: bool = False,
    between: Callable[[Progress], str | None] | None = None,
) -> tuple[dict[str, Any], Any]:
    """The fields by chain and draw, and the last state as `MCMC` holds it.

    `step` and `collect` are compiled already. Chains that are not vectorized take turns. `between`
    is called after each iteration; it may replace the states, and return a text for the bar.
    """
    progress = states if isinstance(states, Progress) else Progress(states)
    end, count = settings.num_warmup + settings.num_samples, settings.num_samples
    kept = range(end, settings.num_warmup + count % settings.thinning, -settings.thinning)
    with tqdm(total=end, initial=progress.num_done, disable=not progress_bar, delay=2) as bar:
        # One step at a time: inside a further loop, JAX 0.10 miscompiles its calls to LAPACK.
        for i in range(progress.num_done + 1, end + 1):
            moved = [step(state) for state in progress.states]
            recent = progress.recent + ([collect(state) for state in moved] if i in kept else [])
            if between:  # it must never see an iteration that is about to fail
                jax.block_until_ready((moved, recent[-len(moved) :]))
            # In one statement, so that an interruption leaves them in step.
            progress.num_done, progress.states, progress.recent = i, moved, recent
            if len(recent) >= _CHUNK:
                progress.fetch(settings)
            text = between(progress) if between else None
            if progress_bar:
                bar.set_description("sample" if i > settings.num_warmup else "warmup", False)
                bar.set_postfix_str(text or "", refresh=False)
                bar.update()
    fields = jax.tree.map(lambda leaf: leaf[:, : len(kept)], progress.fields(settings))
    first, *others = progress.states
    return fields, jax.tree.map(_stacked, first, *others) if others else first


def collector(
    names: Sequence[str], constrain: Partial, settings: Settings
) -> Callable[[Any], dict[str, Any]]:
    """`names` are as for `extra_fields`, after the sample field. `constrain` takes one draw.

    Its arrays are arguments of the compiled code, which other data therefore share.
    """
    structure = jax.tree.structure(constrain)
    return partial(_collector(tuple(names), structure, settings.is_vectorized), constrain)


@lru_cache(16)
def _collector(names: tuple[str, ...], _: Any, is_vectorized: bool) -> Callable:
    def collect(constrain: Partial, state: Any) -> dict[str, Any]:
        fields = {name: nested_attrgetter(name)(state) for name in names if name[0] != "~"}
        draw = (jax.vmap(constrain) if is_vectorized else constrain)(fields[names[0]])
        if isinstance(draw, dict):
            draw = {site: draw[site] for site in draw if f"~{names[0]}.{site}" not in names}
        return fields | {names[0]: draw}

    return jax.jit(collect)


def first_states(run: Run, key: Array, init_params: Any) -> list[Any]:
    count, params = run.settings.num_chains, jax.tree.map(jax.numpy.asarray, init_params)
    if count > 1 and any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(params)):
        raise ConstraintError(f"`init_params` needs a leading axis for the {count} chains.")
    starts = [(jax.random.split(key, count) if count > 1 and is_prng_key(key) else key, params)]
    if count > 1 and not run.settings.is_vectorized:
        starts = [jax.tree.map(lambda leaf, i=i: leaf[i], starts[0]) for i in range(count)]
    return [run.kernel.init(k, run.settings.num_warmup, p, run.args, run.kwargs) for k, p in starts]


def compiled(
    run: Run, state: Any, extra_fields: Sequence[str], postprocess_fn: Callable | None = None
) -> tuple[Callable, Callable]:
    """`step` and `collect`. A kernel may offer its own, which are compiled once for any data."""
    kernel: Any = run.kernel
    if hasattr(kernel, "_sampler"):
        step, constrain = run.sampler.stepper(state), run.sampler.constrainer(state.z)
    else:
        step = jax.jit(lambda state: kernel.sample(state, run.args, run.kwargs))
        constrain = Partial(kernel.postprocess_fn(run.args, run.kwargs))
    names = (kernel.sample_field, *kernel.default_fields, *extra_fields)
    constrain = Partial(postprocess_fn) if postprocess_fn else constrain
    return step, collector(names, constrain, run.settings)


def run_chains(
    kernel: Any,
    key: Array,
    settings: Settings,
    args: tuple,
    kwargs: dict[str, Any],
    *,
    init_params: Any = None,
    extra_fields: Sequence[str] = (),
    progress_bar: bool = False,
) -> Run:
    """What `MCMC.run` gives."""
    unrun = Run(kernel, settings, {}, None, args, kwargs)
    states = first_states(unrun, key, init_params)
    step, collect = compiled(unrun, states[0], extra_fields)
    fields, state = drive(step, states, settings, collect=collect, progress_bar=progress_bar)
    return Run(kernel, settings, fields, state, args, kwargs)


def _stacked(*leaves: Array) -> Array:
    """In NumPy, since JAX would compile for each shape."""
    return jax.numpy.stack(leaves) if is_key(leaves[0]) else jax.device_put(np.stack(leaves))
