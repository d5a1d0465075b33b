"""How accurate CoCoFlow is by each route, and whether it is calibrated.

Trained flows are saved, and shared with `python -m benchmarks.reproduce`.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.handlers import substitute
from numpyro.infer import MCMC
from scipy.spatial import KDTree

from benchmarks.reproduce import instances
from benchmarks.reproduce.flow_results import KEY, simulated, train
from benchmarks.reproduce.study import Study
from numpyro_coarea import CoCoS, baselines, constraint
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.diagnostics import Summary, plot_marginals, w1, w1_floor
from numpyro_coarea.diagnostics.summary import levels
from numpyro_coarea.flows import CoCoFlow, projection_student


def routes(study: Study) -> None:
    """The quadric by each route to training data, and by the student of plain projections."""
    case, budget = instances.quadric(), {"max_steps": 2000}
    inputs = {"model": case.model, "model_args": (case.y,), **budget}

    def from_run(key: jax.Array, **options: Any) -> CoCoFlow:
        mcmc = _mcmc(case.model, num_chains=16, num_warmup=200, num_samples=3000)
        mcmc.run(key, case.y)
        return CoCoFlow.from_mcmc(key, mcmc, **budget, **options)

    fits = {
        "run": from_run,
        "weighted": partial(CoCoFlow.from_projections, **inputs),
        "student": partial(projection_student, **inputs),
    }
    flows = {"simulations": simulated(study, case)}
    flows |= {name: train(study, f"quadric_{name}", fit) for name, fit in fits.items()}
    rows = {}
    for name, (flow, seconds) in flows.items():
        drawn = flow.sample(jax.random.key(KEY), 20_000, {"y": case.y})
        worth = {"teacher_size": flow.record.source.effective_size, "cpu_s": seconds}
        rows[name] = _against(drawn, 20_000, case.reference) | worth
    study.save_table("flow_routes", pd.DataFrame(rows).T)


def calibration(study: Study) -> None:
    """Darcy 1-D: ranks and coverage over 1,000 simulated data sets."""
    result = simulated(study, instances.darcy1d()).flow.calibrate(jax.random.key(KEY), 1000)
    print(result)
    ranks = result.ranks["theta"]
    print("90% by coordinate:", np.mean((ranks >= 5) & (ranks < 95), axis=0))
    study.save_figure("flow_calibration", result.plot())


def learned_prior(study: Study) -> None:
    """A banana, learned from its draws and conditioned on b·exp(a) = 1. Errors are those of a."""
    first, second = np.random.default_rng(0).normal(size=(2, 200_000))
    banana = {"a": first, "b": first**2 / 2 + second / 2}
    fit = partial(CoCoFlow.from_arrays, samples=banana, max_steps=3000, width=32, depth=2)
    prior, key = train(study, "banana", fit).flow, jax.random.key(KEY)

    def model() -> None:
        x = prior.as_prior("z")
        constraint("product", x["b"] * jnp.exp(x["a"]), obs=1.0)

    a = np.linspace(-2, 4, 3001)
    curve = {"a": a, "b": np.exp(-a)}
    true_density = dist.Normal().log_prob(a) + dist.Normal(a**2 / 2, 0.5).log_prob(curve["b"])
    # The constraint's slope in b is exp(a).
    truth, learned = (_on_grid(a, each - a) for each in (true_density, prior.log_prob(curve)))

    def first_coordinate(z: np.ndarray) -> np.ndarray:
        image = jax.vmap(lambda z: substitute(prior.as_prior, {"z": z})("z")["a"])
        return np.asarray(image(z))

    exact = from_chains(_chains(model, num_chains=8, num_warmup=200, num_samples=2000))
    drawn = prior.sample(key, 20_000)
    tree = KDTree(np.column_stack(list(curve.values())))
    in_base = baselines.projection(key, model, num_samples=4000).samples["z"]
    runs = {
        "CoCoS": (first_coordinate(exact.samples["z"]), exact.effective_size),
        "nearest point": (a[tree.query(np.column_stack([drawn["a"], drawn["b"]]))[1]], 20_000),
        "projection of z": (first_coordinate(in_base), len(in_base)),
    }
    rows = {"the flow's own conditional": {"w1": w1(learned, truth)}}
    for name, (draws, size) in runs.items():
        rows[name] = _against(draws, size, truth) | {"w1_to_own": w1(draws, learned)}
    study.save_table("flow_learned_prior", pd.DataFrame(rows).T)
    figure = plot_marginals({name: draws for name, (draws, _) in runs.items()}, truth)
    figure.axes[0].set_xlabel("a")
    study.save_figure("flow_learned_prior", figure)


def _on_grid(points: np.ndarray, log_density: Any) -> Summary:
    density = np.exp(log_density)
    mass = (np.cumsum(density) - density / 2) / density.sum()
    return Summary.of(np.interp(levels(100_000), mass, points), np.inf)


def _against(draws: Any, size: float, reference: Summary) -> dict[str, float]:
    return {"w1": w1(draws, reference), "floor": w1_floor(reference, size), "size": size}


def _mcmc(model: Any, **sizes: int) -> MCMC:
    return MCMC(CoCoS(model, proposal="nuts"), chain_method="vectorized", **sizes)


def _chains(model: Any, *args: Any, **sizes: int) -> dict[str, Any]:
    mcmc = _mcmc(model, **sizes)
    mcmc.run(jax.random.key(KEY), *args)
    return mcmc.get_samples(group_by_chain=True)


def main() -> None:
    steps = {step.__name__: step for step in (routes, calibration, learned_prior)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flow_study", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=steps, default=list(steps))
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"))
    arguments = parser.parse_args()
    matplotlib.use("Agg")
    jax.config.update("jax_enable_x64", True)
    for name in arguments.only:
        print(f"\n{name}: {steps[name].__doc__}", flush=True)
        steps[name](Study(arguments.output / "full", quick=False))


if __name__ == "__main__":
    main()
