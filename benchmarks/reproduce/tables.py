"""The paper's tables, with its numbers in the columns that begin with `paper`."""

import math

import pandas as pd
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from benchmarks.reproduce import instances, methods
from benchmarks.reproduce.study import Study
from numpyro_coarea.baselines.comparison import error_table
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.baselines.residual_band import convergence_table
from numpyro_coarea.diagnostics import w1

_MAIN_METHODS = ["rejection", "CoCoS", "Hausdorff", "projection"]
_DISTANCES = ["w1", "w1_over_floor", "w1_to_band", "effective_size", "acceptance"]


def table_1(study: Study) -> None:
    """The d = 4 quadric."""
    names = [*_MAIN_METHODS, "weighted projection"]
    paper = pd.Series([0.004, 0.010, 0.087, 0.037, 0.066], names)
    table = methods.errors(study, instances.quadric(), study.size(names, ["rejection", names[-1]]))
    study.save_table("table_1", table[_DISTANCES].assign(paper_w1=paper))


def table_2(study: Study) -> None:
    """Darcy 1-D, on each instance and on average."""
    paper = {8: [0.009, 0.021, 0.072, 0.31], 16: [0.012, 0.014, 0.043, 0.19]}
    sizes = study.size([8, 16], [8])
    tables = {size: darcy_errors(study, size, _MAIN_METHODS)[_DISTANCES] for size in sizes}
    study.save_table("table_2_instances", pd.concat(tables, names=["d"]))
    means = {size: _mean(table).assign(paper_w1=paper[size]) for size, table in tables.items()}
    study.save_table("table_2", pd.concat(means, names=["d"]))


def table_3(study: Study) -> None:
    """The quality of the uncertainty on Darcy 1-D with d = 8."""
    table = uncertainty_errors(study).assign(
        paper_w1=[0.009, 0.022, 0.071, 0.32, 0.22, 0.17],
        paper_mean_error=[math.nan, 0.06, 0.27, 0.88, 0.72, 0.62],
        paper_sd_error=[math.nan, 0.01, 0.03, 0.96, 0.56, 0.26],
        paper_coverage_90=[0.90, 0.89, 0.90, 0.95, 0.93, 0.92],
    )
    study.save_table("table_3", table)


def table_4(study: Study) -> None:
    """Plain HMC on the soft posterior, as the noise falls."""
    instance = instances.darcy1d()
    band = methods.run(study, instance, "rejection").samples
    settings = {
        0.01: (0.015, 1.01, 737, 0.044),
        0.003: (0.006, 1.05, 101, 0.066),
        0.001: (0.0025, 1.23, 21, 0.113),
    }
    rows = {}
    for noise in study.size(list(settings), [0.01]):
        step_size, *paper = settings[noise]
        run = methods.soft_hmc(study, instance, noise, step_size)
        chains = run.samples["theta"].reshape(methods.NUM_HMC_CHAINS, -1, instance.model.size)
        rows[noise] = {
            "acceptance": run.acceptance,
            "r_hat": split_gelman_rubin(chains).max(),
            "least_ess": effective_sample_size(chains).min(),
            "w1": w1(run.samples, instance.reference),
            "w1_to_band": w1(run.samples, band),
            **dict(zip(["paper_r_hat", "paper_ess", "paper_w1"], paper, strict=True)),
        }
    study.save_table("table_4", pd.DataFrame(rows).T.rename_axis("noise"))


def table_5(study: Study) -> None:
    """The rejection arbiter, as its band shrinks."""
    instance = instances.darcy1d()
    paper = pd.DataFrame(
        {
            "paper_acceptance": [5.5e-2, 1.1e-2, 1.8e-3, 2.6e-4, 3.4e-5],
            "paper_floor": [0.011, 0.009, 0.009, 0.010, 0.018],
            "paper_w1_to_next": [0.046, 0.052, 0.033, 0.019, math.nan],
        },
        index=[0.024, 0.012, 0.006, 0.003, 0.0015],
    )
    bands = study.size(list(paper.index), [0.006, 0.003])
    runs = {band: methods.arbiter(study, instance, band) for band in bands}
    exact = [w1(run.samples, instance.reference) for run in runs.values()]
    study.save_table("table_5", convergence_table(runs).assign(w1_to_exact=exact).join(paper))


def burgers(study: Study) -> None:
    """Burgers 1-D, where the bias is small, and CoCoS cut to 20,000 effective draws."""
    if study.quick:
        print("Left out of a quick run.")
        return
    tables = {}
    for size in (8, 16):
        instance = instances.burgers1d(size)
        run = methods.run(study, instance, "CoCoS")
        chains = run.samples["theta"].reshape(methods.NUM_CHAINS, -1, size)
        length = math.ceil(chains.shape[1] * 20_000 / run.effective_size)
        cut = {"CoCoS, cut": from_chains({"theta": chains[:, :length]})}
        parts = methods.errors(study, instance, _MAIN_METHODS), error_table(cut, instance.reference)
        tables[size] = pd.concat(parts)[_DISTANCES]
    study.save_table("burgers", pd.concat(tables, names=["d"]))


def darcy_errors(study: Study, size: int, names: list[str]) -> pd.DataFrame:
    indices = range(study.size(3 if size == 8 else 1, 1))
    tables = {at: methods.errors(study, instances.darcy1d(size, at), names) for at in indices}
    return pd.concat(tables, names=["instance"])


def uncertainty_errors(study: Study) -> pd.DataFrame:
    return _mean(darcy_errors(study, 8, [*_MAIN_METHODS, "guided Langevin", "soft penalty"]))


def _mean(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby("method", sort=False).mean()
