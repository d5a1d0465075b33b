"""Queries on many data sets at once. One that fails gives NaN, and leaves the others alone."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jax import Array

from numpyro_coarea._util.arguments import require_key
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.records import Regularity, SamplingRecord
from numpyro_coarea.flows.trained import IRREGULAR, Trained, losses, require_concrete
from numpyro_coarea.flows.variables.coordinates import constrain

_MAX_NAMED = 10
_MAX_ENTRIES = 2**28


def screen(flow: Trained, rows: np.ndarray, num_steps: int | None = None) -> list[SamplingRecord]:
    """A record for each data set, with no draws yet. It is `ok` if the flow can answer."""
    require_concrete(rows)
    records = []
    for row in rows:
        record = flow.blank_record("completed", Regularity(np.nan, np.nan), False)
        try:
            flow.schema.require_finite(row)
            regularity = flow.fitted.regularity(row, num_steps)
            if regularity.ok:
                record = replace(record, regularity=regularity, is_in_domain=flow.has_seen(row))
            else:
                failed = flow.blank_record("field-regularity-failed", regularity, False)
                record = replace(failed, message=IRREGULAR)
        except ConstraintError as error:
            record = replace(record, status="data-refused", message=str(error))
        records.append(record)
    if unseen := [i for i, each in enumerate(records) if each.ok and not each.is_in_domain]:
        warn(f"{_named(unseen)}: {flow.unseen_message}")
    return records


def require_room(flow: Trained, num_data_sets: int, count: int) -> None:
    """Each draw is held beside a copy of its data."""
    size = num_data_sets * count * (flow.schema.num_latents + flow.schema.num_inputs)
    if size > _MAX_ENTRIES:
        raise ConstraintError(
            f"{num_data_sets:,} data sets of {count:,} draws make {size:,} numbers, with their "
            f"data, and the limit is {_MAX_ENTRIES:,}. Pass fewer data sets at a time."
        )


def draw(
    flow: Trained, key: Array, count: int, rows: np.ndarray, solver: Solver
) -> tuple[dict[str, np.ndarray], list[SamplingRecord]]:
    """By data set and draw. A draw that failed is NaN."""
    require_key(key)
    require_concrete(key)
    require_room(flow, len(rows), count)
    records = screen(flow, rows, solver.num_jumps)
    if not len(usable := np.flatnonzero([each.ok for each in records])):
        return {}, records
    data = np.repeat(rows[usable], count, axis=0)
    # By its place in the whole batch, so that no draw depends on whether another data set failed.
    indices = (count * usable[:, None] + np.arange(count)).ravel()
    latents, codes, num_steps = flow.fitted.draw(key, data, solver, indices)
    samples = constrain(flow.sites, latents, data)
    is_kept = np.zeros((len(rows), count), bool)
    for turn, index in enumerate(usable):
        part = slice(turn * count, (turn + 1) * count)
        own = {name: each[part] for name, each in samples.items()}
        records[index] = flow.with_draws(records[index], own, codes[part], num_steps[part])
        is_kept[index] = records[index].draw_status == "success"

    def placed(values: np.ndarray) -> np.ndarray:
        if is_kept.all():
            return values.reshape(len(rows), count, *values.shape[1:])
        whole = np.full((len(rows), count, *values.shape[1:]), np.nan, latents.dtype)
        whole[is_kept] = values[is_kept[usable].ravel()]
        return whole

    return {name: placed(values) for name, values in samples.items()}, records


def report_records(records: list[SamplingRecord]) -> None:
    """For a caller who will not see them."""
    errors = {i: each.message for i, each in enumerate(records) if each.message}
    doubts = {i: losses(each) for i, each in enumerate(records) if not (each.ok or each.message)}
    report_failures(len(records), errors, doubts)


def report_failures(count: int, errors: Mapping[int, str], doubts: Mapping[int, str]) -> None:
    """Both are messages by data set: of those with no answer, or with an unreliable one."""
    if len(errors) == count:
        raise ConstraintError(f"No data set could be answered. The first: {errors[0]}")
    if errors:
        warn(f"{_named(list(errors))}: no answer, so NaN. The first: {next(iter(errors.values()))}")
    if doubts:
        first = next(iter(doubts.values()))
        warn(f"{_named(list(doubts))}: an unreliable answer. The first: {first}")


def _named(indices: list[int]) -> str:
    more = f" and {len(indices) - _MAX_NAMED} more" if len(indices) > _MAX_NAMED else ""
    return f"Data set{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:_MAX_NAMED]))}{more}"
