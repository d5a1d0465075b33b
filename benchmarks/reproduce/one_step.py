"""The one-step paper: accuracy on five fields, its ablations, its spectra and its timings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro.infer import MCMC, NUTS

from benchmarks.reproduce import instances
from benchmarks.reproduce.flow_results import KEY, Trained, cpu_seconds, train
from benchmarks.reproduce.one_step_references import PROBLEMS, Reference, references
from benchmarks.reproduce.study import Study
from numpyro_coarea.baselines.draws import from_chains
from numpyro_coarea.diagnostics import w1, w1_floor
from numpyro_coarea.diagnostics.plots import panels
from numpyro_coarea.flows import (
    CoCoFlow,
    FieldMoments,
    energy_spectrum,
    field_errors,
    field_moments,
    plot_errors,
    plot_spectra,
)
from numpyro_coarea.flows.variables.fields import regridded
from numpyro_coarea.problems import InverseProblem

_PLAIN = {"backbone": "fno", "centre": False}
_ABLATION = {**_PLAIN, "grid": 16, "batch_size": 64, "max_steps": 2000}
# With the errors of the mean and the standard deviation in the paper's Tables 2 to 7.
_VARIANTS: list[tuple[str, str, str, tuple[float, float] | None]] = [
    ("fno", "mean_flow", "prior", None),
    ("fno", "original_mean_flow", "prior", (0.0608, 0.0509)),
    ("fno", "original_mean_flow", "white", (0.163, 0.0514)),
    ("fno", "encode_decode_mean_flow", "prior", (0.0809, 0.209)),
    ("fno", "encode_decode_mean_flow", "white", (13.6, 5.11)),
    ("fno", "improved_mean_flow", "prior", (0.0719, 0.0505)),
    ("fno", "improved_mean_flow", "white", (1.11e10, 1.91e5)),
    ("fno", "diffusion", "prior", (0.099, 0.043)),
    ("podno", "original_mean_flow", "prior", (0.0636, 0.0376)),
    ("unet", "original_mean_flow", "prior", (0.0734, 0.137)),
]


def one_step_fields(study: Study) -> None:
    """The default one-step flow on each of the five problems."""
    rows = {}
    for name in study.size(list(PROBLEMS), ["advection", "allen_cahn"]):
        model = _problem(study, name)
        cases, (flow, seconds) = references(study, name, model), _flow(study, name, model)
        moments = [_moments(study, flow, model, case, 40_000) for case in cases]
        rows[name] = _errors(moments, cases) | {
            "reference_mean_error": np.mean([case.mean_error for case in cases]),
            "reference_sd_error": np.mean([case.sd_error for case in cases]),
            "reference_r_hat": np.max([case.r_hat for case in cases]),
            "emulator_error": flow.record.ledger["emulator"].value,
            "cpu_s": seconds,
        }
        exact = FieldMoments(cases[0].mean, cases[0].sd)
        figure = plot_errors(model.forward.field, cases[0].truth, moments[0], exact)
        study.save_figure(f"one_step_{name}", figure)
    study.save_table("one_step_fields", pd.DataFrame(rows).T)


def one_step_calibration(study: Study) -> None:
    """Ranks and coverage of the default one-step flow on Allen–Cahn."""
    flow = _flow(study, "allen_cahn", _problem(study, "allen_cahn")).flow
    result = flow.calibrate(jax.random.key(KEY), study.size(1000, 20))
    row = {"uniform": result.ok} | {f"{p:.0%}": result.coverage(p) for p in (0.5, 0.9, 0.95)}
    study.save_table("one_step_calibration", pd.DataFrame({"allen_cahn": row}).T)


def one_step_vectors(study: Study) -> None:
    """Darcy 1-D under its hard constraint: one step, four steps, and the exact correction."""
    cases, key, rows = [instances.darcy1d(8, index) for index in range(3)], jax.random.key(KEY), {}
    options = {"objective": "mean_flow", **study.size({}, {"num_simulations": 512})}
    fit = partial(CoCoFlow.from_simulations, model=cases[0].model, **options)
    flow, seconds = train(study, "darcy1d_d8_one_step", fit, cases[0].model)
    for case in study.size(cases, cases[:1]):
        draw = partial(flow.sample, key, study.size(40_000, 256), {"y": case.y})
        row = {f"w1_in_{n}": w1(draw(num_steps=n), case.reference) for n in (1, 4)}
        if not study.quick:
            exact = flow.correct(key, {"y": case.y})
            row["w1_corrected"] = w1(exact.samples, case.reference)
            row["floor_corrected"] = w1_floor(case.reference, exact.effective_size)
        rows[case.name] = row | {"training_s": seconds}
    study.save_table("one_step_vectors", pd.DataFrame(rows).T)


def one_step_operators(study: Study) -> None:
    """FNO and PODNO with their defaults, on the paper's grids."""
    rows = {}
    for name in study.size(["identity", "allen_cahn"], ["allen_cahn"]):
        for backbone in study.size(["fno", "podno"], ["podno"]):
            rows[name, backbone] = _assess(study, name, 4000, backbone=backbone)
    study.save_table("one_step_operators", pd.DataFrame(rows).T)


