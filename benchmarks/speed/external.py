"""What a solver outside JAX is asked to do, and what more workers gain."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_value

from benchmarks.numpy_darcy import Rod, model
from benchmarks.reproduce import instances
from benchmarks.speed.rates import Measurement, Run, Timer
from examples import fem_darcy
from numpyro_coarea import CoCoS
from numpyro_coarea.external import ExternalModel

_WAIT, _WORKERS = 0.02, 8
_NOISE = 1e-4


def calls(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Darcy 1-D in NumPy: every call from a cold start, and those of start-up alone."""
    y, spent = instances.darcy1d().y, []
    for seed in seeds:
        solver = Rod().wrapped("jacobian")
        ess = _ess(_ran(CoCoS(model), seed, 100, 3000, solver, y))
        spent.append([ess, solver.calls.forward / ess, solver.calls.jacobian / ess])
    names = ("effective draws", "solves per effective draw", "Jacobians per effective draw")
    for name, values in zip(names, np.transpose(spent), strict=True):
        yield Measurement("Darcy 1-D in NumPy, from a cold start", name, values)

    rod, spent = Rod(64, 128, tuple(np.linspace(0.04, 0.96, 25))), []
    for seed in seeds:
        y = rod.forward(np.random.default_rng(seed).normal(size=64))
        solver = rod.wrapped("jacobian")
        state = CoCoS(model, proposal="nuts").init(
            jax.random.key(seed), 100, None, (solver, y, 64), {}
        )
        jax.block_until_ready(state)
        spent.append([solver.calls.forward, solver.calls.jacobian])
    for name, values in zip(("solves", "Jacobians"), np.transpose(spent), strict=True):
        yield Measurement("Start-up of `nuts`, 64 latents and 25 rows", name, values)


def workers(seeds: Sequence[int]) -> Iterator[Measurement]:
    """A solver that waits 20 ms, on one thread and on eight, by the wall clock."""
    rod, y, is_timed = Rod(), instances.darcy1d().y, threading.Event()

    def waiting(fn: Callable) -> Callable:
        return lambda x: time.sleep(_WAIT * is_timed.is_set()) or fn(x)

    def solver_on(pool: ThreadPoolExecutor) -> ExternalModel:
        jacobian = waiting(rod.jacobian)
        return ExternalModel(waiting(rod.forward), len(y), jacobian=jacobian, executor=pool)

    def seconds_of_sampling(num_workers: int) -> float:
        with ThreadPoolExecutor(num_workers) as pool:
            is_timed.clear()
            timer = Timer(CoCoS(model), (solver_on(pool), y), chunk=128)
            timer.run(seeds[0], 1)
            is_timed.set()
            began = time.perf_counter()
            jax.block_until_ready(timer.loop(timer.state))
            return time.perf_counter() - began

    work = f"A solver that waits 20 ms, on {_WORKERS} workers"
    ratio = seconds_of_sampling(1) / seconds_of_sampling(_WORKERS)
    yield Measurement(work, "sampling: × the rate on one", [ratio])
    with ThreadPoolExecutor(_WORKERS) as pool:
        began = time.perf_counter()
        _ran(CoCoS(model), seeds[0], 100, 500, solver := solver_on(pool), y)
        seconds = time.perf_counter() - began
    waits = _WAIT * (solver.calls.forward + solver.calls.jacobian)
    yield Measurement(work, "a whole run: the sum of its waits over its time", [waits / seconds])


def finite_elements(seeds: Sequence[int]) -> Iterator[Measurement]:
    """The scikit-fem example at noise 1e-4, beside NUTS and pCN, which take one seed."""
    rng = np.random.default_rng(1)
    y = fem_darcy.forward(fem_darcy.TRUTH) + _NOISE * rng.normal(size=len(fem_darcy.GAUGES))

    def rate(kernel: CoCoS | NUTS, seed: int, num_warmup: int, num_samples: int) -> tuple:
        solver = ExternalModel(fem_darcy.forward, len(y), vjp=fem_darcy.adjoint)
        mcmc = _ran(kernel, seed, num_warmup, num_samples, solver, y, _NOISE)
        return _ess(mcmc), solver.calls.forward + solver.calls.vjp, mcmc

    work = "The finite-element example, noise 1e-4"
    ess, solves, runs = zip(
        *(rate(CoCoS(fem_darcy.model), s, 100, 1000) for s in seeds), strict=True
    )
    ours = np.divide(ess, solves)
    yield Measurement(work, "effective draws for 1,000 solves", 1000 * ours)

    start = np.array(runs[0].get_samples()["theta"][-1])
    nuts = NUTS(
        fem_darcy.model, dense_mass=True, init_strategy=init_to_value(values={"theta": start})
    )
    peers = {"NUTS": rate(nuts, seeds[0], 200, 200)[:2], "pCN": _pcn(rng, start, y, 100_000)}
    for name, (peer_ess, peer_solves) in peers.items():
        yield Measurement(work, f"{name}: effective draws", [peer_ess])
        yield Measurement(
            work, f"{name}: the same for 1,000 solves", [1000 * peer_ess / peer_solves]
        )
        yield Measurement(work, f"× {name}", ours * peer_solves / peer_ess)


def _pcn(rng: np.random.Generator, x: np.ndarray, y: np.ndarray, num_steps: int) -> tuple:
    """Preconditioned Crank–Nicolson, whose first tenth tunes it to accept a quarter."""

    def misfit(theta: np.ndarray) -> float:
        return 0.5 * np.sum(((fem_darcy.forward(theta) - y) / _NOISE) ** 2)

    step, level, draws = 0.01, misfit(x), []
    for index in range(num_steps):
        proposal = np.sqrt(1 - step**2) * x + step * rng.normal(size=x.size)
        if is_accepted := (proposed := misfit(proposal)) < level + rng.exponential():
            x, level = proposal, proposed
        if index < num_steps // 10:
            step = min(1, step * np.exp((is_accepted - 0.25) / np.sqrt(10 + index)))
        else:
            draws.append(x)
    return Run(np.array(draws)[None], 0).ess, num_steps


def _ran(kernel: CoCoS | NUTS, seed: int, num_warmup: int, num_samples: int, *args: object) -> MCMC:
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False)
    mcmc.run(jax.random.key(seed), *args)
    jax.block_until_ready(mcmc.last_state)
    return mcmc


def _ess(mcmc: MCMC) -> float:
    return Run(np.asarray(mcmc.get_samples(group_by_chain=True)["theta"]), 0).ess
