"""The paper's flows: their accuracy, and the number of queries at which training pays off."""

import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.infer import MCMC

from benchmarks.reproduce import instances, methods
from benchmarks.reproduce.instances import Instance
from benchmarks.reproduce.study import Study
from numpyro_coarea import CoCoS, baselines, constraint, diagnostics
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.diagnostics import Summary, w1, w1_floor
from numpyro_coarea.flows import CoCoFlow

KEY = 1  # of every query; each training has the key of its label
QUICK_TRAINING = {"max_steps": 4, "batch_size": 16, "depth": 1}
_BUDGETS = {
    "quadric": {"max_steps": 4000},
    "darcy1d_d8": {},
    "burgers1d_d16": {"max_steps": 8000, "num_simulations": 200_000},
    "darcy2d_d64": {"max_steps": 6000, "num_simulations": 200_000},
}


class Trained(NamedTuple):
    flow: CoCoFlow
    seconds: float  # of CPU, with simulation and compilation


def flow_family(study: Study) -> None:
    """CoCoFlow and the student of projections on the d = 4 family, at five values of y."""
    quadric, rows = instances.quadric(), {}
    student = train(study, "quadric_projections", partial(_student, study, quadric)).flow
    for y in study.size([-1.0, 0.0, 1.0, 2.0, 4.0], [1.0]):
        reference = _quadric_posterior(quadric, y, study.size(1_000_000, 10_000))
        ours = _draw(study, quadric._replace(y=np.array([y])))
        theirs = student.sample(jax.random.key(KEY), len(ours), {"y": [y]})["theta"]
        rows[y] = _errors(ours, reference) | {"student_w1": w1(theirs, reference)}
    study.save_table("flow_family", pd.DataFrame(rows).T.rename_axis("y"))


def flow_pde(study: Study) -> None:
    """CoCoFlow on Darcy 1-D with d = 8, and on Burgers with d = 16."""
    darcy = [instances.darcy1d(8, index) for index in range(3)]
    cases = study.size([*darcy, instances.burgers1d(16)], darcy)
    rows = {case.name: _errors(_draw(study, case), case.reference) for case in cases}
    study.save_table("flow_pde", pd.DataFrame(rows).T)


def flow_darcy2d(study: Study) -> None:
    """Darcy 2-D along the six directions that the data inform most, against CoCoS."""
    case = instances.darcy2d()
    exact = methods.run(study, case, "CoCoS")
    basis = diagnostics.informed_subspace(case.model, exact.samples, (case.y,), rank=6).directions
    reference = Summary.of(exact.samples["theta"] @ basis, exact.effective_size)
    draws = {
        "CoCoFlow": _draw(study, case),
        "projection": methods.run(study, case, "projection").samples["theta"],
    }
    rows = {
        name: _errors(theta @ basis, reference) | {"w1_in_all_64": w1(theta, case.reference)}
        for name, theta in draws.items()
    }
    table = pd.DataFrame(rows).T.assign(paper_w1_over_floor=[0.9, 3.1])
    study.save_table("flow_darcy2d", table)
    along = {name: theta @ basis for name, theta in draws.items()}
    study.save_figure("flow_darcy2d", diagnostics.plot_marginals(along, reference, (0, 1, 2)))


def flow_cost(study: Study) -> None:
    """The time of a query by each method, and the queries after which training has paid off."""
    cases = study.size([instances.darcy1d(), instances.darcy2d()], [instances.quadric()])
    rows = {case.name: _cost(study, case) for case in cases}
    study.save_table("flow_cost", pd.DataFrame(rows).T)


def cpu_seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    result = jax.block_until_ready(work())
    return result, time.process_time() - start


