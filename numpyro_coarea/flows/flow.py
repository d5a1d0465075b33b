"""CoCoFlow, the public face of this package. Each method only hands on."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
from jax import Array

from numpyro_coarea._released import restore_attributes
from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea.flows import files, queries, routes
from numpyro_coarea.flows.fingerprint import Fingerprint
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.networks.transport import DENSITIES, DRAWS, Solver
from numpyro_coarea.flows.records import TrainingRecord
from numpyro_coarea.flows.trained import Data, Trained
from numpyro_coarea.flows.validate.calibration import Calibration, calibrate
from numpyro_coarea.flows.validate.correction import Correction, Corrections, correct
from numpyro_coarea.flows.validate.importance import WeightedSamples, importance_sample
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.schema import Schema
from numpyro_coarea.infer.run import Settings


class CoCoFlow(eqx.Module):
    """A posterior, distilled into a network. Train one with a `from_` method.

    Every `from_` method takes the options below. Where a size has three defaults, they are for
    vectors, for a field's coefficients, and for operators on a grid. Queries check their input, so
    only `as_prior` works under `jit` or `vmap`.

    - `objective`: "flow_matching" (the default), or "mean_flow" for a draw in one step. The
      baselines are "original_mean_flow", "encode_decode_mean_flow", "improved_mean_flow" and
      "diffusion".
    - `fields`: `{site: GaussianField}`, for latent sites that are a field's coefficients.
    - `backbone`: "mlp" (the default) or, on the grid of one field, "fno", "podno" or "unet".
    - `reference`: where a field's draws start: its "prior" (the default), or "white" noise.
    - `centre`: whether to fit a Gaussian to each posterior first. By default held-out pairs
      decide, but flow matching on plain vectors is not centred.
    - `max_steps`: the optimiser's budget, over which its rate falls to zero: 16,000, 4,000, 2,000.
      Raise this first for more accuracy.
    - `batch_size`: 1,024, 256, 16.
    - `learning_rate`: Muon's largest. Default 0.01, of which a centred flow uses 30%.
    - `tolerance`: training stops once the validation loss has surely fallen by no more than this
      share in ten rounds, each 1/64 of the budget. Default 1e-5.
    - `width`: 64, or more for many latents or data. An operator has 16 channels.
    - `depth`: the number of blocks, or a U-Net's levels: 4, 3, 3.
    - `num_modes`: an FNO's along each axis (12), or a PODNO's in all (64).
    - `checkpoint`: a file that is written every round. The same call resumes from it.
    - `progress_bar`: default True.

    Attributes:
        record: how training went. Unless `record.ok`, the flow has no field and refuses to work.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve(noise=0.5)
        >>> small = {"max_steps": 500, "width": 16, "depth": 2, "progress_bar": False}
        >>> flow = flows.CoCoFlow.from_simulations(key, model, num_simulations=20_000, **small)
        >>> flow.record.ok
        True
    """

    _fitted: Fitted | None = eqx.field(repr=False)
    _schema: Schema = eqx.field(static=True)
    record: TrainingRecord = eqx.field(static=True, repr=False)
    _fingerprint: Fingerprint | None = eqx.field(static=True, repr=False)
    _bridge: Bridge | None = eqx.field(static=True, repr=False)
    __setstate__ = restore_attributes

    @classmethod
    @obeying_progress_bar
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
            key: a JAX random key.
            model: a NumPyro model.
            model_args: its positional arguments, as a tuple.
            model_kwargs: its keyword arguments.
            num_simulations: by default 500,000. With `fields` it is 10,000 if an emulator can stand
                in for the solver after that, and otherwise 100,000.
            observed: the sites to read as data, where `model_args` gives them none. By default
                these are the noisy constraints or, if there are none and nothing is observed, the
                model's only hard constraint or deterministic site.
            **options: those of training, listed above.

        Returns:
            A flow. Unless its `record.ok`, training failed, with a warning.

        Raises:
            ConstraintError: if the model has a `factor`, an inequality, a scaled site or an
                improper prior, which no simulation can honour.

        Examples:
            >>> sizes = {"num_simulations": 20_000, **small}
            >>> flows.CoCoFlow.from_simulations(key, model, **sizes).record.ok
            True
        """
        inputs = model, model_args, model_kwargs, observed
        return cls(*routes.from_simulations(key, inputs, num_simulations, options))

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
            key: a JAX random key.
            samples: the latents.
            data: without it, the flow learns the law of `samples` itself, as for a prior.
            weights: one for each pair.
            model: gives the sites their supports, which are otherwise the real numbers.
            model_args: its positional arguments, as a tuple.
            model_kwargs: its keyword arguments.
            **options: those of training, listed above.

        Returns:
            A flow. Unless its `record.ok`, training failed, with a warning.

        Raises:
            ConstraintError: if the arrays' lengths differ, or there are too few pairs.

        Examples:
            >>> theta, y = jax.vmap(model.simulate)(jax.random.split(key, 20_000))
            >>> fitted = flows.CoCoFlow.from_arrays(key, {"theta": theta}, {"y": y}, **small)
            >>> fitted.record.source.route
            'arrays'
        """
        inputs = model, model_args, model_kwargs
        return cls(*routes.from_arrays(key, samples, data, weights, inputs, options))

    @classmethod
    @obeying_progress_bar
    def from_mcmc(cls, key: Array, mcmc: Any, **options: Any) -> "CoCoFlow":
        """Distil a finished `MCMC` or `CoCoSMC`, or a list of them on different data sets.

        A flow trained on fewer than 20 data sets answers only those.

        Args:
            key: a JAX random key.
            mcmc: the run, or the list of runs.
            **options: those of training, listed above.

        Returns:
            A flow. Unless its `record.ok`, training failed, with a warning.

        Raises:
            ConstraintError: if the runs are of different models, or the model has an inequality.

        Examples:
            >>> kernel = numpyro.infer.NUTS(model)
            >>> mcmc = MCMC(kernel, num_warmup=200, num_samples=2000, progress_bar=False)
            >>> mcmc.run(key, 0.0)
            >>> flows.CoCoFlow.from_mcmc(key, mcmc, **small).sample(key, 5)["theta"].shape
            (5, 2)
        """
        return cls(*routes.from_mcmc(key, mcmc, options))

    @classmethod
    @obeying_progress_bar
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

        Args:
            key: a JAX random key.
            model: a NumPyro model.
            model_args: its positional arguments, as a tuple.
            model_kwargs: its keyword arguments.
            num_projections: how many prior draws.
            **options: those of training, listed above.

        Returns:
            A flow. Unless its `record.ok`, training failed, with a warning.

        Raises:
            ConstraintError: if the weights collapse, or the rows have no second derivatives.

        Examples:
            >>> inputs = key, problems.quadric(), (1.0,)
            >>> flows.CoCoFlow.from_projections(*inputs, num_projections=2000, **small).record.ok
            True
        """
        inputs = model, model_args, model_kwargs
        return cls(*routes.from_projections(key, inputs, num_projections, options))

    def sample(
        self,
        key: Array,
        num_samples: int,
        data: Data | None = None,
        *,
        return_record: bool = False,
        resolution: int | None = None,
        num_steps: int | None = None,
        tolerance: float = DRAWS.tolerance,
        max_steps: int = DRAWS.max_steps,
    ) -> Any:
        """Independent draws from the flow, for one data set or many.

        Args:
            key: a JAX random key.
            num_samples: how many, for each data set.
            data: the readings, as a dict by site. A flow that was trained on one data set needs
                none. With a leading axis they are a batch of data sets, and a site without that
                axis is shared by all.
            return_record: whether to return a `SamplingRecord` too, or a list with one for each
                data set. Failures are then only recorded, and not raised or warned of.
            resolution: a number of cells along each axis. Each site in `fields` then holds the
                field's values on that grid, in place of its coefficients.
            num_steps: fixed steps, by default 1 for a mean flow and 320 for diffusion. For flow
                matching they are Runge–Kutta steps, and replace the adaptive ODE solver.
            tolerance: of the ODE solver, relative and in prior standard deviations.
            max_steps: of the ODE solver, for each draw.

        Returns:
            A dict like `get_samples()`, without the draws that failed. For a batch the data sets
            come first, and a failed draw or a refused data set is NaN.

        Raises:
            ConstraintError: if the data do not fit the flow, or no draw is left.

        Examples:
            >>> flow.sample(key, 100, {"y": [0.0]})["theta"].shape
            (100, 2)
            >>> flow.sample(key, 100, {"y": [[0.0], [0.5], [1.0]]})["theta"].shape
            (3, 100, 2)
        """
        flow = self._trained
        solver = flow.solver(num_steps, tolerance, max_steps)
        samples, record = queries.sample(flow, key, num_samples, data, solver, resolution)
        return (samples, record) if return_record else queries.reported(samples, record)

    def log_prob(
        self,
        samples: Data,
        data: Data | None = None,
        *,
        return_record: bool = False,
        tolerance: float = DENSITIES.tolerance,
        max_steps: int = DENSITIES.max_steps,
    ) -> Any:
        """The flow's log density at each draw: −inf outside the supports, NaN if the ODE fails.

        Under a hard constraint the posterior has no such density, though the flow does. That of a
        mean flow is the density of its draws in the limit of many steps.

        Args:
            samples: draws by site. For a batch, either the same for all data sets, or those of each
                along a first axis.
            data: as for `sample`.
            return_record: as for `sample`.
            tolerance: of the ODE solver.
            max_steps: of the ODE solver, for each draw.

        Returns:
            One number for each draw. For a batch the data sets come first, and one that was refused
            is NaN.

        Raises:
            ConstraintError: if the draws or the data do not fit the flow, or its objective has no
                density.

        Examples:
            >>> flow.log_prob({"theta": np.zeros((5, 2))}, {"y": [0.0]}).shape
            (5,)
        """
        solver = Solver.of(tolerance, max_steps)
        return queries.log_prob(self._trained, samples, data, solver, return_record)

    def importance_sample(
        self, key: Array, num_samples: int, data: Data | None = None
    ) -> WeightedSamples:
        """Draws with Pareto-smoothed weights to the exact posterior. Every site must be noisy.

        Args:
            key: a JAX random key.
            num_samples: how many draws.
            data: the readings, as a dict by site. A flow that was trained on one data set needs
                none.

        Returns:
            The `WeightedSamples`. It warns if their weights are unreliable.

        Raises:
            ConstraintError: if a site is hard, or the flow does not have its model.

        Examples:
            >>> found = flow.importance_sample(key, 1000, {"y": [0.0]})
            >>> (found.weights @ found.samples["theta"]).shape
            (2,)
        """
        return importance_sample(self._trained, key, num_samples, data)

    @obeying_progress_bar
    def correct(
        self,
        key: Array,
        data: Data | None = None,
        *,
        num_chains: int = 32,
        num_warmup: int = 100,
        num_samples: int = 200,
        progress_bar: bool = True,
    ) -> Correction | Corrections:
        """Exact draws, by chains of CoCoS that jump through charts fitted to the flow's draws.

        The draws are exact however poor the flow is. The first call compiles, and later ones reuse
        its code. A model without constraints gets NUTS.

        Args:
            key: a JAX random key.
            data: as for `sample`.
            num_chains: how many, side by side.
            num_warmup: for each chain. Where the charts are good, only the last 40 are made.
            num_samples: for each chain.
            progress_bar: whether to show progress.

        Returns:
            A `Correction`, or `Corrections` for a batch. It warns of their findings.

        Raises:
            ConstraintError: if the flow does not have its model, or the data cannot be conditioned
                on. In a batch, only if that is true of every data set.

        Examples:
            >>> exact = flow.correct(key, {"y": [0.0]}, progress_bar=False)
            >>> exact.ok, exact.samples["theta"].shape
            (True, (6400, 2))
        """
        sizes = Settings(num_warmup, num_samples, num_chains)
        return correct(self._trained, key, data, sizes, progress_bar)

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
            key: a JAX random key.
            num_data_sets: how many to simulate.
            num_samples: the draws for each.
            pairs: held-out `(samples, data)`, as for `from_arrays`, in place of simulations. The
                first `num_data_sets` are used.

        Returns:
            The `Calibration`.

        Raises:
            ConstraintError: if there is neither a model nor `pairs`, or the flow answers only a few
                data sets.

        Examples:
            >>> abs(flow.calibrate(key, 200, num_samples=19).coverage(0.9) - 0.9) < 0.1
            True
        """
        return calibrate(self._trained, key, num_data_sets, num_samples, pairs)

    def as_prior(
        self, name: str, data: Data | None = None, *, num_steps: int | None = None
    ) -> dict[str, Array]:
        """Inside a NumPyro model: sample the base variable as site `name`, and return its image.

        The image is a smooth function of a standard normal, so CoCoS conditions it exactly.

        Args:
            name: of the site.
            data: the readings, as a dict by site. A flow that was trained on one data set needs
                none.
            num_steps: of the map that is the prior, as for `sample`. Flow matching takes 8.

        Returns:
            One draw of the flow's sites, by name.

        Raises:
            ConstraintError: if the data do not fit the flow.

        Examples:
            >>> def later():
            ...     theta = flow.as_prior("z", {"y": [0.0]})["theta"]
            ...     return constraint("sum", theta.sum(), obs=1.0)
            >>> numpyro.handlers.seed(later, 0)().shape
            ()
        """
        return queries.as_prior(self._trained, name, data, num_steps)

    def save(self, path: PathLike) -> None:
        """Write everything but the model, atomically and without pickle.

        Args:
            path: the file, which is in NumPy's `.npz` format.

        Raises:
            ConstraintError: if it cannot be written. An earlier file is then left as it was.

        Examples:
            >>> flow.save("flow.npz")
        """
        files.write(path, self._trained)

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

        Args:
            path: a file that `save` wrote, in this release or an earlier one.
            model: a NumPyro model.
            model_args: its positional arguments, as a tuple.
            model_kwargs: its keyword arguments.

        Returns:
            The flow.

        Raises:
            ConstraintError: if the file is damaged, foreign or newer, or the model is not that of
                training.

        Examples:
            >>> flow.save("flow.npz")
            >>> flows.CoCoFlow.load("flow.npz", model).record == flow.record
            True
        """
        return cls(*files.load(path, model, model_args, model_kwargs))

    @property
    def _trained(self) -> Trained:
        return Trained(self._fitted, self._schema, self.record, self._fingerprint, self._bridge)
