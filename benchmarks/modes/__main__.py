"""One default chain on each model with many modes, over many seeds: its errors and its evidence."""

import argparse

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from tqdm.auto import tqdm

from benchmarks.modes.cases import CASES, Case
from numpyro_coarea import CoCoS, diagnose, diagnostics
from numpyro_coarea.diagnostics.comparison.evidence import Evidence
from numpyro_coarea.infer.driver import run_chains
from numpyro_coarea.infer.run import Run, Settings, as_mcmc

HEADER = """\
| Model | Worst error, in s.e. | Least ESS | Runs with a finding \
| Log evidence: exact | Mean | Spread | Stated error | Worst error, in stated ones |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def study(name: str, case: Case, num_seeds: int, num_samples: int) -> str:
    """The package's own loop makes the same draws as `MCMC`, and compiles once for all seeds."""
    kernel, rows = CoCoS(case.model, init_strategy=case.init_strategy), []
    for seed in tqdm(range(num_seeds), name, leave=False):
        blank = Run(kernel, Settings(300, num_samples), {}, None)
        mcmc = as_mcmc(run_chains(blank, jax.random.key(seed)))
        values = np.asarray(case.statistic(mcmc.get_samples(group_by_chain=True)), float)
        sizes = np.minimum(effective_sample_size(values), num_samples)
        errors = (values.mean(axis=(0, 1)) - case.exact) / values.std(axis=(0, 1)) * sizes**0.5
        report = diagnose(mcmc)  # the evidence is refused after a finding
        found = diagnostics.evidence(mcmc) if report.ok else Evidence(np.nan, np.nan, np.nan)
        size = min(np.min(sizes), report.ess)
        rows.append([np.abs(errors).max(), size, not report.ok, *vars(found).values()])
    errors, sizes, is_flagged, logs, stated, _ = np.transpose(rows)
    misses = np.abs(logs - case.log_evidence) / stated
    cells = (
        *(f"{errors.max():.1f}", f"{sizes.min():,.0f}", f"{is_flagged.sum():.0f}"),
        *(f"{case.log_evidence:.3f}", f"{np.nanmean(logs):.3f}", f"{np.nanstd(logs, ddof=1):.4f}"),
        *(f"{np.nanmean(stated):.4f}", f"{np.nanmax(misses):.1f}"),
    )
    return f"| {name} | {' | '.join(cells)} |".replace("-", "−")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=3000)
    arguments = parser.parse_args()
    numpyro.enable_x64()
    print(HEADER)
    for name in arguments.only:
        print(study(name, CASES[name], arguments.seeds, arguments.draws), flush=True)
