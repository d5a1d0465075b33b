"""The ages of eight layers of a core, from radiocarbon dates on a calibration curve that wiggles.

One date can fit several calendar ages, and deeper layers must be older. The curve and the dates are
made up.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose, inequality

YEARS = np.arange(2000.0, 3205.0, 5.0)
CURVE = YEARS + 55 * np.sin(YEARS / 24) + 18 * np.sin(YEARS / 11)  # the date that each year gives
DATES = np.array([2190.0, 2335, 2350, 2490, 2625, 2790, 2950, 3090])  # from the top layer down
ERROR = 8.0


def model(dates: Array) -> None:
    age = numpyro.sample("age", dist.Uniform(YEARS[0], YEARS[-1]).expand([len(dates)]))
    inequality("order", jnp.diff(age), lower=0)
    constraint("date", jnp.interp(age, YEARS, CURVE), obs=dates, noise=ERROR)


def exact_densities(years: np.ndarray) -> np.ndarray:
    """Each layer's, on an even grid, by summing over the younger layers and over the older."""
    own = np.exp(-0.5 * ((np.interp(years, YEARS, CURVE) - DATES[:, None]) / ERROR) ** 2)
    younger, older = np.ones_like(own), np.ones_like(own)
    for i in range(1, len(own)):
        younger[i] = np.cumsum(own[i - 1] * younger[i - 1])
        older[-i - 1] = np.cumsum((own[-i] * older[-i])[::-1])[::-1]
    joint = younger * own * older
    return joint / np.trapezoid(joint, years)[:, None]


def main(output: Path = Path("output"), num_samples: int = 5000) -> MCMC:
    mcmc = MCMC(CoCoS(model), num_warmup=300, num_samples=num_samples)
    mcmc.run(jax.random.key(0), DATES)
    print(diagnose(mcmc))

    figure, (top, bottom) = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
    years, edges = np.linspace(YEARS[0], YEARS[-1], 4801), np.arange(YEARS[0], YEARS[-1], 3)
    top.plot(YEARS, CURVE, "k", lw=1)
    layers = zip(DATES, mcmc.get_samples()["age"].T, exact_densities(years), strict=True)
    for layer, (date, ages, exact) in enumerate(layers, start=1):
        top.axhspan(date - 2 * ERROR, date + 2 * ERROR, color=f"C{layer}", alpha=0.35, lw=0)
        heights = 0.9 * np.histogram(ages, edges, density=True)[0] / exact.max()
        bottom.stairs(layer - heights, edges, baseline=layer, fill=True, color=f"C{layer}")
        bottom.plot(years, layer - 0.9 * exact / exact.max(), "k", lw=0.6)
    top.set(ylabel="radiocarbon date", title="The calibration curve, and each date ± 2 sd")
    bottom.set(xlabel="calendar age (years)", ylabel="layer", ylim=(len(DATES) + 0.2, -0.2))
    bottom.set(title="One chain's draws, and the exact posterior in black", xlim=YEARS[[0, -1]])
    bottom.set_yticks(range(1, len(DATES) + 1))
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "sediment_core.png", dpi=80)
    return mcmc


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
