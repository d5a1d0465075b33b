"""Infer the permeability of a rod from three exact pressure readings."""

from pathlib import Path

import arviz as az
import jax
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose, diagnostics, pde


def model(forward: pde.Darcy1D, y: Array | None = None) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([8]).to_event(1))
    constraint("pressure", forward(theta), obs=y)


def main(output: Path = Path("output")) -> MCMC:
    forward = pde.Darcy1D(num_modes=8)
    truth = jax.random.normal(jax.random.key(0), (8,))

    mcmc = MCMC(
        CoCoS(model), num_warmup=500, num_samples=1000, num_chains=4, chain_method="sequential"
    )
    mcmc.run(jax.random.key(1), forward, forward(truth))
    print(az.summary(az.from_numpyro(mcmc)).to_string(), diagnose(mcmc), sep="\n\n")

    fields = jax.vmap(forward.field)(mcmc.get_samples()["theta"])
    figure = diagnostics.plot_field(
        forward.solver.input_grid, fields, truth=forward.field(truth), sensors=forward.sensors
    )
    figure.axes[0].set_ylabel("log permeability")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "darcy.png", dpi=100)
    print(f"\nSaved {output / 'darcy.png'}")
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
