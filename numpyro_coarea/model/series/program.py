"""A model with long series as flat JAX functions, with coordinates and rows of our own added."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_coarea._util.jaxprs import Closed
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program, Values, flat, run_model
from numpyro_coarea.model.rows import SiteRows
from numpyro_coarea.model.series.cutting import MIN_STEPS, Cutter, num_steps
from numpyro_coarea.model.series.priors import Steps, read_steps, stepwise_sites
from numpyro_coarea.model.table import SiteTable, split_sites

_EARLY = 3  # pieces or steps in: all parts of the state have stirred, and none has blown up


class Series:
    """The latents are followed by the loops' states, the hard rows by their joins, and the lifted
    rows by the steps of the `stepwise` sites.

    Attributes:
        table: the model's, with those added.
        stepwise: the latent sites whose steps are lifted, each with the axis of its time.
    """

    def __init__(self, model: BoundModel, table: SiteTable, stepwise: dict[str, int]) -> None:
        self.model, self._own, self.stepwise = model, table, stepwise

        def evaluate(latents: Array, eta: Array) -> tuple[Values, dict, dict]:
            values, trace, rows = run_model(model, table, latents, eta)
            steps = {name: read_steps(trace[name]) for name in stepwise}
            return values, steps, rows

        inputs = [flat(size) for size in (table.num_latents, table.num_lifted)]
        traced, outputs = jax.make_jaxpr(evaluate, return_shape=True)(*inputs)
        values, steps, rows = jax.tree.map(lambda _: False, outputs)
        values = values._replace(residual=True, noise=True, dropped=True)
        are_rows = values, jax.tree.map(lambda _: True, steps), rows
        self._is_row, self._structure = jax.tree.flatten(are_rows)
        pruned, _ = dce_jaxpr(traced.jaxpr, [True] * len(self._is_row), instantiate=True)
        self._whole = Closed(pruned, traced.consts)

    @classmethod
    def of(cls, model: BoundModel, table: SiteTable) -> "Series | None":
        """None if there is no long loop and no stepwise site."""
        series = cls(model, table, stepwise_sites(model, table))
        if not series.stepwise and num_steps(series._whole.jaxpr.eqns) < MIN_STEPS:
            return None
        try:
            return series if series._simulation[1].num_cut or series.stepwise else None
        except NotImplementedError:  # a step holds a callback, or the like, that cannot be batched
            return None

    def for_data(self, model: BoundModel) -> "Series":
        return Series(model, self._own, self.stepwise)

    @cached_property
    def table(self) -> SiteTable:
        num_states = sum(each.size for each in self._simulation[1].states)
        return self._own.with_series(num_states, list(self.stepwise))

    @cached_property
    def program(self) -> Program:
        return Program.of(self.model, self.table, lambda _, *at: self._evaluate(*at)[0])

    @cached_property
    def _simulation(self) -> tuple[Callable[[Array], list[Array]], Cutter]:
        cutter = Cutter(self._own.num_latents)

        def states(latents: Array) -> list[Array]:
            self._cut(cutter, latents, jnp.zeros(self._own.num_lifted))
            return cutter.states

        return _pruned(states, flat(self._own.num_latents)), cutter

    def rows(self, latents: Array) -> dict[str, SiteRows]:
        """Those of the model's own sites. Run as one loop, a chaotic path would miss them."""
        return self._evaluate(latents, jnp.zeros(self.table.num_lifted))[1]

    def outputs(self, latents: Array) -> list[Array]:
        """All that the pieces compute: the potential, the rows and the sites."""
        return jax.tree.leaves(self._evaluate(latents, jnp.zeros(self.table.num_lifted)))

    def simulated(self, latents: Array) -> Array:
        """The model's own latents, with the states that its loops pass through."""
        return jnp.concatenate([latents, *map(jnp.ravel, self._simulation[0](latents))])

    def constant_path(self, latents: Array) -> Array:
        """The same, but each path stays where it was early on."""
        params = self._own.unflatten(latents)
        params |= {name: _made_constant(params[name], axis) for name, axis in self.stepwise.items()}
        latents = self._own.flatten(params)
        states = self._simulation[0](latents)
        return jnp.concatenate([latents, *(_made_constant(each, 0).ravel() for each in states)])

    def _cut(self, cutter: Cutter, latents: Array, eta: Array) -> tuple:
        outputs = cutter.run(self._whole, [latents, eta], [True, False], self._is_row)
        return jax.tree.unflatten(self._structure, outputs)

    def _evaluate(self, latents: Array, eta: Array) -> tuple[Values, dict[str, SiteRows]]:
        own = self._own
        latents, states = jnp.split(latents, [own.num_latents])
        eta, shocks = jnp.split(eta, [own.num_lifted])
        values, by_site, site_rows = self._cut(
            cutter := Cutter(own.num_latents, states), latents, eta
        )
        steps: list[Steps] = [by_site[name] for name in self.stepwise]
        shapes = {name: by_site[name].residual.shape for name in self.stepwise}
        excess = map(Steps.excess_potential, steps, split_sites(shocks, shapes).values())
        hard, lifted = jnp.split(values.residual, [own.num_hard])
        rows = [hard, *cutter.joins, lifted, *(each.residual for each in steps)]
        noises = [values.noise, *(each.noise for each in steps)]
        values = values._replace(
            potential=values.potential + sum(excess),
            residual=jnp.concatenate(list(map(jnp.ravel, rows))),
            noise=jnp.concatenate(list(map(jnp.ravel, noises))),
        )
        return values, site_rows


def _pruned(fn: Callable[[Array], Any], like: Any) -> Callable[[Array], Any]:
    """Traced once, without the work that its result does not need."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(like)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    structure = jax.tree.structure(shapes)
    return lambda x: jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, traced.consts, x))


def _made_constant(path: Array, axis: int) -> Array:
    if not path.size:  # a loop of one piece has no states
        return path
    early = jnp.take(path, np.array([min(_EARLY, path.shape[axis] - 1)]), axis)
    return jnp.broadcast_to(early, path.shape)
