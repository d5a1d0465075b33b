"""Exact chains through charts that are fitted to a flow's draws, and how far they moved them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from numpyro_coarea._util.arguments import require_counts, require_key
from numpyro_coarea._util.trees import stack
from numpyro_coarea.diagnostics import Summary, effective_size, w1, w1_floor
from numpyro_coarea.diagnostics.chains import MAX_R_HAT, largest_r_hat
from numpyro_coarea.diagnostics.findings import MAX_OUT_OF_REACH, Finding
from numpyro_coarea.errors import ConstraintError, ConstraintWarning, warn
from numpyro_coarea.flows.batches import report_failures
from numpyro_coarea.flows.records import Ledger
from numpyro_coarea.flows.trained import Data, Trained, checked
from numpyro_coarea.flows.validate.chains import run_chains
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import densities, unconstrain
from numpyro_coarea.infer.run import Settings

_MAX_COMPARED = 20_000
_DRAWS_TO_ONE = 8  # of the chains, for each of the flow's: those cost more
_MIN_GUESSES = 1024
_POOR = 0.1  # a shift, in standard deviations


@dataclass(frozen=True, eq=False, repr=False)
class Correction:
    """What `CoCoFlow.correct` returns: exact draws, and the flow's error. Print it to read it.

    Attributes:
        samples: as from `mcmc.get_samples()`.
        mcmc: the finished run, for `diagnose` and `arviz.from_numpyro`.
        shift: by latent site, the W1 distance from the flow's marginals to the chains', averaged
            over its coordinates.
        shift_floor: the shift that Monte Carlo error alone gives on average.
        max_residual: over all draws and hard rows. None if there are no hard rows.
        r_hat: the largest split R-hat.
        effective_size: the effective sample size (ESS) of `samples`, for quantiles.
        ledger: the sources of error that remain.
        findings: why `samples` may be wrong, each as a `Finding`.
        poor_sites: those in which the flow alone is surely off by a tenth of a standard deviation.
    """

    samples: dict[str, Array]
    mcmc: MCMC
    shift: dict[str, float]
    shift_floor: dict[str, float]
    max_residual: float | None
    r_hat: float
    effective_size: float
    ledger: Ledger
    findings: tuple[Finding, ...] = ()
    poor_sites: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no finding. The flow may be poor all the same."""
        return not self.findings

    def __repr__(self) -> str:
        lines = [
            f"'{name}': the chains moved the flow by {shift:.3g} in W1 "
            f"(Monte Carlo error alone: {self.shift_floor[name]:.3g})"
            for name, shift in self.shift.items()
        ]
        lines.append(f"R-hat {self.r_hat:.3f}, effective sample size {self.effective_size:.0f}")
        if self.max_residual is not None:
            lines[-1] += f", largest residual {self.max_residual:.1e}"
        if self.poor_sites:
            lines.append(
                f"The flow is poor for these data, in {list(self.poor_sites)}. These draws do not "
                "rest on it, but train it for longer before you use its own."
            )
        return "\n".join([*lines, *map(str, self.findings)])


@dataclass(frozen=True, eq=False, repr=False)
class Corrections:
    """What `CoCoFlow.correct` returns for a batch. Index it for one data set's `Correction`.

    It has a `Correction`'s `samples`, `shift`, `shift_floor`, `max_residual`, `r_hat`,
    `effective_size` and `ok`, each with the data sets along its first axis.

    Attributes:
        records: a `Correction` for each data set. One that was refused has NaN for its numbers, no
            `mcmc`, and a finding that says why.
    """

    records: tuple[Correction, ...]
    samples: dict[str, Array]
    shift: dict[str, np.ndarray]
    shift_floor: dict[str, np.ndarray]
    max_residual: np.ndarray | None
    r_hat: np.ndarray
    effective_size: np.ndarray
    ok: np.ndarray

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Correction:
        return self.records[index]

    def __iter__(self) -> Iterator[Correction]:
        return iter(self.records)

    def __repr__(self) -> str:
        num_poor = sum(bool(each.poor_sites) for each in self)
        lines = [f"{len(self)} data sets, of which {self.ok.sum()} have no finding."]
        lines += [f"The flow alone is poor for {num_poor}."] * bool(num_poor)
        return "\n".join(lines + [f"{i}: {f}" for i, r in enumerate(self) for f in r.findings])


def correct(flow: Trained, key: Array, data: Data | None, settings: Settings, bar: bool) -> Any:
    require_key(key)
    require_counts(2, num_chains=settings.num_chains)
    require_counts(10, num_warmup=settings.num_warmup, num_samples=settings.num_samples)
    flow.model_for("correct")
    if (rows := flow.read_batch(data)) is not None:
        return _correct_each(flow, key, rows, settings, bar)
    result = _correct(flow, key, flow.read(data), settings, bar)
    for finding in result.findings:
        warn(str(finding))
    return result


