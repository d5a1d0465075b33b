"""Which of three priors made this rod? Exact pressure readings tell, and more of them tell better.

Each prior lets the modes of the log permeability decay at its own rate. A trial draws a rod from
one of them, fits all three, and picks the one with the highest evidence.
"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC
from scipy.special import softmax

from numpyro_coarea import CoCoS, constraint, diagnostics, pde

MODES = np.arange(1, 13)
PRIORS = {"rough": 0.5 + 0.0 * MODES, "middling": 0.5 / MODES, "smooth": 0.5 / MODES**2}


def model(forward: pde.Darcy1D, spreads: Array, y: Array | None = None) -> None:
    theta = numpyro.sample("theta", dist.Normal().expand([len(MODES)]).to_event(1))
    constraint("pressure", forward(spreads * theta), obs=y)


def log_evidences(num_readings: int, rods: np.ndarray) -> np.ndarray:
    """By rod and prior."""
    places = np.arange(1, num_readings + 1) / (num_readings + 1)
    forward = pde.Darcy1D(len(MODES), locations=places)
    # With one kind of move, and the arrays as arguments, all the fits share their compiled code.
    kernel = CoCoS(lambda spreads, y: model(forward, spreads, y), proposal="hmc")
    mcmc = MCMC(kernel, num_warmup=150, num_samples=300, jit_model_args=True)

    def fitted(rod: np.ndarray, spreads: np.ndarray) -> float:
        mcmc.run(jax.random.key(0), spreads, forward(rod))
        return diagnostics.evidence(mcmc, num_proposals=4096).log_evidence

    return np.array([[fitted(rod, spreads) for spreads in PRIORS.values()] for rod in rods])


def main(
    counts: tuple[int, ...] = (1, 3, 6), num_trials: int = 18, output: Path = Path("output")
) -> dict[int, np.ndarray]:
    """By number of readings, the probability that each trial gave to its true prior."""
    truths = np.arange(num_trials) % len(PRIORS)
    rods = np.array([*PRIORS.values()])[truths]
    rods *= np.random.default_rng(0).normal(size=rods.shape)
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    beliefs = {}
    for count in counts:
        found = softmax(log_evidences(count, rods), axis=1)
        beliefs[count] = found[np.arange(num_trials), truths]
        wins = np.sum(found.argmax(axis=1) == truths)
        print(f"{count} readings: the true prior wins {wins} of {num_trials} trials.")
        for index, name in enumerate(PRIORS):
            own = beliefs[count][truths == index]
            label = f"a {name} rod" if count == counts[0] else None
            axes.plot(0 * own + count + 0.15 * (index - 1), own, f"C{index}o", label=label)
    axes.plot(counts, [each.mean() for each in beliefs.values()], "k-", label="mean")
    axes.set(xlabel="exact readings", ylabel="probability of the true prior", xticks=counts)
    axes.legend()
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "compare_priors.png", dpi=80)
    return beliefs


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
