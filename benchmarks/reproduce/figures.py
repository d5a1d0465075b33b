"""The paper's figures, with the numbers that they show."""

import numpy as np
import pandas as pd

from benchmarks.reproduce import instances, methods, tables
from benchmarks.reproduce.instances import Instance
from benchmarks.reproduce.study import Study
from numpyro_coarea import diagnostics
from numpyro_coarea.baselines.comparison import error_table
from numpyro_coarea.diagnostics.plots import panels

_ON_SURFACE = ["CoCoS", "projection", "Hausdorff"]


def figure_1(study: Study) -> None:
    """A curve in the plane: the band is wide where the constraint is flat."""
    instance = instances.curve()
    figure, (axes,) = panels(1, width=6)
    cloud = np.random.default_rng(0).normal(size=(2, 3000))
    first = np.linspace(-3, 3, 400)
    second = np.sin(2 * first)
    axes.scatter(*cloud, s=2, color="0.7", label="prior")
    axes.fill_between(first, second - 0.2, second + 0.2, color="C3", alpha=0.4, label="|c| < 0.2")
    axes.plot(first, second, "k", label="c = 0")
    axes.set(xlim=(-3, 3), ylim=(-1.5, 1.5), xlabel="θ₁", ylabel="θ₂", aspect="equal")
    figure.legend(loc="outside upper center", ncols=3)
    study.save_figure("figure_1a", figure)
    draws = _theta(study, instance, study.size(["CoCoS", "projection"], ["rejection"]))
    study.save_figure("figure_1b", diagnostics.plot_marginals(draws, instance.reference))


def figure_2(study: Study) -> None:
    """Posterior covariances on Darcy 1-D."""
    instance = instances.darcy1d()
    draws = _theta(study, instance, _ON_SURFACE)
    study.save_figure("figure_2", diagnostics.plot_covariances(draws, instance.reference))


def figure_3(study: Study) -> None:
    """The errors of Table 3 as bars."""
    table = tables.uncertainty_errors(study).iloc[::-1]
    figure, (left, right) = panels(2, width=4.5)
    left.bar_label(left.barh(table.index, 100 * table["sd_error"]), fmt="%.1f", padding=2)
    right.bar_label(right.barh(table.index, table["w1_over_floor"]), fmt="%.1f", padding=2)
    left.set(xlabel="error of the standard deviation, %", xmargin=0.25)
    right.set(xlabel="W1 over its floor", xmargin=0.25)
    study.save_figure("figure_3", figure)


def figure_4(study: Study) -> None:
    """Posterior marginals on Darcy 1-D."""
    instance = instances.darcy1d()
    draws = _theta(study, instance, _ON_SURFACE)
    study.save_figure("figure_4", diagnostics.plot_marginals(draws, instance.reference, (0, 1, 2)))


def figure_5(study: Study) -> None:
    """Darcy 2-D: where the sensors see, and the errors in the likelihood-informed subspace."""
    instance = instances.darcy2d()
    model, exact = instance.model, instance.reference
    study.save_figure("figure_5abc", diagnostics.plot_sensitivity(model.forward, exact.mean))
    if study.quick:
        print("A quick run leaves out the samplers.")
        return
    runs = {
        name: methods.run(study, instance, name) for name in ("CoCoS", "projection", "rejection")
    }
    samples = runs["CoCoS"].samples
    directions, _ = diagnostics.informed_subspace(model, samples, (instance.y,), rank=6)
    informed = {name: run.samples["theta"] @ directions for name, run in runs.items()}

    # The exact posterior is saved without draws, so in the subspace only its moments are known.
    sd = np.sqrt(np.diag(directions.T @ exact.covariance @ directions))
    table = error_table(runs, exact)[["w1", "w1_over_floor", "effective_size", "acceptance"]]
    table["informed_sd_error"] = [np.abs(x.std(axis=0) / sd - 1).mean() for x in informed.values()]
    chains = diagnostics.Summary.of(informed.pop("CoCoS"), runs["CoCoS"].effective_size)
    for name, values in informed.items():
        floor = diagnostics.w1_floor(chains, runs[name].effective_size)
        table.loc[name, "informed_w1_over_floor"] = diagnostics.w1(values, chains) / floor
    logs = diagnostics.log_sensitivity(model, samples, (instance.y,))
    table.loc["CoCoS", "sensitivity_range"] = np.exp(np.ptp(logs))
    study.save_table("figure_5", table)
    figure = diagnostics.plot_marginals(informed, chains, (0, 1, 2))
    figure.legends[0].get_texts()[0].set_text("CoCoS")
    for number, axes in enumerate(figure.axes, start=1):
        axes.set_xlabel(f"informed direction {number}")
    study.save_figure("figure_5d", figure)


def figure_6(study: Study) -> None:
    """Density ratios against √det G on Darcy 1-D, to the arbiter as in the paper, and to CoCoS."""
    instance = instances.darcy1d()
    draws = _theta(study, instance, ["rejection", *_ON_SURFACE])
    # One call, since each compiles the model.
    pooled = {"theta": np.concatenate(list(draws.values()))}
    values = diagnostics.log_sensitivity(instance.model, pooled, (instance.y,))
    ends = np.cumsum([len(each) for each in draws.values()])
    logs = dict(zip(draws, np.split(values, ends[:-1]), strict=True))
    slopes = {
        f"slope_against_{reference}": {
            name: diagnostics.density_ratio(each, logs[reference]).slope
            for name, each in logs.items()
        }
        for reference in ("rejection", "CoCoS")
    }
    study.save_table("figure_6", pd.DataFrame(slopes).rename_axis("method"))
    band = logs.pop("rejection")
    study.save_figure("figure_6", diagnostics.plot_density_ratio(logs, band))


def _theta(study: Study, instance: Instance, names: list[str]) -> dict[str, np.ndarray]:
    return {name: methods.run(study, instance, name).samples["theta"] for name in names}
