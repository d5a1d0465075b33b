"""Measure CoCoS beside Mici and NUTS, and write the table and the figure of the docs."""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.speed import peers, report, scaling

STUDIES = {
    study.__name__: study
    for study in (peers.mici, peers.noise, scaling.modes, scaling.rows, peers.field)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/benchmark"))
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.output / f"{name}.csv" for name in STUDIES}
    for name in arguments.only:
        print(f"\n{name}: {STUDIES[name].__doc__}", flush=True)
        measurements = []
        for measurement in STUDIES[name](range(arguments.seeds)):
            print(measurement, flush=True)
            measurements.append(measurement)
        pd.DataFrame(measurements).explode("values").to_csv(paths[name], index=False)
    if all(path.exists() for path in paths.values()):
        report.write(pd.concat(map(pd.read_csv, paths.values())), arguments.docs)
