"""CoCoSMC on models with many modes: its means, and whether the evidence's stated error covers."""

import argparse
import time

import jax
import numpy as np
import numpyro

from benchmarks.modes import cases
from numpyro_coarea import CoCoSMC, diagnose

_MORE = {
    "mixed signs": cases.mixed_case(),
    **{f"{n} signs": cases.signs_case(n) for n in (2, 5, 60)},
}
CASES = cases.CASES | _MORE


def study(case: cases.Case, num_particles: int, num_seeds: int) -> None:
    smc = CoCoSMC(case.model, num_particles=num_particles, progress_bar=False)
    print(f"exact log evidence {case.log_evidence:.3f}")
    for seed in range(num_seeds):
        start = time.process_time()
        smc.run(jax.random.key(seed))
        seconds = time.process_time() - start
        means = np.mean(case.statistic(smc.get_samples()), axis=0)
        record = smc._finished()  # which also holds the estimates that are refused
        print(
            f"{record.effective_ancestors:.1f} ancestors, log evidence off by "
            f"{record.log_evidence - case.log_evidence:.3f} ± {record.log_evidence_se:.3f}, "
            f"worst mean off by {np.abs(means - case.exact).max():.4f}, {seconds:.0f} s, "
            f"findings {[finding.kind for finding in diagnose(smc).findings]}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--particles", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    numpyro.enable_x64()
    study(CASES[options.case], options.particles, options.seeds)
