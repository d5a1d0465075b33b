"""What a flow answers by itself: draws, their density, and its map as a prior."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_coarea._util.arguments import require_counts, require_dict
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea._util.trees import num_rows
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows import batches
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.records import SamplingRecord
from numpyro_coarea.flows.trained import Data, Trained, checked, require_concrete
from numpyro_coarea.flows.variables.coordinates import unconstrain
from numpyro_coarea.flows.variables.fields import regridded, values_of

if TYPE_CHECKING:
    from xarray import Dataset

Records = SamplingRecord | list[SamplingRecord]

_RUNGE_KUTTA_STEPS = 8


def sample(
    flow: Trained, key: Array, count: int, data: Any, solver: Solver, cells: int | None
) -> tuple[Any, Records]:
    require_counts(num_samples=count)
    if cells is not None:
        require_counts(2, resolution=cells)
        flow = flow._replace(outcome=flow.fitted.at(cells))
    record: Records
    if (rows := flow.read_batch(data)) is None:
        (samples, _), record = flow.draw(key, count, flow.read(data), solver)
    else:
        samples, record = batches.draw(flow, key, count, rows, solver)
    if cells is not None and samples:
        for name, field in flow.fitted.architecture.fields:
            coefficients = samples[name]
            values = values_of(regridded(field, cells), coefficients.reshape(-1, field.num_modes))
            samples[name] = values.reshape(*coefficients.shape[:-1], *values.shape[1:])
    return jax.device_put(samples), record


def reported(samples: Any, record: Records) -> Any:
    """The draws, with their failures told to a caller who will not see the record."""
    if isinstance(record, SamplingRecord):
        return checked(samples, record)
    batches.report_records(record)
    return samples


def log_prob(
    flow: Trained, samples: Data, data: Data | None, solver: Solver, with_record: bool
) -> Any:
    if (rows := flow.read_batch(data)) is not None:
        require_concrete(samples)
        records = batches.screen(flow, rows)
        values = flow.schema.read_sample_sets(samples, len(rows))
        batches.require_room(flow, len(rows), num_rows(values) // len(rows))
    else:
        rows = flow.read(data)[None]
        require_concrete(samples, rows)
        flow.require_regular(rows[0])
        regularity, is_in_domain = flow.fitted.regularity(rows[0]), flow.check_domain(rows[0])
        records = [flow.blank_record("completed", regularity, is_in_domain)]
        values = flow.schema.read_samples(samples)
        if holed := [name for name, each in values.items() if np.isnan(each).any()]:
            raise ConstraintError(f"Site {holed}: `samples` holds NaN. Leave those draws out.")
    found, records = _log_probs(flow, values, rows, records, solver)
    if not with_record:
        errors = {index: each.message for index, each in enumerate(records) if each.message}
        batches.report_failures(len(records), errors, {})
        if count := sum(np.sum(each.draw_status == "non-finite") for each in records):
            warn(f"The ODE solver failed at {count} points, which are NaN. Raise `max_steps`.")
    result: Any = (found[0], records[0]) if flow.read_batch(data) is None else (found, records)
    return (jnp.asarray(result[0]), result[1]) if with_record else jnp.asarray(result[0])


def _log_probs(
    flow: Trained, values: Data, rows: np.ndarray, records: list[SamplingRecord], solver: Solver
) -> tuple[np.ndarray, list[SamplingRecord]]:
    """By data set and draw. A draw that is NaN, as a failed one is, has a density of NaN."""
    flat = np.hstack([each.reshape(len(each), -1) for each in values.values()])
    count, found = len(flat) // len(rows), np.full(len(flat), np.nan)
    is_asked = np.repeat([each.ok for each in records], count) & ~np.isnan(flat).any(axis=1)
    if is_asked.any():
        data = rows[0] if len(rows) == 1 else rows[np.flatnonzero(is_asked) // count]
        asked = {name: each[is_asked] for name, each in values.items()}
        latents, log_det = unconstrain(flow.sites, asked, data)
        is_inside = np.isfinite(latents).all(axis=1)
        inside = flow.fitted.log_prob(np.where(is_inside[:, None], latents, 0.0), data, solver)
        found[is_asked] = np.where(is_inside, inside - log_det, -np.inf)
    failures = (is_asked & np.isnan(found)).reshape(len(rows), count)
    records = [
        replace(
            each,
            status="solver-failed" if failed.any() else "completed",
            draw_status=np.where(failed, "non-finite", "success"),
        )
        if each.ok
        else each
        for each, failed in zip(records, failures, strict=True)
    ]
    return found.reshape(len(rows), count), records


def as_prior(
    flow: Trained, name: str, data: Data | None, num_steps: int | None
) -> dict[str, Array]:
    count = flow.solver(num_steps).num_jumps or _RUNGE_KUTTA_STEPS
    fitted, vector = flow.fitted, flow.read(data)
    if not is_traced((fitted, vector)):
        with jax.core.eval_context():
            flow.require_regular(vector)
            flow.check_domain(vector)
    law = dist.Normal().expand([fitted.base_size]).to_event(1)
    base = numpyro.sample(name, law)

    def image(base: Array) -> dict[str, Array]:
        latents = fitted.smooth_map(base, vector, count)
        sites = flow.schema if flow.schema.has_supports else flow.sites
        with numpyro.handlers.block():
            values = sites.constrain(latents, vector)
        return {site.name: values[site.name] for site in flow.schema.latents}

    for _ in jnp.shape(base)[:-1]:  # plates
        image = jax.vmap(image)
    return image(jnp.asarray(base))


def to_arviz(samples: Mapping[str, Any]) -> "Dataset":
    """Independent draws as ArviZ's posterior group, with one chain.

    Args:
        samples: draws by site, as from `get_samples()`.

    Returns:
        An xarray dataset, which `arviz.summary` and ArviZ's plots take.

    Raises:
        ConstraintError: if `samples` is not a dict.

    Examples:
        >>> flows.to_arviz({"x": np.zeros((100, 3))})["x"].shape
        (1, 100, 3)
    """
    import arviz as az

    require_dict("samples", samples)
    return az.dict_to_dataset({name: np.asarray(values)[None] for name, values in samples.items()})
