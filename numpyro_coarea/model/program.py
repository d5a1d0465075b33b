"""A model as flat JAX functions, from a single trace of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpyro import handlers
from numpyro.infer.util import potential_energy

from numpyro_coarea._util.digests import Digest
from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea._util.staging import Staged
from numpyro_coarea._util.trees import joined
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rows import SiteRows, collect_rows, read_rows
from numpyro_coarea.model.solver_errors import gist
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Message, Trace, draw_of, is_observed

_DENSITY = attrgetter("potential", "residual", "noise")
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Values(NamedTuple):
    """A model at one position."""

    potential: Array
    residual: Array
    noise: Array
    dropped: Array
    masks: Array
    draw: dict[str, Array]  # as `get_samples()` holds it


@dataclass(frozen=True, eq=False)
class Program:
    """`whole` takes the latents and η, and gives `Values`. Its arrays and numbers are arguments.

    Each use gets a pruned copy. That keeps a solver that only the likelihood uses out of the rows'
    second derivatives, and the other way round.
    """

    model: BoundModel
    table: SiteTable
    whole: Staged

    @classmethod
    def of(cls, model: BoundModel, table: SiteTable, evaluate: Callable[..., Values]) -> "Program":
        """`evaluate` takes the model, the latents and η."""
        try:
            whole = model.staged(evaluate, flat(table.num_latents), flat(table.num_lifted))
        except _NEEDS_VALUES as error:
            raise ConstraintError(
                f"{table.site_names()}: JAX cannot trace the model ({gist(error)}). Use jax.numpy "
                "on the latents, with jnp.where or lax.cond in place of `if` and of boolean "
                "indices."
            ) from error
        masks = whole.part(attrgetter("masks"))
        if any(dependent_outputs(masks.code.jaxpr, [False] * len(masks.constants) + [True, False])):
            raise ConstraintError(
                f"{table.site_names()}: a mask depends on a latent site, so the surface would "
                "change its dimension from point to point. Compute masks from the data alone."
            )
        return cls(model, table, whole.with_rules(_DENSITY))

    @cached_property
    def identity(self) -> Digest:
        """Equal only if the operations and all their constants are."""
        return Digest(self.whole.code.digest, self.whole.constants, self.table)

    @property
    def density(self) -> Staged:
        """All that a sampler evaluates."""
        return self.whole.part(_DENSITY)

    @cached_property
    def functions(self) -> dict[str, Any]:
        """By their names in a `Surface`."""
        functions = {
            "potential_fn": self.whole.part(attrgetter("potential", "noise")),
            "rows_fn": self._of_latents(attrgetter("residual", "noise")),
        }
        if dropped := self.table.dropped:
            tolerances = np.array([row.tolerance for row in dropped], jnp.result_type(float))
            rows = self._of_latents(attrgetter("dropped"))
            functions["dropped_fn"] = Partial(_with_tolerances, rows, tolerances)
        return functions

    @cached_property
    def draw_fn(self) -> Callable[[Array], dict[str, Array]]:
        return self._of_latents(attrgetter("draw"))

    @cached_property
    def latents_fn(self) -> Callable[[Array], dict[str, Array]]:
        """The draw without its deterministic sites, which may take a solve."""
        names = [site.name for site in self.table.own.latents]
        return self._of_latents(lambda values: {name: values.draw[name] for name in names})

    @cached_property
    def prior_fn(self) -> Callable[[Array], Array]:
        """The potential of the latent sites alone, which calls no solver that only data need."""

        def is_hidden(site: Message) -> bool:
            return is_observed(site) and not site["name"].endswith("_log_det")  # NumPyro's own

        def evaluate(model: BoundModel, latents: Array) -> Array:
            prior = handlers.block(collect_rows(handlers.seed(model.fn, 0)), is_hidden)
            found = potential_energy(prior, model.args, model.kwargs, self.table.unflatten(latents))
            return jnp.asarray(found, latents.dtype)

        return self.model.staged(evaluate, flat(self.table.num_latents))

    def _of_latents(self, pick: Callable[[Values], Any]) -> Callable:
        return Partial(_WithoutNoise(self.table.num_lifted), self.whole.part(pick))


def trace_program(model: BoundModel, table: SiteTable) -> Program:
    return Program.of(model, table, lambda model, *at: run_model(model, table, *at)[0])


def run_model(
    model: BoundModel, table: SiteTable, latents: Array, eta: Array
) -> tuple[Values, Trace, dict[str, SiteRows]]:
    collector = collect_rows(handlers.seed(model.fn, 0))
    recorder, params = handlers.trace(collector), table.unflatten(latents)
    potential = potential_energy(recorder, model.args, model.kwargs, params)
    rows = {name: read_rows(site) for name, site in collector.sites.items()}
    _require_same_sites(table, {name: site.residual.shape for name, site in rows.items()})
    etas = split_sites(eta, {site.name: site.shape for site in table.lifted})
    for site in table.lifted:
        if not site.is_inequality:  # the surface knows the density of a slack
            potential -= rows[site.name].log_density(etas[site.name])
    hard = [_used(rows[site.name].residual, site.used) for site in table.hard]
    lifted = [rows[site.name] for site in table.lifted]
    noise = _joined([site.noise for site in lifted], latents)
    dropped = [
        rows[name].residual.ravel()[np.array([row.entry for row in group])]
        for name, group in groupby(table.dropped, attrgetter("site"))
    ]
    values = Values(
        potential=jnp.asarray(potential, latents.dtype),
        residual=_joined([*hard, *(site.residual for site in lifted)], latents),
        noise=jnp.where(noise > 0, noise, jnp.nan),
        dropped=_joined(dropped, latents),
        masks=_joined([site.mask for site in rows.values()], latents),
        draw=draw_of(recorder.trace),
    )
    return values, recorder.trace, rows


def flat(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), jnp.result_type(float))


@dataclass(frozen=True)
class _WithoutNoise:
    num_lifted: int

    def __call__(self, fn: Staged, latents: Array) -> Any:
        return fn(latents, np.zeros(self.num_lifted, latents.dtype))


def _with_tolerances(fn: Callable, tolerances: Array, latents: Array) -> tuple[Array, Array]:
    return fn(latents), tolerances


def _require_same_sites(table: SiteTable, shapes: dict[str, tuple[int, ...]]) -> None:
    expected = {site.name: site.shape for site in table.hard + table.lifted}
    if shapes != expected:
        raise ConstraintError(
            f"The constraint sites are {shapes}, but the chain was started with {expected}. "
            "Call `run` on a new MCMC object, or set `mcmc.post_warmup_state = None`."
        )


def _used(residual: Array, used: Any) -> Array:
    return residual if len(used) == residual.size else residual.ravel()[used.values]


def _joined(parts: list[Any], like: Array) -> Array:
    flat = [jnp.ravel(jnp.asarray(part, like.dtype)) for part in parts]
    return joined(*flat) if flat else jnp.zeros(0, like.dtype)
