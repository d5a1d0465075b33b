"""Train one flow on Darcy's equation, query it, and correct its answer to the exact posterior."""

from pathlib import Path

import jax
import numpyro

from numpyro_coarea import diagnostics, problems
from numpyro_coarea.flows import CoCoFlow


def main(max_steps: int = 4000, output: Path = Path("output")) -> None:
    model = problems.darcy1d()
    flow = CoCoFlow.from_simulations(jax.random.key(0), model, max_steps=max_steps)
    print(flow.record)
    output.mkdir(parents=True, exist_ok=True)
    flow.save(output / "flow_darcy.npz")

    _, y = model.simulate(jax.random.key(1))
    draws = flow.sample(jax.random.key(2), 10_000, {"y": y})
    exact = flow.correct(jax.random.key(3), {"y": y})
    print(exact)

    figure = diagnostics.plot_marginals({"flow": draws}, exact.samples, coordinates=(0, 1, 2))
    figure.savefig(output / "flow_darcy.png", dpi=80)


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
