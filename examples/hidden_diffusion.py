"""A partly observed diffusion: a neuron's voltage is read, and its recovery current is hidden.

FitzHugh–Nagumo: du = (u − u³ − w)/ε dt and dw = (γu − w + β) dt + σ dW, by Euler steps.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose
from numpyro_coarea.diagnostics.plots import panels

DT, EVERY = 0.04, 5  # the voltage is read at every fifth step
PRIORS = {
    "sigma": dist.LogNormal(-1, 0.5),
    "epsilon": dist.LogNormal(-1.5, 0.3),
    "gamma": dist.LogNormal(0, 0.5),
    "beta": dist.Normal(0.5, 0.5),
}
TRUTH = {"sigma": 0.3, "epsilon": 0.2, "gamma": 1.5, "beta": 0.8}


def step(p: dict, state: Array, shock: Array) -> tuple[Array, Array]:
    u, w = state
    du, dw = (u - u**3 - w) / p["epsilon"], p["gamma"] * u - w + p["beta"]
    state = jnp.array([u + DT * du, w + DT * dw + p["sigma"] * DT**0.5 * shock])
    return state, state


def model(y: Array, noise: float | None = None) -> None:
    p = {name: numpyro.sample(name, prior) for name, prior in PRIORS.items()}
    first = numpyro.sample("x0", dist.Normal(0, 0.5).expand([2]))
    shocks = numpyro.sample("v", dist.Normal().expand([EVERY * len(y)]))
    _, path = lax.scan(partial(step, p), first, shocks)
    numpyro.deterministic("recovery", path[EVERY - 1 :: EVERY, 1])
    constraint("voltage", path[EVERY - 1 :: EVERY, 0], obs=y, noise=noise)


def simulate(num_readings: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The voltage and the recovery current, at the times of the readings."""
    shocks = np.random.default_rng(seed).normal(size=EVERY * num_readings)
    _, path = lax.scan(partial(step, TRUTH), jnp.array([-0.5, 0.2]), shocks)
    voltage, recovery = np.asarray(path[EVERY - 1 :: EVERY]).T
    return voltage, recovery


def main(output: Path = Path("output"), num_readings: int = 1000) -> tuple[np.ndarray, dict]:
    voltage, recovery = simulate(num_readings)
    mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=500)
    mcmc.run(jax.random.key(0), voltage)
    draws = mcmc.get_samples()
    for name, value in TRUTH.items():
        print(f"{name}: {draws[name].mean():.3f} ± {draws[name].std():.3f}, and truly {value}")
    print(diagnose(mcmc))

    figure, (left, middle, right) = panels(3, width=4.2)
    shown, low, high = slice(60), *np.quantile(draws["recovery"], [0.05, 0.95], axis=0)
    times = (DT * EVERY * np.arange(1, num_readings + 1))[shown]
    left.plot(times, voltage[shown], ".-")
    left.set(xlabel="time", ylabel="voltage, read exactly")
    middle.fill_between(times, low[shown], high[shown], alpha=0.5, label="90% band")
    middle.plot(times, recovery[shown], "k.", markersize=3, label="truth")
    middle.set(xlabel="time", ylabel="recovery current, hidden")
    middle.legend()
    right.plot(draws["epsilon"], draws["sigma"], ".", alpha=0.4)
    right.plot(TRUTH["epsilon"], TRUTH["sigma"], "k+", markersize=14)
    right.set(xlabel="ε", ylabel="σ")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "hidden_diffusion.png", dpi=80)
    return recovery, draws


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
