"""A run that keeps its progress in a file, and goes on from there after any interruption."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea._util import archive
from numpyro_coarea._util.arguments import as_finite, require_key
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.driver import (
    STRETCH_SECONDS,
    Progress,
    drive,
    first_states,
    step_and_collect,
)
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.run import Run, as_mcmc, run_of
from numpyro_coarea.infer.storage import codec, version1
from numpyro_coarea.infer.storage.identity import Identity, mismatch
from numpyro_coarea.infer.storage.kernels import options_of
from numpyro_coarea.infer.storage.set_up import saving_set_up
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors

_KIND = "sampling checkpoint"


@obeying_progress_bar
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
    is saved at intervals, in set-up too, at the end, and when an error stops the run. A finished
    run goes on if `num_samples` has grown. Opening the file runs no code.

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
        ConstraintError: if the file is from a run with other settings, options or data, or with
            another model.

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
    run = replace(run_of(mcmc), fields={}, state=None, args=args, kwargs=kwargs)
    file = _Checkpoint(Path(path), run, rng_key, extra_fields, seconds)
    try:
        with catching_solver_errors():
            progress = file.open(init_params, is_raw=mcmc.postprocess_fn is None)
            step, collect = step_and_collect(
                run, progress.states[0], extra_fields, mcmc.postprocess_fn
            )
            if file.identity is None:
                file.describe(progress, collect)
            try:
                file.save(progress)
                fields, state = drive(
                    step,
                    progress,
                    run.settings,
                    collect=collect,
                    progress_bar=mcmc.progress_bar,
                    between=file.after_stretch,
                    seconds=0 if file.solvers else min(seconds, STRETCH_SECONDS),
                )
            finally:
                file.save(progress)
    except SolverRaised as error:
        raise error.__cause__ or error from None
    return as_mcmc(replace(run, fields=fields, state=state), mcmc)


class _Checkpoint:
    def __init__(
        self, path: Path, run: Run, key: Array, extra_fields: Sequence[str], seconds: float
    ) -> None:
        self._path, self._run, self._key, self._seconds = path, run, key, seconds
        model, settings = getattr(run.kernel, "model", None), run.settings
        self._model = None if model is None else Identity(model, run.args, run.kwargs)
        self._options = options_of(run.kernel)
        self._header = {
            "kernel": type(run.kernel).__name__,
            "key": jax.random.key_data(key).tolist(),
            "num_warmup": settings.num_warmup,
            "num_chains": settings.num_chains,
            "chain_method": "vectorized" if settings.is_vectorized else "sequential",
            "thinning": settings.thinning,
            # NumPyro thins so as to keep the last iteration.
            "num_samples % thinning": settings.num_samples % settings.thinning,
            "extra_fields": sorted(extra_fields),
        }
        self.identity: dict[str, Any] | None = None
        self._start: Any = None
        self.solvers: tuple = ()
        self._num_saved, self._num_described, self._saved_at = -1, 0, time.monotonic()

    def open(self, init_params: Any, *, is_raw: bool) -> Progress:
        """`is_raw` if the kept draws are the sites' own values."""
        run, kernel = self._run, self._run.kernel
        if init_params is not None:
            first = 0 if run.settings.num_chains > 1 else ...
            self._start = jax.tree.map(lambda leaf: np.asarray(leaf)[first], init_params)
        header, stored = codec.read(self._path, _KIND) if self._path.exists() else ({}, {})
        if not header or "journal" in stored:
            archive.require_writable(self._path, _KIND)
            with saving_set_up(self._path, _KIND, self._model, stored, self._seconds):
                progress = Progress(first_states(run, self._key, init_params))
            self.solvers = run.prepared.solvers if isinstance(kernel, CoCoS) else ()
            return progress
        stored = self._checked(header, stored)
        self._start = stored.get("start", self._start)
        states, fields = jax.device_put(stored["states"]), stored["fields"]
        if isinstance(kernel, CoCoS):  # its charts need no fitting again
            kernel._restore(self._start)
            self.solvers = kernel._sampler(run.args, run.kwargs, states[0]).prepared.solvers
            if self._model and "readings" in stored and fields and is_raw:
                kept = replace(run, fields=fields, state=states[0])
                if version1.has_other_potential(self._model.model, kept):
                    raise mismatch(self._path, "the model or the data differ at the kept draws")
        else:  # NUTS makes its step in `init`
            first_states(run, self._key, init_params)
        for solver, calls in zip(self.solvers, stored["calls"], strict=False):
            if solver.calls.forward < calls.forward:  # or else it has counted them itself
                solver.calls = calls.plus(solver.calls)
        self.identity, self._num_saved = stored.get("identity"), stored["num_done"]
        return Progress(states, stored["num_done"], [fields] if fields else [])

    def describe(self, progress: Progress, collect: Callable | None = None) -> None:
        """The model at the kept draws. With `collect`, at the first chain's present one too."""
        run, state = self._run, progress.states[0]
        if self._model is None:
            return
        first = 0 if run.settings.is_vectorized else ...
        fields = progress.fields
        if collect and not fields:
            fields = jax.tree.map(lambda leaf: np.asarray(leaf)[first][None, None], collect(state))
        if fields:
            z = getattr(state, run.kernel.sample_field)
            z = {site: np.asarray(each)[first] for site, each in z.items()}
            self.identity = self._model.describe(fields[run.kernel.sample_field], z)
            self._num_described = progress.num_done - run.settings.num_warmup

    def after_stretch(self, progress: Progress) -> str:
        settings = self._run.settings
        num_kept = progress.num_done - settings.num_warmup
        is_last = num_kept == settings.num_samples
        if is_last or time.monotonic() - self._saved_at >= self._seconds:
            if is_last or num_kept >= 2 * self._num_described:  # since it may cost solves
                self.describe(progress)
            self.save(progress)
        return ", ".join(str(solver.calls) for solver in self.solvers)

    def save(self, progress: Progress) -> None:
        if progress.num_done == self._num_saved:
            return
        contents = {"num_done": progress.num_done, "states": progress.states, "start": self._start}
        contents |= {"fields": progress.fields, "options": self._options}
        contents |= {"identity": self.identity, "calls": [each.calls for each in self.solvers]}
        codec.write(self._path, _KIND, self._header, contents)
        self._num_saved, self._saved_at = progress.num_done, time.monotonic()

    def _checked(self, header: dict, stored: dict[str, Any]) -> dict[str, Any]:
        if header["version"] == 1:
            stored = version1.read(self._path, _KIND, stored)
            stored["options"] = version1.known_options(stored["states"][0], self._options)
        ours, theirs = self._header | self._options, header | stored["options"]
        for name in (name for name in ours if name in theirs):
            if not codec.are_equal(ours[name], theirs[name]):
                raise mismatch(self._path, f"its {name} is {theirs[name]}, not {ours[name]}")
        if self._model and header["version"] == 1:
            if site := version1.changed_reading(self._model.model, stored):
                raise mismatch(self._path, f"the model or the data differ at site '{site}'")
        elif self._model and stored["identity"]:
            self._model.require(stored["identity"], self._path)
        elif self._model or stored.get("identity"):
            raise mismatch(self._path, "one kernel has a model, and the other a potential")
        return stored