def _correct_each(
    flow: Trained, key: Array, rows: np.ndarray, settings: Settings, bar: bool
) -> Any:
    found: dict[int, Correction] = {}
    errors: dict[int, str] = {}
    for index, row in enumerate(tqdm(rows, "data sets", disable=not bar, delay=2)):
        try:
            flow.schema.require_finite(row)
            found[index] = _correct(flow, jax.random.fold_in(key, index), row, settings, False)
        except (ConstraintError, jax.errors.JaxRuntimeError) as error:
            errors[index] = str(error)
    doubts = {index: str(each.findings[0]) for index, each in found.items() if each.findings}
    report_failures(len(rows), errors, doubts)
    like = next(iter(found.values()))
    records = tuple(found.get(i) or _refused(like, errors[i]) for i in range(len(rows)))

    names = (field.name for field in fields(Corrections) if field.name != "records")
    gathered = {name: stack([getattr(each, name) for each in records]) for name in names}
    return Corrections(records, **gathered | {"samples": jax.device_put(gathered["samples"])})


def _refused(like: Correction, message: str) -> Correction:
    names = "samples", "shift", "shift_floor", "max_residual", "r_hat", "effective_size"
    blank: Any = {
        name: jax.tree.map(lambda leaf: np.nan * leaf, getattr(like, name)) for name in names
    }
    effect, advice = "Its draws and figures are NaN.", "Correct this data set, or leave it out."
    findings = (Finding("refused", message, advice, effect=effect),)
    return Correction(**blank | {"mcmc": None}, ledger=Ledger.blank(), findings=findings)


def _correct(
    flow: Trained, key: Array, data: np.ndarray, settings: Settings, bar: bool
) -> Correction:
    bridge, (flow_key, chain_key) = flow.model_for("correct"), jax.random.split(key)
    count = np.clip(
        settings.num_chains * settings.num_samples // _DRAWS_TO_ONE, _MIN_GUESSES, _MAX_COMPARED
    )
    drawn, latents = checked(*flow.draw(flow_key, int(count), data, flow.solver(), is_final=False))
    is_simulated = flow.record.source.route == "simulations"
    mcmc = run_chains(
        chain_key, bridge, data, latents, settings, is_simulated=is_simulated, bar=bar
    )
    return _assess(mcmc, bridge, data, drawn)


def _assess(
    mcmc: MCMC, bridge: Bridge, data: np.ndarray, drawn: dict[str, np.ndarray]
) -> Correction:
    samples, names = mcmc.get_samples(), [site.name for site in bridge.schema.latents]
    latents, _ = unconstrain(bridge, {name: np.asarray(samples[name]) for name in names}, data)
    chains = latents.reshape(mcmc.num_chains, -1, latents.shape[1])
    r_hat = largest_r_hat(chains)
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        size = effective_size(chains) if mcmc.num_samples >= 20 else float(mcmc.num_chains)
    exact = {name: Summary.of(samples[name], size) for name in names}
    shift = {name: w1(drawn[name], exact[name]) for name in names}
    floor = {name: w1_floor(exact[name], len(drawn[name])) for name in names}
    spread = {name: np.sqrt(np.diag(exact[name].covariance)).mean() for name in names}
    residual = np.abs(densities(bridge, latents, data).residual) if bridge.hard_sites else None

    ledger = Ledger.blank()
    for term in ("statistical", "approximation", "optimizer", "ode-solver"):
        ledger = ledger.not_applicable(term, "the flow only initialises the chains")
    ledger = ledger.not_applicable("kernel", "the kernel leaves the posterior invariant")
    ledger = ledger.unquantified("burn-in", f"the chains' largest split R-hat is {r_hat:.3f}")
    ledger = ledger.measured(
        "monte-carlo", size**-0.5, "one over the root of the effective sample size"
    )
    return Correction(
        samples=samples,
        mcmc=mcmc,
        shift=shift,
        shift_floor=floor,
        max_residual=float(residual.max()) if residual is not None and residual.size else None,
        r_hat=r_hat,
        effective_size=size,
        ledger=ledger,
        findings=_findings(mcmc, r_hat),
        poor_sites=tuple(n for n in names if shift[n] > 2 * floor[n] + _POOR * spread[n]),
    )


def _findings(mcmc: MCMC, r_hat: float) -> tuple[Finding, ...]:
    """Those that cost nothing to see. `diagnose` makes the rest of the checks."""
    found = []
    if not r_hat <= MAX_R_HAT:
        message = f"The chains disagree (R-hat {r_hat:.2f})."
        effect = "They have not converged, so the draws keep some of the flow's error."
        advice = "Raise `num_samples`. If they are in separate modes, CoCoSMC can weigh those."
        found.append(Finding("r_hat", message, advice, effect=effect))
    jumps = getattr(mcmc.last_state, "jumps", None)
    if jumps is not None:
        tally, is_sparse = jax.device_get((jumps.tally, jumps.is_sparse))
        missed = 1 - tally.within_reach.sum() / max(tally.batches.sum(), 1)
        if missed > MAX_OUT_OF_REACH and not is_sparse.all() and jumps.stride.max() < jumps.size:
            message = f"The jumps (independence proposals) never reach {missed:.0%} of the draws."
            effect = "Chains seldom enter or leave that part, so its probability is uncertain."
            advice = "Raise `num_samples`, or run CoCoS itself."
            found.append(Finding("charts", message, advice, effect=effect))
    return tuple(found)