def train(study: Study, label: str, fit: Callable[..., CoCoFlow], *model: Any) -> Trained:
    """`fit(key, **options)`, unless it is saved. `model` is as for `CoCoFlow.load`."""
    path = study.directory / "flows" / f"{label}.npz"
    timing, checkpoint = path.with_suffix(".seconds"), path.with_suffix(".checkpoint")
    if not path.exists():
        print(f"Training {label}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_resumed = checkpoint.exists()
        options = {"checkpoint": checkpoint, **study.size({}, QUICK_TRAINING)}
        key = jax.random.key(zlib.crc32(label.encode()))
        flow, seconds = cpu_seconds(partial(fit, key, **options))
        print(str(flow.record).splitlines()[0])
        if not flow.record.ok:
            return Trained(flow, seconds)  # its checkpoint ends the same way at once
        timing.write_text(str(np.nan if is_resumed else seconds))
        flow.save(path)
        checkpoint.unlink()
    return Trained(CoCoFlow.load(path, *model), float(timing.read_text()))


def simulated(study: Study, instance: Instance) -> Trained:
    """One flow for all the instances of a problem."""
    label = instance.name.rsplit("_", 1)[0]
    budget = study.size(_BUDGETS[label], {"num_simulations": 512})
    fit = partial(CoCoFlow.from_simulations, model=instance.model, **budget)
    return train(study, label, fit, instance.model)


def _draw(study: Study, instance: Instance) -> np.ndarray:
    flow, count = simulated(study, instance).flow, study.size(20_000, 256)
    return flow.sample(jax.random.key(KEY), count, {"y": instance.y})["theta"]


def _errors(draws: np.ndarray, reference: Summary) -> dict[str, float]:
    distance, floor = w1(draws, reference), w1_floor(reference, len(draws))
    return {"w1": distance, "floor": floor, "w1_over_floor": distance / floor}


def _quadric_posterior(quadric: Instance, y: float, count: int) -> Summary:
    """y is θ₄ plus a function of the rest, so rejection on θ₄'s density is exact."""
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(count, 4)) * [1, 1, 1, 0]
    theta[:, 3] = y - jax.vmap(quadric.model.forward)(theta)[:, 0]
    return Summary.of(theta[rng.random(count) < np.exp(-(theta[:, 3] ** 2) / 2)])


def _student(study: Study, quadric: Instance, key: Array, **options: Any) -> CoCoFlow:
    # In units this small, y costs a projection so much to move that it stays where it was drawn.
    unit = 1e-4

    def over_all_data() -> None:
        theta = numpyro.sample("theta", dist.Normal().expand([4]).to_event(1))
        y = unit * numpyro.sample("y", dist.Normal(1.5 / unit, 2 / unit).expand([1]))
        constraint("match", quadric.model.forward(theta) - y)

    data_key, key = jax.random.split(key)
    count = study.size(200_000, 512)
    draws = baselines.projection(data_key, over_all_data, num_samples=count).samples
    pairs = {"theta": draws["theta"]}, {"y": unit * draws["y"]}
    return CoCoFlow.from_arrays(key, *pairs, **_BUDGETS["quadric"] | options)


def _cost(study: Study, instance: Instance) -> dict[str, float]:
    """CPU seconds for 1,000 effective draws on a new data set, once all is compiled."""
    (flow, training), key = simulated(study, instance), jax.random.key(KEY)
    rows = [instance.model.simulate(each)[1] for each in jax.random.split(key, study.size(3, 1))]
    lengths = study.size((100, 1280), (30, 80))
    kernel = CoCoS(instance.model)
    mcmc = MCMC(kernel, num_warmup=lengths[0], num_samples=lengths[1], jit_model_args=True)

    def by_flow(y: Array) -> float:
        return len(flow.sample(key, 1000, {"y": y})["theta"])

    def by_correction(y: Array) -> float:
        sizes = {"num_chains": 4, "num_warmup": lengths[0], "num_samples": lengths[1] // 4}
        return flow.correct(key, {"y": y}, **sizes, progress_bar=False).effective_size

    def by_cocos(y: Array) -> float:
        mcmc.run(key, y)
        return from_chains(mcmc.get_samples(group_by_chain=True)).effective_size

    def seconds(query: Callable[[Array], float]) -> float:
        """Of the second pass over the data. A run that falls short is charged in proportion."""
        found = np.array([cpu_seconds(partial(query, y)) for y in 2 * rows])[len(rows) :]
        return float(np.mean(found[:, 1] * np.maximum(1, 1000 / found[:, 0])))

    times = {"flow_s": seconds(by_flow), "cocos_s": seconds(by_cocos)}
    times["correct_s"] = study.size(partial(seconds, by_correction), lambda: np.nan)()
    savings = {name: times["cocos_s"] - times[f"{name}_s"] for name in ("flow", "correct")}
    return {"training_s": training, **times} | {
        f"{name}_pays_after": np.ceil(training / saving) if saving > 0 else np.inf
        for name, saving in savings.items()
    }


STEPS: list[Callable[[Study], None]] = [flow_family, flow_pde, flow_darcy2d, flow_cost]
