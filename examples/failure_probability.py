"""How likely is the pressure in the middle of a rod to pass a limit, and how does that happen?"""

from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_coarea import CoCoSMC, diagnose, diagnostics, inequality, pde

FORWARD = pde.Darcy1D(num_modes=8, locations=[0.5])


def model(limit: float) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([8]).to_event(1))
    inequality("failure", FORWARD(theta), lower=limit)


def main(output: Path = Path("output"), limit: float = 1.0) -> CoCoSMC:
    smc = CoCoSMC(model)
    smc.run(jax.random.key(0), limit)
    print(diagnose(smc))
    print(f"Probability {np.exp(smc.log_evidence):.2g}, give or take {smc.log_evidence_se:.0%}.")

    usual = jax.random.normal(jax.random.key(1), (40, 8))
    figure, panels = diagnostics.plots.panels(2, width=4.5)
    for label, theta in (("prior", usual), ("failures", smc.get_samples()["theta"][::100])):
        fields, colour = jax.vmap(FORWARD.field)(theta), "C3" if label == "failures" else "C7"
        for axes, values in zip(panels, (fields, jax.vmap(FORWARD.solver)(fields)), strict=True):
            lines = axes.plot(np.linspace(0, 1, values.shape[1]), values.T, colour, linewidth=0.5)
        lines[0].set_label(label)
    panels[0].set(xlabel="x", ylabel="log permeability")
    panels[1].set(xlabel="x", ylabel="pressure")
    panels[1].plot(0.5, limit, "k_", markersize=20, label="limit")
    panels[1].legend(loc="upper right")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "failure_probability.png", dpi=80)
    return smc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
