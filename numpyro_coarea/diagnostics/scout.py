"""A look for branches that no chain visited, which R-hat cannot see.

It asks what more chains would have shown. Fresh starts are cheap, and one short chain is run only
if a start lies well outside the draws.
"""

from contextlib import suppress

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_coarea.diagnostics.replay import Replay, replay
from numpyro_coarea.infer.prepare.problem import Problem
from numpyro_coarea.model.throws import SolverThrew, catching_throws

_LENGTH = 150  # of the scout's warm-up, and of its run
_HOPELESS = 10.0  # nats below every draw: the scout has strayed into a mode without mass


def scout(mcmc: MCMC, problem: Problem, draws: Replay, resolution: np.ndarray) -> np.ndarray | None:
    """The unconstrained latents of a short chain from the most remote start, if any is remote."""
    key, request, known = jax.random.key(0), problem.request, np.concatenate(draws.latents)
    # A start is often chosen because the solver hangs elsewhere.
    if request.init_params is not None or not problem.compiled.search.is_default:
        return None
    starts = problem.rival_starts(key, known[-1])
    beyond = np.maximum(known.min(axis=0) - starts, starts - known.max(axis=0))
    remoteness = (beyond / (known.std(axis=0) + resolution)).max(axis=1)
    if not np.any(remoteness > 1):
        return None
    start = problem.table.unflatten(starts[remoteness.argmax()])
    chain = MCMC(mcmc.sampler, num_warmup=_LENGTH, num_samples=_LENGTH, progress_bar=False)
    with suppress(SolverThrew), catching_throws():
        chain.run(key, *request.model.args, init_params=start, **request.model.kwargs)
        if np.median(_plain_potential(chain)) < _plain_potential(mcmc).max() + _HOPELESS:
            return replay(problem, chain.get_samples(group_by_chain=True)).latents[0]
    return None


def _plain_potential(mcmc: MCMC) -> np.ndarray:
    """Without the log-determinant, which depends on each chain's own mass matrix."""
    fields = mcmc.get_extra_fields()
    return np.subtract(fields["potential_energy"], fields["half_log_det"])
