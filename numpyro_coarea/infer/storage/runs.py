"""A finished run in a file."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_coarea._util.archive import PathLike, damaged
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.run import Run, Settings, as_mcmc, run_of
from numpyro_coarea.infer.smc.sampler import CoCoSMC
from numpyro_coarea.infer.storage import codec
from numpyro_coarea.infer.storage.identity import Identity
from numpyro_coarea.infer.storage.kernels import kernel_class, kernel_from, options_of

_KIND = "run"
# A loaded run has no set-up by which to notice changed data. So its file's account of them is kept,
# beside the result that it holds until it is run again.
_LOADED: WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = WeakKeyDictionary()


def save(run: MCMC | CoCoSMC, path: PathLike) -> None:
    """Write a finished run to one file, as named arrays and a JSON header.

    Args:
        run: an `MCMC` with `CoCoS` or one of its baselines, or a `CoCoSMC`.
        path: the file. It is replaced atomically.

    Raises:
        ConstraintError: for another kernel, before `run`, or if the data have changed since.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> save(mcmc, "run.npz")
    """
    kernel: Any = getattr(run, "sampler", run)
    name = type(kernel).__name__
    contents: dict[str, Any]
    if isinstance(run, CoCoSMC):
        name, kernel, args, kwargs, z = "CoCoSMC", run._kernel, run._args, run._kwargs, {}
        draws = run.get_samples(group_by_chain=True)
        options = {"num_particles": run.num_particles, "progress_bar": run.progress_bar}
        contents = {"options": options, "samples": run.get_samples(), "record": run._record}
    elif isinstance(run, str | os.PathLike):
        raise ConstraintError("The run comes first, and then the file: `save(mcmc, path)`.")
    elif not isinstance(run, MCMC) or type(kernel) is not kernel_class(name):
        raise ConstraintError(
            f"`save` takes a CoCoSMC, or an MCMC with CoCoS or one of its baselines, not {name}. "
            "Store its draws through ArviZ."
        )
    elif (value := run_of(run)).state is None:
        raise ConstraintError("There is nothing to save yet. Call `run` first.")
    else:
        args, kwargs, draws, settings = value.args, value.kwargs, value.samples, value.settings
        first = 0 if settings.num_chains > 1 else ...
        z = {site: np.asarray(each)[first] for site, each in value.state.z.items()}
        contents = {"options": options_of(kernel), "settings": asdict(settings)}
        contents |= {"fields": value.fields, "state": value.state, "mcmc": value.attributes}
        contents["progress_bar"] = kernel.progress_bar
        contents["start"] = getattr(kernel, "_init_params", None)
        if contents["start"] is None and contents["options"]["init_strategy"] is None:
            contents["start"] = z  # in place of the user's own strategy
        if callable(settings.chain_method):  # its states are stacked in the same way
            contents["settings"]["chain_method"] = "sequential"
    identity = Identity(kernel.model, args, kwargs)
    if _differs_from_file(run, identity) or (kernel._prepared and kernel._prepared.has_changed()):
        raise ConstraintError(
            "The model or its data have changed since this run, so the draws are not theirs. "
            "Restore them, or run again."
        )
    contents["identity"] = identity.describe(draws, z)
    codec.write(path, _KIND, {"kernel": name}, contents)


def load(path: PathLike, model: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Open what `save` wrote. No code in the file is run.

    Args:
        path: the file.
        model: the run's model.
        *args: its positional arguments.
        **kwargs: its keyword arguments.

    Returns:
        The `MCMC` or `CoCoSMC`. An `MCMC` goes on after `mcmc.post_warmup_state = mcmc.last_state`.

    Raises:
        ConstraintError: if the file is damaged, or is of another model, other data or another
            precision.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> smc = CoCoSMC(model, num_particles=500, progress_bar=False)
        >>> smc.run(jax.random.key(0), 3.0)
        >>> save(smc, "run.npz")
        >>> load("run.npz", model, 3.0).log_evidence == smc.log_evidence
        True
    """
    header, stored = codec.read(path, _KIND)
    name, identity = header.get("kernel", ""), Identity(model, args, kwargs)
    if name != "CoCoSMC" and not kernel_class(name):
        raise damaged(path, _KIND, LookupError(f"no kernel is called {name!r}"))
    identity.require(stored["identity"], path)
    run = _rebuilt(name, stored, model, args, kwargs)
    _LOADED[run] = _result(run), stored["identity"]
    return run


def _result(run: MCMC | CoCoSMC) -> Any:
    return run._record if isinstance(run, CoCoSMC) else run.last_state


def _differs_from_file(run: MCMC | CoCoSMC, identity: Identity) -> bool:
    result, stored = _LOADED.get(run, (None, {}))
    try:
        if result is _result(run):
            identity.require(stored, "")
    except ConstraintError:
        return True
    return False


def _rebuilt(name: str, stored: dict, model: Callable, args: tuple, kwargs: dict) -> MCMC | CoCoSMC:
    if name == "CoCoSMC":
        smc = CoCoSMC(model, **stored["options"])
        smc._samples, smc._record = jax.device_put(stored["samples"]), stored["record"]
        smc._args, smc._kwargs = args, kwargs
        return smc
    kernel, attributes = kernel_from(name, stored["options"], model), stored["mcmc"]
    kernel._restore(stored["start"])
    kernel.progress_bar = stored.get("progress_bar", True)
    attributes["post_warmup_state"] = jax.device_put(attributes["post_warmup_state"])
    settings, state = Settings(**stored["settings"]), jax.device_put(stored["state"])
    return as_mcmc(Run(kernel, settings, stored["fields"], state, args, kwargs, attributes))
