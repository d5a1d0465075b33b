"""Three exact readings of an oscillator, a second apart, fit four frequencies.

CoCoSMC weighs them, and compares a damped oscillator with a free one by their evidence.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_coarea import CoCoSMC, constraint, diagnose

TIMES, READINGS = np.arange(3.0), np.array([1.0, 0.2, -0.7])
PRIORS = {
    "start": dist.Normal(0, 1),
    "speed": dist.Normal(0, 5),
    "frequency": dist.Uniform(0, 4 * np.pi),
    "damping": dist.HalfNormal(0.3),
}


def position(t: Array, start: Array, speed: Array, frequency: Array, damping: Array = 0.0) -> Array:
    swing = (speed + damping * start) / frequency
    return jnp.exp(-damping * t) * (start * jnp.cos(frequency * t) + swing * jnp.sin(frequency * t))


def model(is_damped: bool) -> None:
    """With no damping there are as many readings as unknowns, and only four points are left."""
    names = list(PRIORS) if is_damped else list(PRIORS)[:-1]
    unknowns = {name: numpyro.sample(name, PRIORS[name]) for name in names}
    constraint("position", position(TIMES, **unknowns), obs=READINGS)


def alias_weights(frequency: Array) -> np.ndarray:
    return np.histogram(frequency, np.pi * np.arange(5))[0] / len(frequency)


def main(output: Path = Path("output")) -> dict[str, CoCoSMC]:
    runs = {"damped": CoCoSMC(model), "free": CoCoSMC(model)}
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for name, smc in runs.items():
        smc.run(jax.random.key(0), name == "damped")
        frequency = np.asarray(smc.get_samples()["frequency"])
        label = f"{name}: log evidence {smc.log_evidence:.2f} ± {smc.log_evidence_se:.2f}"
        print(label, f"Weights of the aliases: {alias_weights(frequency)}", diagnose(smc), sep="\n")
        right.hist(frequency, 80, range=(0, 4 * np.pi), density=True, alpha=0.7, label=label)
    right.set(xlabel="frequency", ylabel="density", ymargin=0.3)
    right.legend()

    t = np.linspace(0, 2, 300)
    some = {name: values[::40] for name, values in runs["damped"].get_samples().items()}
    left.plot(t, position(t[:, None], **some), color="C0", alpha=0.15)
    left.plot(TIMES, READINGS, "ko")
    left.set(xlabel="time", ylabel="position")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "aliased_oscillator.png", dpi=80)
    return runs


if __name__ == "__main__":
    numpyro.enable_x64()
    main()
