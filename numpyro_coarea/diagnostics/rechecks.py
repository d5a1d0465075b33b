"""What set-up judged at a few points, judged again where the draws lie."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from numpyro_coarea._util.weights import far_apart
from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.replay import Replay
from numpyro_coarea.infer.checks import redundancy, refusals, ties
from numpyro_coarea.infer.checks.measurements import Measurements
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.series import PreparedSeries
from numpyro_coarea.manifold.probes import slope_errors
from numpyro_coarea.model.series.rounding import jumps_with_rounding
from numpyro_coarea.model.solver_errors import ignoring_solver_errors

_NUM_DRAWS = 8
_MAX_COMPARED, _MAX_SLOPES = 4000, 4_000_000  # Jacobians with dropped rows, and their entries


def rechecked(prepared: Prepared, draws: Replay, is_asked: bool = False) -> list[Finding]:
    """A costly solver is spared, unless this `is_asked` for."""
    if prepared.surface.is_costly and not is_asked:
        return []
    if prepared.polytope is not None:  # all of it was read from the program
        return []
    latents, found = np.concatenate(draws.latents).astype(prepared.start.dtype), []
    thinned = latents[:: max(len(latents) // 1000, 1)]
    few = thinned[far_apart(thinned, _NUM_DRAWS)]
    for check in (
        partial(_tied, prepared, few),
        partial(_wrongly_differentiated, prepared, few),
        partial(_unequally_implied, prepared, chain(few, _affordable(prepared, latents))),
        partial(_at_a_threshold, prepared, few),
    ):
        with ignoring_solver_errors():
            found += check()
    return found


def _affordable(prepared: Prepared, latents: np.ndarray) -> Iterator[np.ndarray]:
    """Random draws, as many as can have their Jacobians compared."""
    size = prepared.all_rows.table.num_rows * latents.shape[1]
    count = 0 if prepared.surface.is_costly else min(_MAX_COMPARED, _MAX_SLOPES // size)
    for index in np.random.default_rng(0).permutation(len(latents))[:count]:
        yield latents[index]


def _tied(prepared: Prepared, latents: np.ndarray) -> list[Finding]:
    if prepared.ties is None or not (is_tied := prepared.ties.found(latents)).any():
        return []
    return [Finding("tie", prepared.ties.message(is_tied), ties.ADVICE, effect=ties.EFFECT)]


def _wrongly_differentiated(prepared: Prepared, latents: np.ndarray) -> list[Finding]:
    measured = (Measurements(prepared.all_rows, prepared.position_near(at)) for at in latents)
    errors = np.max([slope_errors(m.lines(m.reading(), may_spare=True)) for m in measured], axis=0)
    if errors.max() <= refusals.WRONG_SLOPE:
        return []
    message = refusals.wrong_jacobian(prepared.all_rows.table, errors, " at some draws")
    return [Finding("derivative", message, refusals.FIX_JACOBIAN, effect=refusals.BIASED)]


def _unequally_implied(prepared: Prepared, latents: Iterable[np.ndarray]) -> list[Finding]:
    message = prepared.unequally_implied(map(prepared.position_near, latents))
    if not message:
        return []
    return [Finding("redundant", message, redundancy.KEEP_ONE, effect=redundancy.EFFECT)]


def _at_a_threshold(prepared: Prepared, latents: np.ndarray) -> list[Finding]:
    if not isinstance(prepared, PreparedSeries):
        return []
    if not jumps_with_rounding(prepared.search.series, latents):  # type: ignore[attr-defined]
        return []
    message = (
        f"{prepared.table.site_names()}: at the draws a loop's state meets a threshold exactly, as "
        "an empty store does."
    )
    effect = "Rounding error decides which side the loop takes, so the sampled paths may be wrong."
    advice = "Move the threshold a little: `store > 1e-6`."
    return [Finding("threshold", message, advice, effect=effect)]
