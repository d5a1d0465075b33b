"""A model with its arguments, and every way in which this package runs it."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer import init_to_sample, init_to_uniform

from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.staging import Staged, staged
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.enclosure import substitution_error, unweighted
from numpyro_coarea.model.pins import Pins, pinned
from numpyro_coarea.model.reversal import noting_reversal
from numpyro_coarea.model.sites import TAG, Exact, unwrap
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error
from numpyro_coarea.model.traces import Message, Trace, draw_of, is_hard, is_latent, transform_of

_MAX_ATTEMPTS = 48
_IS_SIMULATED = "coarea_simulated"


@dataclass(frozen=True, eq=False)
class BoundModel:
    fn: Callable
    args: tuple
    kwargs: dict

    @classmethod
    def of(cls, fn: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> "BoundModel":
        if not callable(fn):
            raise ConstraintError(f"Expected a model function, not {type(fn).__name__}.")
        if not isinstance(args, tuple | list):
            raise ConstraintError("`model_args` must be a tuple. Write one argument as `(y,)`.")
        return cls(fn, tuple(args), dict(kwargs or {}))

    def as_sampled(self) -> "BoundModel":
        """As CoCoS runs it, with the constraints that have no data only recorded."""
        return replace(self, fn=handlers.reparam(full_precision(self.fn), config=_simulation))

    def with_pins(self, pins: Pins) -> "BoundModel":
        return replace(self, fn=pinned(self.fn, pins))

    @property
    def identity(self) -> Hashable:
        """Equal for the very same arguments, which is how `MCMC` finds its compiled loop."""
        leaves, structure = jax.tree.flatten((self.args, self.kwargs))
        return structure, tuple(map(_identify, leaves))

    @property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves((self.args, self.kwargs))

    def with_leaves(self, leaves: list[Any]) -> "BoundModel":
        structure = jax.tree.structure((self.args, self.kwargs))
        return BoundModel(self.fn, *jax.tree.unflatten(structure, leaves))

    def staged(self, fn: Callable, *like: Any) -> Staged:
        """`fn(self, *args)`, for arguments with these shapes."""

        def with_traced_numbers(*args: Any) -> Any:
            # As literals inside a solver's own `jit` or `while`, they would be out of reach.
            leaves = [jnp.squeeze(a[None]) if _is_number(a) else a for a in self.leaves]
            return fn(self.with_leaves(leaves), *args)

        if any(map(_is_number, self.leaves)):
            with suppress(Exception):  # the model may need their values
                return staged(with_traced_numbers, *like)
        return staged(partial(fn, self), *like)

    @full_precision
    def trace(
        self, seed: Any = 0, fill: Callable = lambda site: None, *, is_draw: bool = False
    ) -> Trace:
        """Run it with NaN allowed through. Latents that `fill` gives no value are drawn.

        With `is_draw`, it gives whole sites as a trace holds them.
        """
        loops = noting_reversal(_reseed(self.fn, seed))

        def value_of(site: Message) -> Any:
            value = fill(site) if is_latent(site) else None
            value = jnp.asarray(value) if isinstance(value, list) else value  # from `init_to_value`
            return value[::-1] if is_draw and loops.is_inside and value is not None else value

        with numpyro.validation_enabled(False):
            filled = handlers.substitute(loops, substitute_fn=value_of)
            return handlers.trace(filled).get_trace(*self.args, **self.kwargs)

    def first_trace(self, strategy: Callable = init_to_uniform) -> Trace:
        """At the first point where its solver raises no error."""
        strategies = (strategy, init_to_sample, init_to_uniform(radius=0.1))
        for seed in range(_MAX_ATTEMPTS):
            try:
                with catching_solver_errors():
                    return self.trace(seed, strategies[seed % len(strategies)])
            except SolverRaised as error:
                raised = error
        raise solver_error("Before any constraint site", raised) from raised

    def trace_with(self, values: Mapping[str, Array]) -> Trace:
        return self.trace(fill=lambda site: values.get(site["name"]), is_draw=True)

    def trace_at(self, params: Mapping[str, Array]) -> Trace:
        """With the latents given by their unconstrained values."""

        def fill(site: Message) -> Array | None:
            return transform_of(site)(params[site["name"]]) if site["name"] in params else None

        return self.trace(fill=fill)

    def arrays_at(self, params: Mapping[str, Array]) -> dict[str, list[np.ndarray]]:
        """Every site's value and distribution at one point, by which a change can be noticed."""
        return {
            name: list(map(np.asarray, _ordered_leaves(_contents(site))))
            for name, site in self.trace_at(params).items()
            if site["type"] in ("sample", "deterministic")
        }

    def constrain(self, params: Mapping[str, Array]) -> dict[str, Array]:
        return draw_of(self.trace_at(params))


class _reseed(handlers.seed):
    """Overrides any `seed` inside the model, which would make all our draws from it the same."""

    stateful = True

    def process_message(self, msg: Message) -> None:
        if not is_latent(msg) and msg["type"] != "control_flow":
            return super().process_message(msg)
        msg["kwargs"] = {**msg["kwargs"], "rng_key": None}
        # Even a site that `substitute` has given a value gets a key, for `fill` to draw it with.
        return super().process_message(
            msg if "_control_flow_done" in msg else {**msg, "value": None}
        )


def is_simulated_error(site: Message) -> bool:
    """Whether this latent is the error of a reading without `obs`."""
    return _IS_SIMULATED in site.get("infer", ())


def error_name(reading: str) -> str:
    return f"{reading}_decentered"


def _simulation(site: Message) -> Callable | None:
    if not is_latent(site) or site["infer"].get(TAG) is not True:
        return None
    if site["value"] is None or is_hard(site):
        return _simulate
    if "_control_flow_done" in site:  # it has been drawn as an ordinary latent
        return None
    raise substitution_error(site["name"])


def _simulate(name: str, fn: dist.Distribution, value: Any) -> tuple[None, Array]:
    """As a latent of its own, a reading would be as stiff as its noise is small."""
    base, shape = unwrap(fn)[0], fn.shape()
    if isinstance(base, Exact):
        return None, base.loc
    with unweighted():
        prior = dist.Normal().expand(shape)
        standard = numpyro.sample(error_name(name), prior, infer={_IS_SIMULATED: True})
    return None, base.loc + base.scale * standard


def _contents(site: Message) -> Any:
    is_sample = site["type"] == "sample"
    return (site["value"], site["fn"], site["scale"]) if is_sample else site["value"]


def _ordered_leaves(tree: Any) -> list[Any]:
    """NumPyro orders a distribution's parameters by a set, which differs between processes."""
    leaves = []
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dist.Distribution)):
        if isinstance(leaf, dist.Distribution):
            leaves.append(list(type(leaf).__name__.encode()))  # or a Cauchy would pass for a Normal
            names = sorted(leaf.gather_pytree_data_fields())
            leaves += _ordered_leaves([vars(leaf).get(name) for name in names])
        else:
            leaves.append(leaf)
    return leaves


def _is_number(leaf: Any) -> bool:
    """An array with no axes. Python's numbers stay as they are: a model may ask for their type."""
    is_array = isinstance(leaf, np.ndarray | jax.Array)
    return is_array and leaf.shape == () and jnp.issubdtype(leaf.dtype, jnp.floating)


def _identify(leaf: Any) -> Hashable:
    return ("value", leaf) if isinstance(leaf, int | float | str) else id(leaf)
