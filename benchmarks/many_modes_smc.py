"""CoCoSMC on models with many modes: its means, and whether the evidence's stated error covers."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

from numpyro_coarea import CoCoSMC, constraint, diagnose, inequality

_GRID, _SPACING = np.linspace(-6, 6, 120_001, retstep=True)


class Case(NamedTuple):
    model: Callable[[], None]
    statistic: Callable[[dict], np.ndarray]
    mean: np.ndarray
    log_evidence: float


def _normal(name: str, mean: float = 0.0, sd: float = 1.0) -> jax.Array:
    return numpyro.sample(name, dist.Normal(mean, sd))


def _integrate(density: np.ndarray, statistic: np.ndarray) -> tuple[np.ndarray, float]:
    """The means of independent factors on the grid, and the log of the product of their masses."""
    masses = density.sum(-1)
    return density @ statistic / masses, np.log(masses * _SPACING).sum()


def two_signs(mean: float, slope: float, below: Callable = lambda u: None) -> Case:
    def model() -> None:
        u = _normal("u", mean)
        constraint("c", u**2 + slope * _normal("v"), obs=1)
        below(u)

    density = stats.norm.pdf(_GRID, mean) * stats.norm.pdf(1, _GRID**2, slope)
    return Case(model, lambda draws: draws["u"] > 0, *_integrate(density, _GRID > 0))


def _funnel(u: jax.Array) -> None:
    numpyro.sample("b", dist.Normal(0, 10 * jnp.exp(1.5 * u)).expand([10]))


def _gammas(u: jax.Array) -> None:
    numpyro.sample("g", dist.Gamma(2 * jnp.exp(0.7 * u)).expand([600]))


def plate(size: int) -> Case:
    def model() -> None:
        with numpyro.plate("units", size):
            x = _normal("x", sd=2)
            constraint("c", x**2 + 0.2 * _normal("e"), obs=4)
            numpyro.sample("y", dist.Normal(x), obs=2)

    pdf = stats.norm.pdf
    density = pdf(_GRID, 0, 2) * pdf(4, _GRID**2, 0.2) * pdf(2, _GRID)
    return Case(model, lambda d: d["x"] > 0, *_integrate(np.tile(density, (size, 1)), _GRID > 0))


def squares(size: int, noise: float, is_mixed: bool) -> Case:
    """The bound on the sum holds at every mode, and only joins the entries into one group."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    turn = turn if is_mixed else np.eye(size)

    def model() -> None:
        x = numpyro.sample("x", dist.Normal(0.3).expand([size]))
        constraint("c", (turn @ x) ** 2, obs=1.5, noise=noise)
        if not is_mixed:
            inequality("sum", x.sum(), lower=-20)

    centres = 0.3 * turn.sum(1, keepdims=True)
    density = stats.norm.pdf(_GRID, centres) * stats.norm.pdf(1.5, _GRID**2, noise)
    means, log_evidence = _integrate(density, _GRID)
    return Case(model, lambda draws: draws["x"], turn.T @ means, log_evidence)


def ordered_times(size: int) -> Case:
    readings, end = 4.0 + 7 * np.arange(size), 4 + 7 * size

    def model() -> None:
        t = numpyro.sample("t", dist.Uniform(0, end).expand([size]))
        inequality("order", jnp.diff(t), lower=0)
        constraint("c", t + 3 * jnp.sin(t), obs=readings, noise=0.3)

    t, spacing = np.linspace(0, end, 120_001, retstep=True)
    own = stats.norm.pdf(readings[:, None], t + 3 * np.sin(t), 0.3) * spacing / end
    before, after = np.ones_like(own), np.ones_like(own)
    for i in range(1, size):
        before[i] = np.cumsum(before[i - 1] * own[i - 1])
        after[-i - 1] = np.cumsum((after[-i] * own[-i])[::-1])[::-1]
    masses = before * own * after
    return Case(model, lambda d: d["t"], masses @ t / masses.sum(1), np.log(masses[0].sum()))


CASES: dict[str, Callable[[], Case]] = {
    "signs": partial(two_signs, 0.5, 0.02),
    "funnel": partial(two_signs, 0, 0.1, _funnel),
    "gammas": partial(two_signs, 0, 0.02, _gammas),
    "squares": partial(squares, 10, 0.2, False),
    "mixed": partial(squares, 8, 0.1, True),
    **{f"ordered{size}": partial(ordered_times, size) for size in (3, 4, 8)},
    **{f"plate{size}": partial(plate, size) for size in (2, 5, 20, 60)},
}


def study(case: Case, num_particles: int, num_seeds: int) -> None:
    smc = CoCoSMC(case.model, num_particles=num_particles, progress_bar=False)
    print(f"exact log evidence {case.log_evidence:.3f}")
    for seed in range(num_seeds):
        start = time.process_time()
        smc.run(jax.random.key(seed))
        seconds = time.process_time() - start
        means = np.mean(case.statistic(smc.get_samples()), axis=0)
        record = smc._finished()  # which also holds the estimates that are refused
        print(
            f"{record.effective_ancestors:.1f} ancestors, log evidence off by "
            f"{record.log_evidence - case.log_evidence:.3f} ± {record.log_evidence_se:.3f}, "
            f"worst mean off by {np.abs(means - case.mean).max():.4f}, {seconds:.0f} s, "
            f"findings {[finding.kind for finding in diagnose(smc).findings]}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--particles", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    numpyro.enable_x64()
    study(CASES[options.case](), options.particles, options.seeds)
