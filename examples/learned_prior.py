"""A prior known only by its draws, conditioned on an equation: by CoCoS, and by projection."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, baselines, constraint, diagnostics
from numpyro_coarea.flows import CoCoFlow


def model(prior: CoCoFlow) -> None:
    x = prior.as_prior("z")
    numpyro.deterministic("a", x["a"])
    constraint("product", x["b"] * jnp.exp(x["a"]), obs=1.0)


def main(max_steps: int = 2000, output: Path = Path("output")) -> None:
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 400_000))
    banana = {"a": a, "b": (a**2 + noise) / 2}
    prior = CoCoFlow.from_arrays(jax.random.key(0), banana, max_steps=max_steps, width=32, depth=2)

    mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=3000)
    mcmc.run(jax.random.key(1), prior)
    projected = baselines.projection(jax.random.key(2), model, (prior,), num_samples=3000)
    draws = {"CoCoS": mcmc.get_samples()["a"], "projection": projected.samples["a"]}

    # The true conditional weighs each a by the density of b = exp(−a), over the slope exp(a).
    weights = np.exp(-2 * (np.exp(-a) - a**2 / 2) ** 2 - a)
    truth = rng.choice(a, 100_000, p=weights / weights.sum())
    for method, values in draws.items():
        print(f"{method}: W1 to the true conditional is {diagnostics.w1(values, truth):.3f}")
    output.mkdir(parents=True, exist_ok=True)
    diagnostics.plot_marginals(draws, truth).savefig(output / "learned_prior.png", dpi=80)


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
