"""Chains on several processes, gathered into one run."""

import copy
import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax._src import distributed
from jax.experimental.multihost_utils import process_allgather
from numpyro.infer import MCMC

from numpyro_coarea._util.digests import are_alike, portable_digest
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea._util.trees import is_key
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.chain.state import SHARED_FIELDS
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.run import as_mcmc, run_of
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.solver_errors import gist
from numpyro_coarea.model.table import SiteTable

_FOR_EVER = 2**31 - 1  # milliseconds, or 25 days. JAX itself notices a process that has died.
_meetings = itertools.count()


@obeying_progress_bar
def run_distributed(mcmc: MCMC, rng_key: Array, *args: Any, **kwargs: Any) -> MCMC:
    """Run `mcmc` on every process of `jax.distributed`, and gather all their chains.

    Call it on every process with the same key and data. `mcmc` keeps its own process's chains, and
    can be resumed.

    Args:
        mcmc: with `CoCoS`, and the number of chains that each process is to run.
        rng_key: a JAX random key.
        *args: the model's positional arguments.
        **kwargs: its keyword arguments, and those of `mcmc.run`.

    Returns:
        A copy that holds every chain, for `get_samples`, `diagnose` and `arviz.from_numpyro`.

    Raises:
        ConstraintError: for another kernel, if the processes differ in their settings, model or
            data, or if another's run has failed.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> run_distributed(mcmc, jax.random.key(0), 3.0).num_chains == jax.process_count()
        True
    """
    if not isinstance(mcmc.sampler, CoCoS):
        raise ConstraintError(
            f"`run_distributed` takes an MCMC with CoCoS, not {type(mcmc.sampler).__name__}. Call "
            "`mcmc.run` on each process, with a key of its own, and gather the draws yourself."
        )
    if jax.process_count() > 1:
        _require_same_task(_together(lambda: _task(mcmc, args, kwargs)))

    def sample() -> None:
        mcmc.run(jax.random.fold_in(rng_key, jax.process_index()), *args, **kwargs)
        jax.block_until_ready(mcmc.last_state)

    _together(sample)
    shared = {name: getattr(mcmc.last_state, name) for name in SHARED_FIELDS}
    last_state = jax.device_get(mcmc.last_state._replace(rng_key=None, **dict.fromkeys(shared)))
    if mcmc.num_chains == 1:
        last_state = jax.tree.map(lambda leaf: np.asarray(leaf)[None], last_state)

    def gather(leaf: np.ndarray) -> np.ndarray:
        if leaf.size == 0:
            return np.concatenate([leaf] * jax.process_count())
        return process_allgather(leaf, tiled=True)

    run = run_of(mcmc)
    fields, state = jax.tree.map(gather, (jax.device_get(run.fields), last_state))
    settings = replace(run.settings, num_chains=mcmc.num_chains * jax.process_count())
    gathered = replace(run, settings=settings, fields=fields, state=state._replace(**shared))
    return as_mcmc(gathered, copy.copy(mcmc))


def _together(work: Callable[[], Any]) -> list[Any]:
    """Every process's result, however long each takes. A collective would wait only 30 seconds."""
    if jax.process_count() == 1:
        return [work()]
    client: Any = distributed.global_state.client
    place = f"numpyro_coarea/{next(_meetings)}/"
    try:
        report = {"result": work()}
    except BaseException as error:
        report = {"error": f"{type(error).__name__}: {gist(error)}"}
        raise
    finally:
        client.key_value_set(f"{place}{jax.process_index()}", json.dumps(report))
    results = []
    for index in range(jax.process_count()):
        report = json.loads(client.blocking_key_value_get(f"{place}{index}", _FOR_EVER))
        if "error" in report:
            raise ConstraintError(
                f"Process {index} has failed ({report['error']}), so nothing was gathered. `mcmc` "
                "keeps any chains that this one has run."
            )
        results.append(report["result"])
    return results


def _task(mcmc: MCMC, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What must be the same wherever chains are to be pooled."""
    own = {k: v for k, v in kwargs.items() if k not in ("init_params", "extra_fields")}
    request = mcmc.sampler._request(args, own)
    table = SiteTable.of(request.model.first_trace(request.init_strategy))
    density = trace_program(request.model, table).density
    operations, numbers = portable_digest(density.code.jaxpr)
    arrays = (np.ravel(each) for each in density.constants if not is_key(each))
    data = [np.nan_to_num(each, posinf=0, neginf=0) for each in arrays]
    # Sums that show a sign and an order, and that cannot cancel.
    sums = sorted(float((abs(c) + c / 2).real @ np.linspace(1, 2, len(c))) for c in data)
    task: dict[str, Any]
    task = {name: int(getattr(mcmc, name)) for name in ("num_chains", "num_samples", "thinning")}
    task["extra_fields"] = sorted(kwargs.get("extra_fields", ()))
    return task | {"model or data": [operations, [*numbers.tolist(), *sums]]}


def _require_same_task(tasks: list[dict[str, Any]]) -> None:
    for (index, task), name in itertools.product(enumerate(tasks), tasks[0]):
        both = tasks[0][name], task[name]
        if name == "model or data":
            is_same = are_alike(*((text, np.array(numbers)) for text, numbers in both))
        else:
            is_same = both[0] == both[1]
        if not is_same:
            raise ConstraintError(
                f"Processes 0 and {index} differ in their {name}, so their chains cannot be "
                "pooled. Make the same call on every process."
            )
