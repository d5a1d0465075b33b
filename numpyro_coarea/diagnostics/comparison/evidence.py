"""The log evidence of a finished run."""

from dataclasses import dataclass

import jax
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea._util.arguments import require_key
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea.diagnostics.comparison.integrals import Integrals, require_proposals
from numpyro_coarea.diagnostics.comparison.posterior import Posterior
from numpyro_coarea.infer.run import run_of
from numpyro_coarea.infer.smc.sampler import CoCoSMC
from numpyro_coarea.model.prior import require_proper_prior


@dataclass(frozen=True, repr=False)
class Evidence:
    """What `evidence` returns. Print it to read it.

    Attributes:
        log_evidence: the log density of all the data under the model.
        standard_error: its Monte Carlo error.
        effective_size: the effective sample size (ESS) behind the estimate.
    """

    log_evidence: float
    standard_error: float
    effective_size: float

    def __repr__(self) -> str:
        return f"log evidence {self.log_evidence:.3f} ± {self.standard_error:.3f}"


@obeying_progress_bar
def evidence(
    mcmc: MCMC | CoCoSMC, *, key: Array | None = None, num_proposals: int | None = None
) -> Evidence:
    """The log marginal likelihood of a run's data under its model, for Bayes factors.

    It counts constraints, ordinary likelihoods, `factor` sites and the probability of inequalities.
    For an exact reading it is the density of the site's value at `obs`, so compare models only on
    the same readings in the same units.

    Args:
        mcmc: a finished run of `CoCoS`, with any proposal. A `CoCoSMC` gives its own estimate.
        key: for the new draws that it makes. By default it follows from the run's own key.
        num_proposals: how many, at least 2,048. The default is 16,384 for a cheap model, and
            otherwise 4,096. Four times as many halve the error.

    Returns:
        An `Evidence`, with `log_evidence` and `standard_error`.

    Raises:
        ConstraintError: if there is no evidence, as under an improper prior, or if the estimate
            is unreliable: the run fails its diagnostics, the importance weights are degenerate, or
            the model is too large for charts. `CoCoSMC` is then the next step.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> exact = dist.Normal(0, 3**0.5).log_prob(3.0)
        >>> bool(abs(diagnostics.evidence(mcmc).log_evidence - exact) < 0.02)
        True
    """
    if isinstance(mcmc, CoCoSMC):
        record = mcmc._finished()
        mcmc._as_run().prepared.require_density()
        return Evidence(mcmc.log_evidence, mcmc.log_evidence_se, record.effective_ancestors)
    posterior = Posterior.of(mcmc, "evidence")
    require_proposals(num_proposals)
    posterior.prepared.require_density()
    remedy = "compare by `leave_one_out`: the evidence, CoCoSMC's too, needs a normalised prior"
    require_proper_prior(posterior.trace, remedy)
    integrals = Integrals(posterior, num_proposals)
    found = integrals.of_all(key_of(mcmc, key), integrals.num_proposals)
    return Evidence(found.log_value, found.standard_error, found.effective_size)


def key_of(mcmc: MCMC, key: Array | None) -> Array:
    """Runs with different keys get independent estimates."""
    if key is not None:
        require_key(key)
        return key
    return jax.random.fold_in(jax.random.key(0), run_of(mcmc).words[1])
