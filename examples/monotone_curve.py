"""A positive, rising curve through five exact points, beside the same prior with no bounds."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose, diagnostics, inequality

GRID = np.linspace(0, 1, 81)
PLACES, VALUES = np.array([0.1, 0.3, 0.45, 0.55, 0.9]), np.array([0.02, 0.05, 0.15, 0.85, 1.0])
_DISTANCES = np.sqrt(5) * np.abs(GRID[:, None] - GRID) / 0.25
MATERN = 0.5**2 * (1 + _DISTANCES + _DISTANCES**2 / 3) * np.exp(-_DISTANCES)


def model(has_bounds: bool = True) -> None:
    curve = numpyro.sample("curve", dist.MultivariateNormal(0.5, MATERN))
    constraint("points", jnp.interp(PLACES, GRID, curve), obs=VALUES)
    if has_bounds:
        inequality("positive", curve[0], lower=0)
        inequality("rising", jnp.diff(curve), lower=0)


def main(output: Path = Path("output")) -> np.ndarray:
    figure, panels = diagnostics.plots.panels(2, width=4.5)
    for axes, title in zip(panels, ("through the points", "and positive, and rising"), strict=True):
        mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=1000)
        mcmc.run(jax.random.key(0), axes is panels[1])
        print(diagnose(mcmc))
        curves = np.asarray(mcmc.get_samples()["curve"])
        axes.fill_between(GRID, *np.quantile(curves, [0.05, 0.95], axis=0), alpha=0.3)
        axes.plot(GRID, curves[::200].T, "C0", linewidth=0.7)
        axes.plot(PLACES, VALUES, "ko")
        axes.set(title=title, ylim=(-0.4, 1.6))
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "monotone_curve.png", dpi=80)
    return curves


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
