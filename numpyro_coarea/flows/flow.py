"""CoCoFlow, the public face of this package."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.arguments import require_counts, require_positive
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.flows import files, sampling
from numpyro_coarea.flows.checks import require_dict, require_key
from numpyro_coarea.flows.data import arrays
from numpyro_coarea.flows.data.field_simulation import field_set, reduced
from numpyro_coarea.flows.data.projections import projected_set
from numpyro_coarea.flows.data.runs import run_set
from numpyro_coarea.flows.data.simulation import simulate, simulated_set
from numpyro_coarea.flows.fingerprint import Witness
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.fit.fitting import fit
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.fit.training_set import MIN_DRAWS, TrainingSet
from numpyro_coarea.flows.networks.transport import Solver
from numpyro_coarea.flows.records import SamplingRecord, TrainingRecord
from numpyro_coarea.flows.validate import correction
from numpyro_coarea.flows.validate.calibration import Calibration, rank_truths
from numpyro_coarea.flows.validate.importance import WeightedSamples, weigh
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.coordinates import Sites, densities, unconstrain
from numpyro_coarea.flows.variables.fields import regridded, values_of
from numpyro_coarea.flows.variables.schema import Schema

Data = Mapping[str, Any]

_DRAWS = Solver(tolerance=1e-3, max_steps=256)
_DENSITIES = Solver(tolerance=1e-4, max_steps=256)
_MAX_COMPARED = 20_000
_RUNGE_KUTTA_STEPS = 8
_NUM_SIMULATIONS = 500_000


class CoCoFlow(eqx.Module):
    """A posterior, distilled into a network. Train one with a `from_` method.

    Every `from_` method takes these options. The defaults of sizes are for vectors, then for a
    field's coefficients, then for operators.
        objective: "flow_matching" (the default), or "mean_flow" for a draw in one step. The
            baselines are "original_mean_flow", "encode_decode_mean_flow", "improved_mean_flow"
            and "diffusion".
        fields: `{site: GaussianField}`, for latent sites that are a field's coefficients.
        backbone: "mlp" (the default) or, on the grid of one field, "fno", "podno" or "unet".
        reference: where a field's draws start: its "prior" (the default), or "white" noise.
        centre: whether to fit a Gaussian to each posterior first. By default held-out pairs
            decide, but flow matching on plain vectors is not centred.
        max_steps: the optimiser's budget, over which its rate falls to zero: 16,000, 4,000, 2,000.
        batch_size: 1,024, 256, 16.
        learning_rate: Muon's largest. Default 0.01, of which a centred flow uses 30%.
        tolerance: training stops once the validation loss has surely fallen by no more than this
            share in ten rounds, each 1/64 of the budget. Default 1e-5.
        width: 64, or more for many latents or data. An operator has 16 channels.
        depth: the number of blocks, or a U-Net's levels: 4, 3, 3.
        num_modes: an FNO's along each axis (12), or a PODNO's in all (64).
        checkpoint: a file that is written every round. The same call resumes from it.
        progress_bar: default True.

    Attributes:
        record: how training went. Unless `record.ok`, the flow has no field and refuses to work.
    """

    _fitted: Fitted | None = eqx.field(repr=False)
    _schema: Schema = eqx.field(static=True)
    record: TrainingRecord = eqx.field(static=True, repr=False)
    _witness: Witness | None = eqx.field(static=True, repr=False)
    _bridge: Bridge | None = eqx.field(static=True, repr=False)

    @classmethod
    def from_simulations(
        cls,
        key: Array,
        model: Callable,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
        *,
        num_simulations: int | None = None,
        observed: str | Iterable[str] | None = None,
        **options: Any,
    ) -> "CoCoFlow":
        """Learn the posterior for every data set that the model can give.

        Every observed site is an input of the flow. Its data in `model_args` give only its shape.

        Args:
            num_simulations: by default 500,000. With `fields` it is 10,000 if an emulator can
                stand in for the solver after that, and otherwise 100,000.
            observed: the sites to read as data, where `model_args` gives them none. By default
                these are the noisy constraints or, if there are none and nothing is observed, the
                model's only hard constraint or deterministic site.
        """
        require_key(key)
        count = _NUM_SIMULATIONS if num_simulations is None else num_simulations
        require_counts(MIN_DRAWS, num_simulations=count)
        settings, bridge = Options.of(options), Bridge(model, model_args, model_kwargs, observed)
        settings.check_sites(bridge.schema, bridge)
        data_key, training_key = jax.random.split(key)
        if settings.fields:
            pairs = field_set(data_key, bridge, num_simulations, settings)
        else:
            pairs = simulated_set(data_key, bridge, count, settings.progress_bar)
        return trained(training_key, pairs, bridge.schema, bridge, settings)

    @classmethod
    def from_arrays(
        cls,
        key: Array,
        samples: Data,
        data: Data | None = None,
        *,
        weights: Any = None,
        model: Callable | None = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
        **options: Any,
    ) -> "CoCoFlow":
        """Learn the law of `samples` given `data`, both by site with a row for each pair.

        Args:
            data: without it, the flow learns the law of `samples` itself, as for a prior.
            weights: one for each pair.
            model: gives the sites their supports, which are otherwise the real numbers.
        """
        require_key(key)
        settings, data = Options.of(options), {} if data is None else data
        require_dict("data", data)
        bridge = None if model is None else Bridge(model, model_args, model_kwargs, list(data))
        schema = bridge.schema if bridge else arrays.schema_of_arrays(samples, data)
        rows = arrays.read_pairs(schema, bridge or schema, samples, data)
        return trained(key, arrays.array_set(*rows, weights), schema, bridge, settings)

    @classmethod
    def from_mcmc(cls, key: Array, mcmc: Any, **options: Any) -> "CoCoFlow":
        """Distil a finished `MCMC` or `CoCoSMC`, or a list of them on different data sets.

        A flow taught by fewer than 20 data sets answers only those.
        """
        require_key(key)
        settings = Options.of(options)
        bridge, pairs = run_set(mcmc)
        return trained(key, pairs, bridge.schema, bridge, settings)

    @classmethod
    def from_projections(
        cls,
        key: Array,
        model: Callable,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
        *,
        num_projections: int = 50_000,
        **options: Any,
    ) -> "CoCoFlow":
        """Learn the posterior of one data set, from prior draws that are projected and weighted.

        It needs the hard rows' second derivatives, and suits a few dozen latents at most.
        `record.source.effective_size` is the weights' worth. If they collapse, it refuses.
        """
        require_key(key)
        require_counts(MIN_DRAWS, num_projections=num_projections)
        settings, bridge = Options.of(options), Bridge(model, model_args, model_kwargs)
        data_key, training_key = jax.random.split(key)
        pairs = projected_set(data_key, bridge, num_projections, settings.progress_bar)
        return trained(training_key, pairs, bridge.schema, bridge, settings)

    def sample(
        self,
        key: Array,
        num_samples: int,
        data: Data | None = None,
        *,
        return_record: bool = False,
        resolution: int | None = None,
        num_steps: int | None = None,
        tolerance: float = _DRAWS.tolerance,
        max_steps: int = _DRAWS.max_steps,
    ) -> Any:
        """Independent draws, in a dict like `get_samples()`. Those that fail are left out.

        Args:
            data: by site. A flow that was taught by one data set needs none.
            return_record: return the pair of the draws and their `SamplingRecord`. Failures are
                then only recorded, and not raised or warned of.
            resolution: a number of cells along each axis. Each site in `fields` then holds the
                field's values on that grid, in place of its coefficients.
            num_steps: fixed steps, by default 1 for a mean flow and 320 for diffusion. For flow
                matching they are Runge–Kutta steps, and replace the adaptive ODE solver.
            tolerance: of the ODE solver, relative and in prior standard deviations.
            max_steps: of the ODE solver, for each draw.
        """
        require_counts(num_samples=num_samples)
        solver = _solver(tolerance, max_steps)._replace(num_jumps=self._num_jumps(num_steps))
        flow = self
        if resolution is not None:
            require_counts(2, resolution=resolution)
            flow = replace(self, _fitted=self._field.at(resolution))
        samples, _, record = flow._draw(key, num_samples, self._read(data), solver)
        if resolution is not None and samples:
            for name, field in self._field.architecture.fields:
                samples[name] = values_of(regridded(field, resolution), samples[name])
        if return_record:
            return jax.device_put(samples), record
        sampling.report_failures(record)
        return jax.device_put(samples)

    def log_prob(
        self,
        samples: Data,
        data: Data | None = None,
        *,
        tolerance: float = _DENSITIES.tolerance,
        max_steps: int = _DENSITIES.max_steps,
    ) -> Array:
        """The flow's log density at each draw: −inf outside the supports, NaN if the ODE fails.

        Under a hard constraint the posterior has no such density, though the flow does. That of a
        mean flow is the density of its draws in the limit of many steps.
        """
        fitted, vector, solver = self._field, self._read(data), _solver(tolerance, max_steps)
        _require_concrete(samples, vector)
        sampling.require_regular(fitted, vector)
        sampling.check_domain(fitted, self._schema, vector)
        values = self._schema.read_samples(samples)
        if holed := [name for name, each in values.items() if np.isnan(each).any()]:
            raise ConstraintError(f"Site {holed}: `samples` holds NaN. Leave those draws out.")
        latents, log_det = unconstrain(self._sites, values, vector)
        is_inside = np.isfinite(latents).all(axis=1)
        latents = np.where(is_inside[:, None], latents, 0.0)
        log_prob = np.where(is_inside, fitted.log_prob(latents, vector, solver) - log_det, -np.inf)
        if num_failed := np.isnan(log_prob).sum():
            warnings.warn(
                f"The ODE solver failed at {num_failed} points, whose density is NaN. Raise "
                "`max_steps`.",
                ConstraintWarning,
                stacklevel=2,
            )
        return jnp.asarray(log_prob)

    def importance_sample(
        self, key: Array, num_samples: int, data: Data | None = None
    ) -> WeightedSamples:
        """Draws with Pareto-smoothed weights to the exact posterior. Every site must be noisy."""
        require_counts(MIN_DRAWS, num_samples=num_samples)
        bridge, vector = self._model_for("importance_sample"), self._read(data)
        if bridge.hard_sites:
            raise ConstraintError(
                f"Site {bridge.hard_sites} is hard, so a draw that misses its surface at all "
                "has no weight. Use `correct`, or give the site `noise`."
            )
        self._field.require_density()
        # By the ODE even for a mean flow, since only those draws have a known density.
        samples, latents, record = self._draw(key, num_samples, vector, _DENSITIES)
        sampling.report_failures(record)
        log_prior, log_likelihood, _ = densities(bridge, latents, vector)
        log_q = self._field.log_prob(latents, vector, _DENSITIES)
        return weigh(samples, np.asarray(log_prior + log_likelihood), log_q)

    def correct(
        self,
        key: Array,
        data: Data | None = None,
        *,
        num_chains: int = 32,
        num_warmup: int = 100,
        num_samples: int = 200,
        progress_bar: bool = True,
    ) -> correction.Correction:
        """Exact draws, from vectorised CoCoS chains that start at the flow's projected draws.

        A model without constraints gets NUTS. `num_warmup` and `num_samples` are for each chain.
        """
        require_key(key)
        require_counts(2, num_chains=num_chains)
        require_counts(10, num_warmup=num_warmup, num_samples=num_samples)
        bridge, vector = self._model_for("correct"), self._read(data)
        flow_key, chain_key = jax.random.split(key)
        count = min(num_chains * num_samples, _MAX_COMPARED)
        drawn, latents, record = self._draw(flow_key, count, vector, self._default_solver)
        sampling.report_failures(record)
        sizes = {"num_chains": num_chains, "num_warmup": num_warmup, "num_samples": num_samples}
        mcmc = correction.run_chains(
            chain_key, bridge, vector, latents, progress_bar=progress_bar, **sizes
        )
        return correction.assess(mcmc, bridge, vector, drawn)

    def calibrate(
        self,
        key: Array,
        num_data_sets: int = 1000,
        *,
        num_samples: int = 99,
        pairs: tuple[Data, Data] | None = None,
    ) -> Calibration:
        """Rank the true latents of fresh simulations among `num_samples` draws for each.

        Args:
            pairs: held-out `(samples, data)`, as for `from_arrays`, in place of simulations. The
                first `num_data_sets` are used.
        """
        require_key(key)
        require_counts(2, num_data_sets=num_data_sets, num_samples=num_samples)
        fitted, schema = self._field, self._schema
        if fitted.domain.is_closed and schema.inputs:
            raise ConstraintError(
                "This flow answers only the data that taught it, and calibration asks about "
                "others. Measure its error with `correct`."
            )
        # Not the split that training made of the same key, which would repeat its simulations.
        data_key, flow_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
        if pairs is None:
            rows = simulate(data_key, self._model_for("calibrate"), num_data_sets, True)
        elif isinstance(pairs, tuple | list) and len(pairs) == 2:
            rows = arrays.read_pairs(schema, self._sites, *pairs)
        else:
            raise ConstraintError("`pairs` must be (samples, data): two dicts of arrays by site.")
        rows = rows[0][:num_data_sets], rows[1][:num_data_sets]
        solver = self._default_solver
        return rank_truths(flow_key, fitted, schema, self._sites, rows, num_samples, solver)

    def as_prior(
        self, name: str, data: Data | None = None, *, num_steps: int | None = None
    ) -> dict[str, Array]:
        """Inside a NumPyro model: sample the base variable as site `name`, and return its image.

        The image is a smooth function of a standard normal, so CoCoS conditions it exactly.

        Args:
            num_steps: of the map that is the prior, as for `sample`. Flow matching takes 8.
        """
        count = self._num_jumps(num_steps) or _RUNGE_KUTTA_STEPS
        fitted, vector = self._field, self._read(data)
        if not is_traced((fitted, vector)):
            with jax.core.eval_context():
                sampling.require_regular(fitted, vector)
                sampling.check_domain(fitted, self._schema, vector)
        law = dist.Normal().expand([fitted.base_size]).to_event(1)
        base = numpyro.sample(name, law)

        def image(base: Array) -> dict[str, Array]:
            latents = fitted.smooth_map(base, vector, count)
            sites = self._schema if self._schema.has_supports else self._sites
            with numpyro.handlers.block():
                values = sites.constrain(latents, vector)
            return {site.name: values[site.name] for site in self._schema.latents}

        for _ in jnp.shape(base)[:-1]:  # plates
            image = jax.vmap(image)
        return image(jnp.asarray(base))

    def save(self, path: PathLike) -> None:
        """Write everything but the model, atomically and without pickle."""
        files.write(path, files.Contents(self._field, self._schema, self.record, self._witness))

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: Callable | None = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> "CoCoFlow":
        """Read a saved flow.

        The model, with the arguments of training, is needed only for deterministic sites, supports
        that depend on other sites, `correct`, `importance_sample` and `calibrate`.
        """
        fitted, schema, record, witness = files.read(path)
        if model is None:
            return cls(fitted, schema, record, witness, None)
        bridge = Bridge(model, model_args, model_kwargs, schema.input_names)
        if bridge.schema.outline != schema.outline:
            raise ConstraintError(
                f"The flow in {path} has the sites {schema.outline}, but this model has "
                f"{bridge.schema.outline}. Pass the model and the arguments of its training."
            )
        if witness is not None and not witness.matches(bridge):
            raise ConstraintError(
                f"This model's prior, likelihood or constraints differ from those that the flow in "
                f"{path} was trained on. Pass the same model and arguments, or train again."
            )
        return cls(fitted, schema, record, witness, bridge)

    @property
    def _field(self) -> Fitted:
        if self._fitted is None:
            raise ConstraintError(
                f"Training ended as {self.record.status}, so this flow has no field. "
                f"{self.record.message}"
            )
        return self._fitted

    @property
    def _sites(self) -> Sites:
        return self._bridge or self._schema

    @property
    def _default_solver(self) -> Solver:
        return _DRAWS._replace(num_jumps=self._num_jumps(None))

    def _num_jumps(self, num_steps: int | None) -> int | None:
        if num_steps is None:
            return self._field.field.default_steps
        require_counts(num_steps=num_steps)
        return int(num_steps)

    def _model_for(self, method: str) -> Bridge:
        if self._bridge is None:
            raise ConstraintError(
                f"`{method}` needs the flow's model. Pass `model` to `load` or `from_arrays`."
            )
        return self._bridge

    def _read(self, data: Data | None) -> Any:
        domain = self._field.domain
        if data is None and domain.is_closed and len(domain.landmarks) == 1:
            return domain.landmarks[0]
        return self._schema.read_data(data)

    def _draw(
        self, key: Array, count: int, data: np.ndarray, solver: Solver
    ) -> tuple[dict[str, np.ndarray], np.ndarray, SamplingRecord]:
        require_key(key)
        _require_concrete(key, data)
        parts = self._field, self._schema, self._sites, self.record
        return sampling.draw(key, *parts, data, count, solver)


def trained(
    key: Array, pairs: TrainingSet, schema: Schema, bridge: Bridge | None, options: Options
) -> CoCoFlow:
    options.check_sites(schema, bridge)
    pairs = reduced(pairs, len(schema.latents), options)
    fitted, record = fit(key, pairs, schema, options)
    if not record.ok:
        warnings.warn(
            f"Training ended as {record.status}, so the flow has no field. {record.message}",
            ConstraintWarning,
            stacklevel=3,
        )
    witness = Witness.of(bridge, pairs) if bridge and record.ok else None
    return CoCoFlow(fitted, schema, record, witness, bridge)


def _solver(tolerance: float, max_steps: int) -> Solver:
    require_positive(tolerance=tolerance)
    require_counts(max_steps=max_steps)
    return Solver(float(tolerance), int(max_steps))


def _require_concrete(*inputs: Any) -> None:
    if is_traced((*inputs, jax.device_put(0))):
        raise ConstraintError(
            "A flow checks its data and each draw, which it cannot do under jit, vmap or grad. It "
            "is compiled already, so call it in a plain loop. Inside a model, use `as_prior`."
        )
