"""A run that keeps its progress in a file, and goes on from there after any interruption."""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from numpyro_coarea._util import archive
from numpyro_coarea._util.arguments import as_finite, require_key
from numpyro_coarea._util.trees import stack
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.calls import Calls
from numpyro_coarea.external.solver import Solver
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.manifold.probes import generic_direction
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_KIND, _VERSION = "checkpoint", 1


@dataclass
class _Progress:
    num_done: int  # iterations
    states: list[Any]  # one for each chain, or one for all if they are vectorized
    kept: list[Any]  # the collected fields of each draw, by chain
    point: dict[str, Any]  # the latents at which the model is recognised
    readings: dict[str, list[np.ndarray]]
    calls: list[Calls]


def run_with_checkpoints(
    mcmc: MCMC,
    path: archive.PathLike,
    rng_key: Array,
    /,
    *args: Any,
    checkpoint_seconds: float = 60,
    extra_fields: Sequence[str] = (),
    init_params: Any = None,
    **kwargs: Any,
) -> MCMC:
    """`mcmc.run(rng_key, *args, **kwargs)`, with its progress saved in a file.

    If the file exists the run goes on from it, to the draws that an undisturbed run would give. It
    is saved after set-up, at intervals, at the end, and when an error stops the run. A finished run
    goes on if `num_samples` has grown. The file holds a pickle, so open only your own.

    Args:
        mcmc: with `CoCoS` or `NUTS`. Chains that are not vectorized take turns.
        path: the file. Each save replaces it atomically.
        rng_key: the same key each time.
        *args: the model's positional arguments.
        checkpoint_seconds: the time between saves.
        extra_fields: as for `mcmc.run`.
        init_params: as for `mcmc.run`.
        **kwargs: its keyword arguments.

    Returns:
        `mcmc`, finished.

    Raises:
        ConstraintError: if the file is from a run with other settings, data or another model.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> run_with_checkpoints(mcmc, "run.npz", jax.random.key(0), 3.0).get_samples()["x"].shape
        (200, 3)
    """
    require_key(rng_key)
    seconds = as_finite("checkpoint_seconds", checkpoint_seconds)
    if mcmc.post_warmup_state is not None:
        raise ConstraintError(
            "`run_with_checkpoints` warms up by itself. Set `mcmc.post_warmup_state = None`."
        )
    run = _Run(mcmc, Path(path), rng_key, args, kwargs, tuple(extra_fields), init_params)
    try:
        with catching_throws():
            progress = run.resumed() if run.path.exists() else run.begun()
            run.advance(progress, seconds)
    except SolverThrew as error:
        raise error.__cause__ or error from None
    by_draw = stack(progress.kept[: mcmc.num_samples // mcmc.thinning])
    mcmc._states = jax.tree.map(lambda leaf: jax.numpy.swapaxes(leaf, 0, 1), by_draw)
    mcmc._last_state = progress.states[0]
    if len(progress.states) > 1:
        mcmc._last_state = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *progress.states)
    mcmc._args, mcmc._kwargs, mcmc._states_flat = args, kwargs, None
    return mcmc


@dataclass(frozen=True)
class _Run:
    mcmc: MCMC
    path: Path
    key: Array
    args: tuple
    kwargs: dict[str, Any]
    extra_fields: tuple[str, ...]
    init_params: Any

    def begun(self) -> _Progress:
        archive.require_writable(self.path, _KIND)
        states = [self._init(*each) for each in self._beginnings()]
        point = getattr(states[0], self.mcmc.sampler.sample_field)
        point = jax.tree.map(lambda leaf: leaf[0], point) if self._is_vectorized else point
        point = jax.tree.map(_nudged, point)
        progress = _Progress(0, states, [], point, self._readings(point), [])
        self._save(progress)
        return progress

    def resumed(self) -> _Progress:
        header, arrays = archive.read(self.path, _KIND, _VERSION)
        for name, value in self._settings().items():
            if header[name] != value:
                raise self._mismatch(f"its {name} is {header[name]}, not {value}")
        progress = _Progress(**pickle.loads(arrays["progress"].tobytes()))
        key, params = self._beginnings()[0]
        if isinstance(kernel := self.mcmc.sampler, CoCoS):  # its charts need no fitting again
            first = jax.tree.map(lambda leaf: leaf[0], params) if self._is_vectorized else params
            kernel._problems.problem_for(kernel._request(self.args, self.kwargs, first))
        else:
            self._init(key, params)
        now = self._readings(progress.point)
        for name in now | progress.readings:
            if not _are_close(now.get(name, []), progress.readings.get(name, [])):
                raise self._mismatch(f"the model or the data differ at site '{name}'")
        for solver, calls in zip(self._solvers(), progress.calls, strict=False):
            if solver.calls.forward < calls.forward:  # or else it has counted them itself
                solver.calls = calls.plus(solver.calls)
        return progress

    def advance(self, progress: _Progress, seconds: float) -> None:
        mcmc, kernel = self.mcmc, self.mcmc.sampler
        step = jax.jit(lambda state: kernel.sample(state, self.args, self.kwargs))
        collect, saved = jax.jit(self._collector()), time.monotonic()
        end, first = mcmc.num_warmup + mcmc.num_samples, mcmc.num_warmup + self._num_skipped
        bar = tqdm(total=end, initial=progress.num_done, disable=not mcmc.progress_bar)
        try:
            for i in range(progress.num_done + 1, end + 1):
                states = jax.block_until_ready([step(state) for state in progress.states])
                if i > first and (i - first) % mcmc.thinning == 0:
                    drawn = jax.device_get([collect(state) for state in states])
                    draw = drawn[0] if self._is_vectorized else stack(drawn)
                    progress.kept[(i - first) // mcmc.thinning - 1 :] = [draw]
                progress.num_done, progress.states = i, states
                bar.set_description("warmup" if i <= mcmc.num_warmup else "sample", refresh=False)
                bar.set_postfix_str(", ".join(str(s.calls) for s in self._solvers()), refresh=False)
                bar.update()
                if time.monotonic() - saved >= seconds:
                    self._save(progress)
                    saved = time.monotonic()
        finally:
            bar.close()
            self._save(progress)

    @property
    def _is_vectorized(self) -> bool:
        return self.mcmc.num_chains > 1 and self.mcmc.chain_method == "vectorized"

    @property
    def _num_skipped(self) -> int:
        """NumPyro thins so as to keep the last iteration."""
        return self.mcmc.num_samples % self.mcmc.thinning

    def _settings(self) -> dict[str, Any]:
        return {
            "kernel": type(self.mcmc.sampler).__name__,
            "key": jax.random.key_data(self.key).tolist(),
            "precision": jax.numpy.result_type(float).name,
            "num_warmup": self.mcmc.num_warmup,
            "num_chains": self.mcmc.num_chains,
            "chain_method": "vectorized" if self._is_vectorized else "sequential",
            "thinning": self.mcmc.thinning,
            "num_samples % thinning": self._num_skipped,
            "extra_fields": sorted(self.extra_fields),
        }

    def _beginnings(self) -> list[tuple[Array, Any]]:
        count = self.mcmc.num_chains
        keys = self.key if count == 1 else jax.random.split(self.key, count)
        params = jax.tree.map(jax.numpy.asarray, self.init_params)
        if count > 1 and any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(params)):
            raise ConstraintError(f"`init_params` needs a leading axis for the {count} chains.")
        if count == 1 or self._is_vectorized:
            return [(keys, params)]
        return [jax.tree.map(lambda leaf, i=i: leaf[i], (keys, params)) for i in range(count)]

    def _init(self, key: Array, params: Any) -> Any:
        return self.mcmc.sampler.init(key, self.mcmc.num_warmup, params, self.args, self.kwargs)

    def _collector(self) -> Callable[[Any], dict[str, Any]]:
        kernel = self.mcmc.sampler
        sites, prefix = kernel.sample_field, f"~{kernel.sample_field}."
        names = [name for name in (*kernel.default_fields, *self.extra_fields) if name[0] != "~"]
        constrain = self.mcmc.postprocess_fn or kernel.postprocess_fn(self.args, self.kwargs)
        constrain = jax.vmap(constrain) if self._is_vectorized else constrain

        def collect(state: Any) -> dict[str, Any]:
            values = constrain(getattr(state, sites))
            values = {k: v for k, v in values.items() if prefix + k not in self.extra_fields}
            return {**{name: attrgetter(name)(state) for name in names}, sites: values}

        return collect

    def _readings(self, point: dict[str, Any]) -> dict[str, list[np.ndarray]]:
        if (model := getattr(self.mcmc.sampler, "model", None)) is None:
            return {}
        return BoundModel.of(model, self.args, self.kwargs).as_sampled().arrays_at(point)

    def _solvers(self) -> tuple[Solver, ...]:
        kernel = self.mcmc.sampler
        problem = kernel._problems.problem if isinstance(kernel, CoCoS) else None
        return problem.compiled.solvers if problem else ()

    def _save(self, progress: _Progress) -> None:
        progress.calls = [solver.calls for solver in self._solvers()]
        stored = np.frombuffer(pickle.dumps(vars(progress)), np.uint8)
        archive.write(self.path, _KIND, _VERSION, self._settings(), {"progress": stored})

    def _mismatch(self, cause: str) -> ConstraintError:
        return ConstraintError(
            f"{self.path} is the checkpoint of another run: {cause}. It has been left as it is. "
            "Restore what has changed, or name a new file."
        )


def _nudged(leaf: Array) -> Array:
    """A start may be all zeros, where a changed matrix would not show."""
    move = 1e-3 * generic_direction(leaf.size).reshape(leaf.shape)
    return leaf + move.astype(leaf.dtype) * (np.abs(leaf).max(initial=0) or 1)


def _are_close(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    """Another machine may round otherwise."""
    share = np.finfo(jax.numpy.result_type(float)).eps ** 0.5

    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        a, b = a.astype(float), b.astype(float)
        slack = share**1.5 * np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, rtol=share, atol=slack, equal_nan=True)

    return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
