"""Darcy 1-D with no solver: the pressure is a latent, and the PDE holds at every node.

Conditioning on r(θ, u) = 0 multiplies the solver form's posterior by p(u)/|det ∂r/∂u|, where p is
the prior on u. So the two forms agree when u has a flat prior and a factor |det ∂r/∂u|.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnostics, problems

SOLVER_FORM = problems.darcy1d()
FIELD, SENSORS = SOLVER_FORM.forward.field, SOLVER_FORM.forward.sensors
NUM_CELLS = FIELD.grid.num_cells


def residual(log_kappa: Array, u: Array) -> Array:
    """−(κu′)′ − 1 at the interior nodes."""
    return -jnp.diff(jnp.exp(log_kappa) * jnp.diff(u)) * NUM_CELLS**2 - 1


def log_det(log_kappa: Array) -> Array:
    """log det ∂r/∂u up to a constant. For this tridiagonal matrix, det ∝ Πκ · Σ1/κ."""
    return log_kappa.sum() + jax.nn.logsumexp(-log_kappa)


def residual_form(y: Array, *, naive: bool = False) -> None:
    log_kappa = FIELD(numpyro.sample("theta", dist.Normal().expand([8]).to_event(1)))
    flat = dist.ImproperUniform(dist.constraints.real, (), (NUM_CELLS - 1,))
    plausible = dist.Normal(0, 0.1).expand([NUM_CELLS - 1]).to_event(1)
    u = jnp.pad(numpyro.sample("u", plausible if naive else flat), 1)
    constraint("pde", residual(log_kappa, u))
    constraint("y", SENSORS(u), obs=y)
    if not naive:
        numpyro.factor("jacobian", log_det(log_kappa))


def sample(model: Callable, y: Array, seed: int, num_samples: int) -> tuple[Array, float]:
    """Draws of θ, and their effective size."""
    mcmc = MCMC(CoCoS(model), num_warmup=300, num_samples=num_samples)
    mcmc.run(jax.random.key(seed), y)
    theta = mcmc.get_samples()["theta"]
    return theta, diagnostics.effective_size(theta[None])


def main(num_samples: int = 3000, output: Path = Path("output")) -> None:
    y = np.array([0.090, 0.134, 0.114])
    reference = diagnostics.Summary.of(*sample(SOLVER_FORM, y, 0, 10 * num_samples))
    forms = {"flat prior, factor": residual_form, "naive": partial(residual_form, naive=True)}
    draws = {}
    for seed, (label, model) in enumerate(forms.items(), start=1):
        draws[label], size = sample(model, y, seed, num_samples)
        distance, floor = (
            diagnostics.w1(draws[label], reference),
            diagnostics.w1_floor(reference, size),
        )
        print(f"{label}: W1 to the solver form {distance:.4f}, floor {floor:.4f}, ESS {size:.0f}")
    output.mkdir(parents=True, exist_ok=True)
    most_moved = np.argsort(-np.abs(draws["naive"].mean(axis=0) - reference.mean))[:3]
    figure = diagnostics.plot_marginals(draws, reference, coordinates=most_moved.tolist())
    figure.savefig(output / "residual_form.png", dpi=80)


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
