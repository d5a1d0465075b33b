"""Measure CoCoS beside Mici and NUTS, and write the table and the figure of the docs."""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.speed import (
    bounds,
    external,
    fields,
    first_run,
    genome,
    meshes,
    peers,
    refits,
    report,
    roots,
    scaling,
    series,
)

STUDIES = {
    study.__name__: study
    for study in (
        peers.mici,
        peers.noise,
        peers.field,
        peers.real,
        scaling.modes,
        scaling.rows,
        roots.signs,
        series.series,
        series.noisy_series,
        fields.aquifers,
        fields.quick_answer,
        fields.fine_aquifer,
        refits.second_run,
        refits.warm_start,
        refits.next_wells,
        meshes.meshes,
        meshes.sparse_solve,
        external.calls,
        external.workers,
        external.finite_elements,
        bounds.wall,
        bounds.fluxes,
        genome.genome,
        bounds.table,
        first_run.first,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/benchmark"))
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    parser.add_argument("--data", type=Path, help="the folder of the public data sets, for `real`")
    arguments = parser.parse_args()
    options = {"real": {"folder": arguments.data}}
    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.output / f"{name}.csv" for name in STUDIES}
    for name in arguments.only:
        print(f"\n{name}: {STUDIES[name].__doc__}", flush=True)
        if name == "real" and arguments.data is None:
            print("Left out, since there is no --data.")
            continue
        measurements = []
        for measurement in STUDIES[name](range(arguments.seeds), **options.get(name, {})):
            print(measurement, flush=True)
            measurements.append(measurement)
        pd.DataFrame(measurements).explode("values").to_csv(paths[name], index=False)
    if missing := [name for name, path in paths.items() if not path.exists()]:
        print(f"The docs are rewritten once these have been measured too: {missing}.")
    else:
        report.write(pd.concat(map(pd.read_csv, paths.values())), arguments.docs)
