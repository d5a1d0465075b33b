"""`evidence` and `leave_one_out` over many seeds, against algebra, CoCoSMC and separate fits."""

import argparse
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC
from scipy import stats

from benchmarks import evidence as cases
from benchmarks.reproduce import instances
from numpyro_coarea import CoCoS, CoCoSMC, constraint
from numpyro_coarea.diagnostics import evidence, leave_one_out

COSINES = np.cos(np.pi * np.outer(np.linspace(0, 1, 6), np.arange(10))) / np.arange(1, 11)
READINGS = np.array([0.9, 0.4, -0.1, -0.3, 0.2, 0.6])


def cosines() -> None:
    weights = numpyro.sample("w", dist.Normal().expand([10]))
    constraint("y", COSINES @ weights, obs=READINGS, noise=1e-3)


def darcy(kept: tuple[int, ...] = (0, 1, 2)) -> None:
    case, theta = instances.darcy1d(), numpyro.sample("theta", dist.Normal().expand([8]))
    constraint("y", case.model.forward(theta)[np.array(kept)], obs=case.y[list(kept)])


def over_seeds(label: str, model: Callable, count: int, *exact: float) -> None:
    """A second exact value, or NaN for it, asks for leave-one-out too."""
    mcmc, rows = MCMC(CoCoS(model), num_warmup=200, num_samples=500), []
    for seed in range(count):
        mcmc.run(jax.random.key(seed))
        found = evidence(mcmc)
        rows.append([(found.log_evidence, found.standard_error)])
        if len(exact) > 1:
            rows[-1].append(((loo := leave_one_out(mcmc)).elpd, loo.standard_error))
    by_score = np.transpose(rows, (1, 2, 0))
    for name, (values, errors), truth in zip(("evidence", "elpd"), by_score, exact, strict=False):
        print(
            f"{label}, {name}: exact {truth:.4f}, mean {values.mean():.4f}, worst miss "
            f"{np.abs(values - truth).max():.4f}, spread {values.std(ddof=1):.4f}, stated error "
            f"{np.mean(errors**2) ** 0.5:.4f}",
            flush=True,
        )


def separate_fits(label: str, fitted: Callable[[Callable], object]) -> None:
    """Darcy with all three readings, and then without each."""
    subsets = (0, 1, 2), (1, 2), (0, 2), (0, 1)
    found = [evidence(fitted(partial(darcy, kept))) for kept in subsets]
    values, errors = np.array([(each.log_evidence, each.standard_error) for each in found]).T
    weights = np.array([3, -1, -1, -1])
    print(
        f"darcy by {label}: {found[0]}, elpd {weights @ values:.3f} ± "
        f"{np.linalg.norm(weights * errors):.3f}",
        flush=True,
    )


def _chain(model: Callable) -> MCMC:
    mcmc = MCMC(CoCoS(model), num_warmup=200, num_samples=1000)
    mcmc.run(jax.random.key(0))
    return mcmc


def _particles(model: Callable) -> CoCoSMC:
    smc = CoCoSMC(model)
    smc.run(jax.random.key(0))
    return smc


def main(num_seeds: int) -> None:
    for build in (cases.curve, cases.hyperbola, cases.rounded_readings):
        over_seeds(build.__name__, build().model, num_seeds, build().log_evidence)
    covariance = COSINES @ COSINES.T + 1e-6 * np.eye(6)
    precision = np.linalg.inv(covariance)
    sd = np.diag(precision) ** -0.5
    elpd = stats.norm(0, sd).logpdf(sd**2 * (precision @ READINGS)).sum()
    exact = stats.multivariate_normal(cov=covariance).logpdf(READINGS)
    over_seeds("cosines", cosines, num_seeds, exact, elpd)
    over_seeds("darcy", darcy, num_seeds, np.nan, np.nan)
    separate_fits("CoCoS", _chain)
    separate_fits("CoCoSMC", _particles)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    numpyro.enable_x64()
    main(parser.parse_args().seeds)
