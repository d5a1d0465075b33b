"""Your own PDE: where along a cooling fin does the heat enter?

−u″ + 25u = exp(f) with u(0) = u(1) = 0, and four exact thermometers.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC, Predictive

from numpyro_coarea import CoCoS, constraint, diagnostics, pde

GRID = pde.Grid(40)
FIELD = pde.GaussianField(GRID, num_modes=12, kappa=3.0, alpha=1.5)
SENSORS = pde.PointSensors(GRID, [0.1, 0.22, 0.35, 0.8])


def solve(log_heat: Array) -> Array:
    """Central differences. Any JAX code that can be differentiated will do."""
    beside = jnp.full(GRID.num_cells - 1, -float(GRID.num_cells**2))
    below, above = beside.at[0].set(0), beside.at[-1].set(0)
    heat = jnp.exp(log_heat[1:-1, None])
    return jnp.pad(jax.lax.linalg.tridiagonal_solve(below, 25 - 2 * beside, above, heat)[:, 0], 1)


def model(y: Array | None = None) -> None:
    z = numpyro.sample("z", dist.Normal().expand([FIELD.num_modes]).to_event(1))
    log_heat = numpyro.deterministic("log_heat", 3 * FIELD(z))
    constraint("temperature", SENSORS(solve(log_heat)), obs=y)


def main(output: Path = Path("output"), num_samples: int = 1000) -> tuple[dict, dict]:
    simulated = Predictive(model, num_samples=1)(jax.random.key(0))
    truth = {name: values[0] for name, values in simulated.items()}

    mcmc = MCMC(CoCoS(model), num_warmup=500, num_samples=num_samples)
    mcmc.run(jax.random.key(1), truth["temperature"])
    draws = mcmc.get_samples()["log_heat"]
    readings = jax.vmap(lambda each: SENSORS(solve(each)))(draws)
    print(f"Largest residual: {np.abs(readings - truth['temperature'][None]).max():.1e}")

    figure = diagnostics.plot_field(GRID, draws, truth=truth["log_heat"], sensors=SENSORS)
    figure.axes[0].set_ylabel("log heat")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "own_pde.png", dpi=80)
    return truth, mcmc.get_samples()


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
