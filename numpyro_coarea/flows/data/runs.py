"""Training pairs from the draws of finished samplers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from numpyro_coarea._util.trees import concatenated
from numpyro_coarea.diagnostics.chains import MAX_R_HAT, largest_r_hat, varying
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.fit.domain import MIN_DATA_SETS
from numpyro_coarea.flows.fit.training_set import TrainingSet
from numpyro_coarea.flows.records import Ledger
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import unconstrain
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.run import run_of

_COMPARED = 3  # draws of each run


def run_set(runs: Any) -> tuple[Bridge, TrainingSet]:
    """The first run's model, and the draws of all runs beside their data."""
    runs = list(runs) if isinstance(runs, Sequence) else [runs]
    if not runs:
        raise ConstraintError("The list of runs is empty. Pass a finished MCMC, or several.")
    bridges = [_bridge(run) for run in runs]
    bridge, schema = bridges[0], bridges[0].schema
    if any(other.schema != schema for other in bridges):
        raise ConstraintError(
            "The runs differ in their sites, shapes, masks or supports. Pass runs of one model."
        )
    draws = [schema.read_samples(run.get_samples()) for run in runs]
    counts = [len(next(iter(each.values()))) for each in draws]
    data_sets = np.stack([other.own_data() for other in bridges])
    data = np.repeat(data_sets, counts, axis=0)
    latents, _ = unconstrain(bridge, concatenated(draws), data)
    by_run = np.split(latents, np.cumsum(counts)[:-1])
    _require_one_model(bridges, by_run, data_sets)

    pairs = TrainingSet.of("mcmc", latents, data, Ledger.blank())
    if pairs.failure:
        return bridge, pairs
    pairs = _with_diagnostics(pairs, runs, by_run)
    distinct, labels = np.unique(pairs.data, axis=0, return_inverse=True)
    # A flow that will answer new data is validated on data sets that it has not seen.
    is_general = len(distinct) >= MIN_DATA_SETS
    return bridge, replace(pairs, groups=labels) if is_general else pairs.in_segments()


def _bridge(run: Any) -> Bridge:
    model = getattr(getattr(run, "sampler", run), "model", None)
    if model is None or not hasattr(run, "get_samples"):
        raise ConstraintError(
            f"from_mcmc takes an MCMC or CoCoSMC of a NumPyro model, not {type(run).__name__}. "
            "For draws that you hold as arrays, use CoCoFlow.from_arrays."
        )
    if isinstance(run, MCMC) and run.last_state is None:
        raise ConstraintError("The MCMC has no draws yet. Call its `run` method first.")
    run = run_of(run) if isinstance(run, MCMC) else run._as_run()
    if isinstance(run.kernel, CoCoS) and (table := run.prepared.table).pins:
        raise ConstraintError(
            f"This run has {table.place_names(table.pins.entries)} pinned to a bound, where a flow "
            "cannot draw. Take those entries out of the model."
        )
    return Bridge(model, run.args, run.kwargs)


def _require_one_model(bridges: list[Bridge], draws: list[np.ndarray], data: np.ndarray) -> None:
    """Runs may differ only in what the flow reads, or it would blend their posteriors."""
    tolerance = max(1e-6, 1e4 * np.finfo(jax.numpy.result_type(float)).eps)
    for index, other in enumerate(bridges[1:], start=1):
        for point in draws[index][:: -(-len(draws[index]) // _COMPARED)]:
            theirs = other.densities(point, data[index]).flat()
            if not bridges[0].agrees(point, data[index], theirs, tolerance):
                raise ConstraintError(
                    f"Run {index} differs from the first in more than the data of "
                    f"{other.schema.input_names}, and a flow reads nothing else. Pass what varies "
                    "as a site's `obs`, as in constraint(name, value, obs=y)."
                )


def _with_diagnostics(pairs: TrainingSet, runs: list, draws: list[np.ndarray]) -> TrainingSet:
    ledger = pairs.ledger.unquantified("kernel", "the sampler is taken to be exact")
    if not all(isinstance(run, MCMC) for run in runs):
        return replace(pairs, ledger=ledger)
    chains = [d.reshape(r.num_chains, -1, d.shape[1]) for r, d in zip(runs, draws, strict=True)]
    if min(each.shape[1] for each in chains) < 4:
        return replace(pairs, ledger=ledger)
    r_hat = max(map(largest_r_hat, chains))
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = [effective_sample_size(varying(each)) for each in chains]
    size = sum(np.min(np.abs(s), initial=len(d)) for s, d in zip(sizes, draws, strict=True))
    if not r_hat <= MAX_R_HAT:
        warn(
            f"The chains have not converged (R-hat is {r_hat:.2f}), and the flow will learn their "
            "error. Run them for longer."
        )
    ledger = ledger.unquantified("burn-in", f"the chains' largest split R-hat is {r_hat:.3f}")
    return replace(pairs, ledger=ledger, source=replace(pairs.source, effective_size=float(size)))
