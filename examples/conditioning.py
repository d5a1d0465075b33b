"""Why the co-area factor matters, and why the way that a row is written does."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from numpyro.infer import MCMC
from scipy.stats import norm

from numpyro_coarea import CoCoS, baselines, constraint


def model() -> None:
    x, y = numpyro.sample("x", dist.Normal()), numpyro.sample("y", dist.Normal())
    constraint("c", y * jnp.exp(x), obs=1)


def band_and_marginals() -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    x = np.linspace(-2, 3, 400)
    left.scatter(*np.random.default_rng(0).normal(size=(2, 2500)), s=2, color="0.75")
    band = 0.8 * np.exp(-x), 1.2 * np.exp(-x)
    left.fill_between(x, *band, color="C0", alpha=0.4, label="within 0.2 of the reading")
    left.plot(x, np.exp(-x), "k", label="y·exp(x) = 1")
    left.set(xlim=(-1.5, 2.5), ylim=(-0.5, 3), xlabel="x", ylabel="y")
    left.legend(loc="upper right")

    density = norm.pdf(x) * norm.pdf(np.exp(-x)) * np.exp(-x)
    right.plot(x, density / np.trapezoid(density, x), "k--", label="exact", zorder=3)
    bins = {"bins": 50, "range": (-2, 3), "density": True}
    kernels = {"CoCoS": CoCoS(model), "no co-area factor": baselines.Hausdorff(model)}
    styles = {"color": "lightsteelblue"}, {"histtype": "step", "color": "C1"}
    for (label, kernel), style in zip(kernels.items(), styles, strict=True):
        mcmc = MCMC(kernel, num_warmup=500, num_samples=60_000, progress_bar=False)
        mcmc.run(jax.random.key(0))
        right.hist(np.asarray(mcmc.get_samples()["x"]), label=label, **style, **bins)
    projected = baselines.projection(jax.random.key(0), model, num_samples=60_000)
    right.hist(projected.samples["x"], histtype="step", color="C3", label="projection", **bins)
    right.set(xlim=(-2, 3), xlabel="x", ylabel="posterior density")
    right.legend(frameon=False, handlelength=1.2)
    return figure


def two_bands() -> Figure:
    figure, row = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
    b, cloud = np.linspace(0, 3, 2), np.random.default_rng(0).exponential(size=(2, 2000))
    bands = {"|a − b| < 0.2": (b - 0.2, b + 0.2), "|a/b − 1| < 0.2": (0.8 * b, 1.2 * b)}
    for axes, (title, band) in zip(row, bands.items(), strict=True):
        axes.scatter(*cloud, s=2, color="0.75")
        axes.fill_between(b, *band, alpha=0.4)
        axes.plot(b, b, "k")
        axes.set(xlim=(0, 3), ylim=(0, 3), xlabel="b", title=title)
    row[0].set_ylabel("a")
    return figure


def main(output: Path = Path("output")) -> None:
    output.mkdir(parents=True, exist_ok=True)
    band_and_marginals().savefig(output / "coarea.png", dpi=90)
    two_bands().savefig(output / "two_bands.png", dpi=80)


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
