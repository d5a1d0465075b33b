"""Reproduce the co-area paper. An interrupted run resumes from the draws that it has saved."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib

from benchmarks.reproduce import figures, tables
from benchmarks.reproduce.study import Study

STEPS: list[Callable[[Study], None]] = [
    figures.figure_1,
    tables.table_1,
    tables.table_2,
    tables.table_3,
    figures.figure_2,
    figures.figure_3,
    figures.figure_4,
    figures.figure_6,
    tables.burgers,
    tables.table_4,
    tables.table_5,
    figures.figure_5,
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few draws: a check of the code only")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"))
    arguments = parser.parse_args()
    study = Study(arguments.output / ("quick" if arguments.quick else "full"), arguments.quick)

    matplotlib.use("Agg")
    jax.config.update("jax_enable_x64", True)
    # A quick run is nearly all compilation.
    jax.config.update("jax_disable_most_optimizations", study.quick)
    for number, step in enumerate(STEPS, start=1):
        print(f"\n[{number}/{len(STEPS)}] {step.__name__}: {step.__doc__}", flush=True)
        step(study)
    print(f"\nWrote {study.directory} in {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
