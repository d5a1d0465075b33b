"""What `flow.correct` costs beside an earlier commit's, with a poor flow, and in a batch.

It needs the git history. The trained flow is shared with `python -m benchmarks.reproduce`.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro

from benchmarks.reproduce import instances
from benchmarks.reproduce.flow_results import cpu_seconds, simulated, train
from benchmarks.reproduce.study import Study
from benchmarks.speed.first_run import ROOT
from numpyro_coarea.diagnostics import w1, w1_floor
from numpyro_coarea.flows import CoCoFlow

CASES = [instances.darcy1d(8, index) for index in range(3)]
MODEL = CASES[0].model


def queries(flow: CoCoFlow, num_seeds: int) -> np.ndarray:
    """By data set and seed: CPU seconds, effective size, W1 and its floor. One call goes first."""

    def query(case: instances.Instance, seed: int) -> list[float]:
        call = partial(flow.correct, jax.random.key(seed), {"y": case.y}, progress_bar=False)
        result, seconds = cpu_seconds(call)
        size = result.effective_size
        return [seconds, size, w1(result.samples, case.reference), w1_floor(case.reference, size)]

    print(f"The first query takes {query(CASES[0], num_seeds)[0]:.0f} s.", file=sys.stderr)
    return np.array([[query(case, seed) for seed in range(num_seeds)] for case in CASES])


def at_commit(commit: str, path: Path) -> np.ndarray:
    with checked_out(commit) as folder:
        command = [sys.executable, "-m", __spec__.name, "--measure", str(path.resolve())]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        lines = subprocess.check_output(command, cwd=folder, env=environment).splitlines()
    return np.loadtxt(lines)


def batches(flow: CoCoFlow, count: int = 100) -> None:
    """Scores of the gaps between the two ways' means should be standard normal."""
    rows = np.asarray(jax.vmap(MODEL.simulate)(jax.random.split(jax.random.key(0), count))[1])
    keys = jax.random.split(jax.random.key(1), count)

    def sample(key: jax.Array, y: np.ndarray) -> tuple[np.ndarray, float]:
        return flow.sample(key, 200, {"y": y})["theta"], 200

    def correct(key: jax.Array, y: np.ndarray) -> tuple[np.ndarray, float]:
        result = flow.correct(key, {"y": y}, num_samples=50, progress_bar=False)
        return result.samples["theta"], result.effective_size

    for query in (sample, correct):
        query(keys[0], rows[:2])
        # Halves in turn, so that a machine whose speed drifts treats both alike.
        first, before = cpu_seconds(partial(list, map(query, keys[:50], rows[:50])))
        (batch, sizes), together = cpu_seconds(partial(query, jax.random.key(2), rows))
        second, after = cpu_seconds(partial(list, map(query, keys[50:], rows[50:])))
        single, own = (np.array(each) for each in zip(*first, *second, strict=True))
        errors = single.std(axis=1) * np.sqrt(1 / own + 1 / sizes)[:, None]
        scores = (batch.mean(axis=1) - single.mean(axis=1)) / errors
        print(
            f"{query.__name__}: {together:.1f} s as a batch, {before + after:.1f} s one by one; "
            f"scores of the means: mean {scores.mean():.2f}, sd {scores.std():.2f}",
            flush=True,
        )


def main(study: Study, baseline: str) -> None:
    fit = partial(CoCoFlow.from_simulations, model=MODEL, max_steps=100)
    flows = {"trained": simulated(study, CASES[0]), "100 steps": train(study, "poor", fit, MODEL)}
    theirs = at_commit(baseline, study.directory / "flows" / "darcy1d_d8.npz")
    print(f"{baseline}: seconds, size, W1, floor\n{theirs.round(4)}")
    for name, (flow, _) in flows.items():
        ours = queries(flow, 5)
        gains = ours[..., 1] / ours[..., 0] * (theirs[:, 0] / theirs[:, 1])[:, None]
        print(f"{name}: the same, as means\n{ours.mean(axis=1).round(4)}")
        print(f"× the rate, by seed\n{np.sort(gains).round(1)}")
        print(flow.correct(jax.random.key(0), {"y": CASES[0].y}), flush=True)
    batches(flows["trained"].flow)


@contextmanager
def checked_out(commit: str) -> Iterator[str]:
    """A folder that holds the package as it was then."""
    archive = subprocess.check_output(["git", "archive", commit, "numpyro_coarea"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="010b5de")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    numpyro.enable_x64()
    if arguments.measure:
        np.savetxt(sys.stdout, queries(CoCoFlow.load(arguments.measure, MODEL), 1)[:, 0])
    else:
        main(Study(arguments.output / "full", quick=False), arguments.baseline)
