"""A 2-D permeability field from twelve exact pressure readings."""

from pathlib import Path

import jax
import numpy as np
import numpyro
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, diagnostics, pde, problems

SOLVER = pde.Darcy2D(num_cells=12).solver
FIELD = pde.GaussianField(SOLVER.input_grid, num_modes=32, kappa=3.0, alpha=1.5)
WELLS = [(x, y) for x in (0.15, 0.35, 0.55) for y in (0.2, 0.4, 0.6, 0.8)]
SENSORS = pde.PointSensors(SOLVER.output_grid, WELLS)
FORWARD = pde.ForwardModel(FIELD, SOLVER, SENSORS)


def main(num_samples: int = 500, output: Path = Path("output")) -> tuple[Array, Array]:
    model = problems.InverseProblem(FORWARD, FIELD.num_modes)
    truth, y = model.simulate(jax.random.key(0))

    mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=num_samples)
    mcmc.run(jax.random.key(1), y)
    theta = mcmc.get_samples()["theta"]
    print(f"Largest residual: {np.abs(jax.vmap(FORWARD)(theta) - y[None]).max():.1e}")

    draws = jax.vmap(FIELD)(theta)
    figure = diagnostics.plot_field(FIELD.grid, draws, truth=FIELD(truth), sensors=SENSORS)
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "field_2d.png", dpi=80)
    return truth, theta


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
