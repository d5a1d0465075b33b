"""Whether a search failed because of the model's density, and not because of its rows."""

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.tracing import fetch
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.manifold.start import Start
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.ends import has_infinite_end
from numpyro_coarea.model.traces import Trace, is_latent


def require_finite_ends(trace: Trace) -> None:
    for name, site in trace.items():
        if is_latent(site) and has_infinite_end(site["fn"].support):
            raise ConstraintError(
                f"The prior of '{name}' has an infinite end. Only a Uniform's is taken for none, "
                "outside `scan` and `Gibbs`, and if no latent sets its ends. Give such entries a "
                "site of their own, with a prior that has one end or none."
            )


def require_finite_gradient(evaluator: Evaluator, start: Start) -> None:
    """Of a search that came to the surface, and still gave no start."""
    if np.isfinite(start.potential) or start.distance > np.finfo(start.distance.dtype).eps ** 0.3:
        return
    table, surface = evaluator.table, evaluator.surface
    _, gradient, density = fetch(quick_jit(Surface.first_order_guidance)(surface, start.position))
    names = table.latent_names(np.isnan(gradient[: table.own.num_latents]))
    if names and np.isfinite(density):
        raise ConstraintError(
            f"The gradient of the log density is NaN in {names}, where the rows hold. Look in the "
            "priors and likelihoods for an infinite parameter, or for a `jnp.where` whose unused "
            "branch needs a safe input."
        )
