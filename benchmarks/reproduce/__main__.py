"""Reproduce the papers. An interrupted run resumes from the draws and flows that it has saved."""

import argparse
import time
from importlib import import_module
from pathlib import Path

import jax
import matplotlib

from benchmarks.reproduce.study import Study

PARTS = {"coarea": "coarea", "flows": "flow_results", "one-step": "one_step"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few draws: a check of the code only")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", metavar="STEP", help="such as table_2")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"))
    arguments = parser.parse_args()
    study = Study(arguments.output / ("quick" if arguments.quick else "full"), arguments.quick)

    matplotlib.use("Agg")
    jax.config.update("jax_enable_x64", True)
    # A quick run is nearly all compilation.
    jax.config.update("jax_disable_most_optimizations", study.quick)
    modules = [import_module(f"benchmarks.reproduce.{PARTS[part]}") for part in arguments.part]
    steps = {step.__name__: step for module in modules for step in module.STEPS}
    names = arguments.only or list(steps)
    if unknown := [name for name in names if name not in steps]:
        parser.error(f"there is no step {unknown}: choose from {list(steps)}")
    for number, name in enumerate(names, start=1):
        print(f"\n[{number}/{len(names)}] {name}: {steps[name].__doc__}", flush=True)
        steps[name](study)
        jax.clear_caches()  # or the compiled code of all the steps would pile up
    print(f"\nWrote {study.directory} in {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
