"""From a prior over fields to a sampler that draws a whole field in one step, on any grid."""

from pathlib import Path

import jax
import numpyro
import numpyro.distributions as dist

from numpyro_coarea import constraint, diagnostics, pde
from numpyro_coarea.flows import CoCoFlow


def model(forward: pde.ForwardModel, y: jax.Array | None = None) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([forward.field.num_modes]).to_event(1))
    constraint("pressure", forward(theta), obs=y, noise=1.0)


def main(max_steps: int = 2000, output: Path = Path("output")) -> None:
    darcy = pde.Darcy2D.layered(num_cells=24)
    prior = pde.GaussianField(darcy.solver.input_grid, num_modes=64, kappa=3.0, alpha=2.0)
    forward = pde.ForwardModel(prior, darcy.solver, darcy.sensors)
    flow = CoCoFlow.from_simulations(
        jax.random.key(0),
        model,
        (forward,),
        objective="mean_flow",
        fields={"theta": prior},
        max_steps=max_steps,
    )
    print(flow.record)
    print(flow.calibrate(jax.random.key(1), 200))

    truth = numpyro.infer.Predictive(model, num_samples=1)(jax.random.key(2), forward)
    draws = flow.sample(jax.random.key(3), 2000, {"pressure": truth["pressure"][0]}, resolution=96)
    fine = prior.on(pde.Grid(96, ndim=2))
    figure = diagnostics.plot_field(
        fine.grid, draws["theta"], truth=fine(truth["theta"][0]), sensors=darcy.sensors
    )
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "one_step_field.png", dpi=80)


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
