"""What a field costs on a mesh, with the package's own solver and prior."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations, product

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC
from scipy import sparse
from scipy.sparse.linalg import splu

from benchmarks.speed.rates import Measurement, in_a_new_process, peak_memory
from benchmarks.wells import Wells, square
from numpyro_coarea import CoCoS, diagnose, pde
from numpyro_coarea.pde.meshes import simplices

_PROBLEMS = {300: 10, 1000: 50, 10_000: 50}  # nodes and wells
_WARMUP, _DRAWS, _ADJOINTS, _REPEATS = 300, 800, 50, 7
_SECONDS, _MEMORY = "seconds", "peak memory of the process, GB"


def meshes(seeds: Sequence[int]) -> Iterator[Measurement]:
    """Exact heads under an unknown amplitude and length. Each seed has its own field and wells."""
    runs = {}
    for nodes, wells in _PROBLEMS.items():
        runs[nodes] = [in_a_new_process(_run, nodes, wells, seed) for seed in seeds]
        for quantity in runs[nodes][0]:
            work = f"{wells} heads on a mesh of {len(square(nodes).points):,} nodes"
            yield Measurement(work, quantity, [run[quantity] for run in runs[nodes]])
    for quantity, name in {_SECONDS: "time", _MEMORY: "memory"}.items():
        pairs = zip(runs[10_000], runs[1000], strict=True)
        ratios = [large[quantity] / small[quantity] for large, small in pairs]
        yield Measurement(work, f"× the {name} on 1,024 nodes", ratios)


def sparse_solve(seeds: Sequence[int]) -> Iterator[Measurement]:
    """`pde.Diffusion` under `jit`, beside SciPy's `splu` on a matrix that is already assembled."""
    numpyro.enable_x64()
    for name, mesh in {"triangles": square(10_000), "tetrahedra": _cube(22)}.items():
        ours, theirs = np.transpose([_solve_times(mesh, seed) for seed in seeds])
        work = f"A solve and {_ADJOINTS} adjoints, on {len(mesh.points):,} nodes of {name}"
        yield Measurement(work, "milliseconds", 1e3 * ours)
        yield Measurement(work, "× the time of `splu`", ours / theirs)


def _run(nodes: int, num_wells: int, seed: int) -> dict[str, float]:
    numpyro.enable_x64()
    began, wells = time.process_time(), Wells.of(nodes, num_wells, seed)
    heads = np.asarray(wells.heads(wells.truth(seed) | {"sd": 1.0, "length": 0.2}))
    mcmc = MCMC(CoCoS(wells.model), num_warmup=_WARMUP, num_samples=_DRAWS)
    mcmc.progress_bar = True  # so that the draws reuse the loop of warm-up
    mcmc.warmup(jax.random.key(seed), heads)
    jax.block_until_ready(mcmc.last_state)
    before = wells.aquifer.calls
    mcmc.run(mcmc.post_warmup_state.rng_key, heads)
    draws = jax.block_until_ready(mcmc.get_samples())
    after, seconds, memory = wells.aquifer.calls, time.process_time() - began, peak_memory()
    size = effective_sample_size(wells.quantities(draws)[None]).min()
    return {
        "solves per effective draw": (after.forward - before.forward) / size,
        "adjoints per effective draw": (after.vjp - before.vjp) / size,
        "solves of set-up": before.forward,
        "findings of `diagnose`": len(diagnose(mcmc).findings),
        _SECONDS: seconds,
        _MEMORY: memory / 1e9,
    }


def _solve_times(mesh: pde.Mesh, seed: int) -> tuple[float, float]:
    """Ours goes from ln k to the Jacobian. Theirs only factorises and substitutes."""
    rng, (size,) = np.random.default_rng(seed), mesh.shape
    solver = pde.Diffusion(mesh, "left")
    sensors = pde.PointSensors(mesh, rng.random((_ADJOINTS, mesh.ndim)))
    jacobian = jax.jit(jax.jacrev(lambda log_k: sensors(solver(log_k, 1.0))))
    k = np.exp(rng.normal(size=size)[mesh.cells].mean(axis=1))[:, None, None]
    whole = simplices.assembled(
        size, mesh.cells, k * simplices.stiffnesses(mesh.points, mesh.cells)
    )
    free = np.setdiff1d(range(size), mesh.boundaries["left"])
    matrix = sparse.csc_array(whole[free][:, free])
    matrix.eliminate_zeros()
    loads = np.asfortranarray(rng.normal(size=(len(free), 1 + _ADJOINTS)))

    def by_hand() -> None:
        splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve(loads)

    return _time(lambda: jacobian(rng.normal(size=size)).block_until_ready()), _time(by_hand)


def _time(fn: Callable) -> float:
    """The median, once it has been compiled and has its factors' orderings."""
    times = []
    for _ in range(10 + _REPEATS):
        began = time.process_time()
        fn()
        times.append(time.process_time() - began)
    return float(np.median(times[-_REPEATS:]))


def _cube(count: int) -> pde.Mesh:
    """Shaken, with six tetrahedra in each small cube."""
    corners = np.array(list(product(range(count), repeat=3)))
    strides, firsts = (
        np.array([count**2, count, 1]),
        np.flatnonzero(corners.max(axis=1) < count - 1),
    )
    paths = [np.r_[0, strides[list(order)].cumsum()] for order in permutations(range(3))]
    shake = np.random.default_rng(0).uniform(-0.15, 0.15, corners.shape)
    points = (corners + shake * (corners % (count - 1) > 0)) / (count - 1)
    cells = (firsts[:, None, None] + np.array(paths)).reshape(-1, 4)
    return pde.Mesh(points, cells, {"left": corners[:, 0] == 0})
