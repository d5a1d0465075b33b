"""Exact chains from a flow's draws, and how far they moved them."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC, NUTS

from numpyro_coarea._util.arguments import require_counts, require_key
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.diagnostics import Summary, w1, w1_floor
from numpyro_coarea.diagnostics.chains import MAX_R_HAT, largest_r_hat
from numpyro_coarea.errors import ConstraintWarning, warn
from numpyro_coarea.flows.records import Ledger
from numpyro_coarea.flows.trained import Data, Trained, checked
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import densities, unconstrain
from numpyro_coarea.infer.kernel import CoCoS

_MAX_COMPARED = 20_000


@dataclass(frozen=True, eq=False)
class Correction:
    """Draws from the exact posterior, and an estimate of the flow's error.

    Attributes:
        samples: as from `mcmc.get_samples()`.
        mcmc: the finished run, for `diagnose` and `arviz.from_numpyro`.
        shift: by latent site, the W1 distance from the flow's marginals to the chains', averaged
            over its coordinates.
        shift_floor: the shift that Monte Carlo error alone gives on average.
        max_residual: over all draws and hard rows. None if there are no hard rows.
        r_hat: the largest split R-hat.
        effective_size: how many independent draws `samples` are worth, for quantiles.
    """

    samples: dict[str, Array]
    mcmc: MCMC
    shift: dict[str, float]
    shift_floor: dict[str, float]
    max_residual: float | None
    r_hat: float
    effective_size: float
    ledger: Ledger

    def __str__(self) -> str:
        lines = [
            f"'{name}': the chains moved the flow by {shift:.3g} in W1 "
            f"(Monte Carlo error alone: {self.shift_floor[name]:.3g})"
            for name, shift in self.shift.items()
        ]
        lines.append(f"R-hat {self.r_hat:.3f}, effective size {self.effective_size:.0f}")
        if self.max_residual is not None:
            lines[-1] += f", largest residual {self.max_residual:.1e}"
        return "\n".join(lines)


def correct(flow: Trained, key: Array, data: Data | None, bar: bool, **sizes: int) -> Correction:
    """Chains from the first of the flow's draws, at the scale of all. CoCoS projects each start."""
    require_key(key)
    require_counts(2, num_chains=sizes["num_chains"])
    require_counts(10, num_warmup=sizes["num_warmup"], num_samples=sizes["num_samples"])
    bridge, vector = flow.model_for("correct"), flow.read(data)
    flow_key, chain_key = jax.random.split(key)
    count = min(sizes["num_chains"] * sizes["num_samples"], _MAX_COMPARED)
    drawn, latents = checked(*flow.draw(flow_key, count, vector, flow.solver()))
    variances = np.where(latents.var(axis=0) > 0, latents.var(axis=0), 1).astype(float)
    # Charts would be fitted to the first start alone, and the flow's may lie on several branches.
    sampler: Any = partial(CoCoS, proposal="nuts") if bridge.has_constraints else NUTS
    kernel = sampler(bridge.conditioned(vector).fn, inverse_mass_matrix=variances)
    mcmc = MCMC(kernel, chain_method="vectorized", progress_bar=bar, **sizes)
    starts = bridge.schema.split_latents(latents[np.arange(mcmc.num_chains) % len(latents)])
    mcmc.run(chain_key, *bridge.args, init_params=starts, **bridge.kwargs)
    return _assess(mcmc, bridge, vector, drawn)


def _assess(
    mcmc: MCMC, bridge: Bridge, data: np.ndarray, drawn: dict[str, np.ndarray]
) -> Correction:
    samples, names = mcmc.get_samples(), [site.name for site in bridge.schema.latents]
    latents, _ = unconstrain(bridge, {name: np.asarray(samples[name]) for name in names}, data)
    chains = latents.reshape(mcmc.num_chains, -1, latents.shape[1])
    r_hat = largest_r_hat(chains)
    if not r_hat <= MAX_R_HAT:
        warn(
            f"The chains disagree (R-hat {r_hat:.2f}), so they keep some of the flow's error. "
            "Raise `num_samples`. If they sit on separate branches, only CoCoSMC can weigh those."
        )
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        size = from_chains({"latents": chains}).effective_size
    exact = {name: Summary.of(samples[name], size) for name in names}
    residual = np.abs(densities(bridge, latents, data).residual)

    ledger = Ledger.blank()
    for term in ("statistical", "approximation", "optimizer", "ode-solver"):
        ledger = ledger.not_applicable(term, "the flow only starts the chains")
    ledger = ledger.not_applicable("kernel", "the kernel leaves the posterior invariant")
    ledger = ledger.unquantified("burn-in", f"the chains' largest split R-hat is {r_hat:.3f}")
    ledger = ledger.measured("monte-carlo", size**-0.5, "one over the root of the effective size")
    return Correction(
        samples=samples,
        mcmc=mcmc,
        shift={name: w1(drawn[name], exact[name]) for name in names},
        shift_floor={name: w1_floor(exact[name], len(drawn[name])) for name in names},
        max_residual=float(residual.max()) if residual.size else None,
        r_hat=r_hat,
        effective_size=size,
        ledger=ledger,
    )
