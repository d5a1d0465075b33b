"""CoCoSMC: sequential Monte Carlo for separate branches and the evidence."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from tqdm.auto import tqdm

from numpyro_coarea._util.arguments import as_count
from numpyro_coarea._util.batching import BATCH
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea._util.tracing import require_untraced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.run import Run, Settings, as_mcmc
from numpyro_coarea.infer.search.starts import words_of
from numpyro_coarea.infer.smc.annealing import Annealer, Record
from numpyro_coarea.infer.warm_start import WarmStart, guesses_among
from numpyro_coarea.model.prior import require_proper_prior
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error

_MIN_PARTICLES = 50
# The stated error is below 1 / √ancestors, so it cannot follow a miss of many nats. From here up it
# matches the misses in benchmarks/modes/particles.py.
_MIN_ANCESTORS = 10


class _Particles(CoCoS):
    """The kernel that ArviZ and the diagnostics see. Particles need the model's own latents."""

    def _request(self, args: tuple, kwargs: dict | None) -> Request:
        return replace(super()._request(args, kwargs), allows_points=True, may_cut=False)


class CoCoSMC:
    """Sequential Monte Carlo from the prior to the constraints, for many modes and the evidence.

    It needs no search for modes, so it suits very many of them, isolated solutions and rare
    events.

    Args:
        model: a NumPyro model with at least one constraint site, and proper priors.
        num_particles: the size of the population. It is spread over the local devices.
        progress_bar: whether to show set-up and the stages.

    Raises:
        ConstraintError: if there are fewer than 50 particles.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> smc = CoCoSMC(model, num_particles=500, progress_bar=False)
        >>> smc.run(jax.random.key(0), 3.0)
        >>> smc.get_samples()["x"].shape
        (500, 3)
    """

    def __init__(
        self, model: Callable, *, num_particles: int = 4000, progress_bar: bool = True
    ) -> None:
        self.num_particles = as_count("num_particles", num_particles, _MIN_PARTICLES)
        self.model, self.progress_bar = model, progress_bar
        self._kernel = _Particles(model)
        self._args: tuple = ()
        self._kwargs: dict[str, Any] = {}
        self._samples: dict[str, Array] = {}
        self._record: Record | None = None
        self._annealer: Annealer | None = None

    @obeying_progress_bar
    def run(self, rng_key: Array, *args: Any, **kwargs: Any) -> None:
        """Draw the particles. Call it outside `jit`.

        Args:
            rng_key: a JAX random key.
            *args: the model's positional arguments.
            **kwargs: its keyword arguments.

        Raises:
            ConstraintError: if a prior is improper, or the particles cannot reach the data.

        Examples:
            >>> smc.run(jax.random.key(1), total=-1.0)
        """
        message = "CoCoSMC chooses its stages in Python. Call it outside `jit`."
        require_untraced((rng_key, args, kwargs), message)
        self._args, self._kwargs, self._record = args, kwargs, None
        request = self._kernel._request(args, kwargs)
        trace = request.model.first_trace()
        require_proper_prior(trace, "use CoCoS, which does not start from the prior")
        prepared = self._kernel._prepare(request)
        if self._annealer is None or self._annealer.prepared is not prepared:
            self._annealer = Annealer(prepared)
        prior_key, key = jax.random.split(rng_key)
        try:
            with (
                catching_solver_errors(),
                tqdm(unit=" stages", disable=not self.progress_bar) as bar,
            ):
                draws = self._prior_draws(prior_key, prepared)
                latents, record = self._annealer.run(key, draws, bar)
        except SolverRaised as error:
            raise solver_error(prepared.table.site_names(), error) from error
        model = prepared.model
        size = BATCH if prepared.surface.has_workers else None
        self._samples = lax.map(
            lambda x: model.constrain(prepared.table.unflatten(x)), latents, batch_size=size
        )
        if prepared.table.pins:
            record = replace(record, log_evidence=np.nan, log_evidence_se=np.nan)
        self._record = record

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Array]:
        """The particles, as equally weighted draws.

        Args:
            group_by_chain: whether to add a leading axis of one, as `MCMC` would.

        Returns:
            The latent and deterministic sites, by name.

        Raises:
            ConstraintError: before `run`.

        Examples:
            >>> smc.get_samples(group_by_chain=True)["x"].shape
            (1, 500, 3)
        """
        self._finished()
        return jax.tree.map(lambda each: each[None] if group_by_chain else each, self._samples)

    @property
    def log_evidence(self) -> float:
        """The log density of all the data under the model.

        For a hard site it is the density of the value at `obs`, so it depends on the row's units.
        Masked rows, and rows dropped as redundant, are not part of it. An inequality adds the log
        of its probability. It is NaN if entries were pinned, since such data have no density.

        Raises:
            ConstraintError: if the particles descend from too few prior draws to give its error.
        """
        return self._with_evidence().log_evidence

    @property
    def log_evidence_se(self) -> float:
        """Its standard error, from this one run. It is refused when `log_evidence` is."""
        return self._with_evidence().log_evidence_se

    def to_arviz(self, **options: Any) -> Any:
        """The particles as one chain, for ArviZ.

        Args:
            **options: those of `arviz.from_numpyro`.

        Returns:
            What `arviz.from_numpyro` does.

        Raises:
            ConstraintError: before `run`.

        Examples:
            >>> smc.to_arviz().posterior["x"].shape
            (1, 500, 3)
        """
        import arviz as az

        return az.from_numpyro(as_mcmc(self._as_run()), **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_annealer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _kernel=_Particles(state["model"]))

    def _as_warm_start(self) -> WarmStart:
        samples, run = self.get_samples(), self._as_run()
        return WarmStart(
            guesses_among({s.name: samples[s.name] for s in run.prepared.table.latents})
        )

    def _finished(self) -> Record:
        if self._record is None:
            raise ConstraintError("CoCoSMC has no results yet. Call `run` first.")
        return self._record

    def _with_evidence(self) -> Record:
        record = self._finished()
        if record.effective_ancestors < _MIN_ANCESTORS and not np.isnan(record.log_evidence):
            raise ConstraintError(
                f"The {self.num_particles} particles descend in effect from "
                f"{record.effective_ancestors:.2f} prior draws, and the evidence needs "
                f"{_MIN_ANCESTORS}: with fewer it can miss by many times its stated error. Raise "
                "`num_particles`. If the model is a product of small groups, "
                "`diagnostics.evidence` on a run of CoCoS takes them one by one."
            )
        return record

    def _as_run(self) -> Run:
        """The particles as one chain."""
        fields, settings = {"z": self.get_samples(True)}, Settings(0, self.num_particles)
        return Run(self._kernel, settings, fields, None, self._args, self._kwargs)

    def _prior_draws(self, key: Array, prepared: Prepared) -> np.ndarray:
        batches: list[np.ndarray] = []
        while sum(map(len, batches)) < self.num_particles:
            batch = prepared.search.prior_draws(words_of(key), len(batches))
            batches.append(batch.reshape(-1, prepared.table.num_latents))
        return np.concatenate(batches)[: self.num_particles]