def one_step_ablation(study: Study) -> None:
    """Advection with no centring: each backbone, objective and reference measure."""
    rows = {}
    for backbone, objective, reference, paper in study.size(_VARIANTS, _VARIANTS[-1:]):
        options = {"backbone": backbone, "objective": objective, "reference": reference}
        row = _assess(study, "advection", 2000, **_ABLATION | options)
        published = dict(zip(("paper_mean", "paper_sd"), paper or (), strict=False))
        rows[backbone, objective, reference] = row | published
    study.save_table("one_step_ablation", pd.DataFrame(rows).T)


def one_step_resolution(study: Study) -> None:
    """Advection: an FNO with no centring, trained on 32 × 32 points and sampled on 64 × 64."""
    model, rows = _problem(study, "advection"), {}
    fine = model.forward.field.grid.num_cells
    flow = _flow(study, "advection", model, **_PLAIN, grid=fine // 2, max_steps=4000).flow
    cases, draw = references(study, "advection", model), partial(flow.sample, jax.random.key(KEY))
    for stride in (2, 1):
        count, resolution = study.size(5000, 16), fine // stride
        draws = (draw(count, {"y": case.y}, resolution=resolution)["theta"] for case in cases)
        moments = [FieldMoments(each.mean(axis=0), each.std(axis=0, ddof=1)) for each in draws]
        points = np.s_[::stride, ::stride]
        thinned = [case._replace(mean=case.mean[points], sd=case.sd[points]) for case in cases]
        rows[resolution] = _errors(moments, thinned)
    study.save_table("one_step_resolution", pd.DataFrame(rows).T.rename_axis("cells"))


def one_step_spectra(study: Study) -> None:
    """The paper's Figure 1: the identity with its full basis, and an FNO with no centring."""
    grids, rows = study.size([16, 32, 64], [8]), {}
    figure, row = panels(len(grids))
    for axes, num_cells in zip(row, grids, strict=True):
        model = PROBLEMS["identity"](num_cells=num_cells)
        field, case = model.forward.field, references(study, "identity", model)[0]
        methods = {"exact": case.coefficient_rms[None]}
        shells, exact = energy_spectrum(field, methods["exact"])
        for reference in ("prior", "white"):
            options = {"objective": "original_mean_flow", "reference": reference, "max_steps": 800}
            flow = _flow(study, "identity", model, **_PLAIN, **options).flow
            drawn = flow.sample(jax.random.key(KEY), study.size(1000, 16), {"y": case.y})["theta"]
            methods[reference] = drawn
            ratios = (energy_spectrum(field, drawn)[1] / exact)[shells <= num_cells]
            rows[num_cells, reference] = {"least_ratio": min(ratios), "largest_ratio": max(ratios)}
        plot_spectra(field, methods, axes)
        axes.set_title(f"{num_cells} cells")
    study.save_table("one_step_spectra", pd.DataFrame(rows).T)
    study.save_figure("one_step_spectra", figure)


def one_step_timing(study: Study) -> None:
    """Advection: CPU time for a draw by one step, by 320 steps of diffusion, and by NUTS."""
    model, key = _problem(study, "advection"), jax.random.key(KEY)
    y, seconds = references(study, "advection", model)[0].y, {}
    for backbone, options in study.size({"mlp": {}, "fno": _ABLATION}, {"mlp": {}}).items():
        for objective, count in (("mean_flow", study.size(10_240, 256)), ("diffusion", 256)):
            flow = _flow(study, "advection", model, **options | {"objective": objective}).flow
            query = partial(flow.sample, key, count, {"y": y})
            seconds[f"{objective}, {backbone}"] = (
                min(cpu_seconds(query)[1] for _ in range(2)) / count
            )

    num_warmup, num_samples = study.size((150, 400), (30, 30))
    mcmc = MCMC(NUTS(model), num_warmup=num_warmup, num_samples=num_samples)
    mcmc.warmup(key, y)
    mcmc.run(key, y)  # compiles
    _, elapsed = cpu_seconds(lambda: (mcmc.run(key, y), mcmc.get_samples()))
    size = from_chains(mcmc.get_samples(group_by_chain=True)).effective_size
    seconds["NUTS, an effective draw"] = elapsed / size
    study.save_table("one_step_timing", pd.DataFrame({"microseconds": seconds}) * 1e6)


def _problem(study: Study, name: str) -> InverseProblem:
    return PROBLEMS[name](**study.size({}, {"num_modes": 8, "num_cells": 16}))


def _flow(
    study: Study, name: str, model: InverseProblem, grid: int | None = None, **options: Any
) -> Trained:
    """`grid` is the number of cells that an operator works on, if not the solver's."""
    field = model.forward.field
    field = regridded(field, grid or field.grid.num_cells)
    options = {"objective": "mean_flow", "backbone": "mlp", "reference": "prior", **options}
    parts = [options[part] for part in ("backbone", "objective", "reference")]
    label = "_".join([name, str(field.grid.num_cells), *parts, *["plain"] * ("centre" in options)])
    options |= {"fields": {"theta": field}, **study.size({}, {"num_simulations": 512})}
    return train(study, label, partial(CoCoFlow.from_simulations, model=model, **options), model)


def _assess(study: Study, name: str, count: int, **options: Any) -> dict[str, Any]:
    model = _problem(study, name)
    cases, (flow, seconds) = references(study, name, model), _flow(study, name, model, **options)
    row = {"status": flow.record.status, "centred": flow.record.is_centred, "cpu_s": seconds}
    if flow.record.ok:
        row = _errors([_moments(study, flow, model, case, count) for case in cases], cases) | row
    return row


def _moments(
    study: Study, flow: CoCoFlow, model: InverseProblem, case: Reference, count: int
) -> FieldMoments:
    drawn = flow.sample(jax.random.key(KEY), study.size(count, 16), {"y": case.y})
    return field_moments(model.forward.field, drawn["theta"])


def _errors(moments: list[FieldMoments], cases: list[Reference]) -> dict[str, float]:
    pairs = zip(moments, cases, strict=True)
    errors = [field_errors(ours, FieldMoments(case.mean, case.sd)) for ours, case in pairs]
    mean, sd = np.mean(errors, axis=0)
    return {"mean_error": mean, "sd_error": sd, "worst_error": np.max(errors)}


STEPS: list[Callable[[Study], None]] = [
    one_step_fields,
    one_step_calibration,
    one_step_vectors,
    one_step_operators,
    one_step_ablation,
    one_step_resolution,
    one_step_spectra,
    one_step_timing,
]
