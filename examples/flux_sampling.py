"""Every steady state of E. coli's core metabolism, sampled uniformly. Needs cobra.

The model is that of Orth, Fleming and Palsson (2010), as the cobra package ships it.
"""

from importlib.resources import files
from pathlib import Path

import cobra
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose, diagnostics


def shipped_network(name: str = "textbook") -> cobra.Model:
    """The core, or with "iJO1366" the whole genome's."""
    return cobra.io.read_sbml_model(str(files("cobra.data") / f"{name}.xml.gz"))


def arrays_of(network: cobra.Model) -> tuple[np.ndarray, ...]:
    """The stoichiometry, and the fluxes' lower and upper bounds."""
    bounds = np.array([reaction.bounds for reaction in network.reactions])
    return cobra.util.create_stoichiometric_matrix(network), *bounds.T


def model(stoichiometry: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    flux = numpyro.sample("flux", dist.Uniform(lower, upper).to_event(1))
    constraint("balance", stoichiometry @ flux)


def main(output: Path = Path("output")) -> MCMC:
    network = shipped_network()
    mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=4000)
    mcmc.run(jax.random.key(0), *arrays_of(network))
    print(diagnose(mcmc))
    names = [reaction.id for reaction in network.reactions]
    fluxes = dict(zip(names, np.transpose(mcmc.get_samples()["flux"]), strict=True))
    print("Never used:", *(name for name, values in fluxes.items() if not values.any()))

    figure, (left, right) = diagnostics.plots.panels(2, width=4.5)
    left.hist(fluxes["Biomass_Ecoli_core"], bins=50)
    left.set(xlabel="growth rate, per hour", ylabel="draws")
    right.plot(-fluxes["EX_o2_e"], fluxes["EX_ac_e"], ".", markersize=2)
    right.set(xlabel="oxygen uptake, mmol/g/h", ylabel="acetate secretion, mmol/g/h")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "flux_sampling.png", dpi=80)
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
