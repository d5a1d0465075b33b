"""A model as flat JAX functions, from a single trace of it."""

from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial
from numpyro import handlers
from numpyro.infer.util import potential_energy

from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rows import SiteRows, collect_rows, read_rows
from numpyro_coarea.model.table import SiteTable, split_sites
from numpyro_coarea.model.traces import Trace


class Values(NamedTuple):
    """A model at one position."""

    potential: Array
    residual: Array
    noise: Array
    dropped: Array
    masks: Array


class Program(NamedTuple):
    """The functions of a `Surface`, each taking the model's array arguments first."""

    potential_fn: Callable
    rows_fn: Callable
    dropped_fn: Callable | None
    takes_data: bool

    @classmethod
    def of(cls, evaluate: Callable[..., Values], data: list[Any], table: SiteTable) -> "Program":
        """Trace a function of the data, the latents and η, and prune a copy for each use.

        Pruning keeps a solver that only the likelihood uses out of the rows' second derivatives,
        and the other way round.
        """
        eta = flat(table.num_lifted)
        traced = jax.make_jaxpr(evaluate)(data, flat(table.num_latents), eta)
        if dependent_outputs(traced, [False] * len(data) + [True, False])[-1]:
            raise ConstraintError(
                f"{table.site_names()}: a mask depends on a latent site, so the surface would "
                "change its dimension from point to point. Compute masks from the data alone."
            )

        def pruned(*names: str) -> Callable:
            outputs = [name in names for name in Values._fields]
            jaxpr, _ = dce_jaxpr(traced.jaxpr, outputs, instantiate=True)
            return lambda data, *position: tuple(
                jax.core.eval_jaxpr(jaxpr, traced.consts, *data, *position)
            )

        def without_noise(fn: Callable) -> Callable:
            return jax.jit(lambda data, x: fn(data, x, jnp.zeros(eta.shape, eta.dtype)))

        dropped_fn = pruned("dropped")
        tolerances = np.array([row.tolerance for row in table.dropped], eta.dtype)
        with_tolerances = without_noise(lambda *inputs: (*dropped_fn(*inputs), tolerances))
        return cls(
            potential_fn=jax.jit(pruned("potential", "noise")),
            rows_fn=without_noise(pruned("residual", "noise")),
            dropped_fn=with_tolerances if table.dropped else None,
            takes_data=False,
        )

    def bind(self, model: BoundModel) -> dict[str, Any]:
        """The functions on this model's data, by their names in a `Surface`."""
        return self.on(model.arrays if self.takes_data else [])

    def on(self, data: list[Any]) -> dict[str, Any]:
        functions = {name: fn for name, fn in self._asdict().items() if callable(fn)}
        return {name: Partial(fn, data) for name, fn in functions.items()}


def trace_program(model: BoundModel, table: SiteTable, *, takes_data: bool) -> Program:
    """With `takes_data`, the program serves any arrays of the same shapes."""

    def evaluate(data: list[Any], latents: Array, eta: Array) -> Values:
        return run_model(model.with_arrays(data), table, latents, eta)[0]

    program = Program.of(evaluate, model.arrays if takes_data else [], table)
    return program._replace(takes_data=takes_data)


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
    )
    return values, recorder.trace, rows


def flat(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), jnp.result_type(float))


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
    return jnp.concatenate(flat) if flat else jnp.zeros(0, like.dtype)
