"""CoCoSMC over many seeds, where the weights of the branches and the evidence are known."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from tqdm import trange

from benchmarks.reproduce import instances
from examples import aliased_oscillator as oscillator
from numpyro_coarea import CoCoSMC, constraint, diagnose, inequality
from numpyro_coarea.diagnostics import w1


class Case(NamedTuple):
    model: Callable[[], None]
    summarise: Callable[[dict], np.ndarray]
    summary: np.ndarray  # the branches' weights, or a mean where there is one branch
    log_evidence: float


def _normal(name: str, mean: float = 0.0) -> jax.Array:
    return numpyro.sample(name, dist.Normal(mean))


def curve() -> Case:
    def model() -> None:
        constraint("c", _normal("y") * jnp.exp(_normal("x")), obs=1)

    return Case(model, lambda draws: np.mean(draws["x"]), np.array(0.2014), -1.9610)


def hyperbola() -> Case:
    def model() -> None:
        constraint("c", _normal("x", 0.5) ** 2 - _normal("y") ** 2, obs=1)

    return Case(model, lambda draws: np.mean(draws["x"] > 0), np.array(0.7620), -1.8755)


def three_points() -> Case:
    def model() -> None:
        x = _normal("x", 0.5)
        constraint("c", x**3 - x)

    def shares(draws: dict) -> np.ndarray:
        return np.histogram(draws["x"], 3, (-1.5, 1.5))[0] / len(draws["x"])

    roots = np.array([-1, 0, 1])
    masses = stats.norm.pdf(roots, 0.5) / np.abs(3 * roots**2 - 1)
    return Case(model, shares, masses / masses.sum(), np.log(masses.sum()))


def aliases(is_damped: bool = True) -> Case:
    """Given the damping, the readings fix the rest on each branch. So one integral is left."""
    first, second, third = oscillator.READINGS
    damping = (np.arange(2000) + 0.5) / 2000 if is_damped else np.zeros(1)
    cosine = (third * np.exp(damping) + first * np.exp(-damping)) / (2 * second)
    damping, angle = damping[np.abs(cosine) < 1], np.arccos(cosine[np.abs(cosine) < 1])
    weights = np.exp(oscillator.PRIORS["damping"].log_prob(damping)) / 2000 if is_damped else 1
    jacobian = jax.vmap(jax.jacfwd(lambda x, d: oscillator.position(oscillator.TIMES, *x, d)))
    masses = []
    for frequency in (angle, 2 * np.pi - angle, 2 * np.pi + angle, 4 * np.pi - angle):
        swing = (second * np.exp(damping) - first * np.cos(frequency)) / np.sin(frequency)
        rest = np.array([first + 0 * swing, swing * frequency - damping * first, frequency])
        log_prior = sum(
            p.log_prob(x) for p, x in zip(oscillator.PRIORS.values(), rest, strict=False)
        )
        volume = np.abs(np.linalg.det(jacobian(rest.T, damping)))
        masses.append(np.sum(weights * np.exp(log_prior) / volume))
    return Case(
        partial(oscillator.model, is_damped),
        lambda draws: oscillator.alias_weights(draws["frequency"]),
        np.divide(masses, np.sum(masses)),
        np.log(np.sum(masses)),
    )


def rounded_readings() -> Case:
    def model() -> None:
        readings = np.array([1, 0, 2, 1, 1])
        x = numpyro.sample("x", dist.Normal(_normal("mu")).expand([5]))
        inequality("rounded", x, readings - 0.5, readings + 0.5)

    return Case(model, lambda draws: np.mean(draws["mu"]), np.array(0.822), -6.992)


def six_sigma() -> Case:
    def model() -> None:
        inequality("sum", numpyro.sample("x", dist.Normal().expand([25])).sum() / 5, lower=6)

    mean = np.array(stats.truncnorm(6, np.inf).mean())
    return Case(model, lambda draws: 5 * np.mean(draws["x"]), mean, stats.norm.logsf(6))


def outside_a_disc() -> Case:
    def model() -> None:
        inequality("radius", jnp.hypot(_normal("x"), _normal("y")), lower=2)

    return Case(model, lambda d: np.mean(d["x"] ** 2 + d["y"] ** 2), np.array(6.0), -2.0)


def study(case: Case, num_seeds: int) -> str:
    smc, rows = CoCoSMC(case.model, progress_bar=False), []
    for seed in trange(num_seeds, leave=False):
        smc.run(jax.random.key(seed))
        error = np.mean((case.summarise(smc.get_samples()) - case.summary) ** 2)
        rows.append([error, smc.log_evidence - case.log_evidence, smc.log_evidence_se])
    squares, misses, stated = np.transpose(rows)
    return (
        f"rms error {squares.mean() ** 0.5:.4f}, and {np.mean(misses**2) ** 0.5:.3f} in the log "
        f"evidence, whose spread is {misses.std(ddof=1):.3f} and stated error {stated.mean():.3f}"
    )


def darcy() -> str:
    case = instances.darcy1d()
    smc = CoCoSMC(case.model)
    smc.run(jax.random.key(0), case.y)
    return f"W1 {w1(smc.get_samples(), case.reference):.4f}\n{diagnose(smc)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    num_seeds = parser.parse_args().seeds
    numpyro.enable_x64()
    inequalities = rounded_readings, six_sigma, outside_a_disc
    for build in (curve, hyperbola, three_points, aliases, *inequalities):
        print(f"{build.__name__}: {study(build(), num_seeds)}", flush=True)
    print(f"darcy: {darcy()}")
