"""CoCoSMC: sequential Monte Carlo for separate branches and the evidence."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from numpyro_coarea._util.tracing import SolverThrew, catching_throws, is_traced
from numpyro_coarea.errors import ConstraintError, ConstraintWarning
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.prepare.cache import Workspace
from numpyro_coarea.infer.prepare.preparation import first_trace
from numpyro_coarea.infer.prepare.problem import Problem, Request
from numpyro_coarea.infer.smc.annealing import Annealer, Record
from numpyro_coarea.model.sites import unwrap
from numpyro_coarea.model.table import as_sampled, is_latent
from numpyro_coarea.model.throws import throw_error

_MIN_PARTICLES = 50


class CoCoSMC:
    """Carries particles from the prior to the surface, so that every branch gets its weight.

    Args:
        model: a NumPyro model with at least one constraint site, and proper priors.
        num_particles: the size of the population. It is spread over the local devices.
        progress_bar: whether to show the stages.
    """

    def __init__(
        self, model: Callable, *, num_particles: int = 4000, progress_bar: bool = True
    ) -> None:
        if not isinstance(num_particles, int | np.integer) or num_particles < _MIN_PARTICLES:
            raise ConstraintError(
                f"`num_particles` must be an integer of at least {_MIN_PARTICLES}: got "
                f"{num_particles!r}."
            )
        self.model, self.num_particles, self.progress_bar = model, int(num_particles), progress_bar
        self._kernel = CoCoS(model)
        self._args: tuple = ()
        self._kwargs: dict[str, Any] = {}
        self._samples: dict[str, Array] = {}
        self._record: Record | None = None
        self._workspace: Workspace | None = None
        self._annealer: Annealer | None = None

    def run(self, rng_key: Array, *args: Any, **kwargs: Any) -> None:
        """The other arguments go to the model."""
        if is_traced((rng_key, args, kwargs)):
            raise ConstraintError("CoCoSMC chooses its stages in Python. Call it outside `jit`.")
        self._args, self._kwargs, self._record = args, kwargs, None
        _require_proper_priors(self._request())
        problem = self._prepare()
        if self._annealer is None or self._annealer.problem is not problem:
            self._annealer = Annealer(problem)
        prior_key, key = jax.random.split(rng_key)
        try:
            with catching_throws(), tqdm(unit=" stages", disable=not self.progress_bar) as bar:
                latents, record = self._annealer.run(
                    key, self._prior_draws(prior_key, problem), bar
                )
        except SolverThrew as error:
            raise throw_error(problem.blueprint.site_names(), error) from error
        constrain = self._kernel.postprocess_fn(args, kwargs)
        self._samples = lax.map(lambda x: constrain(problem.blueprint.unflatten(x)), latents)
        self._record = record

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Array]:
        """Equally weighted draws. `group_by_chain` adds a leading axis of one, as `MCMC` would."""
        self._finished()
        return {
            name: each[None] if group_by_chain else each for name, each in self._samples.items()
        }

    @property
    def log_evidence(self) -> float:
        """The log density of all the data under the model.

        For a hard site it is the density of the value at `obs`, so it depends on the row's units.
        Masked rows, and rows dropped as redundant, are not part of it.
        """
        return self._finished().log_evidence

    @property
    def log_evidence_se(self) -> float:
        """Its standard error, from this one run."""
        return self._finished().log_evidence_se

    def to_arviz(self, **options: Any) -> Any:
        """The particles as one chain. The options are those of `az.from_numpyro`."""
        import arviz as az

        shell = MCMC(self._kernel, num_warmup=0, num_samples=self.num_particles)
        shell._states = {"z": self.get_samples(group_by_chain=True)}
        shell._args, shell._kwargs = self._args, self._kwargs
        return az.from_numpyro(shell, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workspace": None, "_annealer": None}

    def _finished(self) -> Record:
        if self._record is None:
            raise ConstraintError("CoCoSMC has no results yet. Call `run` first.")
        return self._record

    def _request(self) -> Request:
        return Request(as_sampled(self.model), self._args, self._kwargs, allows_points=True)

    def _prepare(self) -> Problem:
        self._workspace = self._workspace or Workspace()
        return self._workspace.problem_for(self._request())

    def _problem(self) -> Problem:
        """The problem of the finished run. It is prepared again after pickling."""
        with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
            return self._annealer.problem if self._annealer else self._prepare()

    def _prior_draws(self, key: Array, problem: Problem) -> np.ndarray:
        starter, data = problem.tools.starter, problem.tools.data(problem.request)
        batches: list[np.ndarray] = []
        while sum(map(len, batches)) < self.num_particles:
            batch = starter.prior_draws(key, data, len(batches))
            batches.append(batch.reshape(-1, problem.blueprint.num_latents))
        return np.concatenate(batches)[: self.num_particles]


def _require_proper_priors(request: Request) -> None:
    for site in filter(is_latent, first_trace(request).values()):
        base, mask = unwrap(site["fn"])
        is_flat = isinstance(base, dist.ImproperUniform) or not np.all(mask)
        if is_flat or site["scale"] is not None or type(base).sample is dist.Distribution.sample:
            raise ConstraintError(
                f"Site '{site['name']}' has an improper prior, or one that cannot be drawn from, "
                "and CoCoSMC starts from the prior. Give it a proper one, or use CoCoS."
            )
